"""What a hand-built graph asks of its arguments' shapes, and the sizes that follow from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import sympy

from gk_backend.base.errors import GraphError
from gk_backend.builder.parsing import parse_size
from gk_backend.builder.written import Written
from gk_backend.ir.graph import LiteGraph
from gk_backend.ir.spec import require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import solve
from gk_backend.symbolic.shape_function import ShapeFunction
from gk_backend.symbolic.sizes import Size


@dataclass(frozen=True)
class _Condition:
    value: Size  # must be zero, or else not negative
    text: str
    argument: int | None = None  # to blame, if not the last one that gives a value to a symbol


class Signature:
    """Called with the shapes of the arguments, it checks them and gives the values of `wanted`.

    The default for `wanted` is `symbols`, which are all that the graph uses.
    """

    def __init__(self, graph: LiteGraph[Written], wanted: Sequence[Size] | None = None, jit: bool = True) -> None:
        require(
            isinstance(graph, LiteGraph), f"a {type(graph).__name__} is not a LiteGraph; GraphBuilder.get() gives one"
        )
        self._name, self._parameters, self._jit = graph.name, list(graph.inputs), jit
        self._ranks = [node.rank for node in graph.inputs]
        owners = [position for position, rank in enumerate(self._ranks) for _ in range(rank)]
        declared = [parse_size(extent) for node in graph.inputs for extent in node.shape]
        self._owners = {sizes.symbol(f"_seen{i}"): position for i, position in enumerate(owners)}
        seen = list(zip(declared, self._owners, strict=True))
        known: set[sympy.Symbol] = set()
        solved = solve(seen, known)
        solved += solve([*seen, *((sizes.sub(a, b), sympy.Integer(0)) for a, b in graph.equalities)], known)
        self._definitions: dict[sympy.Symbol, Size] = {}  # in terms of the sizes seen
        for symbol, definition in solved:
            self._definitions[symbol] = self._seen(definition)
        self.symbols = list(self._definitions)
        self.equalities = [pair for pair in graph.equalities if sizes.symbols_in(pair) <= known]
        self._zeros = self._open(
            [
                *(_Condition(sizes.sub(n, s), self._declaration(self._owners[s]), self._owners[s]) for n, s in seen),
                *(_Condition(sizes.sub(a, b), f"the ops need {a} = {b}") for a, b in self.equalities),
            ],
            lambda value: value == 0,
        )
        self._floors = self._open(
            [_Condition(n, f"{n} may not be negative") for n in (*self.symbols, *_extents(graph, known))],
            lambda value: sizes.known_le(0, value),
        )
        conditions = [condition.value for condition in (*self._zeros, *self._floors)]
        results = map(self._seen, [*conditions, *(self.symbols if wanted is None else wanted)])
        self.function = ShapeFunction("shapes", tuple(self._owners), tuple(results))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_evaluate"}

    def __call__(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        try:
            seen = list(map(operator.index, chain.from_iterable(shapes)))
            plausible = list(map(len, shapes)) == self._ranks and min(seen, default=0) >= 0
        except TypeError:
            plausible = False
        if not plausible:
            self._reject_shapes(shapes)
        values = self._evaluate(*seen)
        zeros, conditions = len(self._zeros), len(self._zeros) + len(self._floors)
        if conditions and (any(values[:zeros]) or min(values[:conditions]) < 0):
            self._reject_sizes(shapes, seen, values)
        return values[conditions:]

    def check_count(self, count: int) -> None:
        if count != len(self._parameters):
            names = ", ".join(node.name for node in self._parameters)
            raise GraphError(f"{self._name} takes {len(self._parameters)} arguments ({names}), but got {count}")

    def error(self, position: int, complaint: str) -> GraphError:
        return GraphError(f"{self._name}: argument {position} {self._parameters[position].name!r} {complaint}")

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        return self.function.compile() if self._jit else self.function.interpret

    def _seen(self, size: Size) -> Size:
        return sizes.substitute(size, self._definitions)

    def _open(self, conditions: list[_Condition], proven: Callable[[Size], bool]) -> list[_Condition]:
        return [condition for condition in dict.fromkeys(conditions) if not proven(self._seen(condition.value))]

    def _declaration(self, position: int) -> str:
        return f"it must be {self._parameters[position].type}"

    def _reject_shapes(self, shapes: Sequence[Any]) -> None:
        self.check_count(len(shapes))
        for position, (shape, rank) in enumerate(zip(shapes, self._ranks, strict=True)):
            if not hasattr(shape, "__len__") or not all(hasattr(n, "__index__") and n >= 0 for n in shape):
                raise self.error(position, f"is {shape!r}, which is not a shape")
            if len(shape) != rank:
                raise self.error(
                    position, f"has shape {tuple(shape)} of rank {len(shape)}, but {self._declaration(position)}"
                )
        raise GraphError(f"{self._name}: {shapes!r} are not shapes")

    def _reject_sizes(self, shapes: Sequence[Sequence[int]], seen: list[int], values: tuple[int, ...]) -> None:
        failed = [c for c, value in zip(self._zeros, values, strict=False) if value]
        failed += [c for c, value in zip(self._floors, values[len(self._zeros) :], strict=False) if value < 0]
        condition, known = failed[0], dict(zip(self._owners, seen, strict=True))
        facts, sources = [], []
        for symbol in sorted(sizes.symbols(condition.value) & self._definitions.keys(), key=str):
            definition = self._definitions[symbol]
            owners = sorted({self._owners[s] for s in sizes.symbols(definition)})
            origin = " and ".join(repr(self._parameters[owner].name) for owner in owners) or "the ops"
            facts.append(f"{symbol} = {sizes.evaluate(definition, known)} from {origin}")
            sources += owners
        need = f"{condition.text} ({', '.join(facts)})" if facts else condition.text
        position = max(sources, default=None) if condition.argument is None else condition.argument
        if position is None:
            raise GraphError(f"{self._name}: {need}")
        raise self.error(position, f"has shape {tuple(shapes[position])}, but {need}")


def _extents(graph: LiteGraph[Written], known: set[sympy.Symbol]) -> list[Size]:
    """The sizes of every tensor in the graph. All of its symbols must be known."""
    used = [node for op in graph.ordered_nodes() for node in (*op.inputs, op)]
    found: list[Size] = []
    for node in dict.fromkeys([*graph.inputs, *used, *graph.outputs]):
        shapes = node.attrs["shape"] if node.dtype is None else [node.shape]
        extents = [parse_size(extent) for shape in shapes for extent in shape]
        unknown = ", ".join(sorted(map(str, sizes.symbols_in([extents, node.attrs]) - known)))
        require(not unknown, f"{graph.name}: the shapes of the parameters give no value to {unknown}, in {node!r}")
        found += extents
    return found
