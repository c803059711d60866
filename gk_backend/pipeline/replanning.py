"""Run the program that suits the sizes of each call, and plan another when none does.

Strategies, strips and fusion are chosen for hinted sizes. They are right at any size, but fast only near those.
The exception is the type that a plan counts edges in, so no program serves both sides of that limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sympy

from gk_backend.compat.aot import Boxed
from gk_backend.ir.extents import upper_bounds
from gk_backend.ir.graph import LiteGraph
from gk_backend.passes import segments
from gk_backend.passes.scatter_form import Scatter
from gk_backend.runtime.kernels import REMEMBERED_SIZES
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import solve
from gk_backend.symbolic.shape_function import ShapeFunction, function_of
from gk_backend.symbolic.sizes import Size

#: A program suits sizes up to this many times larger, and this many times smaller, than it was planned for.
GROWTH, SHRINKAGE = 8, 64
#: While no written input, and no tensor of changing size, has this many elements, any program will do.
SMALL = 1 << 17
MOST_PROGRAMS = 6


class _Planned(NamedTuple):
    measures: tuple[int, ...]  # the symbols, and the largest tensor
    many_edges: tuple[bool, ...]
    run: Boxed


def by_sizes(graph: LiteGraph, first: Boxed, compile_for: Callable[[LiteGraph], Boxed | None]) -> Boxed:
    """`first` was planned from `graph`. `compile_for` is given it with other hints, and gives None if it fails."""
    chooser = BySizes(graph, first, compile_for)
    return chooser if chooser.symbols else first


class BySizes:
    def __init__(self, graph: LiteGraph, first: Boxed, compile_for: Callable[[LiteGraph], Boxed | None]) -> None:
        self.graph, self.compile_for, self.bounds = graph, compile_for, upper_bounds(graph)
        self.readings, nodes = _readings(graph), graph.ordered_nodes()
        scatters = (Scatter.of(node.inputs, node.attrs) for node in nodes if node.op == "scatter")
        self.edges = ShapeFunction.of("edges", self._foreseen([scatter.edges for scatter in scatters]))
        counts = [each.numel for node in nodes for each in (node, *node.inputs)]
        tables = {table.numel for table, _ in graph.writes if isinstance(table.numel, int)}
        self.counts = ShapeFunction.of("counts", [*_undominated(self._foreseen(counts)), *tables])
        self.symbols = sorted({*self.counts.arguments, *self.edges.arguments}, key=str)
        self.planned = [_Planned(*self._measured([graph.hint(symbol) for symbol in self.symbols]), first)]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._for_sizes(*self._read(inputs))(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def _foreseen(self, found: Sequence[Size]) -> list[Size]:
        """The changing sizes among some, or their bounds, as far as the inputs give them."""
        bounded = (sizes.substitute(size, self.bounds) for size in dict.fromkeys(found))
        return [size for size in bounded if not isinstance(size, int) and sizes.symbols(size) <= self.readings.keys()]

    @cached_property
    def _read(self) -> Callable[[list[Any]], tuple[int, ...]]:
        return function_of(["inputs"], "".join(f"{self.readings[symbol]}, " for symbol in self.symbols))

    @cached_property
    def _for_sizes(self) -> Callable[..., Boxed]:
        return lru_cache(REMEMBERED_SIZES)(self._choose)

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        return ShapeFunction("sizes", tuple(self.symbols), (*self.edges.results, *self.counts.results)).compile()

    def _measured(self, values: Sequence[int]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        results, cut = self._evaluate(*values), len(self.edges.results)
        measures = tuple(max(1, abs(value)) for value in (*values, max(results[cut:], default=0)))
        return measures, tuple(edges > segments.MOST_INT32_EDGES for edges in results[:cut])

    def _choose(self, *values: int) -> Boxed:
        """The first that suits, so that equal sizes always get the same program."""
        measures, many_edges = self._measured(values)
        legal = [each for each in self.planned if each.many_edges == many_edges]
        for each in legal:
            pairs = zip(measures, each.measures, strict=True)
            if measures[-1] < SMALL or all(hint <= SHRINKAGE * n and n <= GROWTH * hint for n, hint in pairs):
                return each.run
        nearest = min(legal or self.planned, key=lambda each: _distance(measures, each.measures)).run
        if len(legal) >= MOST_PROGRAMS:
            return nearest
        known = dict(zip(self.symbols, values, strict=True))
        hints = {
            s: sizes.evaluate(bound, known) for s, bound in self.bounds.items() if sizes.symbols(bound) <= {*known}
        }
        run = self.compile_for(replace(self.graph, hints=self.graph.hints | hints)) or nearest
        self.planned.append(_Planned(measures, many_edges, run))
        return run


def _distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    return sum(abs(math.log(a / b)) for a, b in zip(ours, theirs, strict=True))


def _undominated(counts: Sequence[Size]) -> list[Size]:
    """Of sizes that differ only by a constant factor, the largest."""
    factors: dict[sympy.Expr, int] = {}
    for factor, rest in (sympy.sympify(count).as_coeff_Mul() for count in counts):
        factors[rest] = max(factors.get(rest, 1), int(factor))
    return [sizes.mul(factor, rest) for rest, factor in factors.items()]


def _readings(graph: LiteGraph) -> dict[sympy.Symbol, str]:
    """For each symbol that the list `inputs` shows, the Python that reads it."""
    seen = [(node.attrs["size"], f"inputs[{at}]") for at, node in enumerate(graph.inputs) if "size" in node.attrs]
    for at, node in enumerate(graph.inputs):
        seen += [(extent, f"inputs[{at}].size({axis})") for axis, extent in enumerate(node.shape)]
    found: dict[sympy.Expr, Size] = {}
    for symbol, definition in solve([(size, sizes.symbol(text, signed=True)) for size, text in seen], set()):
        found[symbol] = sizes.substitute(definition, found)
    return {symbol: sizes.code(definition) for symbol, definition in found.items()}
