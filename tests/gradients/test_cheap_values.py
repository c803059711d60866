"""Backward repeats a norm's result and cheap activations, from what it holds anyway."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gk_backend.frontend.expanders.normalised import NORMALISED
from gk_backend.gradients import cheap_values
from gradient_programs import agree, leaf
from support import check, compile_strictly, library_ops

SHAPE = 3, 16, 2, 16
NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x, (16,), w, b),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
}


@pytest.fixture(autouse=True)
def as_if_large():
    with mock.patch.object(cheap_values, "LEAST_BYTES", 0):
        yield


def large_saved(fn, *args, **settings):
    """How many tensors of its own forward saves that are as large as the first argument."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compile_strictly(fn, **settings)(*args)
    given = {x.data_ptr() for x in args}
    return sum(x.numel() >= args[0].numel() and x.data_ptr() not in given for x in saved)


@pytest.mark.parametrize("name", NORMS)
def test_the_result_of_a_norm_is_repeated_though_its_bias_has_changed(name):
    def fn(x, w, b):
        return F.silu(NORMS[name](x, w, b))

    def drive(run):
        x, w, b = leaf(*SHAPE), leaf(16), leaf(16)
        result = run(x, w, b)
        b.data.normal_()
        return result, torch.autograd.grad(result, [x, w, b], torch.randn(SHAPE))

    dynamic = name == "group"
    agree(fn, drive, dynamic=dynamic)
    assert large_saved(fn, leaf(*SHAPE), leaf(16), leaf(16), dynamic=dynamic) == 0


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_gradient_that_compares_a_repeated_result_finds_its_winner(name, create_graph):
    def fn(x, w, b):
        return NORMS[name](x, w, b).amax((0, 2, 3))

    def drive(run):
        x, w, b = leaf(*SHAPE), leaf(16), leaf(16)
        return torch.autograd.grad(run(x, w, b).sum(), [x, w, b], create_graph=create_graph)

    agree(fn, drive)
    assert large_saved(fn, leaf(*SHAPE), leaf(16), leaf(16)) == 0


def test_a_call_in_training_mode_may_change_the_running_statistics_before_backward():
    def fn(x, mean, variance, w):
        return F.batch_norm(x, mean, variance, w).relu().sin()

    def drive(run):
        x, mean, variance, w = leaf(*SHAPE), torch.zeros(16), torch.ones(16), leaf(16)
        result = run(x, mean, variance, w)
        F.batch_norm(torch.randn(SHAPE) + 5, mean, variance, training=True)
        return torch.autograd.grad(result.sum(), [x, w])

    agree(fn, drive)


def test_a_second_derivative_needs_no_running_statistics():
    norm = nn.BatchNorm2d(16)

    def drive(run):
        x = leaf(*SHAPE)
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), [x, norm.weight, norm.bias])

    agree(lambda x: F.silu(norm(x)), drive)
    assert large_saved(lambda x: F.silu(norm(x)), leaf(*SHAPE)) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_repeated_norm_is_right_in_channels_last(target, dtype):
    x = torch.randn(SHAPE, dtype=dtype).to(memory_format=torch.channels_last)
    model, loose = nn.Sequential(nn.BatchNorm2d(16), nn.SiLU()), 5 * torch.finfo(dtype).eps + 1e-4
    assert not library_ops(check(model, x, grad=True, target=target, rtol=loose, atol=10 * loose))


@pytest.mark.parametrize("kind", ["layer", "group", "batch"])
def test_the_library_form_of_a_repeated_norm_has_the_same_bits(kind):
    statistics = {"layer": (3, 16, 2, 1), "group": (3, 2), "batch": 16}[kind]
    operands = map(torch.randn, (SHAPE, statistics, statistics, 16, 16))
    assert not library_ops(check(lambda *given: NORMALISED(*given, kind), *operands, exact=True))


@pytest.mark.parametrize(("columns", "count"), [(8, 1), (8192, 0)])
def test_an_operand_of_a_product_is_repeated_only_if_that_adds_little(columns, count):
    def fn(x, w):
        return F.gelu(F.layer_norm(x, (256,))) @ w

    assert large_saved(fn, leaf(256, 256), leaf(256, columns)) == count
