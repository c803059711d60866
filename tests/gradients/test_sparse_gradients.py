"""A sparse gradient is the very tensor that eager gives, and its values come from kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gk_backend
from support import compile_strictly, library_ops, whole

UNPADDING = "graphkernel.unpadded_sparse_rows.default"


def assert_same_gradients(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.layout == theirs.layout
        if theirs.is_sparse:
            assert (ours.shape, ours.is_coalesced()) == (theirs.shape, theirs.is_coalesced())
            ours, theirs = ((each._indices(), each._values()) for each in (ours, theirs))
        torch.testing.assert_close(ours, theirs)


def gradients(run, *args):
    results = run(*args)
    seeds = [torch.arange(result.numel()).view(result.shape).to(result.dtype) % 7 for result in results]
    return torch.autograd.grad(results, [x for x in args if x.requires_grad], seeds)


def lookups(padding):
    def fn(ids, offsets, weights, *tables):
        settings, starts = {"sparse": True, "padding_idx": padding}, offsets[:-1]
        return (
            F.embedding_bag(ids, tables[0], starts, mode="sum", **settings),
            F.embedding_bag(ids, tables[1], starts, mode="sum", per_sample_weights=weights, **settings),
            F.embedding_bag(ids, tables[2], offsets, mode="mean", include_last_offset=True, **settings),
            F.embedding_bag(ids.view(-1, 2), tables[3], mode="mean", **settings),
            F.embedding(ids.view(-1, 2), tables[4], **settings) * 2,
        )

    return fn


def operands(ids, offsets, dtype=torch.float32, index=torch.int64):
    floats = [whole(len(ids), dtype=dtype), *(whole(5, 3, dtype=dtype) for _ in range(5))]
    return torch.tensor(ids, dtype=index), torch.tensor(offsets, dtype=index), *(x.requires_grad_() for x in floats)


@pytest.mark.slow("triton-2")
@pytest.mark.parametrize("padding", [None, 2])
def test_every_kind_of_lookup(target, padding):
    fn = lookups(padding)
    compiled = compile_strictly(fn, target=target, dynamic=True)
    with gk_backend.record() as report:
        for ids, offsets in ([4, 2, 2, 0, 1, 4, 3, 2], [0, 0, 1, 3, 3, 8, 8]), ([2] * 10, [0, 3, 7, 10]):
            args = operands(ids, offsets)
            assert_same_gradients(gradients(compiled, *args), gradients(fn, *args))
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert library_ops(report) == (set() if padding is None else {UNPADDING})


@pytest.mark.parametrize("ids", [[], [4, 2, 2, 0, 1, 4]], ids=["no ids", "some"])
def test_narrow_types(ids):
    fn, args = lookups(None), operands(ids, [0, 0, len(ids) // 2, len(ids)], torch.bfloat16, torch.int32)
    assert_same_gradients(gradients(compile_strictly(fn), *args), gradients(fn, *args))


@pytest.mark.slow("-1")
@pytest.mark.parametrize("width", [1, 40])
def test_bags_of_very_different_lengths(target, width):
    def fn(table, ids, starts):
        return (F.embedding_bag(ids, table, starts, mode="mean", sparse=True).sin(),)

    lengths = torch.randint(4, (150,)).index_fill(0, torch.tensor([70]), 5000 if target == "auto" else 100)
    args = whole(9, width).requires_grad_(), torch.randint(9, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
    compiled = compile_strictly(fn, target=target, options={"verify": True})
    assert_same_gradients(gradients(compiled, *args), gradients(fn, *args))


def test_without_kernels():
    fn, args = lookups(2), operands([4, 2, 2, 0, 1, 4], [0, 0, 1, 3, 3, 6, 6])
    assert_same_gradients(gradients(compile_strictly(fn, options={"opt_level": 1}), *args), gradients(fn, *args))


@pytest.mark.parametrize("used", [(0,), (1, 2), (2,)])
def test_an_unused_result_adds_no_rows(used):
    """SparseAdam would move them. An unused dense term would make the whole gradient dense."""

    def fn(table, ids, others):
        return F.embedding(ids, table, sparse=True), F.embedding(others, table, sparse=True).square(), table.sum(0)

    def of_some(run):
        return gradients(lambda *args: [run(*args)[at] for at in used], table, ids, ids + 1)

    table, ids = whole(5, 3).requires_grad_(), torch.tensor([0, 2, 2])
    assert_same_gradients(of_some(compile_strictly(fn)), of_some(fn))


class Tables(nn.Module):
    """The first two get equal gradients, and the last gets two."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode="sum", sparse=True) for _ in range(2))
        self.rows = nn.Embedding(9, 4, padding_idx=0, sparse=True)

    def forward(self, ids, starts):
        pooled = self.bags[0](ids, starts) + self.bags[1](ids, starts)
        return (pooled * self.rows(starts)).sin().sum() + self.rows(ids).square().sum()


@pytest.mark.slow("SGD|Adagrad")
@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_optimisers_take_gradients_that_have_added_up(optimiser):
    def train(model, run):
        torch.manual_seed(1)
        steps, seen = optimiser(model.parameters(), lr=0.1), []
        for passes in 1, 3:
            steps.zero_grad()
            for extra in range(passes):
                run(torch.randint(9, (10 + extra,)), torch.tensor([0, 2, 2, 7])).backward()
            model.bags[0].weight.grad._values().mul_(0.5)
            seen += [table.grad.clone() for table in model.parameters()]
            steps.step()
        return [*seen, *model.parameters()]

    ours = copy.deepcopy(eager := Tables())
    with torch.sparse.check_sparse_tensor_invariants():
        assert_same_gradients(train(ours, compile_strictly(ours, dynamic=True)), train(eager, eager))


@pytest.mark.parametrize(("padding", "dynamic"), [(1, False), (None, True)])
def test_a_sparse_gradient_has_a_gradient(padding, dynamic):
    def fn(table, ids):
        return F.embedding(ids, table, padding_idx=padding, sparse=True).sin().sum()

    def second(run):
        (first,) = torch.autograd.grad(run(table, ids), table, create_graph=True)
        return torch.autograd.grad(first.to_dense().square().sum(), table)

    table, ids = torch.randn(5, 3, requires_grad=True), torch.tensor([1, 4, 4, 0])
    assert_same_gradients(second(compile_strictly(fn, dynamic=dynamic)), second(fn))
