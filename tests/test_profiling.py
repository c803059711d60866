"""`gk_backend.profile`, and our kernels in `torch.profiler`."""

import pickle

import torch

import gk_backend
from gk_backend.pipeline import compiled as compiled_module
from support import compile_strictly


def layer(x, weight):
    return (x @ weight).tanh().mul(2).softmax(1)


def ranges(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        result = run()
    return result, [event.name for event in profiler.events()]


def test_kernels_show_by_name_in_the_torch_profiler(target):
    x, weight = torch.randn(8, 16), torch.randn(16, 4, requires_grad=True)
    compiled = compile_strictly(layer, target=target)
    with gk_backend.record() as report:
        want = torch.autograd.grad(compiled(x, weight)[0, 0], weight)
    got, names = ranges(lambda: torch.autograd.grad(compiled(x, weight)[0, 0], weight))
    torch.testing.assert_close(got, want)
    launched = [f"graphkernel::{step.unit.kernel.name}" for graph in report.graphs for step in graph.program.launches]
    assert [name for name in names if name.startswith("graphkernel::")] == launched and len(launched) >= 2
    assert names.count("aten::mm") == 2


def test_launches_open_no_range_without_a_profiler(monkeypatch):
    b = gk_backend.GraphBuilder()
    b.set_outputs([b.exp(b.parameter([4], torch.float32))])
    function, x = gk_backend.compile_graph(b.get(), {"strict": True}), torch.ones(4)
    assert "graphkernel::exp_0" in ranges(lambda: function(x))[1]
    monkeypatch.setattr(compiled_module, "named_range", None)
    for each in (function, pickle.loads(pickle.dumps(function))):
        torch.testing.assert_close(each(x)[0], x.exp())
