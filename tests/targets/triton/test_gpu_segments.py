"""The segmented strategy on the Triton target: when it is chosen, how its plan is made, and its long segments."""

import gc
import weakref
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import gk_backend
from fuzz import plans_as_if_large
from gk_backend import constant_index
from gk_backend.base.errors import GraphKernelWarning
from gk_backend.pipeline import driver
from gk_backend.runtime import plans
from scatter_programs import aggregate, layer, strategies_of
from stand_ins import from_ptx
from support import assert_same, check, compile_strictly, deterministic, launches, library_ops, whole

SORT = "aten.sort.stable"


def explained(fn, *args):
    return gk_backend.explain(fn, *args, options={"target": "triton", "strict": True})


@pytest.fixture
def sorts():
    with mock.patch.object(plans, "plan_by_sorting", wraps=plans.plan_by_sorting) as planner:
        yield planner


@pytest.mark.parametrize("width, strategy", [(32, "segmented"), (12, "runs")])
def test_whole_matrices_into_a_few_rows_are_worth_a_sort_of_their_own(width, strategy):
    def by_type(x, types):
        return x.new_zeros(12, width, width).index_add(0, types, x[:, :, None] * x[:, None])

    assert strategies_of(explained(by_type, torch.empty(200_000, width), torch.randint(12, (200_000,)))) == {strategy}


# ---- declared indices ----


@pytest.mark.parametrize("declared_first", [True, False])
def test_a_declared_index_is_sorted_once_and_another_never(sorts, declared_first):
    x, plain, declared = whole(50, 16), torch.randint(50, (2, 300)), constant_index(torch.randint(50, (2, 300)))
    compiled, order = compile_strictly(layer, target="triton"), [declared, plain][:: 1 if declared_first else -1]
    with gk_backend.record() as report:
        for edges in order * 3:
            assert torch.equal(compiled(x, edges), layer(x, edges))
    assert sorts.call_count == 1
    assert [graph.launches for graph in report.graphs] == ([1, 3] if declared_first else [3, 1])
    assert not library_ops(report)


def test_backward_keeps_a_plan_too(sorts):
    x, edges = whole(50, 16).requires_grad_(), constant_index(torch.randint(50, (2, 300)))
    compiled, want = compile_strictly(layer, target="triton"), torch.autograd.grad(layer(x, edges).sum(), x)
    with gk_backend.record() as report:
        for _ in range(3):
            assert_same(torch.autograd.grad(compiled(x, edges).sum(), x), want, exact=True)
    assert (sorts.call_count, len(report.graphs), strategies_of(report)) == (2, 2, {"segmented"})


def test_an_index_that_is_computed_from_declared_ones_is_planned_once(sorts):
    def with_loops(x, pairs):
        loops = torch.arange(len(x))
        src, dst = torch.cat((pairs[:, 0].long(), loops)), torch.cat((pairs[:, 1].long(), loops))
        return torch.zeros_like(x).index_add(0, dst, x[src])

    compiled = compile_strictly(with_loops, target="triton", dynamic=True)
    pairs = constant_index(torch.randint(30, (200, 2)).int())
    for nodes in (30, 30, 41, 30, 41):
        x = whole(nodes, 16)
        assert torch.equal(compiled(x, pairs), with_loops(x, pairs))
    assert sorts.call_count == 2


def test_a_kept_plan_follows_writes_views_and_declarations(sorts):
    x, edges = whole(50, 16), torch.randint(50, (4, 300))
    compiled = compile_strictly(layer, target="triton")
    constant_index(edges[0])  # a view that dies at once

    def plans_made(*views):
        before = sorts.call_count
        for view in views * 2:
            assert torch.equal(compiled(x, view), layer(x, view))
        return sorts.call_count - before

    assert plans_made(edges[:2], edges[2:]) == 2
    edges[1] = edges[1].flip(0)
    assert plans_made(edges[:2]) == 1
    edges.data[1] = edges[1].roll(1)
    constant_index(edges)
    assert plans_made(edges[:2]) == 1


@pytest.mark.parametrize("declared", [lambda edges: edges, lambda edges: edges[0], torch.detach])
def test_gradients_follow_a_write_to_a_declared_index(target, declared):
    x, edges = whole(500, 16).requires_grad_(), torch.randint(500, (2, 2000))
    compiled = compile_strictly(layer, target=target)
    constant_index(declared(edges))
    for _ in range(2):
        assert_same(*(torch.autograd.grad(fn(x, edges).sum(), x) for fn in (compiled, layer)), exact=True)
        edges.copy_(torch.randint(500, (2, 2000)))


def test_a_declaration_keeps_no_memory_alive():
    for inference in (False, True):
        with torch.inference_mode(inference):
            edges = constant_index(torch.randint(50, (2, 300)))
            compile_strictly(layer, target="triton")(whole(50, 16), edges)
        storage = weakref.ref(edges.untyped_storage())
        del edges
        torch.compiler.reset()
        gc.collect()
        assert storage() is None


