"""Selections by a mask, `repeat_interleave` and `bincount`: ops whose lengths depend on data."""

import pytest
import torch

import gk_backend
from gk_backend.targets.cpu.positions import FEWEST_SHARED, positions
from support import assert_same, check, compile_strictly, launches, library_ops, whole

#: What lists positions where the CPU target's own code does not.
LISTING = {"aten.nonzero.default", "aten.repeat_interleave.Tensor"}


def selections(x, mask):
    """`x` has three axes, and `mask` its last two."""
    rows, columns = mask[:, 0], mask[0]
    return x[0][rows], x[0][:, columns], x[:, mask], x.permute(1, 2, 0)[mask] * 2, x.masked_select(mask), x[x > 3]


def listings(x, mask):
    return x.nonzero(), mask[0].nonzero(), *mask.t().nonzero(as_tuple=True), *torch.where(mask[1])


def writes(x, mask):
    doubled, added = x.clone(), x.permute(1, 2, 0)
    doubled[:, mask] = x[:, mask] * 2
    return doubled, added.index_put((mask,), added[mask] + 1, accumulate=True), x.masked_scatter(mask, x[:, mask] - 1)


def with_gradient(fn, x, *rest):
    results = fn(x, *rest)
    total = sum((each * torch.arange(each.numel()).view(each.shape)).sum() for each in results)
    return results, torch.autograd.grad(total, x) if total.requires_grad else ()


@pytest.mark.slow("triton-selections")
@pytest.mark.parametrize("program", [selections, listings, writes])
def test_one_graph_serves_masks_that_select_none_one_some_or_all(program, target):
    compiled = compile_strictly(program, target=target, dynamic=True)
    with gk_backend.record() as report:
        for shape, count in ((3, 5, 4), 11), ((3, 5, 4), 0), ((2, 4, 7), 1), ((4, 3, 6), 18):
            x = whole(*shape).requires_grad_()
            mask = (torch.randperm(x[0].numel()) < count).view(shape[1:])
            assert_same(with_gradient(compiled, x, mask), with_gradient(program, x, mask), exact=True)
    assert [graph.kind for graph in report.graphs].count("backward") == len(report.graphs) // 2 <= 1
    assert library_ops(report) == (set() if target == "auto" else {"aten.nonzero.default"})


def test_selections_keep_eagers_layouts_and_meaning_of_zero():
    def program(x, mask):
        odd = torch.tensor([0.0, -0.0, torch.nan, 1e-45, -1.0]).nonzero()
        return x[:, mask], x.transpose(0, 2)[:, mask], x[:0, mask], x[0, :0][mask[:0]], odd

    assert not library_ops(check(program, whole(3, 5, 4), torch.tensor([1, 0, 1, 1, 0]).bool(), exact=True)) - LISTING


def test_a_mask_beside_another_index_is_left_to_the_library():
    report = check(lambda x, mask, at: x[mask, at], whole(4, 3), torch.arange(4) > 1, torch.tensor([2]))
    assert library_ops(report) == {"aten.index.Tensor"}


def test_values_for_a_mask_are_one_row_or_one_for_each_position(target):
    def put(x, mask, values, kept):
        x[mask] = values[kept]

    compiled, x, values = compile_strictly(put, target=target), whole(5, 3), whole(5, 3)
    mask = torch.arange(5) % 2 == 0
    for count in 3, 1:
        want = x.clone()
        for fn, written in (put, want), (compiled, x):
            fn(written, mask, values + count, torch.arange(5) < count)
        assert torch.equal(x, want)
    for count in 0, 2, 4:
        with pytest.raises(RuntimeError, match="shape mismatch"):
            compiled(x, mask, values, torch.arange(5) < count)
        assert torch.equal(x, want)


def test_a_mask_of_the_wrong_shape_is_refused():
    put = compile_strictly(lambda x, mask, values: x.index_put((mask,), values))
    with pytest.raises((IndexError, RuntimeError), match="shape"):
        put(whole(5, 3), torch.ones(4, dtype=torch.bool), whole(4, 3))


def test_a_length_that_the_program_has_asserted_is_checked():
    compiled = compile_strictly(lambda x, mask, y: x[mask] + y)
    assert torch.equal(compiled(torch.ones(5), torch.arange(5) < 3, torch.ones(3)), torch.full((3,), 2.0))
    with pytest.raises(RuntimeError):
        compiled(torch.ones(5), torch.arange(5) < 2, torch.ones(3))


