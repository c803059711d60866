"""Sums keep their digits at any length, whatever sizes they were first compiled for."""

import math

import pytest
import torch
import torch.nn.functional as F

from forms import Forms
from gk_backend.targets.triton import interpreted
from support import both_kinds_of_size, check, compile_strictly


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


@both_kinds_of_size
def test_a_looped_triton_sum_keeps_its_digits(dynamic, monkeypatch):
    def fn(x):
        return x.sum(1), x.logsumexp(1).exp(), F.layer_norm(x, x.shape[1:]).amax(1)

    # The interpreter would take few steps, with larger blocks than a GPU's.
    monkeypatch.setattr(interpreted, "coarsened", lambda tiling, known: tiling)
    x = torch.full((2, 8 * 520), 0.1)
    x[:, :8] = torch.tensor([[2.0**21], [0.3]])
    x[1, 8:] -= 17
    with Forms(looped=True).everywhere():
        got = compile_strictly(fn, target="triton", dynamic=dynamic, options={"disable_passes": ["merge"]})(x)
    want = fn(x.double())
    torch.testing.assert_close(
        (got[0], got[1][1], got[2]), (want[0], want[1][1], want[2]), rtol=1e-6, atol=0, check_dtype=False
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 40), (2, 70_001)], ids=["short", "split"])
def test_deviations_have_the_range_of_eager(shape, dtype, target):
    def fn(x):
        return *torch.std_mean(x, 1), x.var(1), x.t().std(0, correction=0)

    compiled, x = compile_strictly(fn, target=target), torch.randn(shape) + 1
    for scaled in (x * 1e-30, x * 1e17, x * 1e25, x * 1e37, torch.full(shape, 1.1e37)):
        got, want = compiled(scaled.to(dtype)), fn(scaled.to(dtype))
        torch.testing.assert_close(got, want, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=0)
        assert got[0].isfinite().all()


def test_a_huge_constant_in_float64_has_no_spread(target):
    check(
        lambda x: torch.var_mean(x, 1),
        torch.tensor([[1.1e200], [-1.1e306], [3]], dtype=torch.float64).repeat(1, 999),
        target=target,
        exact=True,
    )


def test_a_batch_norm_has_the_range_of_eager_for_its_layout(target):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    x = torch.randn(3, 4000).t() * 1e18
    assert fn(x, None, None).std() > 0.9
    check(fn, x, torch.zeros(3), torch.ones(3), target=target, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("order", [2, 3, -2])
def test_the_norm_of_one_selected_element_is_its_magnitude(order, target):
    def fn(x, mask):
        return torch.linalg.vector_norm(x[mask], order)

    compiled, x = compile_strictly(fn, target=target), torch.tensor([-1e30, 1e-30, 3, 4])
    for mask in torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]]).bool():
        torch.testing.assert_close(compiled(x, mask), fn(x, mask), rtol=1e-6, atol=0)


def test_a_variance_survives_any_first_element(target):
    x = torch.randn(4, 9000) + 1e4
    x[:, 0] = torch.tensor([1e9, -1e30, math.inf, math.nan])
    got, want = compile_strictly(lambda x: x.std(1), target=target)(x), x.double().std(1).float()
    torch.testing.assert_close(got, want, rtol=1e-6, atol=0, equal_nan=True)


def test_the_variance_of_an_empty_selection(target):
    check(lambda x: x[x[:, 0] > 9].var(0), torch.randn(5, 3), target=target)
