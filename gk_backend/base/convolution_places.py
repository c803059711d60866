"""Where a graph's convolutions run. They choose together, since each change of layout between them costs a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import torch

from gk_backend.base.decisions import Verdict
from gk_backend.base.machine import Machine

#: With at most this many channels on either side, vectors along them are mostly empty.
FEW_CHANNELS = 4
#: Vectors along the pixels then win from a line of this length on, and otherwise from twice that.
SHORTEST_LINE = 24
#: The elements that a window may span over all its planes. Those are copied, and summed in one chain.
LARGEST_WINDOW = 768


class Convolution(NamedTuple):
    inputs: int  # channels, as are the outputs
    outputs: int
    groups: int
    multiply_adds: int  # a hint
    dtype: torch.dtype
    is_flat: bool  # its operand is a signal, and no image
    is_channels_last: bool  # in eager
    line: int  # the result's width, in pixels
    taps: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == self.groups > 1

    @property
    def is_thin(self) -> bool:
        return max(self.inputs, self.outputs) <= FEW_CHANNELS

    @property
    def is_grouped(self) -> bool:
        return self.groups > 1 and not self.is_depthwise


def convolution_places(convolutions: Sequence[Convolution], machine: Machine) -> list[Verdict]:
    """A library changes the layout of a lone convolution's operands as fast as a kernel would.

    Planes need no change, so depthwise convolutions keep them unless others around them are better channels-last.
    """
    mixes_channels = not all(each.is_depthwise or each.is_thin for each in convolutions)

    def keeps_planes(each: Convolution) -> bool:
        return _suits_planes(each, machine) and (each.is_thin or not (mixes_channels or each.is_channels_last))

    others = [each for each in convolutions if not keeps_planes(each)]
    shares_layout = len(others) > 1 and (not machine.is_gpu or _cudnn_prefers_channels_last(others, machine))

    def place(each: Convolution) -> Verdict:
        if keeps_planes(each):
            return Verdict.IN_PLANES
        if (shares_layout or each.is_channels_last) and _suits_slabs(each, machine):
            return Verdict.IN_SLABS
        has_channels = max(each.inputs, each.outputs) > 1
        return Verdict.CHANNELS_LAST if shares_layout and has_channels and not each.is_flat else Verdict.LIBRARY

    return list(map(place, convolutions))


def _suits_planes(each: Convolution, machine: Machine) -> bool:
    if machine.is_gpu or not machine.has_fma or each.is_grouped or set(each.stride) != {1}:
        return False
    area = math.prod((count - 1) * gap + 1 for count, gap in zip(each.taps, cycle(each.dilation)))
    planes = 1 if each.is_depthwise else max(each.inputs, each.outputs)
    return each.line >= SHORTEST_LINE * (1 if each.is_thin else 2) and planes * area <= LARGEST_WINDOW


def _suits_slabs(each: Convolution, machine: Machine) -> bool:
    """Vectors run along the channels."""
    if machine.is_gpu or not machine.has_fma or each.is_grouped or each.inputs == each.outputs == 1:
        return False
    return each.is_depthwise or each.dtype not in machine.native_halves


def _cudnn_prefers_channels_last(convolutions: Sequence[Convolution], machine: Machine) -> bool:
    """Its matrix units read that layout, and it turns any other for them. Its grouped kernels are slower in it."""
    on_matrix_units = [torch.float16, torch.bfloat16, *[torch.float32] * machine.convolves_in_tf32]
    suited = (each for each in convolutions if each.dtype in on_matrix_units and not each.is_grouped)
    return 4 * sum(each.multiply_adds for each in suited) > 3 * sum(each.multiply_adds for each in convolutions)
