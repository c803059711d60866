"""Reductions down columns get enough programs to fill an H100, and still fill their sectors."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import gk_backend
import triton_kernels as kernels
from gk_backend.base.machine import H100
from stand_ins import from_ptx
from support import check
from triton_kernels import source_of


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def programs(kernel):
    return source_of(kernel).launch.programs(kernel.hints)


@pytest.mark.parametrize("rows, width", [(16_384, 1024), (1024, 768)])
def test_each_launch_of_a_norms_backward_fills_the_card(rows, width):
    arguments = [torch.zeros(shape, requires_grad=True) for shape in ((rows, width), width, width)]
    _, backward = gk_backend.explain(layer_norm, *arguments, options={"strict": True, "target": "triton"}).graphs
    assert [programs(kernel.unit.kernel) >= H100.workers for kernel in backward.kernels] == [True, True]


@pytest.mark.parametrize(
    "shape, dtype, lanes",
    [
        ((512, 8192), torch.float32, 32),  # there are programs enough
        ((512, 4096), torch.float32, 16),
        ((512, 256), torch.float32, 8),
        ((512, 256), torch.bfloat16, 16),
        ((20, 256), torch.float32, 32),  # there is too little to share out
    ],
    ids=str,
)
def test_tiles_narrow_only_as_far_as_is_needed_and_never_below_a_sector(shape, dtype, lanes):
    assert programs(kernels.reduction("sum", shape, (0,), dtype).kernel()) == shape[1] // lanes


def counted_backward():
    from ptx import device

    with device.counting() as launches:
        check(layer_norm, torch.randn(600, 768), *torch.randn(2, 768), target="triton", grad=True, atol=1e-3)
    return launches[1:]


def test_counters_of_a_norms_backward():
    strips, finaliser = from_ptx(counted_backward)
    assert min(strips.blocks, finaliser.blocks) >= H100.workers
    assert finaliser.total().share_used == 1
    assert finaliser.total("ld").sectors == 2 * strips.blocks * 768 * 4 // 32  # each partial sum, once