def test_two_declared_indices_may_take_turns_beside_a_third(sorts):
    def joined(x, shared, own):
        return x.new_zeros(50, 16).index_add(0, torch.cat((own, shared)), x)

    x, compiled = whole(200, 16), compile_strictly(joined, target="triton")
    shared, *others = (constant_index(torch.randint(50, (100,))) for _ in range(3))
    for own in others * 2:
        assert torch.equal(compiled(x, shared, own), joined(x, shared, own))
        assert torch.equal(compiled(x, own, shared), joined(x, own, shared))
    assert sorts.call_count == 4


def test_mini_batches_of_a_declared_index_are_not_sorted(sorts):
    x, compiled = whole(50, 16), compile_strictly(layer, target="triton")
    for edges in constant_index(torch.randint(50, (10, 2, 100))):
        assert torch.equal(compiled(x, edges), layer(x, edges))
    assert not sorts.called


def test_an_index_that_the_graph_writes_is_not_kept():
    def shifting(x, index):
        index.add_(1).remainder_(len(x))
        return torch.zeros_like(x).index_add(0, index, x)

    x, twin = whole(50, 16), torch.randint(50, (50,))
    compiled, index = compile_strictly(shifting, target="triton"), constant_index(twin.clone())
    for _ in range(3):
        assert torch.equal(compiled(x, index), shifting(x, twin))


def test_a_bad_declared_index_is_an_error():
    edges = torch.randint(50, (2, 300))
    edges[1, 7] = 50
    with pytest.raises(IndexError, match="index 50 is out of range"):
        compile_strictly(layer, target="triton")(whole(50, 16), constant_index(edges))


def test_a_graph_from_the_cache_still_tells_the_indices_apart(sorts):
    x, declared, plain = whole(50, 16), constant_index(torch.randint(50, (2, 300))), torch.randint(50, (2, 300))
    compile_strictly(layer, target="triton")(x, declared)
    torch.compiler.reset()
    compiled = compile_strictly(layer, target="triton")
    with mock.patch.object(driver, "run_passes", wraps=driver.run_passes) as planned:
        assert torch.equal(compiled(x, declared), layer(x, declared))
        assert (planned.call_count, sorts.call_count) == (0, 2)
        assert torch.equal(compiled(x, plain), layer(x, plain))
        assert (planned.call_count, sorts.call_count) == (1, 2)


def test_a_failure_to_plan_for_other_indices_keeps_the_first_program(monkeypatch):
    monkeypatch.setattr("gk_backend.compat.warning._warned", set())
    compiled, x = torch.compile(layer, backend="graphkernel", options={"target": "triton"}), whole(50, 16)
    compiled(x, constant_index(torch.randint(50, (2, 300))))
    monkeypatch.setattr(driver, "run_passes", mock.Mock(side_effect=KeyError("planted")))
    with pytest.warns(GraphKernelWarning, match="other indices.*planted"):
        for edges in torch.randint(50, (2, 2, 300)):
            assert torch.equal(compiled(x, edges), layer(x, edges))


def test_a_declared_index_keeps_atomics_where_they_are_cheaper():
    index = constant_index(torch.randint(1_000_000, (2, 1_000_000)))
    assert strategies_of(explained(layer, torch.empty(1_000_000, 3), index)) == {"atomic"}
    few = constant_index(torch.randint(1_000_000, (1000,)))
    update = explained(
        lambda table, i, rows: table.index_add_(0, i, rows), torch.empty(10**6, 64), few, whole(1000, 64)
    )
    assert strategies_of(update) == {"atomic"}


# ---- indices that are not declared ----


def test_enough_scatters_share_a_sort():
    def layers(count, x, edges):
        for _ in range(count):
            x = layer(x, edges)
        return x

    x, edges = torch.empty(5000, 256), torch.randint(5000, (2, 100_000))
    assert strategies_of(explained(layers, 1, torch.empty(5000, 1024), edges)) == {"atomic"}
    assert strategies_of(explained(layers, 3, x[:, :8], edges)) == {"atomic"}
    deep = explained(layers, 3, x, edges)
    assert strategies_of(deep) == {"segmented"}
    assert [call.op for call in deep.graphs[0].library_calls] == [SORT]


def through(make_index, wraps=False):
    def pooled(x, ids, counts):
        index, base = make_index(ids, counts), x.new_zeros(12, x.shape[1])
        return base.index_put((index,), x, accumulate=True) if wraps else base.index_add(0, index, x)

    return pooled


