"""`record`, `explain` and the printed report."""

import copy
import io
import random
import sys
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import gk_backend
from gk_backend.pipeline import progress
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.targets.cpu.toolchain import Toolchain
from support import check, compile_strictly, deterministic, library_ops


def layer(x, weight):
    return (x @ weight).tanh().mul(2).t()


def operands(rows=8):
    return torch.randn(rows, 16), torch.randn(16, 4, requires_grad=True)


def with_break(x):
    y = x.sin() + 1
    torch._dynamo.graph_break()
    return y.cos() * 2


def outline(report):
    return [
        (graph.kind, [(k.name, k.source) for k in graph.kernels], graph.launches, graph.library_calls, graph.peak_bytes)
        for graph in report.graphs
    ]


def test_record_collects_the_graphs_compiled_in_its_block():
    with gk_backend.record() as report:
        compile_strictly(layer)(*operands()).sum().backward()
    compile_strictly(with_break, fullgraph=False)(torch.randn(3))
    forward, backward = report.graphs
    assert (forward.kind, backward.kind) == ("forward", "backward")
    assert [call.op for call in forward.library_calls] == ["aten.mm.default"]
    assert "matrix products" in forward.library_calls[0].reason
    assert forward.launches == len(forward.kernels) == 1
    assert forward.kernels[0].name in forward.kernels[0].source
    assert forward.peak_bytes >= 8 * 4 * 4
    assert {"input", "partition", "build"} <= set(forward.seconds)


def test_a_plan_is_a_launch_on_the_cpu_and_a_sort_for_triton(target, set_threads):
    def gather_and_sum(x, source, destination):
        return torch.zeros_like(x).index_add(0, destination, x[source])

    edges = torch.randint(20_000, (2, 400_000))
    set_threads(16)
    with deterministic():
        report = gk_backend.explain(gather_and_sum, torch.randn(20_000, 64), *edges, options={"target": target})
    (graph,) = report.graphs
    assert "plan(" in graph.program.dump()
    assert library_ops(report) == ({"aten.sort.stable"} if target == "triton" else set())
    assert graph.launches == len(graph.program.launches) + (target == "auto")
    (strategy,) = (decision for decision in graph.decisions if decision.stage == "segment_atomic_add")
    assert strategy in set(graph.decisions)
    assert strategy.verdict in str(report) and strategy.reason in str(report)


def test_a_printed_report_folds_repeated_layers():
    def text(depth):
        model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))))
        report = gk_backend.explain(model.requires_grad_(False), torch.randn(4, 8))
        assert repr(report) == str(report)
        return str(report)

    short, long = text(3), text(9)
    assert len(short.splitlines()) == len(long.splitlines())
    assert "9 library calls" in long and "matrix products" in long


def test_explain_shows_what_compiling_would_do(monkeypatch):
    recorded = check(layer, *operands(), grad=True)
    for owner, name in [(CompiledGraph, "load"), (Toolchain, "build")]:
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("explain built a kernel"))
    assert outline(gk_backend.explain(layer, *operands())) == outline(recorded)


def test_explain_takes_options_and_dynamic():
    pytest.importorskip("triton")
    with torch.no_grad():
        (graph,) = gk_backend.explain(layer, *operands(), options={"target": "triton"}, dynamic=True).graphs
    assert graph.kind == "inference" and "tl.store" in graph.kernels[0].source
    assert graph.program.hints


def test_explain_gets_past_graph_breaks():
    def branching(x):
        return with_break(x) if x.sum() > 0 else x

    assert len(gk_backend.explain(branching, torch.ones(3)).graphs) == 3


def test_explain_sees_into_a_compiled_model_and_builds_nothing(monkeypatch):
    compiled = torch.compile(with_break, backend="graphkernel")
    monkeypatch.setattr(CompiledGraph, "load", lambda _: pytest.fail("explain built a kernel"))
    assert len(gk_backend.explain(lambda x: compiled(x), torch.ones(3)).graphs) == 2


