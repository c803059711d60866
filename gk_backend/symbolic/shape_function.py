"""A function from sizes to sizes, in two forms: interpreted, and as straight-line Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy

from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


@dataclass(frozen=True)
class ShapeFunction:
    name: str
    arguments: tuple[sympy.Symbol, ...]
    results: tuple[Size, ...]

    @staticmethod
    def of(name: str, results: Iterable[Size]) -> ShapeFunction:
        results = tuple(results)
        return ShapeFunction(name, tuple(sorted(sizes.symbols_in(results), key=str)), results)

    def interpret(self, *values: int) -> tuple[int, ...]:
        known = dict(zip(self.arguments, values, strict=True))
        return tuple(sizes.evaluate(result, known) for result in self.results)

    @property
    def source(self) -> str:
        names = {argument: variable(argument) for argument in self.arguments}
        returned = "".join(f"{sizes.code(sizes.substitute(result, names))}, " for result in self.results)
        return f"def {self.name}({', '.join(map(str, names.values()))}):\n    return ({returned.rstrip()})\n"

    def compile(self) -> Callable[..., tuple[int, ...]]:
        namespace: dict[str, Any] = {}
        exec(self.source, namespace)
        return namespace[self.name]


def function_of(symbols: Iterable[sympy.Symbol], expression: str, **helpers: Any) -> Callable[..., Any]:
    """For what must be worked out at every new size. `expression` is Python that names the symbols."""
    return eval(f"lambda {', '.join(map(str, symbols))}: ({expression})", helpers)


def variable(symbol: sympy.Symbol) -> sympy.Symbol:
    """The symbol under a name that no keyword, builtin or tensor has."""
    return sizes.symbol(f"{symbol.name}_", not symbol.is_nonnegative)
