"""Sizes far from those of the first call get a program of their own, and changing sizes build few variants."""

import random
from unittest import mock

import pytest
import torch

import gk_backend
from gk_backend.ir import ops
from gk_backend.passes import segments
from gk_backend.pipeline import replanning
from gk_backend.runtime import kernels
from support import compile_strictly


def layer(x, edges):
    return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).relu()


def selecting_layer(x, edges):
    return layer(x, edges[:, edges[0] != edges[1]])


def graph(nodes, edges):
    return torch.randint(-3, 4, (nodes, 16)).float(), torch.randint(nodes, (2, edges))


def plans_of(fn, calls, **settings):
    """The graphs that were planned. Every call must be right."""
    compiled = compile_strictly(fn, **{"dynamic": True, **settings})
    with gk_backend.record() as report:
        for args in calls:
            torch.testing.assert_close(compiled(*args), fn(*args), rtol=1e-4, atol=1e-3)
    return report.graphs


def choices(planned):
    return [(each.stage, each.verdict) for each in planned.decisions if each.stage != "tensor_inplace"]


@pytest.mark.parametrize(
    "fn, small, large",
    [
        (lambda x: x.sum(0), lambda: [torch.randn(100, 12)], lambda: [torch.randn(30_000, 12)]),
        (layer, lambda: graph(20, 1000), lambda: graph(20_000, 30_000)),
        (selecting_layer, lambda: graph(20, 1000), lambda: graph(20_000, 30_000)),
    ],
    ids=["sum", "scatter", "selection"],
)
def test_a_large_call_is_planned_as_if_it_came_first(fn, small, large):
    first, second = plans_of(fn, [small(), large(), small(), large()])
    torch.compiler.reset()
    (direct,) = plans_of(fn, [large()])
    assert choices(first) != choices(second) == choices(direct)


def test_the_triton_target_plans_again():
    first, second = plans_of(lambda x: x.sum(0), [[torch.randn(9, 8)], [torch.randn(20_000, 8)]], target="triton")
    assert (first.launches, second.launches) == (1, 2)


def test_a_hand_built_graph_plans_again():
    b = gk_backend.GraphBuilder("columns")
    b.set_outputs([b.reduce_sum(b.parameter(["n", 12], torch.float32), [0])])
    run = gk_backend.compile_graph(b.get(), {"strict": True})
    with gk_backend.record() as report:
        assert [run(torch.ones(n, 12))[0][0] for n in (9, 30_000, 10)] == [9, 30_000, 10]
    assert [each.launches for each in report.graphs] == [1, 2]


def test_few_updates_after_many_touch_only_their_rows():
    def update(table, ids, rows):
        table.index_add_(0, ids, rows)

    table, compiled = torch.zeros(20_000, 8, dtype=torch.uint8), compile_strictly(update, dynamic=None)
    with gk_backend.record() as report:
        for count in (9000, 9001, 5):
            compiled(table, torch.arange(count), torch.ones(count, 8, dtype=torch.uint8))
    assert table[[0, 5, 9000, 9001], 0].tolist() == [3, 2, 1, 0]
    assert ["compact_updates" in dict(choices(each)) for each in report.graphs] == [False, False, True]


def test_near_and_small_sizes_keep_their_program():
    assert len(plans_of(layer, [graph(9000, 20_000), graph(3, 5), graph(40_000, 60_000), graph(900, 9000)])) == 1


def test_the_number_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(replanning, "MOST_PROGRAMS", 2)
    shapes = [(9, 10), (9, 20_000), (20_000, 9), (400, 500)]
    assert len(plans_of(lambda x: x.sum(0), [[torch.randn(shape)] for shape in shapes])) == 2


def test_a_program_from_the_cache_plans_again():
    for _ in range(2):
        torch.compiler.reset()
        compiled = compile_strictly(lambda x: x.sum(0), dynamic=True)
        compiled(torch.ones(9, 12))
    with gk_backend.record() as report:
        assert compiled(torch.ones(30_000, 12))[0] == 30_000
    assert [each.launches for each in report.graphs] == [2]


def repeating_layer(x, edges):
    return layer(x, edges.repeat_interleave(edges[0] % 2, 1))


@pytest.mark.parametrize(
    "fn, dtypes",
    [(layer, ["int32", "int64"]), (selecting_layer, ["int32", "int64"]), (repeating_layer, ["int64"])],
    ids=["given", "bounded", "unbounded"],
)
def test_more_edges_than_int32_counts_get_a_wider_plan(fn, dtypes, monkeypatch):
    monkeypatch.setattr(segments, "MOST_INT32_EDGES", 5000)
    monkeypatch.setattr(replanning, "MOST_PROGRAMS", 1)
    planned = plans_of(fn, [graph(3000, 4000), graph(3000, 5000), graph(3000, 5001), graph(3000, 4000)])
    plans = (value for each in planned for value in each.program.values().values() if isinstance(value.op, ops.Plan))
    assert [str(value.op.dtype).removeprefix("torch.") for value in plans] == dtypes


@pytest.mark.parametrize("batch, most", [(13, 2), (5000, 8)], ids=["small", "large"])
@pytest.mark.slow("triton-large")
def test_changing_widths_build_few_variants(target, batch, most):
    draw = random.Random(0).randint
    calls = [[torch.randn(batch, draw(2, 12), draw(2, 12))] for _ in range(40)]
    with mock.patch.object(kernels, "build", side_effect=kernels.build) as build:
        planned = plans_of(lambda x: x.softmax(2).mean(1), calls, target=target)
    assert 1 < build.call_count <= most * len(planned)
