"""Holds derivatives of any order against eager's, in float64."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gk_backend
from support import compile_strictly, copy_arguments


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def derivatives(run, args, order, parameters=()):
    leaves = [*(x for x in args if torch.is_tensor(x) and x.requires_grad), *parameters]
    found = [[run(*args)]]
    for left in reversed(range(order)):
        loss = sum(x.sin().sum() for x in found[-1])
        found.append(torch.autograd.grad(loss, leaves, create_graph=left > 0, materialize_grads=True))
    return found


def agree(fn, *calls, order=2, tolerance=1e-8, **settings):
    own = copy.deepcopy(fn) if isinstance(fn, nn.Module) else fn
    compiled = compile_strictly(own, **settings)
    with gk_backend.record() as report:
        for args in calls:
            want, got = (
                derivatives(run, copy_arguments(args), order, list(getattr(model, "parameters", tuple)()))
                for run, model in ((fn, fn), (compiled, own))
            )
            assert_close(got, want, rtol=tolerance, atol=tolerance)
    if isinstance(fn, nn.Module):
        assert_close(own.state_dict(), fn.state_dict())
    return report


def messages(x, w, src, dst):
    return torch.zeros_like(x).index_add(0, dst, F.silu(x[src] @ w)).softmax(1)


def graph(nodes=4, edges=9):
    return leaf(nodes, 3), leaf(3, 3), *torch.randint(nodes, (2, edges)).clone().unbind()
