"""Ops as one would write them: broadcasting, Python numbers, negative axes and narrow dtypes.

The expanders, the passes and the definitions of GraphBuilder's ops are all written with these.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from gk_backend.base.causes import Reason
from gk_backend.base.errors import GraphError
from gk_backend.ir import dtypes, ops
from gk_backend.ir import primitives as p
from gk_backend.ir.emitter import Emitter
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Operand, Policy
from gk_backend.ir.primitives import Combiner, Primitive
from gk_backend.ir.spec import Declaration, Op, replaced, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

Value: TypeAlias = "Node | dtypes.Number | sympy.Expr"


def _unary(op: Primitive) -> Callable[..., Node]:
    def method(self: Composer, x: Node, name: str | None = None) -> Node:
        return self.map(op, x, name=name)

    return method


def _binary(op: Primitive, swap: bool = False) -> Callable[..., Node]:
    def method(self: Composer, a: Value, b: Value, name: str | None = None) -> Node:
        return self.map(op, *((b, a) if swap else (a, b)), name=name)

    return method


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front; a 0-d tensor accepts 0 and -1."""
    require(-max(rank, 1) <= axis < max(rank, 1), f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % max(rank, 1)


class Composer(Emitter):
    add, sub, mul, div = map(_binary, (p.ADD, p.SUB, p.MUL, p.DIV))
    maximum, minimum, equal, not_equal = map(_binary, (p.MAXIMUM, p.MINIMUM, p.EQUAL, p.NOT_EQUAL))
    less, less_equal = _binary(p.LESS), _binary(p.LESS_EQUAL)
    greater, greater_equal = _binary(p.LESS, swap=True), _binary(p.LESS_EQUAL, swap=True)
    bit_and, bit_or = _binary(p.BIT_AND), _binary(p.BIT_OR)
    neg, exp, abs, log, sqrt, tanh = map(_unary, (p.NEG, p.EXP, p.ABS, p.LOG, p.SQRT, p.TANH))

    def parameter(self, shape: Sequence[Size | str], dtype: torch.dtype, name: str | None = None) -> Node:
        extents = tuple(sizes.symbol(extent) if isinstance(extent, str) else sizes.size(extent) for extent in shape)
        return self.node(ops.Parameter(Declaration.dense(extents, dtype)), (), name)

    def map(self, op: Primitive, *operands: Value, name: str | None = None) -> Node:
        """Any primitive, with broadcasting; a Python number takes the dtype of the other operands."""
        return self.node(op, self._broadcast(op, self._typed(op, operands)), name)

    def select(self, cond: Node, a: Value, b: Value, name: str | None = None) -> Node:
        op = ops.Select()
        return self.node(op, self._broadcast(op, [cond, *self._typed(op, (a, b))]), name)

    def cast(self, x: Node, dtype: torch.dtype, name: str | None = None) -> Node:
        return self.node(ops.Cast(dtype), [x], name)

    def bitcast(self, x: Node, dtype: torch.dtype) -> Node:
        return self.node(ops.Bitcast(dtype), [x])

    def widen(self, x: Node) -> Node:
        """A half or a narrow integer in the type that it is computed in."""
        return self.cast(x, dtypes.wide(x.dtype))

    def _typed(self, op: Op, operands: Sequence[Value]) -> list[Node]:
        dtype = next((operand.dtype for operand in operands if isinstance(operand, Node)), None)
        if dtype is None:
            raise GraphError(f"{op.name}{tuple(operands)}: at least one operand must be a node")
        return [operand if isinstance(operand, Node) else self.constant(operand, dtype) for operand in operands]

    def _broadcast(self, op: Op, operands: Sequence[Node]) -> list[Node]:
        try:
            shape = self.joint_shape(*(operand.shape for operand in operands))
        except GraphError as error:
            raise GraphError(f"{op.name}({', '.join(operand.type for operand in operands)}): {error}") from None
        return [self.broadcast_to(operand, shape) for operand in operands]

    def joint_shape(self, *shapes: Sequence[Size]) -> Shape:
        """The shape that all broadcast to. A symbol never stands for a size 1 that is broadcast."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, extent in enumerate(map(self.canonical, shape), len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = extent
                elif extent != 1:
                    self.equate(result[axis], extent)
        return tuple(map(self.canonical, result))

    def broadcast_to(self, x: Node, shape: Sequence[Size], name: str | None = None) -> Node:
        if 0 < x.rank < len(shape):
            x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        return self.node(ops.BroadcastTo(tuple(shape)), [x], name)

    def reshape(self, x: Node, shape: Sequence[Size], name: str | None = None) -> Node:
        """One size may be -1."""
        shape = tuple(shape)
        if -1 in shape:
            rest = sizes.product(extent for extent in shape if extent != -1)
            require(shape.count(-1) == 1 and rest != 0, f"reshape({x.type}): {shape} leaves a size open")
            shape = replaced(shape, shape.index(-1), sizes.floor_div(x.numel, rest))
        return self.node(ops.Reshape(shape), [x], name)

    def transpose(self, x: Node, perm: Sequence[int], name: str | None = None) -> Node:
        return self.node(ops.Transpose(tuple(axis + x.rank * (axis < 0) for axis in perm)), [x], name)

    def along(self, row: Node, axis: int, rank: int) -> Node:
        """A one-dimensional node, laid along one axis of `rank`."""
        return self.reshape(row, replaced((1,) * rank, axis, row.numel))

    def narrow(self, x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
        """`length` elements from `start`; the caller vouches that they exist."""
        starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
        return self.node(ops.Slice(starts, steps, replaced(x.shape, axis, length)), [x])

    def concat(self, xs: Sequence[Node], axis: int, name: str | None = None) -> Node:
        require(xs and xs[0].rank, f"concat({', '.join(x.type for x in xs)}): there is no axis to join")
        return self.node(ops.Concat(axis_of(axis, xs[0].rank)), xs, name)

    def iota(self, length: Size) -> Node:
        return self.node(ops.Iota(length))

    def reduce(
        self, combiner: Combiner, x: Node, axes: Sequence[int], keep_dims: bool = False, name: str | None = None
    ) -> Node:
        """A sum, prod, max or min in x's dtype, accumulated in its wide type. No axes means all."""
        chosen = tuple(sorted({axis_of(axis, x.rank) for axis in axes})) if axes and x.rank else tuple(range(x.rank))
        combiner, wide = self._accumulator(combiner, x)
        total = self.cast(self.node(ops.Reduce(combiner, chosen), [wide], name), x.dtype)
        return total if keep_dims else self.reshape(total, [n for axis, n in enumerate(x.shape) if axis not in chosen])

    def reduce_sum(self, x: Node, axes: Sequence[int], keep_dims: bool = False) -> Node:
        return self.reduce(Combiner.SUM, x, axes, keep_dims)

    def _accumulator(self, combiner: Combiner, x: Node) -> tuple[Combiner, Node]:
        if x.dtype == torch.bool:
            return combiner.on_booleans, self.cast(x, torch.int32)
        return combiner, self.widen(x)

    def running(self, combiner: Combiner, x: Node, axis: int) -> Node:
        """In x's dtype. As in eager, a CPU accumulates floats in float64."""
        precise = x.dtype in dtypes.FLOATS and self.device.type == "cpu" and combiner in (Combiner.SUM, Combiner.PROD)
        wide = self.cast(x, torch.float64) if precise else self.widen(x)
        return self.node(ops.Scan(combiner, axis, x.dtype), [wide])

    def combine(self, combiner: Combiner, a: Value, b: Value) -> Node:
        return self.map(combiner.primitive, a, b)

    def segment(self, combiner: Combiner, values: Node, offsets: Node, label: str) -> Node:
        """Combine the rows between consecutive offsets; an empty segment gives the identity."""
        combiner, wide = self._accumulator(combiner, values)
        return self.cast(self.node(ops.Segment(combiner, label), [wide, offsets]), values.dtype)

    def take(
        self,
        x: Node,
        indices: Sequence[Node],
        axes: Sequence[int | None],
        shape: Sequence[Size],
        policy: Policy,
        label: str,
        computed: bool = False,
    ) -> Node:
        """The general gather, `ops.Take`. Indices broadcast to `shape`."""
        indices = [self._index(index, len(shape)) for index in indices]
        return self.node(ops.Take(tuple(axes), policy, label, tuple(shape), computed=computed), [x, *indices])

    def scatter(
        self,
        combiner: Combiner,
        base: Node,
        values: Node,
        indices: Sequence[Node],
        axes: Sequence[int | None],
        policy: Policy,
        label: str,
        mask: Node | None = None,
        unique: bool = False,
        computed: bool = False,
    ) -> Node:
        """The general scatter, `ops.Scatter`, in the base's dtype. Indices and the mask broadcast to the values."""
        dtype = base.dtype
        require(values.dtype == dtype, f"{label}({base.type}, {values.type}): the dtypes differ")
        if combiner is not Combiner.REPLACE:
            base, (combiner, values) = self._accumulator(combiner, base)[1], self._accumulator(combiner, values)
        mask = self.broadcast_to(mask or self.constant(True, torch.bool), values.shape)
        operands = [base, values, mask, *(self._index(index, values.rank) for index in indices)]
        op = ops.Scatter(tuple(axes), policy, label, combiner, unique, computed=computed)
        return self.cast(self.node(op, operands), dtype)

    def _index(self, index: Node, rank: int) -> Node:
        small = unbroadcast(self.widen(index))
        return (
            unbroadcast(self.reshape(small, (1,) * (rank - small.rank) + small.shape))
            if small.rank
            else (self.broadcast_to(small, (1,) * rank))
        )

    def store(self, x: Node, strides: Sequence[Size] | None = None, private: bool = False) -> Node:
        """x in memory, contiguous by default. A private buffer is shared with no other result."""
        return self.node(ops.Store(tuple(strides or sizes.dense_strides(x.shape)), private), [x])

    def library_call(
        self, op: str, args: Sequence[Any], shape: Sequence[Size], dtype: torch.dtype, reason: Reason
    ) -> Node:
        """Call a PyTorch op that returns one new tensor, such as "aten.cumsum.default"."""
        operands = [self.store(arg) for arg in args if isinstance(arg, Node)]
        positions = iter(range(len(operands)))
        template = tuple(Operand(next(positions)) if isinstance(arg, Node) else arg for arg in args)
        call = ops.Extern(Declaration.dense(shape, dtype), target=op, args=template, reason=reason)
        return self.node(call, operands, op.split(".")[1])
