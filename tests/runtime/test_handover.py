"""Backward takes over forward's plan of an index."""

from unittest import mock

import pytest
import torch

from gk_backend.targets.cpu.planner import NativePlanner
from support import compile_strictly, whole


def centred(x, index):
    total = x.new_zeros(2000, 16).index_add(0, index, x)
    return x - total.index_select(0, index)


@pytest.fixture
def plans_made():
    with mock.patch.object(NativePlanner, "__call__", autospec=True, side_effect=NativePlanner.__call__) as planner:
        yield planner


def operands():
    return whole(5000, 16).requires_grad_(), torch.randint(2000, (5000,))


def test_a_step_plans_its_index_once(plans_made):
    compiled = compile_strictly(centred)
    for step in range(1, 4):
        (x, index), seed = operands(), whole(5000, 16)
        got, want = (torch.autograd.grad(fn(x, index), x, seed) for fn in (compiled, centred))
        assert torch.equal(*got, *want)
        assert plans_made.call_count == step


def test_an_index_that_changed_unnoticed_is_planned_again(plans_made):
    (x, index), seed = operands(), whole(5000, 16)
    results = [fn(x, index) for fn in (compile_strictly(centred), centred)]
    index.data.copy_(index.flip(0))
    got, want = (torch.autograd.grad(result, x, seed) for result in results)
    assert torch.equal(*got, *want)
    assert plans_made.call_count == 2


def test_a_plan_that_backward_does_not_take_is_not_kept_again():
    compiled = compile_strictly(lambda x, index: x.new_zeros(2000, 16).index_add(0, index, x))
    first = compiled(*operands())
    assert len(first.grad_fn.plans.kept) == 1
    first.sum().backward()
    assert not hasattr(first.grad_fn, "plans")
    assert not hasattr(compiled(*operands()).grad_fn, "plans")
