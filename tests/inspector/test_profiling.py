"""`gk_backend.profile`, and our kernels in `torch.profiler`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.inspector import profiling
from gk_backend.pipeline import compiled as compiled_module
from gk_backend.runtime import launcher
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


STRICT = {"strict": True}


def test_a_profile_has_each_kernel_and_library_call():
    def twice(x, weight):
        return layer(layer(x, weight), weight)

    profile = gk_backend.profile(twice, torch.randn(64, 16), torch.randn(16, 16), options=STRICT, repeats=3)
    rows = {(t.name, t.is_library_call, t.calls, t.moved_bytes) for t in profile.timings}
    activation, weight = 64 * 16 * 4, 16 * 16 * 4
    assert rows == {
        ("aten.mm.default", True, 2, 2 * (2 * activation + weight)),
        ("tanh_mul_softmax_0", False, 2, 4 * activation),
    }
    shown = profile._repr_mimebundle_()
    assert all("tanh_mul_softmax_0" in text and "eager" in text for text in shown.values())
    assert "<svg" in shown["text/html"]


def test_each_time_goes_to_its_own_step(monkeypatch):
    """On a clock that only matrix products and copies advance."""

    def timed(function, seconds):
        def run(*args):
            clock[0] += seconds
            return function(*args)

        return run

    def now():
        clock[0] += 1e-9
        return clock[0]

    clock = [0.0]
    monkeypatch.setattr(profiling, "_now", now)
    monkeypatch.setattr(profiling, "_copy_seconds", lambda nbytes, device: nbytes / 1000)
    resolve = launcher.operators.resolve
    monkeypatch.setattr(launcher.operators, "resolve", lambda target: timed(resolve(target), 5))
    profile = gk_backend.profile(layer, torch.randn(8, 16), torch.randn(16, 4), options=STRICT, repeats=3)
    product, kernel = profile.timings
    assert (product.name, product.seconds, profile.seconds) == ("aten.mm.default", pytest.approx(5), pytest.approx(5))
    assert max(kernel.seconds, profile.eager_seconds) < 1e-6
    assert product.bytes_per_second == pytest.approx(product.moved_bytes / 5)
    assert kernel.copy_bytes_per_second == pytest.approx(1000)


def test_profiling_a_training_step_times_backward_and_takes_the_step_back():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(x):
        model(x.mul_(2)).square().sum().backward()
        optimizer.step()

    def state():
        return copy.deepcopy((model.state_dict(), [p.grad for p in model.parameters()], x, torch.get_rng_state()))

    before = state()
    profile = gk_backend.profile(step, x, options=STRICT, repeats=2)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert any("(backward)" in timing.name for timing in profile.timings)


def test_a_compiled_function_is_profiled_too_and_stays_compiled():
    compiled, args = compile_strictly(layer), (torch.randn(8, 16), torch.randn(16, 4))
    compiled(*args)
    assert len(gk_backend.profile(compiled, *args, options=STRICT, repeats=1).timings) == 2
    with gk_backend.record() as report:
        compiled(*args)
    assert not report.graphs


def test_profile_refuses_what_it_cannot_time():
    args = torch.randn(8, 16), torch.randn(16, 4)
    with pytest.raises(ValueError, match="repeats must be a positive integer"):
        gk_backend.profile(layer, *args, repeats=0)
    with pytest.raises(TypeError, match="a function or a module, not a Tensor"):
        gk_backend.profile(*args)
    pytest.importorskip("triton")
    with pytest.raises(ValueError, match="are interpreted"):
        gk_backend.profile(layer, *args, options={"target": "triton"})
