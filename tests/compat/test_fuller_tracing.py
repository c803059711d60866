"""`gk_backend.compile` is `torch.compile` to its caller, and leaves plain `torch.compile` alone."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo import config

import gk_backend
from gk_backend.pipeline import driver
from support import assert_same
from whole_support import AROUND_ONE_BREAK, LIBRARY_ONLY, graphs_of, needs_nested_breaks, plain, whole


def masked(x):
    y = x.sin()
    return y[y > 0].cos().sum()


class Branching(nn.Module):
    def forward(self, x):
        return x.cos() if x.sum() > 0 else x.sin()


class Masking(nn.Module):
    def forward(self, x):
        return x * masked(x)


class Layers(nn.Module):
    """Plain `torch.compile` gives up on this frame."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Masking(), nn.Linear(4, 4), nn.Linear(4, 4), Branching(), nn.Linear(4, 4)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def test_it_is_a_decorator_with_or_without_arguments():
    x = torch.randn(50)
    for decorate in (
        gk_backend.compile,
        gk_backend.compile(options={"strict": True}),
        gk_backend.compile(mode="default"),
    ):
        compiled = decorate(masked)
        assert compiled.__name__ == "masked"
        assert_same(compiled(x), masked(x))


def test_it_decorates_a_method():
    class Scaled:
        scale = 3

        @gk_backend.compile(options=LIBRARY_ONLY)
        def of(self, x, *, shift):
            return x * self.scale + shift

    assert Scaled().of(torch.ones(2), shift=1).tolist() == [4, 4]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes no backend"):
        gk_backend.compile(masked, backend="inductor")
    with pytest.raises(Exception, match="no option 'fast'"):
        gk_backend.compile(masked, options={"fast": True})(torch.randn(5))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_module_is_wrapped_as_by_torch_compile(copied):
    model, x = Layers(), torch.randn(5, 4)
    compiled = whole(model)
    assert isinstance(compiled, type(plain(model)))
    assert compiled.state_dict().keys() == plain(model).state_dict().keys() and compiled.layers is model.layers
    twin = copied(compiled)
    assert twin.layers[1].weight is not model.layers[1].weight
    assert graphs_of(twin, model, x) == AROUND_ONE_BREAK


def test_hooks_of_the_module_run():
    model, x = Layers(), torch.randn(5, 4)
    model.register_forward_hook(lambda module, inputs, result: result + 1)
    assert graphs_of(whole(model), model, x)


