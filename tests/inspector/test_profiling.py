"""`gk_backend.profile`, and our kernels in `torch.profiler`."""

import copy
import io
import pickle
import sys
from functools import partial

import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.inspector import limits
from gk_backend.pipeline import compiled as compiled_module
from gk_backend.runtime import launcher
from inspected import BYTES_A_SECOND, OPERATIONS_A_SECOND, Slow, Stack, slow, text_of, whole
from stand_ins import under_hollow
from support import compile_strictly, explain_strictly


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


def close(value):
    return pytest.approx(value, abs=1e-3)


def test_a_profile_has_each_kernel_and_each_line_of_a_library_call():
    def fn(x, weight, other):
        first = layer(layer(x, weight), weight)
        return first @ other

    args = torch.randn(64, 16), torch.randn(16, 16), torch.randn(16, 8)
    profile = gk_backend.profile(fn, *args, options=STRICT, repeats=3)
    rows = {(t.name, t.is_library_call, t.calls, t.moved_bytes, *map(text_of, t.lines)) for t in profile.timings}
    activation, weight, in_layer = 64 * 16 * 4, 16 * 16 * 4, "return (x @ weight).tanh().mul(2).softmax(1)"
    assert rows == {
        ("aten.mm.default", True, 2, 2 * (2 * activation + weight), in_layer),
        ("aten.mm.default", True, 1, activation + weight // 2 + activation // 2, "return first @ other"),
        ("tanh_mul_softmax_0", False, 2, 4 * activation, in_layer),
    }
    assert sorted(t.operations for t in profile.timings if t.is_library_call) == [2 * 64 * 16 * 8, 4 * 64 * 16 * 16]
    assert all("tanh_mul_softmax_0" in text and "eager" in text for text in profile._repr_mimebundle_().values())


def test_each_time_goes_to_its_own_step(clock, monkeypatch):
    resolve = launcher.operators.resolve
    monkeypatch.setattr(launcher.operators, "resolve", lambda op: lambda *args: clock.spend(5) or resolve(op)(*args))
    profile = gk_backend.profile(layer, torch.randn(8, 16), torch.randn(16, 4), options=STRICT, repeats=3)
    product, kernel = profile.timings
    assert (product.name, product.seconds, profile.seconds) == ("aten.mm.default", close(5), close(5))
    assert max(kernel.seconds, profile.eager_seconds) < 1e-6
    assert product.copy_seconds == close(product.moved_bytes / BYTES_A_SECOND)
    assert product.share_of_arithmetic == close(2 * 8 * 16 * 4 / OPERATIONS_A_SECOND / 5)


def test_the_parts_add_up_and_each_module_and_line_has_its_own_time_beside_eagers(clock):
    model = nn.Sequential(Slow(1, 10), Slow(2, 20))

    @torch.compiler.disable
    def neighbours():
        clock.now += 100

    def step(x):
        neighbours()
        model(x).sum().backward()

    profile = gk_backend.profile(step, torch.ones(3, requires_grad=True), options=STRICT, repeats=2)
    assert (profile.seconds, profile.eager_seconds) == (close(133), close(133))
    assert profile.parts == close({"kernels": 0, "library calls": 33, "uncompiled code": 100, "overhead": 0})
    times = {path: (row.seconds, row.backward_seconds, row.eager_seconds) for path, row in profile.by_module.items()}
    assert times == {"": close((133, 30, 133)), "0": close((11, 10, 11)), "1": close((22, 20, 22))}
    slowest = profile.by_line[0]
    assert (text_of(slowest.name), slowest.seconds, slowest.eager_seconds) == ("clock.now += 100", *[close(100)] * 2)
    assert "clock.now += 100" in str(profile).split("\n\n")[1] and "Python or to another library" in str(profile)


def test_measured_parts_add_up_to_the_whole_call():
    profile = gk_backend.profile(Stack(), torch.randn(8, 4), options=STRICT, repeats=2)
    assert sum(profile.parts.values()) == pytest.approx(profile.seconds) and min(profile.parts.values()) > 0
    assert sum(row.seconds for row in profile.by_line) == pytest.approx(profile.seconds)
    root = profile.by_module[""]
    assert (root.seconds, root.eager_seconds) == pytest.approx((profile.seconds, profile.eager_seconds))


def test_code_outside_the_graphs_has_its_backward_too(clock):
    model = nn.Sequential(compile_strictly(nn.Tanh()), Slow(1, 10))
    profile = gk_backend.profile(lambda x: model(x).sum().backward(), torch.ones(3, requires_grad=True), repeats=1)
    assert profile.parts["uncompiled code"] == close(11) and profile.by_module["1"].backward_seconds == close(10)
    assert {timing.modules for timing in profile.timings} == {("0",)}


def test_layers_that_share_a_graph_have_their_own_times():
    profile = gk_backend.profile(Stack(3).requires_grad_(False), torch.randn(8, 4), options=STRICT, repeats=1)
    products = [timing for timing in profile.timings if timing.is_library_call]
    assert sorted(timing.modules for timing in products) == [(f"blocks.{n}.linear",) for n in range(3)]
    assert len({timing.graph for timing in products}) == 1


def test_a_profile_numbers_its_graphs_as_a_report_does():
    model, x = Stack(), torch.randn(8, 4, requires_grad=True)

    def step(x):
        model(x).sum().backward()

    reports = gk_backend.explain(step, x, options=STRICT), gk_backend.profile(step, x, options=STRICT, repeats=1)
    planned, timed = ([(graph.title, graph.name, graph.calls) for graph in each.graphs] for each in reports)
    assert planned == timed and len(timed) >= 4
    assert {t.graph for t in reports[1].timings} == {graph for graph in reports[1].graphs if graph.after.steps}


def test_a_profile_counts_the_sizes_that_the_data_gave():
    def fn(x, keep):
        return x[keep].sin()

    x, keep = torch.randn(1000, 16), torch.arange(1000) < 10
    profile = gk_backend.profile(whole(fn), x, keep, repeats=1)
    (kernel,) = (timing for timing in profile.timings if "sin" in timing.name)
    assert kernel.moved_bytes == 10 * (8 + 2 * 16 * 4) and not kernel.is_guessed


@pytest.mark.parametrize(
    ("model", "shape", "multiply_adds"),
    [
        (nn.Linear(256, 512), (512, 256), 512 * 256 * 512),
        (nn.Conv2d(32, 64, 3, padding=1), (2, 32, 16, 16), 2 * 16 * 16 * 64 * 32 * 9),
        (nn.ConvTranspose2d(8, 4, 2, 2), (2, 8, 5, 5), 2 * 25 * 8 * 4 * 4),
        (nn.Linear(32, 32), (20_000, 32), 20_000 * 32 * 32),
    ],
    ids=["large", "convolution", "transposed", "tiles"],
)
@pytest.mark.parametrize("opt_level", [0, 2])
def test_a_products_arithmetic_is_counted_wherever_it_runs(model, shape, multiply_adds, opt_level):
    x = torch.randn(shape, requires_grad=True)
    report = explain_strictly(lambda x: model(x.sin()).tanh(), x, opt_level=opt_level)
    counts = [sum(step.effort.multiply_adds for step in graph.efforts.steps().values()) for graph in report.graphs]
    assert counts == [multiply_adds, 2 * multiply_adds]


def test_a_profile_leaves_a_debugger_its_trace_function():
    def debugger(*_):
        return None

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        gk_backend.profile(torch.sin, torch.ones(3), options=STRICT, repeats=1)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)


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
    assert any(timing.graph.kind == "backward" for timing in profile.timings)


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


