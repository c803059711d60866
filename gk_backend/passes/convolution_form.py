"""A library's convolution, or its backward, read as one of images with a height and a width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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
        image, filters, _, *steps, transposed, _, groups = args[:9]
        result = (seeds or node).shape
        tensors = [x for x in (image, filters, bias, seeds) if x is not None]
        if (
            image.rank not in (3, 4)
            or not image.rank == filters.rank == len(result)
            or image.dtype not in dtypes.FLOATS
        ):
            return None
        if 0 in result or any(
            x.opaque or (x.dtype, x.device) != (image.dtype, image.device) or 0 in x.shape for x in tensors
        ):
            return None
        if not all(type(n) is int for n in (groups, *filters.shape[2:], *(n for each in steps for n in each))):
            return None
        channels = sizes.mul(filters.shape[1], groups), filters.shape[0]
        if (image.shape[1], result[1]) != (channels[::-1] if transposed else channels):
            return None
        if groups > 1 and sizes.symbols_in(channels):  # nothing says whether it is depthwise
            return None
        if (bias and bias.shape != result[1:2]) or any(len(each) not in (1, image.rank - 2) for each in steps):
            return None
        stride, padding, dilation = (
            _pair(each * (image.rank - 2) if len(each) == 1 else each, unit)
            for each, unit in zip(steps, (1, 0, 1), strict=True)
        )
        if min(*stride, *dilation) < 1 or min(padding) < 0:
            return None
        depthwise = groups > 1 and channels == (groups, groups)
        taps, outputs = _pair(filters.shape[2:], 1), _pair(result[2:], 1)
        window = ops.Window(taps, stride, padding, dilation, outputs, transposed, depthwise)
        return ConvolutionForm(image, filters, bias, seeds, result, window, groups)


def _pair(items: Any, unit: int) -> tuple[Any, ...]:
    """A signal is an image of one line."""
    return (unit, *items)[-2:]
