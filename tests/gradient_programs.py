"""Programs with unusual gradients, and ways to drive them in eager and compiled."""

from functools import partial

import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import compile_strictly

checkpointed = partial(checkpoint, use_reentrant=False)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def agree(fn, drive, **settings):
    """`drive` calls a function, and returns what it observes."""
    found = []
    for run in fn, compile_strictly(fn, **settings):
        torch.manual_seed(0)
        found.append(drive(run))
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


def chain(x, w):
    first = (x @ w).tanh()
    second = (first @ w).sin() + x
    return first, second, *(second * first).chunk(2)


def by_the_first_result(*arguments):
    def drive(run):
        x = leaf(4, 3)
        first, *others = run(x, *(make(x) for make in arguments))
        return torch.autograd.grad(sum(each.square().sum() for each in (first, *others)), [first, x])

    return drive


def function(backward, forward=lambda x: x * 2, saves_result=False):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = forward(x)
            ctx.save_for_backward(result if saves_result else x)
            return result

        @staticmethod
        def backward(ctx, seed):
            return backward(seed, *ctx.saved_tensors)

    return Custom.apply


def clip(seed, x=1):
    return seed.clamp(-0.5, 0.5) * x


def with_a_penalty(run):
    x = leaf(4, 3)
    result = run(x)[-1].sum()
    (slope,) = torch.autograd.grad(result, x, create_graph=True)
    return slope, torch.autograd.grad(result + slope.square().sum(), x)
