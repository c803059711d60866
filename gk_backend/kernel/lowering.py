"""Lower tensor ops to scalar values, by inlining each node at the coordinates where it is read.

Inlining is always right, whatever the fusion pass chose: a poor choice only repeats work.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from gk_backend.base.errors import CompileError
from gk_backend.base.strategy import Strategy
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Accuracy, Primitive
from gk_backend.ir.spec import replaced
from gk_backend.kernel.dag import Dag, Rewriter, size_index
from gk_backend.kernel.scalar_ops import (
    Access,
    After,
    Const,
    Divisor,
    InRange,
    Load,
    Narrow,
    Negative,
    Position,
    Reduction,
    Running,
)
from gk_backend.kernel.values import Nest, Store, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Coordinates, Index, Loaded
from gk_backend.symbolic.sizes import Size

Guard = Value | None


@dataclass
class Frame:
    """How the results of a subgraph share axes: for each, a coordinate along every axis of its domain."""

    owner: tuple[Axis, ...]
    coordinates: dict[Node, Coordinates]


def domain(node: Node) -> sizes.Shape:
    """What a kernel runs over to produce a node: a scatter runs over its updates, and a spread over its operand."""
    if isinstance(node.op, ops.Spread):
        return node.inputs[0].shape
    return node.inputs[1].shape if isinstance(node.op, ops.Scatter) else node.shape


class Lowering:
    def __init__(self, leaves: Container[Node], locate: Callable[[Node, Coordinates], Access]) -> None:
        """Nodes among `leaves` are in memory, and `locate` gives the address of an element."""
        self.dag = Dag()
        self._leaves, self._locate = leaves, locate
        self._memo: dict[tuple[Node, Coordinates, Guard], Value] = {}
        self._inner: dict[Size, list[Axis]] = {}
        self._checks: dict[tuple[Value, Size, bool], InRange] = {}
        self._segment_of: dict[Value, tuple[Index, Size, Policy]] = {}

    def nest(self, frame: Frame, destinations: Mapping[Node, Callable[[Coordinates], Access]]) -> Nest:
        owner = {axis: Index.of(self.dag.axis(axis.extent)) for axis in frame.owner}
        stores: list[Store] = []
        for node, locate in destinations.items():
            placed = frame.coordinates[node]
            own = sorted({axis for index in placed for axis in index.axes} - owner.keys(), key=lambda a: a.number)
            dense = [axis for axis in own if not axis.ragged]
            renamed = dict(zip(dense, self._inner_axes([axis.extent for axis in dense], ()), strict=True))
            rewriter = Rewriter(self.dag, owner | renamed)
            at, axes = tuple(map(rewriter.index, placed)), rewriter.axes(own)
            stores += self.stores(node, at, axes, locate)
        return Nest.of(_axes_of(owner.values()), stores)

    def stores(
        self, node: Node, at: Coordinates, axes: tuple[Axis, ...], locate: Callable[[Coordinates], Access]
    ) -> list[Store]:
        op = node.op
        if isinstance(op, ops.Scan):
            length = node.shape[op.axis]
            walked = self.dag.axis(length, ZERO, size_index(length))  # ragged, so never split
            at = replaced(at, op.axis, Index.of(walked))
            term, access = self.value(node.inputs[0], at), locate(at)
            total = self.dag.value(Running(op.combiner, access.address), term.dtype, [term])
            return [Store(access, _unrounded(self._cast(total, node.dtype), node.dtype), (walked,))]
        if isinstance(op, ops.Spread):
            member = self._between(node.inputs[1], at[0], op.rows, op.label)
            value = _unrounded(self.value(node.inputs[0], at), node.dtype)
            return [Store(locate((Index.of(member), *at[1:])), value, (member, *axes))]
        if not isinstance(op, ops.Scatter):
            return [Store(locate(at), _unrounded(self._compute(node, at, None), node.dtype), axes)]
        base, values, mask, *indices = node.inputs
        continues = isinstance(base.op, ops.Scatter) and base not in self._leaves
        earlier = self.stores(base, at, axes, locate) if continues else []
        target, guard, checks = self._indexed(op, node.shape[bool(op.chunks) :], indices, at, self.value(mask, at))
        if op.chunks:
            (strip,) = (axis for axis in at[op.chunks.axis].axes if axis.ragged)
            target = (strip.limits[0] // op.chunks.length, *target)
        value = self._after(_unrounded(self.value(values, at), node.dtype), checks)
        guard = None if guard is None or guard.constant is True else guard
        atomic, runs = op.strategy in (Strategy.ATOMIC, Strategy.RUNS), op.strategy is Strategy.RUNS
        return [*earlier, Store(locate(target), value, axes, guard, op.combiner, atomic, runs)]

    def value(self, node: Node, at: Coordinates, guard: Guard = None) -> Value:
        """An element of a node. Where the guard is false, the coordinates may lie outside it."""
        if guard is not None and all(map(Index.within, at, node.shape)):
            guard = None
        key = (node, at, guard)
        if key not in self._memo:
            if node in self._leaves:
                self._memo[key] = self.dag.value(Load(self._locate(node, at)), dtypes.wide(node.dtype), [guard])
            else:
                self._memo[key] = self._compute(node, at, guard)
        return self._memo[key]

    def _compute(self, node: Node, at: Coordinates, guard: Guard) -> Value:
        match op := node.op:
            case ops.View():
                return self.value(node.inputs[0], op.source(at, node.inputs[0].shape), guard)
            case ops.Store():
                return self.value(node.inputs[0], at, guard)
            case ops.Elementwise():
                return self._elementwise(node, op, [self.value(operand, at, guard) for operand in node.inputs], guard)
            case ops.Concat(axis):
                return self._concat(node, axis, at, guard)
            case ops.Take():
                source, guard, checks = self._indexed(op, node.inputs[0].shape, node.inputs[1:], at, guard)
                value = self._after(self.value(node.inputs[0], source, guard), checks)
                if op.policy is not Policy.SKIP:
                    return value
                zero = self.dag.const(dtypes.converted(0, value.dtype), value.dtype)
                return self.dag.value(ops.Select(), value.dtype, [guard, value, zero]) if guard else value
            case ops.Reduction():
                return self._reduce(node, op, at, guard)
            case ops.Iota():
                return self.dag.position(at[0])
            case ops.Scalar(size) if isinstance(size, sympy.Expr):
                return self._cast(self.dag.position(size_index(size)), node.dtype)
            case ops.Scalar(number):
                return self.dag.const(dtypes.converted(number, node.dtype), dtypes.wide(node.dtype))
        raise CompileError(f"a kernel cannot compute {node!r} = {op.name}")

    def _elementwise(self, node: Node, op: ops.Elementwise, args: list[Value], guard: Guard) -> Value:
        if isinstance(op, ops.Cast):
            return self._cast(args[0], node.dtype)
        divides = op in (primitives.TRUNC_DIV, primitives.FMOD) and node.dtype in dtypes.INTEGERS
        if divides and not args[1].constant:
            if not isinstance(node.numel, int):  # a divisor that all elements share is checked before their loop
                count = self.dag.position(size_index(node.numel))
                has_elements = self.dag.value(primitives.LESS, torch.bool, [self.dag.const(0, torch.int64), count])
                guard = self.dag.both(guard, has_elements)
            args[1] = self.dag.value(Divisor(node.origin.op or op.name), args[1].dtype, [args[1], guard])
        value = self.dag.value(op, dtypes.wide(node.dtype), args)
        is_exact = op.accuracy is Accuracy.EXACT if isinstance(op, Primitive) else isinstance(op, ops.Select)
        return value if is_exact else self._rounded(value, node.dtype)

    def _cast(self, value: Value, dtype: torch.dtype) -> Value:
        return self._rounded(self.dag.cast(value, dtypes.wide(dtype)), dtype)

    def _rounded(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.dag.value(Narrow(dtype), value.dtype, [value])

    def _concat(self, node: Node, axis: int, at: Coordinates, guard: Guard) -> Value:
        position = at[axis]
        branches: list[tuple[Value, Value]] = []
        beyond = guard
        for part in node.inputs:
            last = part is node.inputs[-1] and len(branches) == len(node.inputs) - 1
            inside = (
                self.dag.const(True, torch.bool)
                if last
                else self.dag.value(Negative(position - part.shape[axis]), torch.bool)
            )
            branches.append((inside, self.value(part, replaced(at, axis, position), self.dag.both(beyond, inside))))
            beyond = self.dag.both(guard, self.dag.value(primitives.BIT_NOT, torch.bool, [inside]))
            position -= part.shape[axis]
        result = branches.pop()[1]
        for inside, value in reversed(branches):
            result = self.dag.value(ops.Select(), result.dtype, [inside, value, result])
        return result

    def _indexed(
        self, op: ops.Indexing, shape: sizes.Shape, indices: Sequence[Node], at: Coordinates, guard: Guard
    ) -> tuple[Coordinates, Guard, list[Value]]:
        """The coordinates that a take reads or a scatter writes, with their guard and their bounds checks."""
        guard = None if guard is not None and guard.constant is True else guard
        remaining, policy = iter(indices), op.policy
        coordinates: list[Index] = []
        checks: list[Value] = []
        for extent, axis in zip(shape, op.axes, strict=True):
            if axis is not None:
                coordinates.append(at[axis])
                continue
            index = next(remaining)
            place = tuple(ZERO if n == 1 else i for n, i in zip(index.shape, at, strict=True))
            position = self.value(index, place, guard)
            known = self._known_coordinate(position, extent, policy)
            if known is None and policy is Policy.SKIP:
                position = self.dag.cast(position, torch.int64)
                guard = self.dag.both(guard, self._in_range(position, extent))
                # The check cannot fail under this guard, but it tells the targets the range.
                known = self._checked(position, guard, InRange(op.label, extent))
            elif known is None:
                # A take checks every element of its index, whichever of its results are wanted.
                always = isinstance(op, ops.Take) and all(map(Index.within, place, index.shape))
                check = InRange(op.label, extent, policy is Policy.WRAP)
                known = self._checked(position, None if always else guard, check)
                checks += [atom.value for atom in known.atoms() if isinstance(atom, Loaded)]
            coordinates.append(known)
        return tuple(coordinates), guard, checks

    def _known_coordinate(self, position: Value, extent: Size, policy: Policy) -> Index | None:
        """An index that needs no check: arithmetic on axes, or the segment that the edge belongs to."""
        if position in self._segment_of:
            segment, count, planned = self._segment_of[position]
            same_reading = planned is Policy.REJECT or (policy is Policy.WRAP and count == extent)
            return segment if same_reading and sizes.known_le(count, extent) else None
        match position.op:
            case Position(index) if index.within(extent):
                return index
            case Const(number) if size_index(number).within(extent):
                return size_index(number)
        return None

    def _checked(self, position: Value, guard: Guard, check: InRange) -> Index:
        # Ops that check the same index alike share one check, which names the first of them.
        check = self._checks.setdefault((position, check.extent, check.wraps), check)
        value = self.dag.value(check, torch.int64, [position, guard])
        return Index.of(Loaded(value, check.extent if guard is None else None))

    def _in_range(self, position: Value, extent: Size) -> Value:
        limit = self.dag.position(size_index(extent))
        low = self.dag.value(primitives.LESS_EQUAL, torch.bool, [self.dag.const(0, torch.int64), position])
        return self.dag.both(low, self.dag.value(primitives.LESS, torch.bool, [position, limit]))

    def _after(self, value: Value, checks: Sequence[Value]) -> Value:
        """An axis of size 1, or one that is broadcast, drops its index from every address; it is still checked."""
        unread = [check for check in checks if check not in value.operands]
        return self.dag.value(After(), value.dtype, [value, *unread]) if unread else value

    def _reduce(self, node: Node, op: ops.Reduction, at: Coordinates, guard: Guard) -> Value:
        source = node.inputs[0]
        if isinstance(op, ops.Segment):
            axes, position = self._segment_axis(node, op, at[0], guard)
            at = (position, *at[1:])
        elif isinstance(op, ops.Strips):
            axis, chunk = op.axis, op.chunk
            axes = (self.dag.axis(source.shape[axis], at[axis] * chunk, at[axis] * chunk + chunk),)
            at = replaced(at, axis, Index.of(axes[0]))
        else:
            reduced = node.op_as(ops.Reduce).axes
            taken = {axis for index in at for axis in index.axes} | (guard.axes if guard else frozenset())
            fresh = self._inner_axes([source.shape[axis] for axis in reduced], taken)
            chosen = dict(zip(reduced, fresh, strict=True))
            axes, at = _axes_of(fresh), tuple(chosen.get(axis, index) for axis, index in enumerate(at))
        return self.dag.value(Reduction(op.combiner, axes), node.dtype, [self.value(source, at, guard)])

    def _segment_axis(
        self, node: Node, op: ops.Segment, segment: Index, guard: Guard
    ) -> tuple[tuple[Axis, ...], Index]:
        """The ragged axis over a segment's members, and each member's row."""
        values, offsets, *plan = node.inputs
        rows = values.shape[0]
        if not plan:
            member = self._between(offsets, segment, rows, op.label, guard, op.typical)
            return (member,), Index.of(member)
        order, *indices = plan
        start, stop = (Index.of(Loaded(limit, None)) for limit in self._limits(offsets, segment, guard))
        member = self.dag.axis(rows, start, stop)
        edge = self.value(order, (Index.of(member),))
        row = edge.op.index if isinstance(edge.op, Position) else Index.of(Loaded(edge, rows))
        for own_index in (self.value(index, (row,)) for index in indices):
            if member in own_index.axes:
                self._segment_of[own_index] = segment, node.shape[0], op.policy
        return (member,), row

    def _limits(self, offsets: Node, segment: Index, guard: Guard) -> list[Value]:
        ends = [(segment + step,) if offsets.rank == 1 else (segment, ZERO + step) for step in (0, 1)]
        return [self.value(offsets, at, guard) for at in ends]

    def _between(
        self, offsets: Node, segment: Index, rows: Size, label: str, guard: Guard = None, typical: int = 0
    ) -> Axis:
        """The axis over a segment that the program's own offsets delimit. They cannot be trusted."""
        check = InRange(label, sizes.add(rows, 1))
        start, stop = (self._checked(limit, guard, check) for limit in self._limits(offsets, segment, guard))
        return self.dag.axis(rows, start, stop, typical)

    def _inner_axes(self, extents: Sequence[Size], taken: Iterable[Axis]) -> list[Index]:
        """Axes of one extent are reused wherever they are free, so that sweeps over a row share their values."""
        used, found = set(taken), []
        for extent in extents:
            pool = self._inner.setdefault(extent, [])
            if used.issuperset(pool):
                pool.append(self.dag.axis(extent))
            found.append(next(axis for axis in pool if axis not in used))
            used.add(found[-1])
        return [Index.of(axis) for axis in found]


def _axes_of(indices: Iterable[Index]) -> tuple[Axis, ...]:
    return tuple(atom for index in indices for atom, _ in index.terms if isinstance(atom, Axis))


def _unrounded(value: Value, dtype: torch.dtype) -> Value:
    """A store rounds by itself."""
    return value.args[0] if value.op == Narrow(dtype) else value
