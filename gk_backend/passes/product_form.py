"""A library's matrix product, read as batch x rows x depth times batch x depth x columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gk_backend.base.causes import Library
from gk_backend.ir import dtypes, ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

_PLAIN = {f"aten.{name}.default" for name in ("mm", "bmm", "mv", "dot", "matmul")}
_WITH_ADDEND = {f"aten.{name}.default" for name in ("addmm", "baddbmm", "addmv")}


@dataclass(frozen=True)
class ProductForm:
    batch: Size
    rows: Size
    depth: Size
    columns: Size

    @staticmethod
    def of(node: Node) -> ProductForm | None:
        """None unless the node is a product that a kernel may take. Its last two operands are then the factors."""
        call = node.op
        if not isinstance(call, ops.Extern) or call.reason.cause is not Library.MATRIX_PRODUCT:
            return None
        count = 2 if call.target in _PLAIN else 3 if call.target in _WITH_ADDEND else 0
        if not count or call.kwargs or call.args != tuple(map(ops.Operand, range(count))):
            return None
        if node.opaque or node.dtype not in dtypes.FLOATS or 0 in node.shape:
            return None
        if any(x.opaque or (x.dtype, x.device) != (node.dtype, node.device) or 0 in x.shape for x in node.inputs):
            return None
        left, right = node.inputs[-2:]
        if left.shape[:-2] != right.shape[:-2]:
            return None
        rows, columns = left.shape[-2] if left.rank > 1 else 1, right.shape[-1] if right.rank > 1 else 1
        return ProductForm(sizes.product(left.shape[:-2]), rows, left.shape[-1], columns)


def value_of(b: Composer, operand: Node) -> Node:
    """What a library call's operand holds, with no store beneath it, where views can say that."""
    base = operand.beneath(ops.AsStrided)
    if not isinstance(base.op, ops.Store) or base.dtype != operand.dtype:
        return operand
    if base is operand:
        return base.inputs[0]
    order = _outermost_first(base, b.hint)
    if not sizes.same_layout(base.shape, base.op.strides, sizes.dense_strides(base.shape, order)):
        return operand
    return _as_views(b, b.transpose(base.inputs[0], order), operand) or operand


def _outermost_first(node: Node, hint: Callable[[Size], int]) -> list[int]:
    strides: Sequence[Size] = node.strides or ()
    return sorted(range(node.rank), key=lambda axis: -hint(strides[axis]))


def _as_views(b: Composer, memory: Node, view: Node) -> Node | None:
    """`view` as a slice of some reshape of `memory`, whose elements are in the order of their addresses."""
    strides, offset = view.strides or (), view.op_as(ops.AsStrided).offset
    moving = [axis for axis in _outermost_first(view, b.hint) if view.shape[axis] != 1 and strides[axis] != 0]
    steps = [*(strides[axis] for axis in moving), 1]
    extents = [sizes.exact_div(outer, inner) for outer, inner in pairwise([memory.numel, *steps])]
    if None in extents or (offset != 0 and not isinstance(offset, int)):
        return None
    starts = []
    for step in steps:
        start, offset = divmod(offset, step) if isinstance(step, int) else (0, offset)
        starts.append(start)
    lengths = (*(view.shape[axis] for axis in moving), 1)
    if not all(map(sizes.known_le, map(sizes.add, starts, lengths), extents)):
        return None
    sliced = b.node(ops.Slice(tuple(starts), (1,) * len(steps), lengths), [b.reshape(memory, extents)])
    ordered = b.transpose(b.reshape(sliced, lengths[:-1]), [moving.index(axis) for axis in sorted(moving)])
    small = [extent if axis in moving else 1 for axis, extent in enumerate(view.shape)]
    return b.broadcast_to(b.reshape(ordered, small), view.shape)
