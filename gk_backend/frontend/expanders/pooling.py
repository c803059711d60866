"""Two-dimensional pooling. A small window is one strided view of the padded input for each of its positions."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from gk_backend.frontend.expanders.promotion import formula, operand
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir import dtypes
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

_LARGEST_UNROLLED_WINDOW = 25


class _Slide(NamedTuple):
    """How the window moves along one axis."""

    axis: int
    width: int
    stride: int
    padding: int
    overhang: int  # how far the last window may reach beyond the padding
    windows: Size

    def starts(self, x: Term) -> Term:
        return Term(x.b, x.b.iota(self.windows)).along(self.axis, x.rank) * self.stride - self.padding


def _slides(
    x: Term, window: Sequence[int], stride: Sequence[int], padding: Sequence[int] | int, ceil_mode: bool
) -> list[_Slide]:
    pairs = [_pair(window), _pair(stride or window), _pair(padding)]
    if not all(isinstance(number, int) for pair in pairs for number in pair):
        raise Unsupported("the window is known only at run time")
    if pairs[0][0] * pairs[0][1] > _LARGEST_UNROLLED_WINDOW:
        raise Unsupported(f"the window has more than {_LARGEST_UNROLLED_WINDOW} elements")
    return [
        _Slide(axis, width, step, margin, step - 1 if ceil_mode else 0, x.b.result_shape()[axis])
        for axis, width, step, margin in zip((x.rank - 2, x.rank - 1), *pairs, strict=True)
    ]


def _pair(numbers: Sequence[int] | int) -> tuple[int, int]:
    return (numbers[0], numbers[-1]) if isinstance(numbers, Sequence) else (numbers, numbers)


def _taps(x: Term, slides: Sequence[_Slide], fill: dtypes.Number) -> Iterator[tuple[tuple[int, ...], Term]]:
    """Each position within the window, in row-major order, and what every window holds there."""
    for slide in slides:
        before, after = (
            x.b.constant(fill, x.dtype, replaced(x.shape, slide.axis, width))
            for width in (slide.padding, slide.padding + slide.overhang)
        )
        x = Term(x.b, x.b.concat([before, x.node, after], slide.axis))
    for offsets in product(*(range(slide.width) for slide in slides)):
        tap = x
        for slide, offset in zip(slides, offsets, strict=True):
            tap = tap.narrow(slide.axis, offset, slide.windows, slide.stride)
        yield offsets, tap


@expander("max_pool2d_with_indices")
def max_pool(
    b: Expansion,
    image: Node,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:
    """The first of equal maxima wins, but the last NaN."""
    if _pair(dilation) != (1, 1):
        raise Unsupported("the window is dilated")
    x = operand(b, image, image.dtype)
    slides, width, lowest = _slides(x, window, stride, padding, ceil_mode), x.shape[-1], dtypes.identity("max", x.dtype)
    top, left = (slide.starts(x) for slide in slides)
    best, position = x.like(lowest), top.maximum(0) * width + left.maximum(0)
    for (down, right), tap in _taps(x, slides, lowest):
        wins = (tap > best) | tap.is_nan()
        best, position = where(wins, tap, best), where(wins, (top + down) * width + (left + right), position)
    return best.node, position.node


@formula("avg_pool2d")
def average_pool(
    x: Term,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Term:
    if not x.floating:
        raise Unsupported("it averages integers")
    slides = _slides(x, window, stride, padding, ceil_mode)
    total = reduce(operator.add, (tap for _, tap in _taps(x, slides, 0)))

    def covered(slide: _Slide) -> Term:
        margin = slide.padding if count_padding else 0
        if margin == slide.padding and not slide.overhang:
            return x.like(slide.width)
        start = slide.starts(x)
        return x.like((start + slide.width).minimum(sizes.add(x.shape[slide.axis], margin)) - start.maximum(-margin))

    return total / (divisor or covered(slides[0]) * covered(slides[1]))


def _tiles(image: Shape, pooled: Shape) -> Shape:
    """The image's shape, with its rows and its columns each split into (tile, position within the tile)."""
    height, width = (sizes.exact_div(whole, count) for whole, count in zip(image[-2:], pooled[-2:], strict=True))
    if height is None or width is None:
        raise Unsupported("the windows may differ in size")
    return (*image[:-2], pooled[-2], height, pooled[-1], width)


@formula("_adaptive_avg_pool2d")
def adaptive_average_pool(x: Term, size: Sequence[Size]) -> Term:
    return x.reshape(_tiles(x.shape, x.b.result_shape())).mean([x.rank - 1, x.rank + 1])


@formula("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(grad: Term, x: Term) -> Term:
    tiles = _tiles(x.shape, grad.shape)
    share = grad.reshape((*tiles[:-3], 1, tiles[-2], 1)) / sizes.mul(tiles[-3], tiles[-1])
    return share.expand(tiles).reshape(x.shape)
