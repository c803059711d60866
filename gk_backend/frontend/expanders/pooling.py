"""Pooling of images and volumes. A small window is one strided view of the padded input for each of its positions."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.promotion import formula, operand
from gk_backend.frontend.expanders.terms import Term, positions, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes, primitives
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

_LARGEST_UNROLLED_WINDOW = 27

Numbers: TypeAlias = "Sequence[int] | int"


class _Slide(NamedTuple):
    """How the window moves along one axis."""

    axis: int
    width: int
    stride: int
    padding: int
    dilation: int
    overhang: int  # how far the last window may reach beyond the padding
    windows: Size

    def starts(self, x: Term) -> Term:
        return Term(x.b, x.b.iota(self.windows)).along(self.axis, x.rank) * self.stride - self.padding

    def first_inside(self, x: Term) -> Term:
        start = self.starts(x)
        phase = 0 if self.dilation == 1 else (start + self.padding * self.dilation).map(primitives.FMOD, self.dilation)
        return start.maximum(phase)


def pooled_axes(x: Term) -> range:
    return range(x.rank - (3 if "3d" in x.b.origin.op else 2), x.rank)


def _slides(
    x: Term, pooled: Shape, window: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers, ceil_mode: bool
) -> list[_Slide]:
    axes = pooled_axes(x)
    settings = [_for_each(axes, numbers) for numbers in (window, stride or window, padding, dilation)]
    if not all(isinstance(number, int) for numbers in settings for number in numbers):
        raise Unsupported(Library.RUN_TIME_ARGUMENT, "the window")
    if math.prod(settings[0]) > _LARGEST_UNROLLED_WINDOW:
        raise Unsupported(f"the window has more than {_LARGEST_UNROLLED_WINDOW} elements")
    return [
        _Slide(axis, width, step, margin, gap, step - 1 if ceil_mode else 0, pooled[axis])
        for axis, width, step, margin, gap in zip(axes, *settings, strict=True)
    ]


def _for_each(axes: range, numbers: Numbers) -> list[int]:
    listed = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return listed * (len(axes) // len(listed))


def _padded(x: Term, axis: int, before: int, after: int, fill: dtypes.Number) -> Term:
    first, last = (x.b.constant(fill, x.dtype, replaced(x.shape, axis, width)) for width in (before, after))
    return Term(x.b, x.b.concat([first, x.node, last], axis))


def _taps(x: Term, slides: Sequence[_Slide], fill: dtypes.Number) -> Iterator[tuple[tuple[int, ...], Term]]:
    """Each position within the window, in row-major order, and what every window holds there."""
    for slide in slides:
        x = _padded(x, slide.axis, slide.padding, slide.padding + slide.overhang, fill)
    for offsets in product(*(range(0, slide.width * slide.dilation, slide.dilation) for slide in slides)):
        tap = x
        for slide, offset in zip(slides, offsets, strict=True):
            tap = tap.narrow(slide.axis, offset, slide.windows, slide.stride)
        yield offsets, tap


@expander("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    b: Expansion,
    image: Node,
    window: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    dilation: Numbers = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:
    """The first of equal maxima wins, but the last NaN."""
    x = operand(b, image, image.dtype)
    slides = _slides(x, b.result_shape(), window, stride, padding, dilation, ceil_mode)
    lowest, steps = Combiner.MAX.identity(x.dtype), sizes.dense_strides(x.shape[slides[0].axis :])
    best, within = x.like(lowest), Term(b, b.constant(-1, torch.int64))
    for offsets, tap in _taps(x, slides, lowest):
        wins, offset = (tap > best) | tap.is_nan(), reduce(sizes.add, map(sizes.mul, offsets, steps))
        best, within = where(wins, tap, best), where(wins, within.like(offset), within)
    # Where nothing exceeds the lowest value, the first element inside the image wins.
    corner = [where(within < 0, slide.first_inside(x), slide.starts(x)) for slide in slides]
    return best.node, reduce(operator.add, map(operator.mul, corner, steps), within.maximum(0)).node


@expander(
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
)
def max_pool_backward(b: Expansion, grad: Node, image: Node, *arguments: Any) -> Node:
    """The last argument is where each window's maximum lies within its image."""
    require_valid(image.dtype.is_floating_point)
    first = pooled_axes(Term(b, image))[0]
    zeros = b.constant(0, image.dtype, image.shape)
    zeros, grad, winners = (
        b.reshape(x, (*x.shape[:first], sizes.product(x.shape[first:]))) for x in (zeros, grad, arguments[-1])
    )
    total = b.scatter(Combiner.SUM, zeros, grad, [winners], (*range(first), None), Policy.REJECT, "max_pool_backward")
    return b.reshape(total, image.shape)


def _area(x: Term, slides: Sequence[_Slide], count_padding: bool) -> Term:
    def covered(slide: _Slide) -> Term:
        margin = slide.padding if count_padding else 0
        if margin == slide.padding and not slide.overhang:
            return x.like(slide.width)
        start = slide.starts(x)
        return x.like((start + slide.width).minimum(sizes.add(x.shape[slide.axis], margin)) - start.maximum(-margin))

    return reduce(operator.mul, map(covered, slides))


@formula("avg_pool2d", "avg_pool3d")
def average_pool(
    x: Term,
    window: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Term:
    if not x.floating:
        raise Unsupported("it averages integers")
    slides = _slides(x, x.b.result_shape(), window, stride, padding, 1, ceil_mode)
    return reduce(operator.add, (tap for _, tap in _taps(x, slides, 0))) / (divisor or _area(x, slides, count_padding))


@formula("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    grad: Term,
    x: Term,
    window: Numbers,
    stride: Numbers,
    padding: Numbers,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Term:
    slides = _slides(x, grad.shape, window, stride, padding, 1, ceil_mode)
    share = grad / (divisor or _area(x, slides, count_padding))
    for slide in slides:
        share = _over_windows(share, slide, x.shape[slide.axis])
    return share


def _over_windows(share: Term, slide: _Slide, length: Size) -> Term:
    """For each of `length` positions, the sum over the windows that hold it. A position is (step, phase)."""
    axis, overlap = slide.axis, -(-slide.width // slide.stride)
    steps, padded = sizes.add(slide.windows, overlap), _padded(share, axis, overlap - 1, overlap, 0)
    before, after = (*share.shape[:axis], steps), share.shape[axis + 1 :]
    phase = positions(share.b, slide.stride, axis + 1, share.rank + 1)
    parts = []
    for back in range(overlap):
        part = padded.narrow(axis, overlap - 1 - back, steps).reshape((*before, 1, *after))
        reach = slide.width - back * slide.stride
        parts.append(part if reach >= slide.stride else where(phase < reach, part, 0))
    total = reduce(operator.add, parts).expand((*before, slide.stride, *after))
    return total.reshape(replaced(share.shape, axis, sizes.mul(steps, slide.stride))).narrow(
        axis, slide.padding, length
    )
