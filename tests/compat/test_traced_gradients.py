"""`torch.autograd.grad` stays in the graph only where it gives eager's result there."""

import pytest
import torch

import gk_backend
from gk_backend.compat import traced_gradients
from whole_support import graphs_of, whole


def slope(x, weight):
    energy = (x * weight).sin().sum()
    return energy, torch.autograd.grad(energy, x, create_graph=True)[0]


def leaves(count=2):
    return [torch.randn(5, requires_grad=True) for _ in range(count)]


def test_energy_and_forces_are_one_graph():
    compiled, (x, weight) = whole(slope), leaves()
    assert graphs_of(compiled, slope, x, weight) == 1
    want, got = (torch.autograd.grad(run(x, weight)[1].square().sum(), [x, weight]) for run in (slope, compiled))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("is_first", [False, True])
def test_an_input_that_was_computed_from_the_target(is_first):
    compiled, (x, weight) = whole(slope), leaves()
    for given in [x * 2, weight] if is_first else [weight, x * 2]:
        graphs_of(compiled, slope, x, given)


def test_a_target_that_was_computed_from_another():
    def slopes(x, y):
        return torch.autograd.grad((x * y).sin().sum(), [x, y], create_graph=True)

    compiled, (x, y) = whole(slopes), leaves()
    assert graphs_of(compiled, slopes, x, y) == 1
    graphs_of(compiled, slopes, x, x * 2)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_hook_on_the_target(is_first):
    compiled, (x, weight) = whole(slope), leaves()
    if not is_first:
        compiled(x, weight)
    x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    graphs_of(compiled, slope, x, weight)


def test_a_hook_that_the_function_registers():
    def hooked(x, weight):
        x.register_hook(lambda gradient: gradient * 5)
        return slope(x, weight)

    x, weight = leaves()
    torch.testing.assert_close(*(run(x.detach().requires_grad_(), weight) for run in (whole(hooked), hooked)))


def test_a_refusal_holds_where_the_program_has_turned_the_setting_on():
    x, _ = leaves()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        graphs_of(whole(slope), slope, x, torch.randn(5))


def test_backward_calls_the_hooks_of_parameters():
    (weight,), seen = leaves(1), []
    weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    whole(lambda x: (x * weight).sum().backward())(torch.arange(5.0))
    assert [each.tolist() for each in seen] == [[0, 1, 2, 3, 4]]


def test_a_leaf_that_the_model_makes_and_returns():
    def strained(x):
        strain = x.new_zeros(5, requires_grad=True)
        energy = (x * (1 + strain)).sin().sum()
        return strain, energy, torch.autograd.grad(energy, strain, create_graph=True)[0]

    x = torch.randn(5)
    results = [run(x) for run in (strained, whole(strained))]
    for _, _, stress in results:
        stress.sum().backward()
    torch.testing.assert_close(*([strain.grad, *rest] for strain, *rest in results))


@pytest.mark.parametrize("trains", [False, True])
def test_a_leaf_that_the_model_makes_and_keeps(trains):
    def strained(x, weight):
        strain = x.new_zeros(5, requires_grad=True)
        energy = (x * weight * (1 + strain)).sin().sum()
        return energy, torch.autograd.grad(energy, strain, create_graph=True)[0]

    x, weight, compiled = torch.randn(5), torch.randn(5, requires_grad=trains), whole(strained)
    assert graphs_of(compiled, strained, x, weight) == 1
    if trains:
        want, got = (torch.autograd.grad(run(x, weight)[1].sum(), weight) for run in (strained, compiled))
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("flags", "is_cut"), [({}, True), ({"create_graph": False}, True), ({"retain_graph": True}, False)]
)
def test_a_long_trace_is_not_repeated_to_learn_that_its_graph_is_freed(flags, is_cut, monkeypatch):
    def freeing(x, weight):
        energy = (x * weight).sin().sum()
        if "retain_graph" in flags:
            return energy, torch.autograd.grad(energy, x, retain_graph=True)
        return energy, torch.autograd.grad(energy, x, create_graph=False) if flags else torch.autograd.grad(energy, x)

    monkeypatch.setattr(traced_gradients, "LONG_TRACE", 2)
    with gk_backend.record() as report:
        graphs_of(whole(freeing), freeing, *leaves())
    assert ["frees the graph of a large model" in str(each) for each in report.graph_breaks] == [True] * is_cut