def test_compiling_a_function_again_reuses_its_graphs():
    x = torch.randn(50)
    assert [graphs_of(whole(masked), masked, x) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("order", [(plain, whole), (whole, plain)], ids=["plain first", "plain last"])
@pytest.mark.parametrize(
    "make", [lambda: masked, pytest.param(Layers, marks=needs_nested_breaks)], ids=["mask", "loop"]
)
def test_both_fronts_on_one_model(make, order):
    model, x = make(), torch.randn(5, 4)
    alone = {}
    for front in order:
        torch.compiler.reset()
        alone[front] = graphs_of(front(model), model, x)
    torch.compiler.reset()
    compiled = {front: front(model) for front in order}
    assert alone[plain] != alone[whole]
    assert {front: graphs_of(compiled[front], model, x) for front in order} == alone
    for front in order:
        with mock.patch.object(
            driver.CompiledGraph, "__call__", autospec=True, side_effect=driver.CompiledGraph.__call__
        ) as run:
            assert graphs_of(compiled[front], model, x) == 0
        assert run.call_count == alone[front]


def test_no_setting_holds_outside_tracing():
    def settings():
        return (
            config.capture_scalar_outputs,
            config.trace_autograd_ops,
            config.nested_graph_breaks,
            config.recompile_limit,
        )

    before, seen = settings(), []

    def program(x):
        torch.compiler.disable(lambda: seen.append(settings()))()
        return masked(x)

    whole(program)(torch.randn(9))
    assert [*seen, settings()] == [before, before]


def test_it_recompiles_more_often_than_dynamo_would():
    def scaled(x, kind):
        return x * len(kind)

    compiled, x = whole(scaled), torch.randn(3)
    assert sum(graphs_of(compiled, scaled, x, "a" * count) for count in range(12)) == 12


@pytest.mark.parametrize(("sizes", "graphs"), [((1788, 1790, 1803), 1), ((1000, 1790, 1803), 2), ((99, 98, 97), 2)])
def test_a_size_that_looks_counted_is_symbolic_at_once(sizes, graphs):
    def gathered(x, index):
        return x[index] * 2

    compiled, x = whole(gathered), torch.randn(64, 3)
    assert sum(graphs_of(compiled, gathered, x, torch.randint(64, (size,))) for size in sizes) == graphs


def test_dynamic_false_keeps_every_size_fixed():
    compiled = whole(torch.sin, dynamic=False)
    assert sum(graphs_of(compiled, torch.sin, torch.randn(size)) for size in (1788, 1790)) == 2


def test_dynamic_shapes_finds_the_arguments_that_it_names():
    spec = pytest.importorskip("torch.fx.experimental.dynamic_spec")
    compiled = whole(masked, dynamic_shapes={"x": spec.TensorSpec([spec.ShapeVar("rows"), None])})
    assert sum(graphs_of(compiled, masked, torch.randn(rows, 3)) for rows in (4, 5, 6)) == 1


def squeezed(x):
    found = (x > 0).nonzero().squeeze()
    return x * found.dim()


def largest_or_zero(x):
    try:
        return x[x > 0].max()
    except RuntimeError:
        return x * 0


def share_or_zero(x):
    try:
        return x * (1 / (x > 0).sum().item())
    except ZeroDivisionError:
        return x * 0


@pytest.mark.parametrize("program", [squeezed, largest_or_zero, share_or_zero])
def test_a_selection_of_one_or_none(program):
    compiled = whole(program)
    for shift in 0.5, 1.5, 2.5:
        graphs_of(compiled, program, torch.arange(3.0) - shift)


def test_an_item_after_a_write_to_data():
    def counted(x):
        count = x.sum()
        before = count.item()
        count.data.add_(1)
        return x * before, x * count.item()

    assert graphs_of(whole(counted), counted, torch.arange(4))


def test_squeezing_a_known_axis_of_a_selection_is_no_break():
    def program(x):
        return (x > 0).nonzero().squeeze(-1) * 2

    assert graphs_of(whole(program), program, torch.randn(9)) == 1


def as_a_list(x):
    return x.cos() * len((x > 0).nonzero().flatten().tolist())


def test_where_fuller_tracing_fails_the_report_says_why():
    x = torch.randn(7)
    with gk_backend.record() as report:
        assert_same(whole(as_a_list)(x), as_a_list(x))
    assert any("had to trace it less fully: GuardOnDataDependent" in str(each) for each in report.graph_breaks)


def test_an_error_of_the_program_is_raised():
    with pytest.raises(RuntimeError, match="size|broadcast"):
        whole(lambda x: x + x[1:])(torch.randn(5))


def test_fullgraph_names_the_break_and_not_what_plain_tracing_lacks():
    with pytest.raises(Exception, match="Data-dependent branching"):
        whole(lambda x: Branching.forward(None, masked(x)), fullgraph=True)(torch.randn(5))


def test_strict_is_not_hidden_by_another_attempt():
    failures = KeyError("ours"), AssertionError("tried again")
    with mock.patch.object(driver, "run_passes", side_effect=failures), pytest.raises(Exception, match="ours"):
        whole(masked)(torch.randn(5))


def test_explain_and_profile_trace_as_the_compiled_object_does():
    x = torch.randn(50)
    assert len(gk_backend.explain(masked, x).graphs) > 1
    assert len(gk_backend.explain(whole(masked), x).graphs) == 1
    assert len(gk_backend.explain(whole(Layers().requires_grad_(False)), torch.randn(5, 4)).graphs) == AROUND_ONE_BREAK
    with gk_backend.record() as report:
        gk_backend.profile(whole(masked), x, repeats=1)
    assert len(report.graphs) == 1
