"""Reading Dynamo's symbolic sizes without ever adding a guard."""

from __future__ import annotations

from typing import Any, TypeGuard

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_leaves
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


def is_number(value: Any) -> bool:
    return is_size(value) or isinstance(value, (torch.SymFloat, torch.SymBool))


def constant_or_expression(number: Any) -> Any:
    found = expression(number)
    return found if found.free_symbols else number.node.pytype(found)


def depends_on_data(symbol: sympy.Symbol) -> bool:
    """By the name that tracing gives such a size."""
    return symbol.name[0] == "u" and symbol.name[1:].isdigit()


def has_hint(number: Any) -> bool:
    """False for a number that depends on data."""
    return number.node.hint is not None


def stands_for_a_float(node: fx.Node) -> bool:
    """AOTAutograd turns arithmetic on symbolic floats into ops on tensors, after tracing."""
    is_added = node.op == "call_function" and "original_aten" not in node.meta and "partitioner_tag" not in node.meta
    return is_added and getattr(node.meta.get("val"), "ndim", None) == 0


def starts_a_float(node: fx.Node) -> bool:
    """Whether it is the first of the nodes that stand for a float."""
    widens = node.target is torch.ops.prims.convert_element_type.default and node.meta["val"].dtype == torch.float64
    return stands_for_a_float(node) and (widens or node.target is torch.ops.aten.scalar_tensor.default)


def traced_value(node: fx.Node, beside: fx.Node | None = None) -> Any:
    """The fake result of a call, from the values of its operands. One without tensors needs a node `beside` it."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    fakes: Any = detect_fake_mode(
        [each.meta["val"] for each in (*node.all_input_nodes, beside or node.all_input_nodes[0])]
    )
    with fakes, enable_python_dispatcher(), torch.no_grad():
        return node.target(*args, **kwargs)  # type: ignore[operator]


def unify(kept: Any, dropped: Any) -> bool:
    """Give the results of two equal calls the same symbols for what depends on data. False if that cannot be done."""
    pairs = zip(_numbers_in(kept), _numbers_in(dropped), strict=False)
    differing = [(a, b) for a, b in pairs if str(a) != str(b) and (is_number(a) or is_number(b))]
    if not all(is_size(n) and not has_hint(n) and expression(n).is_Symbol for pair in differing for n in pair):
        return False
    for a, b in differing:
        if expression(a) != expression(b):
            environment(b)._set_replacement(expression(b), expression(a), "equal calls")
    return all(expression(a) == expression(b) for a, b in differing)


def _numbers_in(value: Any) -> list[Any]:
    return tree_leaves([list(leaf.shape) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(value)])


def expression(value: Any) -> sympy.Expr:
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
