"""Run the program that suits the sizes of each call, and plan another when none does.

Strategies, strips and fusion are chosen for hinted sizes. They are right at any size, but fast only near those.
The exception is the type that a plan counts edges in, so no program serves both sides of that limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sympy

from gk_backend.compat.aot import Boxed
from gk_backend.ir import ops
from gk_backend.ir.extents import likely_sizes, readings, upper_bounds
from gk_backend.ir.graph import LiteGraph
from gk_backend.passes import segments
from gk_backend.passes.scatter_form import ScatterForm
from gk_backend.runtime.kernels import REMEMBERED_SIZES
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import solve
from gk_backend.symbolic.shape_function import ShapeFunction, function_of, variable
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
    if not sizes.symbols_in([[node.shape, node.size] for node in graph.inputs]):
        return first
    chooser = BySizes(graph, first, compile_for)
    return chooser if chooser.symbols else first


class BySizes:
    def __init__(self, graph: LiteGraph, first: Boxed, compile_for: Callable[[LiteGraph], Boxed | None]) -> None:
        self.graph, self.compile_for, self.likely = graph, compile_for, likely_sizes(graph)
        self.readings, nodes = _readings(graph), graph.ordered_nodes()
        scatters = (ScatterForm.of(node) for node in nodes if isinstance(node.op, ops.Scatter))
        self.edges = ShapeFunction.of("edges", self._foreseen([each.edges for each in scatters], upper_bounds(graph)))
        counts = [each.numel for node in nodes for each in (node, *node.inputs)]
        tables = {table.numel for table, _ in graph.writes if isinstance(table.numel, int)}
        self.counts = ShapeFunction.of("counts", [*_undominated(self._foreseen(counts, self.likely)), *tables])
        self.symbols = sorted({*self.counts.arguments, *self.edges.arguments}, key=str)
        self.planned = [_Planned(*self._measured([graph.hint(symbol) for symbol in self.symbols]), first)]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._remembered(self._read(inputs))(inputs)

    @cached_property
    def _remembered(self) -> Callable[[tuple[int, ...]], Boxed]:
        return lru_cache(REMEMBERED_SIZES)(self._choose)

    def _choose(self, values: tuple[int, ...]) -> Boxed:
        """The first program that suits, so that equal sizes always get the same one."""
        for suits, run in self._tests:
            if suits(*values):
                return run
        return self._for_unsuited(values)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def _foreseen(self, found: Sequence[Size], stand_ins: Mapping[sympy.Expr, Size]) -> list[Size]:
        """The changing sizes among some, or what stands in for them, as far as the inputs give them."""
        bounded = (sizes.substitute(size, stand_ins) for size in dict.fromkeys(found))
        return [size for size in bounded if not isinstance(size, int) and sizes.symbols(size) <= self.readings.keys()]

    @cached_property
    def _read(self) -> Callable[[list[Any]], tuple[int, ...]]:
        return function_of(["inputs"], "".join(f"{self.readings[symbol]}, " for symbol in self.symbols))

    @cached_property
    def _tests(self) -> list[tuple[Callable[..., bool], Boxed]]:
        return [(self._test_of(each), each.run) for each in self.planned]

    def _test_of(self, planned: _Planned) -> Callable[..., bool]:
        """It runs on every call with new sizes, so it is one Python expression in the symbols."""
        names = {symbol: variable(symbol) for symbol in self.symbols}

        def code(size: Size) -> str:
            return sizes.code(sizes.substitute(size, names))

        largest = f"max(0, 0, {', '.join(map(code, self.counts.results))})"
        measures = zip([*map(code, self.symbols), largest], planned.measures, strict=True)
        near = " and ".join(f"{hint // SHRINKAGE} <= abs({n}) <= {hint * GROWTH}" for n, hint in measures)
        edges = zip(map(code, self.edges.results), planned.many_edges, strict=True)
        legal = "".join(f"{n} {'>' if many else '<='} {segments.MOST_INT32_EDGES} and " for n, many in edges)
        return function_of(names.values(), f"{legal}({near} or {largest} < {SMALL})")

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        return ShapeFunction("sizes", tuple(self.symbols), (*self.edges.results, *self.counts.results)).compile()

    def _measured(self, values: Sequence[int]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        results, cut = self._evaluate(*values), len(self.edges.results)
        measures = tuple(max(1, abs(value)) for value in (*values, max(results[cut:], default=0)))
        return measures, tuple(edges > segments.MOST_INT32_EDGES for edges in results[:cut])

    def _for_unsuited(self, values: Sequence[int]) -> Boxed:
        measures, many_edges = self._measured(values)
        legal = [each for each in self.planned if each.many_edges == many_edges]
        nearest = min(legal or self.planned, key=lambda each: _distance(measures, each.measures)).run
        if len(legal) >= MOST_PROGRAMS:
            return nearest
        known = dict(zip(self.symbols, values, strict=True))
        hints = {s: sizes.evaluate(size, known) for s, size in self.likely.items() if sizes.symbols(size) <= {*known}}
        run = self.compile_for(replace(self.graph, hints=self.graph.hints | hints)) or nearest
        planned = _Planned(measures, many_edges, run)
        self._tests.append((self._test_of(planned), run))
        self.planned.append(planned)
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
    seen = [pair for at, node in enumerate(graph.inputs) for pair in readings(node, f"inputs[{at}]")]
    found: dict[sympy.Expr, Size] = {}
    for symbol, definition in solve([(size, sizes.symbol(text, signed=True)) for size, text in seen], set()):
        found[symbol] = sizes.substitute(definition, found)
    return {symbol: sizes.code(definition) for symbol, definition in found.items()}
