"""Ops that lay tensors side by side. An update is `concat(before, value, after)`, so it can be written in place."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch

from gk_backend.frontend.expanders.promotion import checked
from gk_backend.frontend.expanders.views import converted, exists, slice_start, wrapped
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import primitives
from gk_backend.ir.composer import Value, axis_of
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Concat, Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import replaced
from gk_backend.ir.views import coordinates_of, through_views
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


@expander("cat.default")
def cat(b: Expansion, tensors: Sequence[Node], dim: int = 0) -> Node:
    shape, dtype = b.result_shape(), b.result_dtype()
    if 0 in shape:
        return b.constant(0, dtype, shape)
    # A tensor of shape (0,) may be joined with one of any rank.
    parts = [part for part in tensors if part.rank == len(shape) and part.shape[dim] != 0]
    stored = sum(through_views(part, coordinates_of(part.shape))[0].strides is not None for part in parts)
    if stored > max(Concat.MOST_INLINED, len(parts) // 2):  # one call copies them faster than a kernel for each
        raise Unsupported(f"it joins more than {Concat.MOST_INLINED} tensors that are in memory already")
    return b.concat([b.cast(part, dtype) for part in parts], dim) if parts else b.constant(0, dtype, shape)


@expander("stack.default")
def stack(b: Expansion, tensors: Sequence[Node], dim: int = 0) -> Node:
    axis = axis_of(dim, tensors[0].rank + 1)
    return cat(b, [b.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in tensors], axis)


@expander("block_diag")
def block_diag(b: Expansion, tensors: Sequence[Node]) -> Node:
    dtype, width, rows = b.result_dtype(), b.result_shape()[1], []
    start: Size = 0
    for tensor in tensors:
        block = b.reshape(tensor, (1,) * (2 - tensor.rank) + tensor.shape)
        rows.append(_updated(b, b.constant(0, dtype, (block.shape[0], width)), block, 1, start))
        start = sizes.add(start, block.shape[1])
    return cat(b, rows)


@expander("_chunk_cat.default")
def chunk_cat(b: Expansion, tensors: Sequence[Node], dim: int, chunks: int) -> Node:
    axis, parts = axis_of(dim, tensors[0].rank), []
    for x in tensors:
        length = sizes.ceil_div(x.shape[axis], chunks)
        padded = _updated(b, b.constant(0, x.dtype, replaced(x.shape, axis, sizes.mul(length, chunks))), x, axis, 0)
        parts.append(b.reshape(padded, (*x.shape[:axis], chunks, sizes.product((length, *x.shape[axis + 1 :])))))
    return cat(b, parts, -1)


def _padded_axes(x: Node, pad: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """(axis, before, after); PyTorch lists the amounts from the last axis backwards."""
    amounts = enumerate(zip(pad[::2], pad[1::2], strict=True))
    return [(x.rank - 1 - back, before, after) for back, (before, after) in amounts if (before, after) != (0, 0)]


def _positive_part(b: Expansion, amount: Size) -> Size:
    return amount if b.proves_le(0, amount) else 0 if b.proves_le(amount, 0) else sizes.maximum(amount, 0)


@expander("constant_pad_nd")
def constant_pad(b: Expansion, x: Node, pad: Sequence[Size], value: Value = 0) -> Node:
    fill = converted(b, checked(b, value, x.dtype), x.dtype)
    for axis, before, after in _padded_axes(x, pad):
        front, back = _positive_part(b, before), _positive_part(b, after)
        length = sizes.sub(b.result_shape()[axis], sizes.add(front, back))
        unchecked = (front, back) != (before, after) and b.traced(length) is None and not b.proves_le(0, length)
        if unchecked or sizes.known_le(length, -1):
            raise Unsupported("it may crop more than there is")
        borders = [b.broadcast_to(fill, replaced(x.shape, axis, width)) for width in (front, back)]
        x = b.concat([borders[0], b.narrow(x, axis, sizes.sub(front, before), length), borders[1]], axis)
    return x


@expander("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(b: Expansion, x: Node, padding: Sequence[Size]) -> Node:
    positions = {}
    for axis, before, _ in _padded_axes(x, padding):
        last, distance = sizes.sub(x.shape[axis], 1), b.abs(b.sub(b.iota(b.result_shape()[axis]), before))
        positions[axis] = b.sub(last, b.abs(b.sub(last, distance)))
    return _resampled(b, x, positions, "reflection_pad")


@expander("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(b: Expansion, x: Node, padding: Sequence[Size]) -> Node:
    positions = {}
    for axis, before, _ in _padded_axes(x, padding):
        shifted = b.sub(b.iota(b.result_shape()[axis]), before)
        positions[axis] = b.minimum(b.maximum(shifted, 0), sizes.sub(x.shape[axis], 1))
    return _resampled(b, x, positions, "replication_pad")


def _resampled(b: Expansion, x: Node, positions: dict[int, Node], label: str) -> Node:
    """x, read at a row of positions along each of some axes."""
    indices = [b.along(positions[axis], axis, x.rank) for axis in sorted(positions)]
    axes = [None if axis in positions else axis for axis in range(x.rank)]
    return b.take(x, indices, axes, b.result_shape(), Policy.REJECT, label, computed=True) if indices else x


def _updated(b: Expansion, base: Node, value: Node, axis: int, start: Size) -> Node:
    end = sizes.add(start, value.shape[axis])
    after = b.narrow(base, axis, end, sizes.sub(base.shape[axis], end))
    return b.concat([b.narrow(base, axis, 0, start), b.cast(value, base.dtype), after], axis)


def _require_shape(b: Expansion, src: Node, shape: Sequence[Size]) -> None:
    """Tracing does not compare a source with the part that it replaces, so no guard holds their sizes equal."""
    require_valid(src.rank == len(shape))
    gaps = list(map(sizes.sub, src.shape, shape))
    require_valid(not any(b.traced(gap) or sizes.known_le(1, gap) or sizes.known_le(gap, -1) for gap in gaps))
    for given, wanted in zip(src.shape, shape, strict=True):
        b.equate(given, wanted)


def _slice_bound(b: Expansion, position: Size, extent: Size) -> Size:
    position = _positive_part(b, wrapped(b, position, extent))
    if position == sys.maxsize or b.proves_le(extent, position):
        return extent
    return position if b.proves_le(position, extent) else sizes.minimum(position, extent)


@expander("slice_scatter")
def slice_scatter(
    b: Expansion, x: Node, src: Node, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Node:
    require_valid(x.rank and -x.rank <= dim < x.rank and not sizes.known_le(step, 0))
    axis, extent = axis_of(dim, x.rank), x.shape[dim]
    span = sizes.sub(_slice_bound(b, extent if end is None else end, extent), _slice_bound(b, start or 0, extent))
    _require_shape(b, src, replaced(x.shape, axis, sizes.ceil_div(_positive_part(b, span), step)))
    return _with_slice(b, x, src, axis, start, end, step)


def _with_slice(b: Expansion, x: Node, src: Node, axis: int, start: Size | None, end: Size | None, step: Size) -> Node:
    first = slice_start(b, x.shape[axis], start, end, step, src.shape[axis])
    if step == 1 or src.shape[axis] in (0, 1):
        return _updated(b, x, src, axis, first)
    offset = b.along(b.sub(b.iota(x.shape[axis]), first), axis, x.rank)
    row = b.map(primitives.TRUNC_DIV, offset, step)
    inside = b.bit_and(b.greater_equal(offset, 0), b.less(row, src.shape[axis]))
    spread = b.take(src, [row], replaced(range(x.rank), axis, None), x.shape, Policy.SKIP, "slice_scatter")
    return b.select(b.bit_and(inside, b.equal(b.mul(row, step), offset)), b.cast(spread, x.dtype), x)


@expander("select_scatter")
def select_scatter(b: Expansion, x: Node, src: Node, dim: int, index: Size) -> Node:
    require_valid(-x.rank <= dim < x.rank)
    axis = axis_of(dim, x.rank)
    _require_shape(b, src, x.shape[:axis] + x.shape[axis + 1 :])
    row = b.reshape(b.cast(src, x.dtype), replaced(x.shape, axis, 1))
    if exists(b, index, x.shape[axis]):
        return _updated(b, x, row, axis, wrapped(b, index, x.shape[axis]))
    axes = replaced(range(x.rank), axis, None)
    return b.scatter(
        Combiner.REPLACE, x, row, [b.constant(index, torch.int64)], axes, Policy.WRAP, "select", unique=True
    )


@expander("diagonal_scatter")
def diagonal_scatter(b: Expansion, x: Node, src: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    require_valid(all(-x.rank <= dim < x.rank for dim in (dim1, dim2)) and (dim1 - dim2) % x.rank)
    plane = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    length = sizes.minimum(sizes.add(x.shape[dim1], min(offset, 0)), sizes.sub(x.shape[dim2], max(offset, 0)))
    _require_shape(b, src, [*(n for axis, n in enumerate(x.shape) if axis not in plane), _positive_part(b, length)])
    row, column = (b.along(b.iota(x.shape[axis]), axis, x.rank) for axis in plane)
    axes = [*(axis for axis in range(x.rank) if axis not in plane), None]
    spread = b.take(src, [row if offset >= 0 else column], axes, x.shape, Policy.SKIP, "diagonal_scatter")
    return b.select(b.equal(b.add(row, offset), column), b.cast(spread, x.dtype), x)


@expander("slice_backward")
def slice_backward(
    b: Expansion, grad: Node, input_sizes: Sequence[Size], dim: int, start: Size, end: Size, step: Size
) -> Node:
    return _with_slice(b, b.constant(0, grad.dtype, input_sizes), grad, axis_of(dim, grad.rank), start, end, step)


@expander("select_backward")
def select_backward(b: Expansion, grad: Node, input_sizes: Sequence[Size], dim: int, index: Size) -> Node:
    return select_scatter(b, b.constant(0, grad.dtype, input_sizes), grad, dim, index)


@expander("diagonal_backward")
def diagonal_backward(b: Expansion, grad: Node, input_sizes: Sequence[Size], offset: int, dim1: int, dim2: int) -> Node:
    return diagonal_scatter(b, b.constant(0, grad.dtype, input_sizes), grad, offset, dim1, dim2)


@expander("diag_embed")
def diag_embed(b: Expansion, x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    return diagonal_backward(b, x, b.result_shape(), offset, dim1, dim2)