SORTED = {
    "quotient": lambda ids, counts: torch.arange(len(ids)) // 5,
    "repeated evenly": lambda ids, counts: torch.arange(12).repeat_interleave(5),
    "repeated by counts": lambda ids, counts: torch.arange(12).repeat_interleave(counts, output_size=60),
    "sort": lambda ids, counts: ids.sort().values,
    "argsort": lambda ids, counts: ids[ids.argsort()],
    "running count": lambda ids, counts: (torch.arange(60) % 7 == ids % 2).cumsum(0),
}
UNSORTED = {
    "remainder": lambda ids, counts: torch.arange(60) % 12,
    "tiled": lambda ids, counts: torch.arange(12).expand(5, 12).reshape(-1),
    "flipped": lambda ids, counts: ids.sort().values.flip(0),
    "descending": lambda ids, counts: ids.sort(descending=True).values,
    "stably descending": lambda ids, counts: ids.sort(stable=True, descending=True).values,
    "rows sorted apart": lambda ids, counts: ids.view(5, 12).sort().values.view(-1),
    "another's order": lambda ids, counts: ids[(-ids).argsort()],
    "positions": lambda ids, counts: ids.sort().indices // 5,
    "chosen": lambda ids, counts: torch.where(ids > 5, (torch.arange(60) // 6) - 0 * ids, 11),
}


def ids_and_counts():
    ids = torch.randint(12, (60,))
    return whole(60, 16), ids, ids.bincount(minlength=12)


@pytest.mark.parametrize("name", [*SORTED, *UNSORTED])
def test_an_index_that_is_sorted_by_construction_is_searched(name):
    with plans_as_if_large():
        report = check(through((SORTED | UNSORTED)[name]), *ids_and_counts(), target="triton", exact=True)
    assert ("aten.searchsorted.Tensor" in library_ops(report)) == (name in SORTED)
    assert strategies_of(report) == {"segmented" if name in SORTED else "atomic"}


def test_sorted_values_that_wrap_are_not_in_order():
    x, ids, counts = ids_and_counts()
    with plans_as_if_large():
        report = check(through(SORTED["sort"], wraps=True), x, ids - 6, counts, target="triton", exact=True)
    assert strategies_of(report) == {"atomic"}


@pytest.mark.parametrize("bad", [-1, 12])
def test_a_sorted_index_is_checked_at_both_ends(bad):
    x, ids, counts = ids_and_counts()
    ids[30] = bad
    with plans_as_if_large(), pytest.raises(IndexError, match=f"index_add: index {bad} is out of range"):
        compile_strictly(through(SORTED["sort"]), target="triton")(x, ids, counts)


def test_a_sorted_index_may_be_empty():
    def repeated(x, counts):
        index = torch.repeat_interleave(counts)
        return torch.zeros_like(x).index_add(0, index, x[index] * 2)

    x, compiled = whole(120, 16), compile_strictly(repeated, target="triton")
    with plans_as_if_large(), gk_backend.record() as report:
        for counts in (torch.randint(4, (120,)), torch.zeros(120, dtype=torch.long)):
            assert torch.equal(compiled(x, counts), repeated(x, counts))
    assert "aten.searchsorted.Tensor" in library_ops(report)


# ---- long segments ----


def with_hubs(nodes, edges):
    """Rows of every length up to thousands, and empty ones."""
    return (nodes ** torch.rand(edges) ** 2 - 1).long().clamp(0, nodes - 1)


def test_only_a_declared_index_with_hubs_is_split():
    x, even = whole(500, 16), torch.randint(500, (2, 5000))
    assert launches(explained(layer, x, constant_index(even))) == 1
    with deterministic():
        assert launches(explained(layer, x, constant_index(with_hubs(500, 10_000).view(2, -1)))) == 3
        assert launches(explained(layer, x, even.clone())) == 3


def test_split_segments_with_wrapped_masked_and_several_indices():
    def scatters(x, rows, columns):
        wrapped = x.new_ones(9, 4).index_put((rows - 9 * (columns % 2),), x, accumulate=True)
        grid = x.new_zeros(9, 3, 4).index_put((rows, columns), x, accumulate=True)
        padded = torch.ops.aten.embedding_dense_backward(x, rows, 9, 0, False)
        product = x.new_ones(9, 4).scatter_reduce(0, rows[:, None].expand_as(x), x.sign() + (x == 0), "prod")
        return wrapped, grid, padded, product

    with deterministic():
        check(scatters, whole(1500, 4), with_hubs(9, 1500), torch.randint(3, (1500,)), target="triton", exact=True)


def run_from_ptx():
    from ptx.device import counting

    counted = {}
    for name, dst in (("even", torch.randint(300, (4000,))), ("hubs", with_hubs(300, 4000))):
        args = whole(300, 64), whole(300, 64), torch.randint(300, (4000,)), dst
        with deterministic(name == "hubs"):
            constant_index(dst)
            assert_same(compile_strictly(aggregate, target="triton")(*args), aggregate(*args), exact=True)
    with plans_as_if_large():
        check(through(SORTED["sort"]), *ids_and_counts(), target="triton", exact=True)
    x, edges = whole(300, 64), torch.randint(300, (2, 4000))
    for name, index in (("atomic", edges), ("segmented", constant_index(edges.clone()))):
        with counting() as counted[name]:
            assert torch.equal(compile_strictly(layer, target="triton")(x, index), layer(x, index))
    return counted


def test_segments_from_ptx_write_each_row_once():
    counted, rows = from_ptx(run_from_ptx), 300 * 64 * 4 // 32
    (segmented,) = counted["segmented"]
    assert (segmented.total("st").sectors, segmented.total("atom", "red").sectors) == (rows, 0)
    assert sum(each.total("atom", "red").sectors for each in counted["atomic"]) > 12 * rows
    assert sum(each.total("st").sectors for each in counted["atomic"]) == 2 * rows
