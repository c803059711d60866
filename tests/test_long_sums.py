"""Sums keep their digits at any length, whatever sizes they were first compiled for."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import check, compile_strictly


def assert_accurate(compiled, fn, x, rtol=2e-5):
    torch.testing.assert_close(compiled(x), fn(x.double()), rtol=rtol, atol=0, check_dtype=False)


@pytest.mark.parametrize("shape", [(1_000_000, 8), (3_000_000, 1)], ids=str)
def test_a_long_sum_after_a_short_one(shape):
    def fn(x):
        return x.sum(0), x.var(0), x.mean()

    compiled = compile_strictly(fn, dynamic=True)
    compiled(torch.randn(50, shape[1]))
    assert_accurate(compiled, fn, torch.rand(shape) * 0.01 + 0.1)


def test_a_count_passes_two_to_the_24th():
    compiled = compile_strictly(lambda x: x.sum(0), dynamic=True)
    compiled(torch.ones(50, 2))
    assert compiled(torch.ones(17_000_000, 2)).tolist() == [17_000_000] * 2


@pytest.mark.parametrize("shape", [(100_000, 16, 3), (600, 17, 500, 2)], ids=str)
def test_a_long_sum_around_a_kept_axis(shape):
    def fn(x):
        return torch.var_mean(x, (0, 2))

    assert_accurate(compile_strictly(fn), fn, torch.rand(shape) * 0.01 + 0.1)


def test_a_long_sum_that_is_not_finite():
    x = torch.ones(2000, 6)
    x[3, 0], x[1999, 1], x[700, 2], x[3, 3], x[1500, 3], x[:, 4] = (
        math.inf,
        -math.inf,
        math.nan,
        math.inf,
        -math.inf,
        3e35,
    )
    check(lambda x: x.sum(0), x, exact=True)


def test_a_running_sum_is_as_accurate_as_eager(target):
    check(lambda x: x.cumsum(0), torch.full((30_000,), 0.1), target=target, rtol=2e-7, atol=0)


@pytest.mark.parametrize("shape", [(64, 768), (20, 9001), (2, 70_001)], ids=["short", "looped", "split"])
def test_a_constant_row_has_no_spread(shape, target):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]), F.group_norm(x[:, None], 1), *torch.std_mean(x, 1)

    levels = torch.linspace(255.7, 1000.1, shape[0])
    *normalised, deviation, mean = compile_strictly(fn, target=target)(levels[:, None].repeat(1, shape[1]))
    assert not any(each.any() for each in normalised)
    assert torch.equal(mean, levels) and deviation.max() < 1e-5


def test_a_variance_that_overflows_is_infinite(target):
    assert compile_strictly(torch.var, target=target)(torch.tensor([1e30, -1e30, 3.3e29])) == math.inf
