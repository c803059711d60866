"""Sizes as users write them, in our normal form."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy

from gk_backend.base.errors import GraphError
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

_FUNCTIONS: dict[type, Callable[[Size, Size], Size]] = {
    sympy.Add: sizes.add,
    sympy.Mul: sizes.mul,
    sympy.Mod: lambda a, b: sizes.sub(a, sizes.mul(b, sizes.floor_div(a, b))),
    sympy.Max: sizes.maximum,
    sympy.Min: sizes.minimum,
    sizes.Max: sizes.maximum,
    sizes.Min: sizes.minimum,
    sizes.FloorDiv: sizes.floor_div,
}


def parse_size(value: Any, equate: Callable[[Size, Size], None] = lambda a, b: None) -> Size:
    """An integer, a symbol's name or a SymPy expression. Symbols of one name are the same symbol.

    A bare quotient such as `n / 2` must be whole, which is reported to `equate`.
    """
    if isinstance(value, (str, sympy.Symbol)):
        name = str(getattr(value, "name", value))
        if not name.isidentifier() or name.startswith("_"):
            raise GraphError(f"{name!r} cannot name a size: use an identifier that starts with a letter, or SymPy")
        return sizes.symbol(name)
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        return operator.index(value)
    if not isinstance(value, sympy.Expr) or value.is_number:
        raise GraphError(f"{value!r} is not a size: use an int, a symbol's name or a SymPy expression")
    rounds = isinstance(value, (sympy.floor, sympy.ceiling))
    top, bottom = (value.args[0] if rounds else value).as_numer_denom()
    if rounds or bottom != 1:
        top, bottom = parse_size(top, equate), parse_size(bottom, equate)
        if isinstance(value, sympy.ceiling):
            return sizes.ceil_div(top, bottom)
        quotient = sizes.floor_div(top, bottom)
        if not rounds:
            equate(top, sizes.mul(bottom, quotient))
        return quotient
    if value.is_Pow and value.exp.is_Integer:
        return sizes.product([parse_size(value.base, equate)] * int(value.exp))
    if type(value) not in _FUNCTIONS:
        raise GraphError(f"{value} is not a size: use +, -, *, /, floor, ceiling, Mod, Max and Min")
    return reduce(_FUNCTIONS[type(value)], (parse_size(arg, equate) for arg in value.args))