def test_a_graph_that_runs_as_it_was_traced_has_its_lines_and_modules(clock, monkeypatch, nothing_warned_yet):
    monkeypatch.setattr("gk_backend.pipeline.driver.import_graph", lambda *_: {}["planted"])
    with pytest.warns(gk_backend.GraphKernelWarning), torch.no_grad():
        profile = gk_backend.profile(nn.Sequential(Slow(1, 0), Slow(2, 0)), torch.ones(3), repeats=1)
    assert profile.parts["uncompiled code"] == close(3) and profile.by_module["1"].seconds == close(2)


@pytest.mark.parametrize("front", [whole, partial(compile_strictly, fullgraph=False)], ids=["whole", "plain"])
def test_the_time_at_a_break_inside_a_call_is_that_lines(front, clock, monkeypatch):
    """Compiled code of another library has no lines of its own, and neither has `print`."""

    class Printing(nn.Module):
        def forward(self, x):
            hidden = x.sin()
            print("x", end="", file=slow_file)
            return hidden.cos()

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Printing()

        def forward(self, x):
            return self.inner(x.exp()) + 1

    slow_file = io.StringIO()
    monkeypatch.setattr(limits, "now", lambda: clock.read() + 7 * slow_file.tell())
    profile = gk_backend.profile(front(Outer()), torch.ones(3), repeats=1)
    slowest = profile.by_line[0]
    assert "print(" in slowest.name and (slowest.seconds, slowest.eager_seconds) == (close(7), close(7))
    assert profile.parts["uncompiled code"] == close(7) == profile.by_module["inner"].seconds
    assert profile.findings[0].advice.startswith("Return the value") and "because it prints" in str(profile)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Flatten(), nn.Dropout()).eval(),
        lambda: nn.utils.parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Identity()),
        lambda: torch.export.export(nn.Linear(4, 4), (torch.ones(2, 4),)).module(),
    ],
    ids=["no work", "a child without work", "exported"],
)
def test_a_model_without_lines_of_its_own_has_a_slowest_part(make):
    assert "Slowest: " in str(gk_backend.profile(make(), torch.ones(2, 4), options=STRICT, repeats=1))


