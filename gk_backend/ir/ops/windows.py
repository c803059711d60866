"""How a convolution's window moves, and the calls with which eager sums over it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gk_backend.symbolic.sizes import Record, Shape


@dataclass(frozen=True)
class EagerCall(Record):
    """What steers eager's choice of an algorithm, besides the sizes."""

    dtype: torch.dtype
    channels_last: bool
    transposed: bool


@dataclass(frozen=True)
class Window(Record):
    """Each pair is for the height and the width."""

    taps: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    outputs: Shape  # the extents of the result
    transposed: bool
    depthwise: bool
    eager: EagerCall

    def __repr__(self) -> str:
        kind = "transposed " * self.transposed + "depthwise " * self.depthwise
        return f"{kind}{self.taps[0]}x{self.taps[1]}, stride {self.stride}, padding {self.padding}"

    @property
    def meets_padding(self) -> bool:
        """Some of eager's algorithms skip it, and the others multiply by its zeros. Only finite factors hide that."""
        return any(self.padding) and not self.transposed

    def convolved(self, image: Tensor, filters: Tensor) -> Tensor:
        """The image has the wide dtype, in which this sums."""
        if not self.transposed:
            return self._as_in_eager(self._convolved, image, filters)
        settings = self.stride, 0, 0, self._groups(image), self.dilation
        whole = torch.conv_transpose2d(image, filters.to(image.dtype), None, *settings)
        (top, left), (height, width) = self.padding, self.outputs
        return functional.pad(whole, (0, left + width, 0, top + height))[..., top : top + height, left : left + width]

    def filter_gradient(self, image: Tensor, seeds: Tensor) -> Tensor:
        """For a window that is not transposed."""
        return self._as_in_eager(self._filter_gradient, image, seeds)

    def _as_in_eager(self, sum_over: Callable[[Tensor, Tensor], Tensor], image: Tensor, factors: Tensor) -> Tensor:
        """The terms whose factor is not finite are summed apart, by the algorithm that eager has for its dtype."""
        image, factors = (x.clone(memory_format=self._format) for x in (image, factors))
        is_finite = factors.isfinite()
        if not self.meets_padding or is_finite.all():
            return sum_over(image, factors.to(image.dtype))
        others = sum_over(image.to(self.eager.dtype), factors.where(~is_finite, 0).to(self.eager.dtype))
        return sum_over(image, factors.where(is_finite, 0).to(image.dtype)) + others

    def _convolved(self, image: Tensor, filters: Tensor) -> Tensor:
        if self.eager.transposed:
            seeds = image.new_zeros(len(image), len(filters), *self.outputs)
            return self._gradient(0, image, seeds.contiguous(memory_format=self._format), filters)
        return torch.conv2d(image, filters, None, self.stride, self.padding, self.dilation, self._groups(image))

    def _filter_gradient(self, image: Tensor, seeds: Tensor) -> Tensor:
        filters = image.new_zeros(seeds.shape[1], image.shape[1] // self._groups(image), *self.taps)
        return self._gradient(1, image, seeds, filters)

    def _gradient(self, which: int, image: Tensor, seeds: Tensor, filters: Tensor) -> Tensor:
        """To a transposed convolution, our image is the gradient of its result."""
        turned, slides = self.eager.transposed, (self.stride, self.padding, self.dilation)
        axes = zip(image.shape[2:], seeds.shape[2:], self.taps, *slides, strict=True)
        extra = [
            (size + 2 * pad - (count - 1) * step - (taps - 1) * gap - 1) for size, count, taps, step, pad, gap in axes
        ]
        operands = (image, seeds) if turned else (seeds, image)
        settings = *slides, turned, extra if turned else [0, 0], self._groups(image), [which == 0, which == 1, False]
        gradients: tuple[Tensor, ...] = torch.ops.aten.convolution_backward(*operands, filters, None, *settings)
        return gradients[which]

    def _groups(self, image: Tensor) -> int:
        return image.shape[1] if self.depthwise else 1

    @property
    def _format(self) -> torch.memory_format:
        return torch.channels_last if self.eager.channels_last else torch.contiguous_format
