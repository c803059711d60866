"""A backward pass runs only what leads from its seeds to the gradients that it wants."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gk_backend
from gk_backend.gradients import stages
from gk_backend.pipeline import driver
from support import compile_strictly, counting_plans, our_warnings


def network(x, first, second):
    return ((x @ first).tanh() @ second).sin()


def leaves():
    return [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (8, 7), (7, 6))]


def test_forces_compute_no_gradient_of_a_weight():
    inputs = leaves()
    with gk_backend.record() as report, mock.patch.object(stages, "record", side_effect=AssertionError):
        got = torch.autograd.grad(compile_strictly(network)(*inputs).sum(), inputs[0])
    torch.testing.assert_close(got, torch.autograd.grad(network(*inputs).sum(), inputs[0]))
    _, backward = report.graphs
    assert [call.op for call in backward.library_calls] == ["aten.mm.default"] * 2


def test_so_does_a_graph_with_a_custom_function():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, seed: 2 * seed)

    def fn(*inputs):
        return Doubled.apply(network(*inputs))

    inputs = leaves()
    with gk_backend.record() as report:
        got = torch.autograd.grad(compile_strictly(fn)(*inputs).sum(), inputs[0])
    torch.testing.assert_close(got, torch.autograd.grad(fn(*inputs).sum(), inputs[0]))
    assert len(report.graphs[-1].library_calls) == 2


def three_results(x, y, index):
    parts = (x * y).split(3, 1)
    return parts[0].sqrt(), torch.cat([parts[1][index], y[index, :3]]).exp() @ x[:3], x.log()


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_choice_of_seeds_and_gradients(dynamic):
    """A zero in `x` gives two of the results an infinite slope."""
    x, y, index = torch.rand(5, 6), torch.rand(5, 6, requires_grad=True), torch.tensor([0, 4, 4])
    x[0, 0] = 0
    x.requires_grad_()
    compiled = compile_strictly(three_results, dynamic=dynamic)
    for used, wanted in itertools.product([(0,), (1,), (2,), (1, 2)], [[x], [y], [x, y]][:: 1 + dynamic]):
        found = []
        for run in three_results, compiled:
            results = run(x, y, index)
            found.append(torch.autograd.grad([results[at].sum() for at in used], wanted, allow_unused=True))
        torch.testing.assert_close(*found, equal_nan=True)


def test_a_pass_that_a_checkpoint_repeats_inside_a_partial_one():
    def gradient(run):
        def body(*inputs):
            inner = [each.detach().requires_grad_() for each in inputs]
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                run(*inner).sum().backward()
            return run(inputs[0], inputs[1] * inner[1].grad, inputs[2])

        return torch.autograd.grad(checkpoint(body, *inputs, use_reentrant=False).sum(), inputs[0])

    inputs = [each.double() for each in leaves()]
    torch.testing.assert_close(gradient(compile_strictly(network)), gradient(network))


def test_only_what_runs_is_planned_and_a_later_process_finds_it(empty_cache):
    inputs, counts = leaves(), []
    for wanted in inputs[:1], inputs[:1], inputs:
        torch.compiler.reset()
        with counting_plans() as plans:
            got = torch.autograd.grad(compile_strictly(network)(*inputs).sum(), wanted)
        torch.testing.assert_close(got, torch.autograd.grad(network(*inputs).sum(), wanted))
        counts.append(plans.call_count)
    assert counts == [2, 0, 1]


def test_a_part_that_cannot_be_planned_is_still_right(nothing_warned_yet):
    inputs = leaves()
    total = torch.compile(network, backend="graphkernel")(*inputs).sum()
    with our_warnings() as warned, mock.patch.object(driver, "run_passes", side_effect=KeyError("ours")):
        got = torch.autograd.grad(total, inputs[0])
    torch.testing.assert_close(got, torch.autograd.grad(network(*inputs).sum(), inputs[0]))
    assert ["runs without generated kernels" in message for message in warned()] == [True]
