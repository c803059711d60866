"""The large products and convolutions that a CPU computes in slabs: some rows by some columns of the result at a time.

Their operands are in memory. Each result is a dense matrix in the wide dtype. A convolution's has a row for each pixel.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from gk_backend.ir import dtypes
from gk_backend.ir.ops.windows import Window
from gk_backend.ir.spec import Equate, Op, Type, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

#: The axes of an image, from outermost to innermost.
CHANNELS_LAST = 0, 2, 3, 1


@dataclass(frozen=True)
class SlabProduct(Op):
    """`left @ right`, with any strides."""

    name = "slab_product"

    def infer(self, equate: Equate, left: Type, right: Type) -> Type:
        require(left.rank == right.rank == 2, "an operand is not a matrix")
        require(left.dtype == right.dtype, "the dtypes differ")
        equate(left.shape[1], right.shape[0])
        return _matrix(left.shape[0], right.shape[1], left, right)

    def reference(self, device: torch.device, left: Tensor, right: Tensor) -> Tensor:
        return _wide(left) @ _wide(right)

    def depth(self, left: Shape, right: Shape) -> Size:
        """The most terms in one element, from the shapes of the operands."""
        return right[0]

    @property
    def may_decline(self) -> bool:
        """Whether it meets padding, and so leaves a call to its reference if a factor is not finite."""
        return False


@dataclass(frozen=True)
class SlabConvolution(SlabProduct):
    """Of a channels-last image in the wide dtype. The filters have PyTorch's axes, and any strides."""

    name = "slab_convolution"
    window: Window

    def infer(self, equate: Equate, image: Type, filters: Type) -> Type:
        _require_image(image)
        pixels = sizes.product([image.shape[0], *self.window.outputs])
        return _matrix(pixels, self._channels(equate, image, filters), image, filters)

    def reference(self, device: torch.device, image: Tensor, filters: Tensor) -> Tensor:
        return self.window.convolved(image, filters).permute(CHANNELS_LAST).flatten(0, 2)

    @property
    def may_decline(self) -> bool:
        return self.window.meets_padding

    def _channels(self, equate: Equate, image: Type, filters: Type) -> Size:
        """Of the result."""
        by_inputs = self.window.transposed and not self.window.depthwise
        equate(image.shape[1], filters.shape[0 if by_inputs or self.window.depthwise else 1])
        return filters.shape[by_inputs]

    def depth(self, left: Shape, right: Shape) -> Size:
        return sizes.product([*self.window.taps, 1 if self.window.depthwise else left[1]])


@dataclass(frozen=True)
class SlabPlanes(SlabConvolution):
    """With strides of 1, of an image that has any layout and the filters' dtype. The result has a row for each line."""

    name = "slab_planes"

    def infer(self, equate: Equate, image: Type, filters: Type) -> Type:
        require(image.rank == 4 and image.dtype == filters.dtype and self.window.stride == (1, 1), "it has no planes")
        height, width = self.window.outputs
        return _matrix(
            sizes.product([image.shape[0], self._channels(equate, image, filters), height]), width, image, filters
        )

    def reference(self, device: torch.device, image: Tensor, filters: Tensor) -> Tensor:
        return self.window.convolved(_wide(image), filters).flatten(0, 2)

    @property
    def may_decline(self) -> bool:
        """It pads a transposed window too."""
        return self.window.meets_padding or self.window.transposed


@dataclass(frozen=True)
class SlabFilterGradient(SlabConvolution):
    """The gradient of the filters, from the image and the seeds, for each of some strips of the seeds' lines.

    A column is one filter, and is contiguous: strip after strip, each with the taps of channel after channel.
    """

    name = "slab_filter_gradient"
    strips: int

    def infer(self, equate: Equate, image: Type, seeds: Type) -> Type:
        _require_image(image)
        _require_image(seeds)
        equate(image.shape[0], seeds.shape[0])
        rows = sizes.mul(self.strips, super().depth(image.shape, seeds.shape))
        return Type((rows, seeds.shape[1]), image.dtype, (1, rows))

    def reference(self, device: torch.device, image: Tensor, seeds: Tensor) -> Tensor:
        count, _, height, _ = seeds.shape
        line = torch.arange(count * height, device=device).view(count, 1, height, 1)
        ends = [count * height * number // self.strips for number in range(self.strips + 1)]
        parts = (seeds.where((line >= start) & (line < stop), 0) for start, stop in pairwise(ends))
        return torch.cat([self.window.filter_gradient(image, part).flatten(1) for part in parts], 1).T

    def depth(self, left: Shape, right: Shape) -> Size:
        return sizes.product([right[0], *right[2:]])


def _require_image(x: Type) -> None:
    require(x.rank == 4 and x.dtype == dtypes.wide(x.dtype), "an image has four axes and a wide dtype")
    channels_last = sizes.dense_strides(x.shape, CHANNELS_LAST)
    require(sizes.same_layout(x.shape, x.strides or x.shape, channels_last), "an image is not channels-last")


def _matrix(rows: Size, columns: Size, left: Type, right: Type) -> Type:
    require(left.strides is not None and right.strides is not None, "an operand is not in memory")
    require(left.dtype in dtypes.FLOATS and dtypes.wide(left.dtype) == dtypes.wide(right.dtype), "they are not floats")
    return Type((rows, columns), dtypes.wide(left.dtype), (columns, 1))


def _wide(x: Tensor) -> Tensor:
    return x.to(dtypes.wide(x.dtype))
