"""Building and rewriting scalar DAGs. Equal values are one object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.scalar_ops import (
    Access,
    Check,
    Const,
    InRange,
    Load,
    Negative,
    OfIndex,
    Position,
    Reduction,
    Running,
    ScalarOp,
)
from gk_backend.kernel.values import Nest, Store, Value, indices_of, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Index, Loaded
from gk_backend.symbolic.sizes import Size

_LARGEST_INT32 = torch.iinfo(torch.int32).max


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
        return self.value(Const(number), dtype)

    def position(self, index: Index) -> Value:
        return self.value(Position(index), torch.int64)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return self.value(ops.Cast(dtype), dtype, [value])

    def both(self, a: Value | None, b: Value) -> Value:
        return b if a is None else self.value(primitives.BIT_AND, torch.bool, [a, b])

    def value(self, op: ScalarOp | ops.Elementwise, dtype: torch.dtype, args: Sequence[Value | None] = ()) -> Value:
        given = tuple(arg for arg in args if arg is not None)
        if isinstance(op, (Load, Check)) and given and given[-1].constant is True:
            given = given[:-1]
        folded = self._fold(op, dtype, given)
        if folded is not None:
            return folded
        key = (repr(op.number) if isinstance(op, Const) else op, dtype, given)
        if (found := self._values.get(key)) is None:
            indices = indices_of(op)
            axes = frozenset().union(*(arg.axes for arg in given), *(index.axes for index in indices))
            axes -= frozenset(op.axes if isinstance(op, Reduction) else ())
            found = self._values[key] = Value(len(self._values), op, dtype, given, (*given, *loaded_in(indices)), axes)
        return found

    def _fold(self, op: ScalarOp | ops.Elementwise, dtype: torch.dtype, args: tuple[Value, ...]) -> Value | None:
        known = args[0].constant if args else None
        match op:
            case Position(index) if not index.terms and isinstance(index.constant, int):
                return self.const(index.constant, dtype)
            case Negative(index) if index.bounds is not None:
                low, high = index.bounds
                if sizes.known_le(0, low) or sizes.known_le(high, -1):
                    return self.const(sizes.known_le(high, -1), dtype)
            case ops.Cast() if args[0].dtype == dtype:
                return args[0]
            case ops.Cast() if known is not None and args[0].dtype not in dtypes.FLOATS:
                return self.const(dtypes.converted(known, dtype), dtype)
            case ops.Select() if known is not None:
                return args[1 if known else 2]
            case Load() if known is False:
                return self.const(dtypes.converted(0, dtype), dtype)
            case primitives.BIT_NOT if dtype == torch.bool and known is not None:
                return self.const(not known, dtype)
            case primitives.BIT_AND if dtype == torch.bool:
                for one, other in (args, args[::-1]):
                    if one.constant is not None:
                        return other if one.constant else one
            case primitives.EQUAL if _is_short_position(args[0]) and args[1].axes.isdisjoint(args[0].axes):
                return self._equal_as_int32(*args)
            case Reduction(Combiner.SUM, ()):
                return self.value(primitives.ADD, dtype, [args[0], self.const(dtypes.converted(0, dtype), dtype)])
            case Reduction(axes=()):
                return args[0]
        return None

    def _equal_as_int32(self, position: Value, wanted: Value) -> Value:
        """That takes half the vector lanes. The limits of the clamp equal no position."""
        for bound, limit in (primitives.MAXIMUM, -1), (primitives.MINIMUM, _LARGEST_INT32):
            wanted = self.value(bound, torch.int64, [wanted, self.const(limit, torch.int64)])
        return self.value(primitives.EQUAL, torch.bool, [self.cast(each, torch.int32) for each in (position, wanted)])


def _is_short_position(value: Value) -> bool:
    bounds = value.op.index.bounds if isinstance(value.op, Position) and value.axes else None
    return bounds is not None and sizes.known_le(0, bounds[0]) and sizes.known_le(bounds[1], _LARGEST_INT32 - 1)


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
                access=self.access(store.access),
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

    def access(self, access: Access) -> Access:
        return Access(self.slots.get(access.slot, access.slot), self.index(access.address))

    def copy(self, value: Value) -> Value:
        """Its operands are among `copies` already."""
        match op := value.op:
            case Load(access):
                op = Load(self.access(access))
            case OfIndex(index):
                op = type(op)(self.index(index))
            case Running(combiner, address):
                op = Running(combiner, self.index(address))
            case InRange(label, extent, wraps):
                op = InRange(label, self.resize(extent), wraps)
            case Reduction(axes=axes):
                op = replace(op, axes=self.axes(axes))
        return self.dag.value(op, value.dtype, [self.copies[arg] for arg in value.args])


def size_index(size: Size) -> Index:
    return ZERO + size
