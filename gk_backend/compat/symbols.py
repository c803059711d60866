"""Reading Dynamo's symbolic sizes without ever adding a guard."""

from __future__ import annotations

from typing import Any, TypeGuard

import sympy
import torch
from torch.utils._sympy import functions

#: Dynamo's functions on integers, by what they compute.
FUNCTIONS: dict[type, str] = {
    functions.FloorDiv: "floor_div",
    functions.CleanDiv: "floor_div",
    functions.PythonMod: "mod",
    functions.Mod: "mod",
    functions.Max: "max",
    functions.Min: "min",
    sympy.Max: "max",
    sympy.Min: "min",
}


def is_size(value: Any) -> TypeGuard[torch.SymInt]:
    """The ragged size of a nested tensor is a SymInt too, but stands for no number."""
    return isinstance(value, torch.SymInt) and not value.node.is_nested_int()


def expression(value: torch.SymInt) -> sympy.Expr:
    return value.node.expr


def environment(value: torch.SymInt) -> Any:
    return value.node.shape_env


def lower_bound(shape_env: Any, expr: sympy.Expr) -> Any:
    return shape_env.bound_sympy(expr).lower


def hint(shape_env: Any, symbol: sympy.Symbol) -> int | None:
    """The value that a symbol had while tracing, unless it depends on data."""
    traced = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    value = traced.get(symbol)
    return int(value) if isinstance(value, (int, sympy.Integer)) else None
