"""CUDA graphs and streams. Each scenario runs on CUDA tensors that compute nothing, and all share one process."""

import ctypes
import itertools
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gk_backend
from gk_backend.pipeline import capture, driver, replay
from gk_backend.runtime import plans
from gradient_programs import clip, function
from scatter_programs import layer, strategies_of
from stand_in_driver import LaunchCallback, hollow_count
from stand_in_driver import under_hollow as hollow_library
from stand_ins import under_hollow
from support import compile_strictly

SCENARIOS = {}


def scenario(*cases):
    def register(function):
        for case in cases or [None]:
            SCENARIOS[function.__name__ + (f"[{case}]" if case else "")] = partial(function, *[case] * bool(case))

    return register


def replaying(fn, mode="reduce-overhead", **settings):
    return compile_strictly(fn, options={"mode": mode}, **settings)


def randn(*shape, grad=False):
    return torch.randn(shape, device="cuda", requires_grad=grad)


def ids(high, *shape):
    return torch.randint(high, shape).cuda()


def asked(call, steps=1):
    """What the last of some calls asked of the device."""

    def counts():
        names = {"kernels": "triton_launches", "replays": "graph_launches", "captures": "captures"}
        return Counter({key: hollow_count(name) for key, name in names.items()})

    for _ in range(steps):
        before = counts()
        call()
    return counts() - before


def step(fn, leaves, *args):
    for leaf in leaves:
        leaf.grad = None
    fn(*args).sum().backward()


def verdicts(report):
    return [(d.verdict, d.reason) for graph in report.graphs for d in graph.decisions if d.stage == "replay"]


@scenario("default", "reduce-overhead")
def training_on_forces(mode):
    """The engine runs backward on a thread of its own, and derivatives are traced there."""

    def energy(x, w, edges):
        position = x @ w
        return position, layer(F.dropout(position.sin()), edges).square().sum()

    compiled, x, w, edges = replaying(energy, mode), randn(50, 8), randn(8, 8, grad=True), ids(50, 2, 300)

    def train():
        w.grad, (position, total) = None, compiled(x, w, edges)
        (force,) = torch.autograd.grad(total, position, create_graph=True)
        (total + force.square().sum()).backward()

    assert asked(train, steps=5)["kernels"] > 2
    assert w.grad.is_cuda and w.grad.shape == w.shape


# ---- replay ----


@scenario("reduce-overhead", "max-autotune")
def a_graph_network_trains_with_dropout_on_a_constant_index(mode):
    x, edges = randn(100, 16, grad=True), gk_backend.constant_index(ids(100, 2, 900))
    compiled = replaying(lambda x, edges: F.dropout(layer(x, edges), 0.1), mode)
    # Unless tuning prefers atomics, each pass asserts outside its replay that the index is unchanged.
    assert asked(lambda: step(compiled, [x], x, edges), 5) - Counter(kernels=2) == Counter(replays=2)
    assert asked(lambda: step(compiled, [x], x, edges.clone()), 5) == Counter(replays=2)


@scenario()
def a_new_plan_is_made_outside_the_replay_and_needs_no_new_capture():
    x, compiled = randn(100, 16), replaying(layer)
    with mock.patch.object(plans._Kept, "has_hubs", return_value=False):  # it reads garbage here
        edges = gk_backend.constant_index(ids(100, 2, 900))
        asked(lambda: compiled(x, edges), 3)
        with mock.patch.object(plans, "plan_by_sorting", wraps=plans.plan_by_sorting) as sorts:
            assert (asked(lambda: compiled(x, edges)), sorts.call_count) == (Counter(replays=1, kernels=1), 0)
            edges[1] = edges[0]
            assert (asked(lambda: compiled(x, edges)), sorts.call_count) == (Counter(replays=1), 1)
            other = gk_backend.constant_index(ids(100, 2, 900))
            assert (asked(lambda: compiled(x, other)), sorts.call_count) == (Counter(replays=1), 2)


@scenario()
def a_replayed_backward_knows_the_declared_index():
    x, edges, compiled = randn(100, 16, grad=True), gk_backend.constant_index(ids(100, 2, 900)), replaying(layer)
    with mock.patch.object(plans._Kept, "has_hubs", return_value=False), gk_backend.record() as report:
        assert asked(lambda: step(compiled, [x], x, edges), 5) == Counter(replays=2, kernels=2)
    assert strategies_of(report) == {"segmented"}


