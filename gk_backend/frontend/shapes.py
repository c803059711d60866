"""Dynamo's symbolic integers as our sizes."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import reduce
from typing import Any

import sympy
import torch

from gk_backend.compat import symbols
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floor_div": sizes.floor_div,
    "mod": lambda a, b: sizes.sub(a, sizes.mul(b, sizes.floor_div(a, b))),
    "max": sizes.maximum,
    "min": sizes.minimum,
}


class SizeReader:
    def __init__(self, hints: dict[sympy.Symbol, int], ones: Container[Size]) -> None:
        """Fills in `hints`. The sizes in `ones` are known to be 1."""
        self._hints, self._ones = hints, ones
        self._traced: dict[sympy.Symbol, int] = {}
        self._environment: Any = None
        self._converted: dict[sympy.Expr, Size] = {}
        self._originals: dict[sympy.Symbol, sympy.Expr] = {}

    def size(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        self._environment = symbols.environment(value)
        size = self._convert(symbols.expression(value))
        return 1 if size in self._ones else size

    def traced(self, size: Size) -> int | None:
        """The value that a size had while tracing, unless it depends on data."""
        return sizes.evaluate(size, self._traced) if sizes.symbols(size) <= self._traced.keys() else None

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def strides(self, tensor: torch.Tensor) -> Shape:
        # max(1, n) differs from n only where the tensor is empty and its strides address nothing.
        plain = {sizes.maximum(1, extent): extent for extent in self.shape(tensor) if not isinstance(extent, int)}
        plain = {clamped: extent for clamped, extent in plain.items() if isinstance(clamped, sizes.Max)}
        return tuple(sizes.substitute(self.size(stride), plain) for stride in tensor.stride())

    def overlaps_itself(self, value: Any) -> bool:
        """Whether two elements of a tensor may have shared an address while tracing."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return False
        reach = 0
        axes = zip(self.strides(value), self.shape(value), strict=True)
        for step, extent in sorted((sizes.hint(s, self._traced), sizes.hint(n, self._traced)) for s, n in axes):
            if extent > 1 and step <= reach:
                return True
            reach += step * (extent - 1)
        return False

    def proves_le(self, a: Size, b: Size) -> bool:
        gap = sizes.sub(b, a)
        if isinstance(gap, int) or sizes.known_le(0, gap) or not gap.is_polynomial():
            return sizes.known_le(0, gap)
        return bool(symbols.lower_bound(self._environment, gap.xreplace(self._originals)) >= 0)

    def _convert(self, expr: sympy.Expr) -> Size:
        if expr not in self._converted:
            self._converted[expr] = self._translate(expr)
        return self._converted[expr]

    def _translate(self, expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        if (expr.is_Add or expr.is_Mul) and all(arg.is_integer for arg in expr.args):
            return reduce(sizes.add if expr.is_Add else sizes.mul, map(self._convert, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return sizes.product([self._convert(expr.base)] * int(expr.exp))
        if type(expr) in symbols.FUNCTIONS and all(arg.is_integer for arg in expr.args):
            return reduce(_FUNCTIONS[symbols.FUNCTIONS[type(expr)]], map(self._convert, expr.args))
        # Anything else, such as a rounded float, is a symbol of its own, defined by the op that computes it.
        signed = not (expr.is_Symbol and symbols.lower_bound(self._environment, expr) >= 0)
        symbol = sizes.symbol(expr.name if expr.is_Symbol else f"d{len(self._originals)}", signed)
        self._originals[symbol] = expr
        traced = symbols.hint(self._environment, expr)
        if traced is not None:
            self._hints[symbol] = self._traced[symbol] = traced
        return symbol