def repeats(x, counts, total):
    unknown = x.repeat_interleave(counts, 0), torch.repeat_interleave(counts.int())
    return *unknown, x.t().repeat_interleave(counts, 1, output_size=total.shape[0]) * 2


def test_repeats_from_a_tensor(target):
    compiled = compile_strictly(repeats, target=target, dynamic=True)
    with gk_backend.record() as report:
        for counts in map(torch.tensor, ([2, 0, 3, 1], [0, 0, 0, 0, 20, 9], [0, 2])):
            args = whole(len(counts), 3).requires_grad_(), counts, torch.empty(int(counts.sum()))
            assert_same(with_gradient(compiled, *args), with_gradient(repeats, *args), exact=True)
    assert library_ops(report) == (set() if target == "auto" else {"aten.repeat_interleave.Tensor"})
    for counts, problem in ([2, -1, 3, 2], "negative"), ([2, 1, 1, 1], "size"), ([2, 3, 1, 1], "size"):
        with pytest.raises(RuntimeError, match=problem):
            compiled(whole(4, 3).requires_grad_(), torch.tensor(counts), torch.empty(6))


def test_bincount(target):
    def program(bins, weights):
        bins, weights = bins[weights != 0], weights.abs()
        every = weights.long()
        return (
            bins.bincount(),
            bins.byte().bincount(minlength=4),
            every.bincount(weights),
            every.bincount(weights.half()),
        )

    compiled = compile_strictly(program, target=target)
    with gk_backend.record() as report:
        for weights in whole(12), torch.zeros(12), torch.eye(12)[0]:
            bins = torch.randint(7, (12,))
            assert_same(compiled(bins, weights), program(bins, weights), exact=True)
    assert library_ops(report) <= {"aten._local_scalar_dense.default", *LISTING}
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(bins - 7, weights)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 100, 3 * FEWEST_SHARED + 5])
def test_the_native_lists_agree_with_the_library(length, set_threads):
    set_threads(3)
    for share in 0, 0.02, 0.5, 1:
        mask = torch.rand(length) < share
        counts = mask * torch.randint(1, 20, (length,))
        assert torch.equal(positions(True, mask), mask.nonzero())
        assert torch.equal(positions(True, (counts * 13).byte().view(torch.bool)), mask.nonzero())
        for each in counts, counts.int():
            assert_same(positions(True, each), torch.repeat_interleave(each), exact=True)


def layers(x, edges, depth):
    """Each layer replaces the self loops and weighs the edges for itself."""
    for _ in range(depth):
        loops = torch.arange(len(x)).expand(2, -1)
        source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        degree = x.new_zeros(len(x)).index_add(0, target, torch.ones(target.shape[0]))
        x = torch.zeros_like(x).index_add(0, target, x[source] / degree[source, None]).tanh()
    return x


def saved_tensors(report):
    program = report.graphs[0].program
    return sum(program.values()[name].dtype is not None for name in program.outputs)


@pytest.mark.parametrize("grad", [False, True])
def test_equal_selections_are_made_and_planned_once(grad):
    args = torch.randn(30, 16), torch.randint(30, (2, 90))
    shallow, deep = (check(layers, *args, depth, dynamic=True, grad=grad) for depth in (2, 4))
    assert deep.graphs[0].program.dump().count("nonzero") == 1
    assert [graph.program.dump().count("= plan(") for graph in deep.graphs] == [1] * (1 + grad)
    assert launches(deep) - launches(shallow) <= 2 * (1 + 2 * grad)
    assert saved_tensors(deep) - saved_tensors(shallow) == 2 * grad  # each layer's result


def test_backward_is_planned_for_the_sizes_that_forward_guessed():
    def pooled(x, edges, groups):
        x = layers(x, edges, 1)
        return x.new_zeros(groups.max().item() + 1, 16).index_add(0, groups, x).square()

    report = check(pooled, torch.randn(30, 16), torch.randint(30, (2, 90)), torch.arange(30) // 4, grad=True)
    for graph in report.graphs:
        assert {hint for symbol, hint in graph.program.hints.items() if symbol.name.startswith("u")} == {90, 30}


def test_second_derivatives_through_equal_selections():
    def second(fn):
        (first,) = torch.autograd.grad(fn(x, edges, 2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    compiled = compile_strictly(layers, dynamic=True)
    for count in 40, 25:
        x, edges = torch.randn(9, 4, requires_grad=True), torch.randint(9, (2, count))
        torch.testing.assert_close(second(compiled), second(layers))
