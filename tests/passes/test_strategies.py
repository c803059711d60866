"""Every scatter strategy, on each target that has it, over distributions of the index."""

from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gk_backend
from gk_backend.base.causes import Motive
from gk_backend.base.strategy import Strategy
from gk_backend.ir import ops
from gk_backend.ir.ops import Policy
from gk_backend.passes import segment_atomic_add
from gk_backend.passes.scatter_strategy import Choice
from gk_backend.targets.cpu.planner import NativePlanner
from scatter_programs import aggregate, strategies_of
from support import check, compile_strictly, deterministic, launches, whole

STRATEGIES = [
    *(("auto", strategy) for strategy in ("serial", "partials", "segmented")),
    *(("triton", strategy) for strategy in ("atomic", "runs", "partials", "segmented")),
]


def forced(strategy):
    choice = Choice(Strategy(strategy), Motive.ON_TRIAL, copies=4)
    return mock.patch.object(segment_atomic_add, "choose", lambda *_: choice)


def plans_of(graph):
    return sum(isinstance(value.op, ops.Plan) for value in graph.program.values().values())


@st.composite
def edge_lists(draw):
    nodes, edges = draw(st.integers(2, 70)), draw(st.integers(2, 400))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 30)))
    uniform = torch.randint(nodes, (edges,), generator=generator)
    shapes = [
        uniform,
        uniform.sort().values,
        uniform.sort(descending=True).values,
        (nodes ** torch.rand(edges, generator=generator) - 1).long().clamp(0, nodes - 1),
        torch.full((edges,), nodes - 1),
        uniform // 7 * 7,
    ]
    return nodes, uniform.flip(0), shapes[draw(st.integers(0, len(shapes) - 1))]


def compiled_once(target):
    """`aggregate` with every size symbolic, traced at sizes that are all different."""
    compiled = compile_strictly(aggregate, target=target, dynamic=True)
    compiled(whole(11, 20), whole(11, 20), torch.randint(11, (50,)), torch.randint(11, (50,)))
    return compiled


@pytest.mark.parametrize(("target", "strategy"), STRATEGIES)
def test_a_strategy_is_right_for_any_index(target, strategy, pytestconfig):
    with forced(strategy):
        with gk_backend.record() as report:
            compiled = compiled_once(target)
        assert strategies_of(report) == {strategy}

        @settings(
            max_examples=12 if target == "triton" and not pytestconfig.getoption("--slow") else 25,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(edge_lists(), st.sampled_from([20, 20, 33]))
        def matches(graph, width):
            nodes, src, dst = graph
            args = whole(nodes, width), whole(nodes, width), src, dst
            torch.testing.assert_close(compiled(*args), aggregate(*args), rtol=0, atol=0)

        matches()


@pytest.mark.parametrize(("target", "strategy"), STRATEGIES)
def test_a_strategy_keeps_nan_and_infinities_and_rejects_a_bad_index(target, strategy):
    def floats(*args):
        total, _, *extremes = aggregate(*args)
        return total, *extremes

    base, x, src, dst = whole(9, 5), whole(9, 5), torch.randint(9, (40,)), torch.randint(7, (40,))
    x[0, 0], x[1, 1], x[2, 2], x[3, 3], base[4, 4] = torch.nan, -torch.nan, torch.inf, -torch.inf, torch.nan
    with forced(strategy):
        check(floats, base, x, src, dst, target=target, exact=True)
        compiled = compile_strictly(lambda base, dst, x: base.index_add(0, dst, x), target=target)
        for bad in (9, -1):
            dst[17] = bad
            with pytest.raises((IndexError, RuntimeError), match=rf"index_add.*{bad}.*9"):
                compiled(base, dst, x[src])


def test_the_last_of_several_writes_to_a_row_wins(target):
    rows, values = torch.tensor([3, 1, 3, 3, 0, 1]), whole(6, 40)
    with gk_backend.record() as report:
        got = compile_strictly(lambda rows, values: values.new_zeros(5, 40).index_copy(0, rows, values), target=target)(
            rows, values
        )
    assert strategies_of(report) == {"serial" if target == "auto" else "elect"}
    assert torch.equal(got, torch.stack([values[4], values[5], torch.zeros(40), values[3], torch.zeros(40)]))


def attention(x, score, src, dst):
    score = score[src] + score[dst]
    top = torch.zeros_like(x[..., 0]).scatter_reduce(
        0, dst[:, None].expand_as(score), score, "amax", include_self=False
    )
    weight = (score - top[dst]).exp()
    weight = weight / torch.zeros_like(top).index_add(0, dst, weight)[dst]
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight[..., None]).tanh()


def attention_inputs(nodes, edges, hubs=False):
    dst = torch.randint(nodes, (edges,))
    dst = torch.where(torch.rand(edges) < 0.8, dst % 2, dst) if hubs else dst
    return torch.randn(nodes, 3, 20), torch.randn(nodes, 3), torch.randint(nodes, (edges,)), dst


