"""Running sums, and dropout's random numbers."""

import math

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.ir import primitives
from support import check, check_generated, compile_strictly, launches, library_ops


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(5000,), (7, 1, 70), (300, 33)])
def test_running_sums_fuse_with_their_producers(shape, target, dynamic):
    def sums(x):
        return (x * 2).cumsum(0), (x > 0).cumsum(-1), x.bfloat16().cumsum(-1), x.transpose(0, -1).cumsum(0) + 1

    report = check(sums, torch.randint(-3, 4, shape).float(), target=target, dynamic=dynamic, exact=True)
    assert library_ops(report) == set()


def test_a_long_running_sum_is_as_accurate_as_eager():
    check(lambda x: x.cumsum(0), torch.full((1 << 20,), 0.1), exact=True)


def test_the_generator_is_threefry():
    zero = torch.zeros((), dtype=torch.int32)
    assert primitives.RANDOM_BITS.function(zero, zero, zero, zero) == 0x6B200159  # Random123's known answer


def two_dropouts(x):
    return F.dropout(x * 2, 0.25), F.dropout(x * 2, 0.25)


def test_dropout_fuses_and_backward_sees_its_mask(target):
    x = torch.ones(300, 70, requires_grad=True)
    with gk_backend.record() as report:
        first, second = compile_strictly(two_dropouts, target=target, options={"verify": True})(x)
        (gradient,) = torch.autograd.grad(first.sum(), x)
    assert (launches(report), library_ops(report)) == (2, {"aten.randint.low"})
    assert torch.equal(gradient, first)
    assert first.unique().tolist() == pytest.approx([0, 2 / 0.75])
    kept, other = (first != 0).float(), (second != 0).float()
    together = [kept * other, kept * kept.roll(1, 0), kept * kept.roll(1, 1)]
    assert [mask.mean().item() for mask in (kept, *together)] == pytest.approx([0.75, *[0.75**2] * 3], abs=0.015)


def test_dropout_follows_the_seed(target):
    compiled, x = compile_strictly(two_dropouts, target=target), torch.ones(9, 70)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(torch.stack([compiled(x)[0], compiled(x)[0]]))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert not torch.equal(*draws[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_running_extremes_prefer_nan_and_then_the_last(target, dynamic):
    def fn(x, signs):
        return *x.cummax(1), *x.cummin(0), *signs.long().cummin(1), signs.cumprod(1), x[:, :5].cumprod(0)

    x = torch.randint(-40, 3, (3, 5000)).float()
    x[0, 4500], x[0, 4700], x[1, :3] = math.nan, math.nan, -math.inf
    check_generated(fn, x, torch.randn(3, 5000).sign(), target=target, dynamic=dynamic, exact=True)
