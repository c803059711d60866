"""Building and rewriting scalar DAGs. Equal values are one object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gk_backend.ir import dtypes
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.values import Access, Nest, Reduction, Store, Value, indices_of, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Index, Loaded
from gk_backend.symbolic.sizes import Size


class Dag:
    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}
        self._ragged: dict[Hashable, Axis] = {}
        self._axis_count = 0

    def axis(self, extent: Size, start: Index | None = None, stop: Index | None = None, typical: int = 0) -> Axis:
        """A new axis; ragged axes with equal limits are the same one."""
        axis = Axis(self._axis_count, extent, start, stop, typical)
        self._axis_count += 1
        return self._ragged.setdefault((extent, start, stop), axis) if axis.ragged else axis

    def const(self, number: dtypes.Number, dtype: torch.dtype) -> Value:
        return self.value("const", dtype, attr=number)

    def both(self, a: Value | None, b: Value) -> Value:
        return b if a is None else self.value("bit_and", torch.bool, [a, b])

    def value(self, op: str, dtype: torch.dtype, args: Sequence[Value | None] = (), attr: Any = None) -> Value:
        given = tuple(arg for arg in args if arg is not None)
        if op in ("load", "checked", "divisor") and given and given[-1].attr is True:
            given = given[:-1]
        folded = self._fold(op, dtype, given, attr)
        if folded is not None:
            return folded
        key = (op, dtype, given, repr(attr) if op == "const" else attr)
        if key not in self._values:
            indices = indices_of(op, attr)
            axes = frozenset().union(*(arg.axes for arg in given), *(index.axes for index in indices))
            axes -= frozenset(attr.axes if op == "reduce" else ())
            self._values[key] = Value(len(self._values), op, dtype, given, attr, (*given, *loaded_in(indices)), axes)
        return self._values[key]

    def _fold(self, op: str, dtype: torch.dtype, args: tuple[Value, ...], attr: Any) -> Value | None:
        first = args[0] if args else None
        if op == "index" and not attr.terms and isinstance(attr.constant, int):
            return self.const(attr.constant, dtype)
        if op == "negative" and attr.bounds is not None:
            low, high = attr.bounds
            if sizes.known_le(0, low) or sizes.known_le(high, -1):
                return self.const(sizes.known_le(high, -1), dtype)
        if first is None:
            return None
        if op == "cast" and first.dtype == dtype:
            return first
        if op == "cast" and first.op == "const" and first.dtype not in dtypes.FLOATS:
            return self.const(dtypes.converted(first.attr, dtype), dtype)
        if op == "select" and first.op == "const":
            return args[1 if first.attr else 2]
        if op == "load" and first.attr is False:
            return self.const(dtypes.converted(0, dtype), dtype)
        if dtype == torch.bool and op == "bit_not" and first.op == "const":
            return self.const(not first.attr, dtype)
        if dtype == torch.bool and op == "bit_and":
            for known, other in (args, args[::-1]):
                if known.op == "const":
                    return other if known.attr else known
        if op == "reduce" and not attr.axes:
            return (
                self.value("add", dtype, [first, self.const(dtypes.converted(0, dtype), dtype)])
                if attr.combiner == Combiner.SUM
                else first
            )
        return None


class Rewriter:
    """Copies values into a DAG with axes and sizes replaced, simplifying them again."""

    def __init__(self, dag: Dag, axes: Mapping[Axis, Index], resize: Callable[[Size], Size] = sizes.size) -> None:
        self.dag, self.resize = dag, resize
        self._axes = dict(axes)
        self.copies: dict[Value, Value] = {}
        self.slots: Mapping[int, int] = {}

    def nest(self, nest: Nest) -> Nest:
        return Nest.of(self.axes(nest.owner), self.stores(nest))

    def stores(self, nest: Nest) -> list[Store]:
        for value in nest.values:
            self.copies[value] = self.copy(value)
        return [
            replace(
                store,
                access=self._access(store.access),
                value=self.copies[store.value],
                axes=self.axes(store.axes),
                guard=store.guard and self.copies[store.guard],
            )
            for store in nest.stores
        ]

    def axes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes that now run in place of the given ones."""
        return tuple(atom for axis in axes for atom, _ in self._leaf(axis).terms if isinstance(atom, Axis))

    def index(self, index: Index) -> Index:
        return index.rewritten(self._leaf, self.resize)

    def _leaf(self, atom: Axis | Loaded) -> Index:
        if isinstance(atom, Loaded):
            return Index.of(Loaded(self.copies[atom.value], None if atom.extent is None else self.resize(atom.extent)))
        if atom not in self._axes:
            start, stop = map(self.index, atom.limits) if atom.ragged else (None, None)
            self._axes[atom] = Index.of(self.dag.axis(self.resize(atom.extent), start, stop, atom.typical))
        return self._axes[atom]

    def _access(self, access: Access) -> Access:
        return Access(self.slots.get(access.slot, access.slot), self.index(access.address))

    def copy(self, value: Value) -> Value:
        """Its operands are among `copies` already."""
        attr = value.attr
        if value.op == "load":
            attr = self._access(attr)
        elif value.op in ("index", "negative"):
            attr = self.index(attr)
        elif value.op == "running":
            attr = replace(attr, address=self.index(attr.address))
        elif value.op == "checked":
            attr = replace(attr, extent=self.resize(attr.extent))
        elif value.op == "reduce":
            attr = Reduction(attr.combiner, self.axes(attr.axes))
        return self.dag.value(value.op, value.dtype, [self.copies[arg] for arg in value.args], attr)


def size_index(size: Size) -> Index:
    return ZERO + size
