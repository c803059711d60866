"""A plan that is kept for a constant index never goes stale, and what is kept is bounded."""

import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from gk_backend import constant_index
from gk_backend.runtime import plans
from gk_backend.targets import unchanged
from stand_in_driver import hollow_count
from stand_ins import from_ptx, under_hollow
from support import compile_strictly, whole


def layer(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


def entries(index):
    return [entry for made in plans._kept[index.untyped_storage()].made.values() for entry in made.values()]


#: How an index is declared, under which mode, and through what it is written.
WAYS = {
    "on a row": (lambda edges: (constant_index(edges[1]), edges)[1], nullcontext, lambda edges: edges),
    "detached": (lambda edges: constant_index(edges).detach(), nullcontext, lambda edges: edges),
    "on its data": (lambda edges: (constant_index(edges.data), edges)[1], nullcontext, lambda edges: edges),
    "inference": (constant_index, torch.inference_mode, lambda edges: edges),
    "data": (constant_index, nullcontext, lambda edges: edges.data),
    "numpy": (constant_index, nullcontext, lambda edges: edges.numpy()),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_write_is_followed(target, way):
    declare, mode, through = WAYS[way]
    x, compiled = whole(500, 16).requires_grad_(way != "inference"), compile_strictly(layer, target=target)

    def observed(run):
        result = run(x, edges)
        return [result, *(torch.autograd.grad(result.square().sum(), x) if x.requires_grad else ())]

    with mode():
        edges = declare(torch.randint(499, (2, 2000)))
        for position in (1, 0), (1, -1), (0, 0), (0, -1), (0, 0):
            torch.testing.assert_close(observed(compiled), observed(layer), rtol=0, atol=0)
            through(edges)[position] = 499
    assert entries(edges)


@pytest.mark.parametrize(
    "rows",
    [
        lambda pairs: pairs[:, 1],
        lambda pairs: pairs[3:-2:2, 0].flip(0),
        lambda pairs: torch.cat((pairs[:, 0], pairs[:, 1])),
    ],
    ids=["a column", "some of it backwards", "both columns"],
)
def test_every_entry_that_a_computed_index_reads_is_compared(rows):
    pytest.importorskip("triton")

    def fn(x, pairs):
        return x.new_zeros(3, 64).index_add(0, rows(pairs), x[: len(rows(pairs))])

    x, memory = whole(20, 64), constant_index(torch.zeros(11, 2, dtype=torch.int32))
    compiled = compile_strictly(fn, target="triton")
    for position in range(memory.numel()):
        memory.data.view(-1)[position] = 1
        assert torch.equal(compiled(x, memory[1:]), fn(x, memory[1:]))
    assert len(entries(memory)) == 1


@pytest.mark.parametrize("limits", [{"MOST_KEPT": 3}, {"FEW_BYTES": 0, "MOST_TIMES_DECLARED": 3}], ids=str)
def test_plans_are_bounded(target, limits):
    x, compiled = whole(500, 16), compile_strictly(layer, target=target, dynamic=True)
    with mock.patch.multiple(plans, **limits):
        edges = constant_index(torch.randint(500, (2, 2006)))
        for start in range(6):
            part = edges[:, start : start + 2000]
            assert torch.equal(compiled(x, part), layer(x, part))
    assert len(entries(edges)) == 3


def test_plans_and_copies_go_with_their_index(target):
    edges, compiled = constant_index(torch.randint(500, (2, 2000))), compile_strictly(layer, target=target)
    for _ in range(2):
        compiled(whole(500, 16), edges)
    (entry,) = entries(edges)
    storages = [weakref.ref(each.untyped_storage()) for each in (edges, *entry.plan, entry.copies[0][1])]
    del edges, entry
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4


# ---- on a GPU ----


def the_assertion_sees_each_entry():
    for dtype, offset in (torch.int64, 0), (torch.int32, 1):
        now = torch.arange(2 * unchanged.BLOCK, dtype=dtype)[offset:-5]
        unchanged.assert_unchanged(now, now.clone())
        unchanged.assert_unchanged(now[:0], now[:0])
        for position in 0, unchanged.BLOCK, -1:
            before = now.clone()
            before[position] += 1 << (8 * dtype.itemsize - 2)
            with pytest.raises(RuntimeError, match="call constant_index again"):
                unchanged.assert_unchanged(now, before)


def test_the_assertion_from_its_ptx():
    from_ptx(the_assertion_sees_each_entry)


def asked_of_a_gpu():
    def call():
        """Its sorts, its assertions that nothing changed, and whether it waited."""
        waits, sorts = hollow_count("waits"), mock.patch.object(plans, "plan_by_sorting", wraps=plans.plan_by_sorting)
        with sorts as sorted_, mock.patch.object(unchanged, "_built", wraps=unchanged._built) as asserted:
            result = compiled(x, edges)
            if result.requires_grad:
                result.sum().backward()
        return sorted_.call_count, asserted.call_count, hollow_count("waits") > waits

    for way in [way for way in WAYS if way != "numpy"]:
        declare, mode, through = WAYS[way]
        x, compiled = torch.randn(100, 16, device="cuda", requires_grad=way != "inference"), compile_strictly(layer)
        count = 1 + x.requires_grad
        with mode(), mock.patch.object(plans._Kept, "has_hubs", return_value=False):  # it reads garbage here
            edges = declare(torch.randint(100, (2, 900)).cuda())
            assert (call(), call()) == ((count, 0, True), (0, count, False)), way
            through(edges)[1, 7:9] += 1
            if way in ("inference", "data"):
                assert call() == (0, count, False), way
                constant_index(edges)
            assert (call(), call()) == ((count, 0, True), (0, count, False)), way


def test_a_gpu_plans_again_at_a_new_version_and_otherwise_asserts_without_waiting():
    under_hollow(asked_of_a_gpu)