def test_the_slowest_module_may_have_children(clock, monkeypatch):
    resolve = launcher.operators.resolve
    monkeypatch.setattr(
        launcher.operators, "resolve", lambda op: lambda *args: clock.spend(5 * ("addmm" in op)) or resolve(op)(*args)
    )
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    text = str(gk_backend.profile(model, torch.ones(2, 4), options=STRICT, repeats=1))
    assert "Slowest: 5 s, 100% of the call" in text and "\n  0 ParametrizedLinear" in text


def test_a_diagonal_is_not_taken_for_a_gather():
    report = explain_strictly(lambda x: (x @ x.T).diagonal(), torch.randn(30, 8, requires_grad=True))
    assert not any(step.effort.indexed_bytes for step in report.graphs[1].efforts.steps().values())


def test_the_slowest_is_a_line_and_the_models_own_row_does_not_repeat_it(clock):
    class Waits(nn.Module):
        def forward(self, x):
            return slow(x, 3.0)

    text = str(gk_backend.profile(compile_strictly(Waits()), torch.ones(3), repeats=1))
    assert "return slow(x, 3.0)" in text.partition("Slowest: 3 s")[2].splitlines()[1] and "Next:" not in text


def test_time_that_is_spread_over_many_lines_is_pointed_out(clock):
    def fn(x):
        clock.now += 1
        clock.now += 1
        clock.now += 1
        clock.now += 1
        return compiled(x)

    compiled = compile_strictly(lambda x: slow(x, 6.0))
    assert "40% of the call is uncompiled code, spread over" in str(gk_backend.profile(fn, torch.ones(3), repeats=1))


def modules_on_a_gpu():
    model = compile_strictly(Stack().cuda(), fullgraph=False)
    x = torch.ones(8, 4, device="cuda")
    profile = gk_backend.profile(lambda: model(x).sum().backward(), repeats=1)
    assert sum(profile.parts.values()) == pytest.approx(profile.seconds) and "Slowest" in str(profile)
    return {path for path, row in profile.by_module.items() if row.backward_seconds and row.eager_seconds}


def test_a_gpus_backward_has_its_modules_too():
    assert {f"blocks.{n}.{part}" for n in (0, 1) for part in ("linear", "norm")} <= under_hollow(modules_on_a_gpu)
