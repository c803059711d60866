"""A library's convolution, or its backward, read as one of images with a height and a width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gk_backend.base.causes import Library
from gk_backend.ir import dtypes, ops
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape

FORWARD, BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"


@dataclass(frozen=True)
class ConvolutionForm:
    image: Node
    filters: Node
    bias: Node | None
    seeds: Node | None  # in backward, the gradient of the result
    result: Shape
    window: ops.Window
    groups: int

    @staticmethod
    def of(node: Node) -> ConvolutionForm | None:
        """None unless eager is sure to accept the call, and it has one or two spatial axes."""
        call = node.op
        if not isinstance(call, ops.Extern) or call.reason.cause is not Library.CONVOLUTION:
            return None
        if call.target not in (FORWARD, BACKWARD) or call.kwargs or call.effect:
            return None
        args: list[Any] = [node.inputs[arg.position] if isinstance(arg, ops.Operand) else arg for arg in call.args]
        seeds, bias = (None, args[2]) if call.target == FORWARD else (args.pop(0), None)
        image, filters, _, stride, padding, dilation, transposed, extra, groups = args[:9]
        result, tensors = (seeds or node).shape, [x for x in (image, filters, bias, seeds) if x is not None]
        if image.rank not in (3, 4) or not image.rank == filters.rank == len(result) or 0 in result:
            return None
        if any(x.opaque or (x.dtype, x.device) != (image.dtype, image.device) or 0 in x.shape for x in tensors):
            return None
        slides = _slides(filters.shape[2:], stride, padding, dilation, extra)
        if slides is None or image.dtype not in dtypes.FLOATS or type(groups) is not int:
            return None
        channels = (sizes.mul(filters.shape[1], groups), filters.shape[0])[:: -1 if transposed else 1]
        if (image.shape[1], result[1]) != channels or (bias and bias.shape != result[1:2]):
            return None
        if groups > 1 and sizes.symbols_in(channels):  # nothing says whether it is depthwise
            return None
        taps, stride, padding, dilation, _ = zip(*slides, strict=True)
        depthwise = groups > 1 and channels == (groups, groups)
        eager = ops.EagerCall(image.dtype, _is_channels_last(image) or _is_channels_last(filters), transposed)
        window = ops.Window(taps, stride, padding, dilation, (1, *result[2:])[-2:], transposed, depthwise, eager)
        return ConvolutionForm(image, filters, bias, seeds, result, window, groups)


def _is_channels_last(x: Node) -> bool:
    """Eager makes a signal contiguous, and takes a tensor that has both layouts as contiguous."""
    return x.rank == 4 and x.shape[1] != 1 and x.shape[2:] != (1, 1) and x.strides is not None and x.strides[1] == 1


class _Slide(NamedTuple):
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    output_padding: int = 0

    @property
    def is_valid(self) -> bool:
        if any(type(number) is not int for number in self):
            return False
        is_positive = min(self.stride, self.dilation) > 0 and self.padding >= 0
        return is_positive and 0 <= self.output_padding < max(self.stride, self.dilation)


def _slides(taps: Shape, *settings: list[int]) -> list[_Slide] | None:
    """Along the height and the width. A signal is an image of one line, and one number serves every axis."""
    lists = [each * len(taps) if len(each) == 1 else each for each in settings]
    if any(len(each) != len(taps) for each in lists):
        return None
    slides = [_Slide(), *map(_Slide._make, zip(taps, *lists, strict=True))][-2:]
    return slides if all(slide.is_valid for slide in slides) else None