@scenario()
def the_programs_own_capture_neither_uses_nor_keeps_a_plan():
    x, compiled = randn(100, 16), compile_strictly(layer)
    planned, edges = (gk_backend.constant_index(ids(100, 2, 900)) for _ in range(2))
    with mock.patch.object(plans._Kept, "has_hubs", return_value=False):
        compiled(x, planned)
        counting = mock.patch.object(plans, "plan_by_sorting", wraps=plans.plan_by_sorting)
        with counting as sorts, torch.cuda.graph(torch.cuda.CUDAGraph()):
            compiled(x, planned)
            compiled(x, edges)
    assert sorts.call_count == 2
    assert not any(plans._kept[edges.untyped_storage()].made.values())


@scenario()
def the_pieces_around_a_whole_gradient_replay_and_copy_no_weight():
    clipped, w, x = function(clip), nn.Parameter(randn(8, 8)), randn(4, 8)
    compiled = replaying(lambda x: (clipped(x @ w) @ w).sin())
    with mock.patch.object(replay.cuda_graphs, "replaying", wraps=replay.cuda_graphs.replaying) as recorded:
        assert asked(lambda: step(compiled, [w], x), 5) == Counter(replays=6)
    assert [len(call.args[4]) for call in recorded.call_args_list[:3]] == [1, 0, 1]


@scenario()
def recordings_are_bounded():
    compiled, w = replaying(lambda x, w: (x @ w).sin(), dynamic=True), randn(8, 8, grad=True)
    with mock.patch.object(replay, "MOST_RECORDINGS", 2):
        found = [asked(partial(step, compiled, [w], randn(rows, 8), w), 4) for rows in (10, 11, 12, 10)]
    assert [(each["replays"], each["captures"]) for each in found] == [(2, 0), (2, 0), (0, 0), (2, 0)]


@scenario()
def the_current_gpu_stays_the_programs():
    compiled = compile_strictly(lambda x: (x * 2, torch.randperm(8, device="cuda")))
    assert [str(y.device) for y in compiled(torch.randn(8, device="cuda:1"))] == ["cuda:1", "cuda:0"]


WAITING = {
    "nonzero": lambda x: x.nonzero() + 1,
    "unique": lambda x: x.unique() + 1,
    "item": lambda x: x * x.sum().long().item(),
    "histogram": lambda x: torch.histc(x * 2),
    "multinomial": lambda x: torch.multinomial(x.softmax(1), 2),
    "to the host": lambda x: (x * 2).cpu(),
}


@scenario(*WAITING)
def an_op_that_may_wait_is_refused(name):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        report = gk_backend.explain(WAITING[name], randn(8, 8), options={"mode": "reduce-overhead"})
    assert {verdict for verdict, _ in verdicts(report)} == {"refused"}, verdicts(report)


@scenario()
def a_scalar_on_the_host_is_never_captured():
    compiled = replaying(lambda x, scale: x * scale)
    assert asked(lambda: compiled(randn(8), torch.tensor(2.0)), 4) == Counter(kernels=1)


@scenario()
def a_transformer_layer_trains_in_two_replays():
    net = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.LayerNorm(64)).cuda()

    def attend(tokens):
        heads = net(tokens).view(2, 9, 4, 16).transpose(1, 2)
        return heads.sort(-1).values @ heads.mT.softmax(-1)

    compiled = replaying(attend)
    assert asked(lambda: step(compiled, list(net.parameters()), ids(50, 2, 9)), 5) == Counter(replays=2)


@scenario()
def each_size_gets_its_own_recording():
    w, compiled = randn(70, grad=True), replaying(lambda x, w: (x * w).softmax(1), dynamic=True)
    for rows in (8, 20) * 3:
        step(compiled, [w], x := randn(rows, 70, grad=True), w)
        assert x.grad.shape == (rows, 70)
    assert asked(lambda: [step(compiled, [w], randn(n, 70, grad=True), w) for n in (8, 20)]) == Counter(replays=4)


@scenario()
def a_write_reaches_the_callers_tensor_however_it_is_aligned():
    def bump(x):
        return x.add_(1).sum()

    compiled, whole = replaying(bump), randn(65)
    for x in (whole[1:], whole[:64], whole[1:]):
        for _ in range(3):
            with launches() as seen:
                compiled(x)
            assert x.data_ptr() in {address for _, address in seen}


@scenario()
def a_written_buffer_is_replayed():
    norm = nn.BatchNorm1d(16).cuda()
    compiled = replaying(norm)
    assert asked(lambda: step(compiled, list(norm.parameters()), randn(8, 16)), 5) == Counter(replays=2)


