"""Pooling and upsampling run in generated kernels, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import check, library_ops

IMAGE, VOLUME = (2, 3, 12, 11), (2, 3, 4, 6, 7)
LAYERS = {
    "max, overlapping": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
    "max, dilated": (lambda x: F.max_pool2d(x, (2, 3), 1, dilation=2, ceil_mode=True), IMAGE),
    "max of a volume": (lambda x: F.max_pool3d(x, 2, (1, 2, 2), (0, 1, 0)), VOLUME),
    "max of a row": (lambda x: F.max_pool1d(x, 3, 2), (2, 3, 20)),
    "mean, tiled": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "mean, overlapping": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    "mean, with gaps": (lambda x: F.avg_pool2d(x, (2, 3), (3, 1), divisor_override=5), IMAGE),
    "mean of a volume": (lambda x: F.avg_pool3d(x, 2, 2, 1), VOLUME),
    "max, dilated and padded": (
        lambda x: F.max_pool2d(x.where(x > 0.9, -math.inf), 3, 2, 1, 2, return_indices=True),
        IMAGE,
    ),
    "adaptive mean": (lambda x: F.adaptive_avg_pool2d(x, (5, 13)), IMAGE),
    "adaptive mean of tiles": (lambda x: F.adaptive_avg_pool3d(x, (2, 2, 7)), VOLUME),
    "adaptive max": (lambda x: F.adaptive_max_pool3d(x, (3, 2, 4)), VOLUME),
    "global max": (lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, size=(17, 30), mode="bilinear"), IMAGE),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow("triton.*True|volume.*True")
def test_has_no_library_call(name, target, dynamic):
    layer, shape = LAYERS[name]
    report = check(lambda x: layer(x.tanh()), torch.randn(shape), target=target, dynamic=dynamic, grad=True)
    assert not library_ops(report)


@pytest.mark.parametrize("size", [(3, 1), (5, 4)])
def test_an_adaptive_maximum_is_the_first_but_the_last_nan(size, target):
    x = torch.randint(3, IMAGE).float()
    x[0, 0], x[1, 1, :2, :2] = -math.inf, math.nan
    check(lambda x: F.adaptive_max_pool2d(x, size, return_indices=True), x, target=target, exact=True)


@pytest.mark.parametrize("name", ["max, overlapping", "mean, overlapping"])
def test_channels_last_stays_so(name, target):
    check(LAYERS[name][0], torch.randn(IMAGE).to(memory_format=torch.channels_last), target=target, grad=True)
