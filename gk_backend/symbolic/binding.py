"""Finding the values of symbols from the sizes seen at run time."""

from __future__ import annotations

from collections.abc import Sequence

import sympy

from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def solve(seen: Sequence[tuple[Size, sympy.Symbol]], known: set[sympy.Symbol]) -> list[tuple[sympy.Symbol, Size]]:
    """Definitions, in order, of the symbols that follow from pairs of a size and a symbol for its real value.

    The symbols are added to `known`. A definition is right only if the pairs agree, which the caller checks.
    """
    definitions: list[tuple[sympy.Symbol, Size]] = []
    pending = [pair for pair in seen if not isinstance(pair[0], int)]
    pending.sort(key=lambda pair: not isinstance(pair[0], sympy.Symbol))
    while True:
        before = len(definitions)
        for expected, actual in pending:
            unknown = sizes.symbols(expected) - known
            if len(unknown) == 1:
                (symbol,) = unknown
                solution = (actual, 1) if expected == symbol else sizes.solve_linear(expected - actual, symbol)
                if solution is not None:
                    definitions.append((symbol, sizes.floor_div(*solution)))
                    known.add(symbol)
        if len(definitions) == before:
            return definitions


def bind(expected: Sequence[Size], actual: Sequence[int], values: dict[sympy.Symbol, int]) -> None:
    """Add to `values` the symbols that the actual sizes define."""
    names = [sizes.symbol(f"_seen{position}", signed=True) for position in range(len(actual))]
    seen = dict(zip(names, actual, strict=True))
    for symbol, definition in solve(list(zip(expected, names, strict=True)), set(values)):
        values[symbol] = sizes.evaluate(definition, values | seen)