@scenario()
def backward_is_not_replayed_without_its_forward():
    w, compiled = randn(70, grad=True), replaying(lambda x, scale: (x * w).sin() + scale)
    with gk_backend.record() as report:
        did = asked(lambda: step(compiled, [w], randn(8, 70), torch.tensor(2.0)), 4)
    assert did.keys() == {"kernels"}
    assert "its forward is not replayed" in verdicts(report)[1][1]


@scenario()
def a_graph_from_the_cache_replays():
    net = nn.Linear(16, 16).cuda()
    asked(lambda: step(replaying(net), list(net.parameters()), randn(8, 16)), 3)
    torch.compiler.reset()
    with mock.patch.object(driver, "run_passes", None):
        compiled = replaying(net)
        assert asked(lambda: step(compiled, list(net.parameters()), randn(8, 16)), 4) == Counter(replays=2)


# ---- streams ----


class launches(list):
    """The stream and the first argument of each generated launch."""

    def __enter__(self):
        def note(config, function, arguments):
            self.append((config.contents.stream or 0, ctypes.c_uint64.from_address(arguments[0]).value))

        self.callback, self.slot = LaunchCallback(note), ctypes.c_void_p.in_dll(hollow_library(), "report_launch")
        self.slot.value = ctypes.cast(self.callback, ctypes.c_void_p).value
        return self

    def __exit__(self, *_):
        self.slot.value = None


def streams_of(call):
    call()
    with launches() as seen:
        call()
    return [stream for stream, _ in seen]


@scenario("default", "reduce-overhead")
def forward_and_backward_launch_on_the_chosen_streams(mode):
    side = torch.cuda.Stream()

    def forked(x):
        y = x.exp()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = (y * 2).softmax(1)
            done = side.record_event()
        torch.cuda.current_stream().wait_event(done)
        return z.sin()

    x, compiled = randn(8, 70, grad=True), replaying(forked, mode)
    assert streams_of(lambda: step(compiled, [x], x)) == [0, side.cuda_stream, 0] * 2
    assert len(gk_backend.explain(forked, x).graphs) == 6


@scenario()
def the_callers_stream_and_set_stream_are_followed():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()

    def switching(x):
        y = x.exp()
        torch.cuda.set_stream(second)
        return y.sin()

    def call():
        with torch.cuda.stream(first):
            compiled(randn(8))

    compiled = compile_strictly(switching)
    assert streams_of(call) == [first.cuda_stream, second.cuda_stream]


@scenario()
def autocast_and_no_grad_outlast_a_change_of_stream():
    side = torch.cuda.Stream()

    def mixed(x):
        with torch.autocast("cuda"), torch.no_grad():
            y = x @ x
            with torch.cuda.stream(side):
                z = x @ x
        return y, z, x @ x

    results = compile_strictly(mixed)(randn(8, 8, grad=True))
    assert [(y.dtype, y.requires_grad) for y in results] == [(torch.half, False)] * 2 + [(torch.float, True)]


@scenario()
def a_checkpoint_on_a_side_stream_is_compiled():
    side = torch.cuda.Stream()

    def saving(x):
        with torch.cuda.stream(side):
            return checkpoint(lambda x: x.sin().sin(), x, use_reentrant=False)

    x, compiled = randn(8, grad=True), compile_strictly(saving)
    assert streams_of(lambda: step(compiled, [x], x)) == [side.cuda_stream] * 2


@scenario()
def symbolic_sizes_weights_and_writes_cross_streams():
    side, linear = torch.cuda.Stream(), nn.Linear(70, 70).cuda()

    def crossing(x, total):
        rows, y = len(x) * 2, linear(x)
        with torch.cuda.stream(side):
            total.add_(y.detach().sum(0))
            y = y.repeat(2, 1).view(rows, 7, 10)
        return y.exp()

    compiled, total = compile_strictly(crossing, dynamic=True), randn(70)
    with gk_backend.record() as report:
        for rows in (8, 13):
            assert compiled(randn(rows, 70), total).shape == (2 * rows, 7, 10)
            assert side.cuda_stream in streams_of(partial(step, compiled, [], randn(rows, 70), total))
    assert [graph.kind for graph in report.graphs].count("forward") == 3
    assert linear.weight.grad.shape == (70, 70)


@scenario()
def a_size_that_depends_on_data_crosses_streams():
    side = torch.cuda.Stream()

    def selecting(x, count):
        y = x.new_ones(count.item())
        with torch.cuda.stream(side):
            return y.cumsum(0) * 2

    assert compile_strictly(selecting)(randn(8), torch.tensor(5)).shape == (5,)


