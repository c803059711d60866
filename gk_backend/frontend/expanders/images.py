"""Ops that move the pixels of an image without arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gk_backend.frontend.expanders.gathers import Selection, elements
from gk_backend.frontend.registry import Expansion, expander
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


def _regrouped(b: Expansion, x: Node, kept: int, split: Sequence[Size], order: Sequence[int]) -> Node:
    """The axes after the first `kept` are split, put in another order, and joined again."""
    parts = b.reshape(x, (*x.shape[:kept], *split))
    return b.reshape(b.transpose(parts, [*range(kept), *(kept + axis for axis in order)]), b.result_shape())


@expander("pixel_shuffle")
def pixel_shuffle(b: Expansion, x: Node, factor: Size) -> Node:
    return _regrouped(b, x, x.rank - 3, (b.result_shape()[-3], factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@expander("pixel_unshuffle")
def pixel_unshuffle(b: Expansion, x: Node, factor: Size) -> Node:
    height, width = b.result_shape()[-2:]
    return _regrouped(b, x, x.rank - 3, (x.shape[-3], height, factor, width, factor), (0, 2, 4, 1, 3))


@expander("channel_shuffle")
def channel_shuffle(b: Expansion, x: Node, groups: Size) -> Node:
    return _regrouped(b, x, 1, (groups, sizes.floor_div(x.shape[1], groups), *x.shape[2:]), (1, 0, *range(2, x.rank)))


def _patches(b: Expansion, image: Shape, *geometry: Sequence[Size]) -> Selection:
    """(..., channel, row in the patch, column in the patch, row of patches, column of patches)"""
    kept, indices, widths, counts = len(image) - 2, [], [], []
    for axis, end in enumerate((0, -1)):
        width, dilation, padding, stride = (pair[end] for pair in geometry)
        slack = sizes.sub(sizes.add(image[kept + axis], 2 * padding), dilation * (width - 1) + 1)
        widths.append(width)
        counts.append(sizes.add(sizes.floor_div(slack, stride), 1))
        within = b.along(b.mul(b.iota(width), dilation), axis, 4)
        indices.append(b.add(within, b.along(b.sub(b.mul(b.iota(counts[-1]), stride), padding), axis + 2, 4)))
    return Selection(b, indices, [*range(kept), None, None], (*image[:kept], *widths, *counts), Policy.SKIP, "unfold")


@expander("im2col")
def im2col(b: Expansion, x: Node, *geometry: Sequence[Size]) -> Node:
    return b.reshape(_patches(b, x.shape, *geometry).read(x), b.result_shape())


@expander("max_unpool2d", "max_unpool3d")
def max_unpool(b: Expansion, x: Node, indices: Node, size: Sequence[Size], *_: Any) -> Node:
    planes = x.shape[: -len(size)]
    x, indices = (b.reshape(node, (*planes, sizes.product(x.shape[-len(size) :]))) for node in (x, indices))
    zeros = b.constant(0, x.dtype, (*planes, sizes.product(size)))
    return b.reshape(elements(b, zeros, -1, indices, "max_unpool").write(Combiner.REPLACE, zeros, x), b.result_shape())
