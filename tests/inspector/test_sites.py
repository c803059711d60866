"""Kernels, library calls and graphs in the user's terms: modules, lines, names and counts."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.compat.nested_breaks import RESUMES_IN_CALLS
from inspected import Block, Stack, installed, text_of, whole
from support import compile_strictly, explain_strictly


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"first": nn.Linear(4, 6), "last": nn.Sequential(nn.Tanh(), nn.Linear(6, 2))})

    def forward(self, x):
        hidden = self.parts["first"](x)
        return self.parts["last"](hidden)


PLACES = {
    (("parts.first",), 'hidden = self.parts["first"](x)'),
    (("parts.last.1",), 'return self.parts["last"](hidden)'),
}


def places(items):
    return {(each.modules, *map(text_of, each.lines)) for each in items}


def test_each_kernel_and_call_has_its_module_and_line_forward_and_backward():
    forward, backward = explain_strictly(Field(), torch.randn(8, 4, requires_grad=True)).graphs
    assert places(forward.library_calls) == places(backward.library_calls) == PLACES
    for graph in forward, backward:
        assert "parts.last.0" in {module for kernel in graph.kernels for module in kernel.modules}
        assert all(kernel.modules and kernel.lines for kernel in graph.kernels)
    assert forward.name == backward.name and forward.name.startswith("Field.forward, test_sites.py:")


@pytest.mark.parametrize("front", [compile_strictly, whole])
def test_so_do_those_of_higher_derivatives(front):
    model, x = Field(), torch.randn(8, 4, requires_grad=True)

    def forces(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    with gk_backend.record() as report:
        compiled = front(forces) if front is whole else front(forces, fullgraph=False)
        compiled(x).square().sum().backward()
    for graph in report.graphs:
        assert graph.library_calls and places(graph.library_calls) - PLACES == set()
    assert {graph.number for graph in report.graphs} == {0}
    assert max(graph.order for graph in report.graphs) == (1 if front is whole else 2)
    assert front is whole or "Graph 0, derivative 2: " in str(report)


def test_a_librarys_line_comes_with_the_users_line_that_led_to_it(tmp_path, monkeypatch):
    library = installed(tmp_path, monkeypatch, "def act(x):\n    y = x.sin()\n    print(end='')\n    return y.exp()")

    def fn(x):
        return library.act(x)

    before, after = explain_strictly(fn, torch.ones(3)).graphs
    assert places(before.kernels) == {((), "return library.act(x)", "y = x.sin()")}
    assert places(after.kernels) == {((), "return library.act(x)", "return y.exp()")}


def test_a_graph_that_serves_three_layers_names_and_counts_them_all():
    report = explain_strictly(Stack(3).requires_grad_(False), torch.randn(8, 4))
    first, second = report.graphs
    assert first.calls == second.calls == 3 and "runs 3 times" in str(report)
    assert first.library_calls[0].modules == tuple(f"blocks.{n}.linear" for n in range(3))
    assert {*second.kernels[0].modules} == {f"blocks.{n}{part}" for n in range(3) for part in ("", ".norm")}
    assert report.total(lambda graph: graph.after).moved_bytes == 3 * sum(g.after.moved_bytes for g in report.graphs)
    assert "6 launches and 3 library calls" in report._repr_mimebundle_()["text/html"]


def test_record_counts_the_calls_in_its_block_and_no_later_ones():
    compiled = compile_strictly(torch.sin)
    with gk_backend.record() as report:
        for _ in range(3):
            compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert report.graphs[0].calls == 3 and not report.graphs[0].compiled.watchers


def test_each_backward_is_paired_with_its_forward():
    with gk_backend.record() as report:
        compile_strictly(Block(), fullgraph=False)(torch.randn(8, 4)).sum().backward()
    titles = ["Graph 0, forward", "Graph 1, forward", "Graph 1, backward", "Graph 0, backward"]
    assert [graph.title for graph in report.graphs] == titles
    assert [graph.forward for graph in report.graphs] == [None, None, *report.graphs[1::-1]]
    assert [line[:7] for line in str(report).splitlines() if line[:6] == "Graph " and ":" in line][:4] == [
        *["Graph 0"] * 2,
        *["Graph 1"] * 2,
    ]


@pytest.mark.skipif(not RESUMES_IN_CALLS, reason="a break inside a call breaks each caller")
def test_a_frame_that_is_resumed_inside_a_graph_keeps_its_module():
    model = nn.Sequential()
    model.first, model.second = Block(), Block()
    report = gk_backend.explain(whole(lambda x: model.second(model.first(x)).exp()), torch.randn(8, 4))
    sites = (site for graph in report.graphs for kernel in graph.kernels for site in kernel.sites)
    found = {site.module for site in sites if "hidden.cos()" in site.own.text}
    assert found == {"first", "first.norm", "second", "second.norm"}


def test_modules_outside_the_model_are_named_by_their_class():
    model, loss = Field(), nn.MSELoss()
    forward, _ = explain_strictly(lambda x: loss(model(x), x[:, :2]), torch.randn(8, 4)).graphs
    assert "(MSELoss)" in forward.kernels[-1].modules and places(forward.library_calls) == PLACES


def test_a_report_does_not_keep_the_model_alive():
    model = Field()
    report, alive = explain_strictly(model, torch.randn(8, 4)), weakref.ref(model)
    del model
    torch.compiler.reset()
    gc.collect()
    assert alive() is None and places(report.graphs[0].library_calls) == PLACES


def test_watching_changes_nothing_that_is_compiled(tmp_path):
    model, x = Field(), torch.randn(8, 4, requires_grad=True)

    def launchers(folder):
        torch.compiler.reset()
        compiled = gk_backend.compile(forces, options={"strict": True, "dump_dir": tmp_path / folder})
        compiled(x).square().sum().backward()
        return sorted(path.read_text() for path in (tmp_path / folder).glob("*/launcher.py"))

    def forces(x):
        hidden = model(x)
        return torch.autograd.grad((hidden * hidden.sin()).sum(), x, create_graph=True)[0]

    with gk_backend.record():
        watched = launchers("watched")
    assert watched == launchers("alone") and len(watched) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_two_models_that_share_a_graph_have_their_own_paths(order):
    models = [compile_strictly(Field()) for _ in range(2)]
    (graph, _) = gk_backend.explain(lambda x: [model(x) for model in models[::order]], torch.randn(8, 4)).graphs
    assert {*graph.library_calls[0].modules} == {"parts.first", "(Field).parts.first"}


def test_layers_that_are_called_through_another_method_have_their_own_paths():
    model = Stack(3).requires_grad_(False)
    report = explain_strictly(lambda x: [block.forward(x) for block in model.blocks], torch.randn(8, 4))
    assert report.graphs[0].library_calls[0].modules == tuple(f"blocks.{n}.linear" for n in range(3))


def test_a_block_keeps_no_model_alive_and_names_only_so_many():
    compiled, alive = compile_strictly(Field()), []
    with gk_backend.record() as report:
        for _ in range(40):
            compiled(x := torch.randn(8, 4))
            model = nn.Sequential(nn.Linear(4, 4), compiled)
            alive.append(weakref.ref(model)), model(x.detach())
        gc.collect()
        assert sum(each() is not None for each in alive) == 1
    assert len(report.classes) < 50


def test_a_backward_is_paired_with_its_forward_on_another_thread():
    def first(x):
        return x.sin()

    def second(x):
        return x.cos()

    results = []
    with gk_backend.record() as report:
        for fn in first, second:
            with ThreadPoolExecutor(1) as fresh:
                results.append(fresh.submit(compile_strictly(fn), torch.ones(3, requires_grad=True)).result())
        results[0].sum().backward()
    assert report.graphs[-1].forward is report.graphs[0]


def test_a_backward_that_never_runs_is_not_counted():
    compiled = compile_strictly(torch.sin, dynamic=True)
    with gk_backend.record() as report:
        compiled(torch.ones(3, requires_grad=True))
    assert [(graph.kind, graph.calls) for graph in report.graphs] == [("forward", 1), ("backward", 0)]