@scenario()
def what_another_stream_reads_outlives_its_last_use():
    side = torch.cuda.Stream()

    def forked(x):
        y = x + 1
        with torch.cuda.stream(side):
            z = y * 2
        return z, x - 1

    x, compiled = randn(8), compile_strictly(forked)
    with launches() as seen:
        _, later = compiled(x)
    assert later.data_ptr() != dict(seen)[side.cuda_stream]


@scenario()
def a_derived_size_crosses_streams():
    side = torch.cuda.Stream()

    def flattening(x):
        y = torch.cat((x, x)).flatten()
        with torch.cuda.stream(side):
            return y.exp()

    compiled = compile_strictly(flattening, dynamic=True)
    assert streams_of(lambda: compiled(randn(5, 7))) == [0, side.cuda_stream]


def hooked(side, x):
    y = x * 2
    with torch.cuda.stream(side):
        z = y.sin()
    y.register_hook(lambda gradient: gradient * 5)
    return z + y


def differentiated(side, x):
    side.wait_stream(torch.cuda.current_stream())
    return torch.func.grad(lambda x: x.sin().sum())(x) + torch.vmap(torch.cos)(x)


def written_through_an_alias(side, x):
    y = x * 2
    alias = y.detach()
    with torch.cuda.stream(side):
        alias.clamp_(max=1)
        return y * 3


@scenario("hooked", "differentiated", "written_through_an_alias")
def what_cannot_be_cut_at_a_stream_is_still_right(name):
    """CPU tensors have values. These fall back, so `strict` is off."""
    fn, x = partial(globals()[name], torch.cuda.Stream()), torch.randn(8, requires_grad=True)
    compiled = torch.compile(fn, backend="graphkernel")
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), fn(x))))


def outcomes():
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    found = {}
    for name, run in SCENARIOS.items():
        torch.compiler.reset()
        reset_cudagraph_trees()
        try:
            found[name] = run()
        except Exception:
            found[name] = traceback.format_exc()
    return found


def test_scenarios(monkeypatch):
    monkeypatch.setenv("HOLLOW_ZEROS", "1")  # `nonzero` reads its length from the device
    failures = [f"{name}:\n{failure}" for name, failure in under_hollow(outcomes).items() if failure]
    assert not failures, "\n".join(failures)


class Waits(TorchDispatchMode):
    """Notes whether each op that may be captured waits for the device. Others end the sample."""

    def __init__(self):
        super().__init__()
        self.of = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_listed = capture.never_waits(str(op)) or op is torch.ops.aten.equal.default
        if not (is_listed or op.is_view or "empty" in str(op)) or any(t.layout != torch.strided for t in tensors):
            raise NotImplementedError
        before = hollow_count("waits") + hollow_count("stream_waits")
        result = op(*args, **kwargs or {})
        has_mask = "index" in str(op) and any(t.dtype in (torch.bool, torch.uint8) for t in tensors)
        if is_listed and not has_mask and all(t.is_cuda for t in (*tensors, *filter(torch.is_tensor, [result]))):
            self.of[str(op)] = self.of.get(str(op)) or hollow_count("waits") + hollow_count("stream_waits") > before
        return result


def waits_in_the_operator_database():
    from torch.testing._internal.common_methods_invocations import BinaryUfuncInfo, UnaryUfuncInfo, op_db

    # These need libraries that have no stand-in, such as NVRTC.
    left_out = ("linalg", "jiterator", "sparse", "fft", "special", "prod", "cumprod", "masked.prod", "masked.cumprod")
    ops = [
        op for op in op_db if not (op.name.startswith(left_out) or isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo)))
    ]
    waits = Waits()
    for op, is_deterministic in itertools.product(ops, (False, True)):
        torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
        with suppress(Exception):  # values are zeros here
            for sample in itertools.islice(op.sample_inputs("cuda", torch.float32, op.supports_autograd), 10):
                with suppress(Exception), waits:
                    results = [y for y in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)) if y.grad_fn]
                    torch.autograd.backward(results, list(map(torch.ones_like, results)))
    return waits.of


@pytest.mark.slow
def test_no_op_that_is_captured_waits(monkeypatch):
    monkeypatch.setenv("HOLLOW_ZEROS", "1")
    waited = under_hollow(waits_in_the_operator_database)
    assert len(waited) > 200
    assert [op for op in waited if waited[op]] == ["aten.equal.default"]  # the control
    assert not capture.never_waits("aten.equal.default")


@pytest.mark.gpu
def test_replay_sees_new_inputs():
    compiled = replaying(lambda x: (x * 2).softmax(1))
    for _ in range(4):
        x = randn(8, 70)
        torch.testing.assert_close(compiled(x), (x * 2).softmax(1))