def test_explain_gets_past_higher_order_ops():
    def fn(x):
        y = torch.utils.checkpoint.checkpoint(torch.sigmoid, x * 2, use_reentrant=False)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    kinds = [graph.kind for graph in gk_backend.explain(fn, torch.ones(3, requires_grad=True)).graphs]
    assert kinds == ["forward", "backward"]


def test_explain_leaves_tensors_as_they_were():
    total, turned, calls = torch.zeros(3), torch.arange(6.0).view(2, 3), 0

    def fn(x, weight, hidden):
        nonlocal calls
        calls += 1
        x[1:].add_(1)
        total.add_(x * weight)
        hidden.mul_(2)
        torch._dynamo.graph_break()
        x.mul_(3)
        torch.compiler.disable(lambda: turned.t_().zero_())()
        return x + total

    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    hidden = weight.exp()
    pending = (x * weight + hidden).sum()
    assert gk_backend.explain(fn, x, weight, hidden).graphs
    assert (x.tolist(), total.tolist(), turned.tolist()) == ([1, 1, 1], [0, 0, 0], [[0, 1, 2], [3, 4, 5]])
    assert calls == 0 and not total.requires_grad and weight.grad is None
    pending.backward()  # raises if a version has changed
    torch.testing.assert_close(weight.grad, 1 + weight.detach().exp())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("latest", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.latest = x.mean(0)
        return self.layers(x)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_explain_leaves_a_training_step_undone(has_gradients):
    model, x = Stateful(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    if has_gradients:
        model(x).square().sum().backward()

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy((model.state_dict(), model.calls, gradients, optimizer.state_dict()["state"]))

    before = state()
    assert "backward" in [graph.kind for graph in gk_backend.explain(step, x).graphs]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_explain_leaves_random_state_as_it_was_even_if_the_call_raises():
    generator, x = torch.Generator(), torch.ones(3)

    def fn(x):
        x += torch.rand(3) + random.random() + torch.rand(3, generator=generator)
        torch._dynamo.graph_break()
        raise KeyError("the user's own")

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), generator.get_state().tolist(), x.tolist()

    before = state()
    with pytest.raises(KeyError, match="the user's own"):
        gk_backend.explain(fn, x)
    assert state() == before


def test_explain_lets_a_lazy_module_make_its_parameters():
    model, twin, x = nn.LazyLinear(3), nn.LazyLinear(3), torch.ones(2, 4)
    gk_backend.explain(model, x)
    torch.testing.assert_close(model(x), twin(x))


def test_explain_teaches_dynamo_no_dynamic_sizes():
    for rows in (5, 6):
        assert not gk_backend.explain(layer, *operands(rows)).graphs[0].program.hints
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(layer.__code__)
    with gk_backend.record() as report:
        compile_strictly(layer, dynamic=None)(*operands(7))
    assert not report.graphs[0].program.hints


def test_explain_keeps_earlier_compilations_and_uses_no_recompiles():
    counter = CompileCounter()
    compiled = torch.compile(with_break, backend=counter, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        compiled(torch.ones(2))
        for size in (2, 3, 4):
            assert len(gk_backend.explain(with_break, torch.ones(size)).graphs) == 2
        compiled(torch.ones(2))
        assert counter.frame_count == 2
        compiled(torch.ones(3))
        assert counter.frame_count == 4
        assert len(gk_backend.explain(with_break, torch.ones(5)).graphs) == 2


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream, ticked = io.StringIO(), threading.Event()
    stream.isatty = lambda: is_terminal
    update = progress._Line.update
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress._Line, "update", lambda line: (update(line), ticked.set()))
    with progress.showing("tracing"), progress.showing("building"):
        ticked.wait()
    assert "graphkernel: building" in stream.getvalue() if is_terminal else stream.getvalue() == ""