def test_segment_softmax_and_its_weighted_sum_are_one_kernel_on_one_plan(target):
    edges = 700 if target == "auto" else 250  # among more, a GPU expects long segments, and splits them
    with deterministic():
        (graph,) = check(attention, *attention_inputs(90, edges), target=target).graphs
    assert (len(graph.program.launches), plans_of(graph)) == (1, 1)


def test_layers_share_the_plan_of_their_index():
    def layers(x, weight, src, dst):
        for _ in range(3):
            x = torch.zeros_like(x).index_add(0, dst, x[src]) @ weight
        return x

    args = whole(500, 16), torch.eye(16), torch.randint(500, (2000,)), torch.randint(500, (2000,))
    (graph,) = check(layers, *args, exact=True).graphs
    assert (len(graph.program.launches), plans_of(graph)) == (3, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_hubs_are_shared_out_and_right(dynamic):
    (graph,) = check(
        attention, *attention_inputs(2000, 30_000, hubs=True), dynamic=dynamic, rtol=1e-3, atol=1e-4
    ).graphs
    assert any("_hubs(" in kernel.source for kernel in graph.kernels)


def test_deterministic_mode_gives_the_same_bits_at_any_thread_count(set_threads):
    def program(x, score, src, dst):
        pooled = x.new_zeros(4).index_add(0, dst % 4, score[src, 0])
        return attention(x, score, src, dst), pooled, x.sum(0), x.sum()

    args, results = attention_inputs(2000, 30_000, hubs=True), []
    with deterministic():
        for threads in (1, 2, 5):
            set_threads(threads)
            results.append(compile_strictly(program)(*args))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_deterministic_mode_uses_no_float_atomics_on_a_gpu():
    with deterministic():
        report = check(attention, *attention_inputs(30, 200), target="triton", grad=True, rtol=1e-3, atol=1e-4)
    assert not any("atomic" in kernel.source for graph in report.graphs for kernel in graph.kernels)


def test_a_sum_and_its_count_share_a_pass(target):
    def mean(x, src, dst):
        count = x.new_zeros(len(x)).index_add(0, dst, x.new_ones(len(dst)))
        return torch.zeros_like(x).index_add(0, dst, x[src]) / count.clamp(min=1)[:, None]

    (graph,) = check(mean, whole(500, 16), *torch.randint(500, (2, 2000)), target=target).graphs
    scatters = [
        [op for part in unit.parts for op in part.graph.ops if isinstance(op.op, (ops.Scatter, ops.Segment))]
        for unit in graph.program.units
    ]
    assert [len(found) for found in scatters if found] == [2]


def test_segments_add_a_base_in_their_own_kernel():
    def residual(x, weight, rows, update):
        return x @ weight + torch.zeros_like(x).index_add(0, rows, update)

    report = check(residual, whole(900, 32), whole(32, 32), torch.randint(900, (2000,)), whole(2000, 32), exact=True)
    assert [kernel.name for kernel in report.graphs[0].kernels] == ["mm_0", "segment_sum_add_0"]


def test_a_fill_rides_in_an_earlier_launch():
    def program(x, rows):
        weight = x.softmax(1)
        return weight, torch.zeros_like(x).index_add(0, rows, weight.flip(0))

    assert launches(check(program, torch.randn(50, 8), torch.randint(50, (50,)), target="triton")) == 2


def test_a_constant_index_is_planned_once():
    def layer(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    x, edges = whole(500, 16), torch.randint(500, (2, 2000))
    compiled = compile_strictly(layer)

    def plans_made():
        with mock.patch.object(NativePlanner, "__call__", autospec=True, side_effect=NativePlanner.__call__) as planner:
            for _ in range(3):
                assert torch.equal(compiled(x, edges), layer(x, edges))
        return planner.call_count

    assert plans_made() == 3
    assert gk_backend.constant_index(edges) is edges
    assert plans_made() == 1
    edges[1] = edges[1].flip(0)
    assert plans_made() == 1
    with pytest.raises(TypeError, match="float32"):
        gk_backend.constant_index(x)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("rows", [1, 700, 30_000])
def test_threads_share_a_plan(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    index = torch.randint(-rows, rows, (130_001,))
    offsets, order = NativePlanner(strict=True)(index, rows, Policy.WRAP, "index_put", torch.int32)
    assert torch.equal(order.long(), (index % rows).argsort(stable=True))
    assert offsets.tolist() == [0, *(index % rows).bincount(minlength=rows).cumsum(0).tolist()]
    index[-2] = rows
    with pytest.raises(IndexError, match=f"index_put: index {rows} is out of range"):
        NativePlanner(strict=True)(index, rows, Policy.WRAP, "index_put", torch.int32)
