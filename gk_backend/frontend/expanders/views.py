"""Views and copies, as values. Layout and aliasing are the importer's concern."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from gk_backend.compat import single_hit
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir.composer import Value, axis_of
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.spec import replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def with_copies(*names: str) -> list[str]:
    return [*names, *(f"{name}_copy" for name in names)]


def converted(b: Expansion, value: Value, dtype: torch.dtype) -> Node:
    """A tensor, a size or a Python number as a node of `dtype`."""
    return b.cast(value, dtype) if isinstance(value, Node) else b.constant(value, dtype)


def wrapped(b: Expansion, position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if b.proves_le(0, position):
        return position
    is_negative = 1 if b.proves_le(position, -1) else sizes.minimum(sizes.maximum(sizes.mul(-1, position), 0), 1)
    return sizes.add(position, sizes.mul(is_negative, extent))


def slice_start(b: Expansion, extent: Size, start: Size | None, end: Size | None, step: Size, length: Size) -> Size:
    """Where a slice of known length begins: as in Python, its start is wrapped and then clamped to the axis."""
    if start is None or start == 0:
        return 0
    if step == 1 and end in (None, sys.maxsize, extent):
        return sizes.sub(extent, length)
    position = wrapped(b, start, extent)
    if not b.proves_le(0, position):
        position = sizes.maximum(position, 0)
    inside = b.proves_le(start, extent) or b.proves_le(1, length)
    return position if inside else sizes.minimum(position, extent)


@expander(*with_copies("alias", "detach", "lift_fresh"), "clone")
def alias(b: Expansion, x: Node, memory_format: torch.memory_format | None = None) -> Node:
    return x


@expander("copy.default")
def copy(b: Expansion, x: Node, src: Value, non_blocking: bool = False) -> Node:
    return b.broadcast_to(converted(b, src, x.dtype), x.shape)


@expander(*with_copies("view", "_reshape_alias", "unsqueeze"), "_unsafe_view", "reshape")
def reshape(b: Expansion, x: Node, *_: Any, **__: Any) -> Node:
    return b.reshape(x, b.result_shape())


@expander(*with_copies("squeeze"))
def squeeze(b: Expansion, x: Node, dims: int | Sequence[int] | None = None) -> Node:
    """Tracing keeps an axis whose length depends on data. Eager drops it if that is 1."""
    for dim in range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims:
        extent = x.shape[dim]
        if b.traced(extent) is None and not b.proves_le(2, extent) and extent in b.result_shape():
            b.require_nonzero(sizes.sub(extent, 1), single_hit.PROBLEM)
    return reshape(b, x)


@expander("view.dtype", "view_copy.dtype")
def view_as_dtype(b: Expansion, x: Node, dtype: torch.dtype) -> Node:
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("the two dtypes differ in width")
    if dtype == torch.bool != x.dtype:
        raise Unsupported("a byte need not be 0 or 1")
    return b.cast(x, dtype) if x.dtype == torch.bool else b.bitcast(x, dtype)


@expander(*with_copies("expand"))
def expand(b: Expansion, x: Node, size: Sequence[Size], implicit: bool = False) -> Node:
    return b.broadcast_to(x, b.result_shape())


@expander(*with_copies("permute"))
def permute(b: Expansion, x: Node, dims: Sequence[int]) -> Node:
    return b.transpose(x, dims)


@expander("transpose.int", "transpose_copy.int", *with_copies("t"))
def transpose(b: Expansion, x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    first, second = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return b.transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@expander("slice.Tensor", "slice_copy.Tensor")
def slice_axis(
    b: Expansion, x: Node, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Node:
    axis = axis_of(dim, x.rank)
    length = b.result_shape()[axis]
    return b.narrow(x, axis, slice_start(b, x.shape[axis], start, end, step, length), length, step)


@expander("narrow_copy.default")
def narrow(b: Expansion, x: Node, dim: int, start: Size, length: Size) -> Node:
    axis = axis_of(dim, x.rank)
    return b.narrow(x, axis, wrapped(b, start, x.shape[axis]), length)


def exists(b: Expansion, index: Size, extent: Size) -> bool:
    """Whether an index is proven in range. Tracing does not check one against a size that depends on data."""
    return b.proves_le(sizes.mul(-1, extent), index) and b.proves_le(sizes.add(index, 1), extent)


@expander("select.int", "select_copy.int")
def select(b: Expansion, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x.rank)
    if exists(b, index, x.shape[axis]):
        row = b.narrow(x, axis, wrapped(b, index, x.shape[axis]), 1)
    else:
        axes, shape = replaced(range(x.rank), axis, None), replaced(x.shape, axis, 1)
        row = b.take(x, [b.constant(index, torch.int64)], axes, shape, Policy.WRAP, "select")
    return b.reshape(row, b.result_shape())


@expander(*with_copies("split", "split_with_sizes"), "unsafe_split", "unsafe_split_with_sizes")
def split(b: Expansion, x: Node, lengths: Size | Sequence[Size], dim: int = 0) -> tuple[Node, ...]:
    axis, parts = axis_of(dim, x.rank), []
    start: Size = 0
    for position in range(len(b.expected)):
        parts.append(b.narrow(x, axis, start, b.result_shape(position)[axis]))
        start = sizes.add(start, parts[-1].shape[axis])
    return tuple(parts)


@expander("unbind.int", "unbind_copy.int")
def unbind(b: Expansion, x: Node, dim: int = 0) -> tuple[Node, ...]:
    axis = axis_of(dim, x.rank)
    return tuple(b.reshape(b.narrow(x, axis, row, 1), b.result_shape(row)) for row in range(len(b.expected)))


@expander("diagonal.default", "diagonal_copy.default")
def diagonal(b: Expansion, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    shape = b.result_shape()
    starts = {axis_of(dim1, x.rank): max(-offset, 0), axis_of(dim2, x.rank): max(offset, 0)}
    others = [axis for axis in range(x.rank) if axis not in starts]
    indices = [b.add(b.iota(shape[-1]), starts[axis]) for axis in sorted(starts)]
    axes = [others.index(axis) if axis in others else None for axis in range(x.rank)]
    return b.take(x, indices, axes, shape, Policy.REJECT, "diagonal", computed=True)


@expander(*with_copies("unfold"))
def unfold(b: Expansion, x: Node, dimension: int, size: Size, step: Size) -> Node:
    shape, axis = b.result_shape(), axis_of(dimension, x.rank)
    if not x.rank:
        return b.broadcast_to(x, shape)
    window_start = b.along(b.mul(b.iota(shape[axis]), step), axis, len(shape))
    axes = replaced(range(x.rank), axis, None)
    return b.take(x, [b.add(window_start, b.iota(size))], axes, shape, Policy.REJECT, "unfold", computed=True)


@expander("flip")
def flip(b: Expansion, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(dim, x.rank) for dim in dims if x.rank):
        x = b.narrow(x, axis, sizes.sub(x.shape[axis], 1), x.shape[axis], step=-1)
    return x


@expander("rot90")
def rot90(b: Expansion, x: Node, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    for _ in range(turns % 4):
        x = transpose(b, flip(b, x, dims[1:]), *dims)
    return x


@expander("repeat")
def repeat(b: Expansion, x: Node, repeats: Sequence[Size]) -> Node:
    extents = (1,) * (len(repeats) - x.rank) + x.shape
    single = [size for extent in extents for size in (1, extent)]
    tiled = [size for pair in zip(repeats, extents, strict=True) for size in pair]
    return b.reshape(b.broadcast_to(b.reshape(x, single), tiled), b.result_shape())


@expander("roll")
def roll(b: Expansion, x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    if not dims or not x.rank:
        return b.reshape(roll(b, b.reshape(x, [x.numel]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(dim, x.rank)
        moved = _modulo(b, shift, x.shape[axis])
        rest = sizes.sub(x.shape[axis], moved)
        x = b.concat([b.narrow(x, axis, rest, moved), b.narrow(x, axis, 0, rest)], axis)
    return x


def _modulo(b: Expansion, shift: Size, extent: Size) -> Size:
    """The shift between 0 and `extent` that has the same effect."""
    if b.proves_le(sizes.mul(-1, extent), shift) and b.proves_le(shift, extent):
        return wrapped(b, shift, extent)
    period = sizes.maximum(extent, 1)
    return sizes.sub(shift, sizes.mul(sizes.floor_div(shift, period), period))
