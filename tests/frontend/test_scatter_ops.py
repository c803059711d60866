"""Scatters, segment reductions and embedding bags against eager, with their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import support
from support import both_kinds_of_size, check, compile_strictly, library_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*(in beta|deprecated)")

NAN, INF = float("nan"), float("inf")
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
whole = partial(support.whole, largest=3)  # so that they often tie
check_generated = partial(support.check_generated, but=["aten.sort.stable"])


def every_reduction(base, dst, values):
    index = dst[:, None].expand_as(values)
    return [
        base.scatter_reduce(0, index, values, how, include_self=keep) for how in REDUCTIONS for keep in (True, False)
    ]


@both_kinds_of_size
def test_sums(target, dynamic):
    def fn(x, dst, values, cells):
        return (
            x.index_add(0, dst, values, alpha=-2),
            x.t().index_add(1, dst.int(), values.t()),
            torch.zeros_like(x).scatter_add(0, dst[:, None].expand_as(values), values),
            x.scatter_add(1, cells, values[: cells.shape[0], : cells.shape[1]]),
            x.index_put((dst - 5,), values, accumulate=True),
            x.index_put((dst[:, None], cells[0]), values[:, :1], accumulate=True),
        )

    args = whole(5, 6), torch.randint(4, (9,)), whole(9, 6), torch.randint(6, (3, 4))
    check_generated(fn, *args, target=target, dynamic=dynamic, grad=True, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8])
def test_every_reduction_with_empty_rows(target, dtype):
    dst = torch.tensor([5, 0, 5, 2, 5, 0])
    check_generated(every_reduction, whole(7, 3, dtype=dtype), dst, whole(6, 3, dtype=dtype), target=target)


def test_every_reduction_of_special_values(target):
    values = torch.tensor([[NAN, -INF], [1.0, -INF], [INF, -0.0], [-INF, 2.0], [-NAN, INF]])
    base = torch.tensor([[1.0, 2.0], [NAN, 3.0], [0.0, -INF], [NAN, INF]])
    check_generated(every_reduction, base, torch.tensor([0, 0, 1, 1, 2]), values, target=target)


def test_every_reduction_without_edges(target):
    check_generated(every_reduction, whole(3, 2), torch.empty(0, dtype=torch.int64), whole(0, 2), target=target)


@both_kinds_of_size
def test_gradients_of_reductions_share_ties(target, dynamic):
    def fn(base, dst, values):
        index = dst[:, None].expand_as(values)
        return (
            torch.zeros_like(base).scatter_reduce(0, index, values, "amax", include_self=False),
            base.scatter_reduce(0, index, values, "mean", include_self=False),
            base.index_reduce(0, dst, values, "amin"),
        )

    check_generated(fn, whole(5, 3), torch.randint(4, (14,)), whole(14, 3), target=target, dynamic=dynamic, grad=True)


@both_kinds_of_size
def test_an_index_narrower_than_its_base(target, dynamic):
    def fn(base, dst, values):
        narrow, one_row = dst[:, None].expand(-1, 2), dst[:1, None].expand_as(values)
        return (
            base.scatter_reduce(0, narrow, values, "amax", include_self=False),
            base.scatter_reduce(0, narrow, values, "mean"),
            base.scatter_reduce(0, one_row, values, "mean", include_self=False),
        )

    check_generated(fn, whole(4, 5), torch.randint(3, (7,)), whole(7, 3), target=target, dynamic=dynamic)


def test_half_precision_and_boolean_scatters(target):
    def fn(base, dst, values):
        flags, index = values > 0, dst[:, None].expand_as(values)
        return (
            base.index_add(0, dst, values),
            base.index_reduce(0, dst, values, "mean", include_self=False),
            (base > 0).index_put((dst,), flags, accumulate=True),
            (base > 0).scatter_reduce(0, index, flags, "amin", include_self=False),
        )

    base, values = whole(4, 3, dtype=torch.bfloat16), whole(9, 3, dtype=torch.bfloat16)
    check_generated(fn, base, torch.randint(3, (9,)), values, target=target)


@both_kinds_of_size
def test_overwrites(target, dynamic):
    def fn(x, rows, values):
        return (
            x.index_copy(0, rows, values),
            x.index_fill(1, rows - 5, 7.0),
            x.scatter(0, rows[:, None].expand_as(values), values),
            x.scatter(1, rows[None], -2.0),
            x.index_put((rows - 5,), values[:1]),
        )

    args = whole(5, 6), torch.tensor([4, 0, 2]), whole(3, 6)
    check_generated(fn, *args, target=target, dynamic=dynamic, grad=True, exact=True)


def test_masks_scalars_and_duplicates(target):
    def fn(x, rows, values, scalar, zero):
        masked = x.clone()
        masked[x > 0] = -1.0
        masked[x[:, 0] < 0] = values[0]
        return (
            masked,
            x.index_put((x < 0,), scalar, accumulate=True),
            x.index_copy(0, rows, values),
            x.scatter(0, rows[:, None], 3.0, reduce="multiply"),
            x.scatter(0, rows[:, None], values, reduce="add"),
            scalar.index_add(0, zero, scalar),
            scalar.scatter_reduce(0, zero, scalar * 3, "mean"),
        )

    args = whole(5, 3), torch.tensor([1, 4, 1, 1]), whole(4, 3), torch.tensor(2.0), torch.tensor(0)
    check_generated(fn, *args, target=target, exact=True)


@both_kinds_of_size
def test_embedding_gradients(target, dynamic):
    def fn(table, ids):
        return F.embedding(ids, table, padding_idx=-2), F.embedding(ids.int(), table, scale_grad_by_freq=True)

    check_generated(fn, whole(6, 4), torch.randint(5, (3, 7)), target=target, dynamic=dynamic, grad=True)


@pytest.mark.parametrize(
    ("fn", "label", "bad"),
    [
        (lambda x, i, v: x.index_add(0, i, v), "index_add", (-1, 4)),
        (lambda x, i, v: x.index_copy(0, i, v), "index_copy", (-1, 4)),
        (lambda x, i, v: x.scatter_reduce(0, i, v, "amax", include_self=False), "scatter_reduce", (-1, 4)),
        (lambda x, i, v: x.index_put((i,), v, accumulate=True), "index_put", (-5, 4)),
    ],
)
def test_an_index_out_of_range_raises(target, fn, label, bad):
    compiled = compile_strictly(fn, target=target)
    for index in bad:
        with pytest.raises((IndexError, RuntimeError), match=f"{label}.*{index}.*4"):
            compiled(whole(4), torch.tensor([1, index, 2]), whole(3))


@both_kinds_of_size
def test_segments_by_offsets(target, dynamic):
    def fn(data, offsets):
        return [torch.segment_reduce(data, how, offsets=offsets) for how in ("sum", "mean", "max")]

    offsets = torch.tensor([1, 1, 6, 7, 7, 11], dtype=torch.int32)
    check_generated(fn, whole(12, 3), offsets, target=target, dynamic=dynamic, grad=True)


def test_segments_by_batched_lengths_with_an_initial_value(target):
    def fn(data, lengths):
        return [torch.segment_reduce(data, how, lengths=lengths, axis=1, initial=2) for how in ("mean", "min")]

    check_generated(fn, whole(2, 6, 3), torch.tensor([[2, 0, 4], [0, 5, 1]]), target=target, grad=True)


@pytest.mark.parametrize("how", ["prod", "max"])
def test_segment_gradients_at_zeros_and_nans(target, how):
    data = torch.tensor([2.0, 0.0, 3.0, 0.0, 0.0, 5.0, NAN, 2.0, NAN, 0.0, -INF, -INF])
    lengths = torch.tensor([3, 3, 2, 0, 2, 2])
    check_generated(lambda x, n: torch.segment_reduce(x, how, lengths=n), data, lengths, target=target, grad=True)


def test_lengths_must_cover_the_rows(target):
    compiled = compile_strictly(lambda x, n: torch.segment_reduce(x, "sum", lengths=n), target=target)
    for lengths in ([2, 2, 0], [2, 2, 2], [3, -1, 3]):
        with pytest.raises((IndexError, RuntimeError), match="segment_reduce"):
            compiled(whole(5), torch.tensor(lengths))


@both_kinds_of_size
def test_embedding_bags(target, dynamic):
    def fn(table, ids, starts, weights):
        return (
            F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids, table, starts, mode="mean"),
            F.embedding_bag(ids, table, starts, mode="max"),
        )

    args = whole(7, 3), torch.randint(7, (12,)), torch.tensor([0, 0, 5, 6, 12]), whole(12)
    check_generated(fn, *args, target=target, dynamic=dynamic, grad=True)


def test_embedding_bags_with_padding(target):
    def fn(table, ids, offsets, weights):
        settings = {"padding_idx": 0, "include_last_offset": True}
        return (
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights, **settings),
            F.embedding_bag(ids, table, offsets, mode="max", **settings),
            F.embedding_bag(ids.view(-1, 2), table, mode="mean", padding_idx=0),
        )

    table = whole(5, 3, dtype=torch.float64)
    table[0] = INF
    ids, offsets = torch.tensor([0, 0, 3, 0, 1, 4, 4, 2]).int(), torch.tensor([0, 2, 2, 5, 8]).int()
    check_generated(fn, table, ids, offsets, whole(8, dtype=torch.float64), target=target, grad=True)


def test_a_nan_wins_a_bag_only_from_its_front(target):
    table = torch.tensor([[NAN, -INF], [1.0, -INF], [1.0, NAN]])
    args = table, torch.tensor([0, 1, 2, 2, 0, 1, 1, 0]), torch.tensor([0, 3, 6])
    check_generated(lambda t, i, o: F.embedding_bag(i, t, o, mode="max"), *args, target=target, grad=True)


@pytest.mark.parametrize("disabled", ["_embedding_bag", "_embedding_bag_backward"])
def test_either_half_of_a_bag_may_be_a_library_call(disabled):
    def fn(table, ids, starts):
        pooled = [F.embedding_bag(ids, table, starts, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
        return *pooled, F.embedding_bag(ids, table, starts, mode="sum")

    args = whole(5, 3), torch.randint(5, (11,)), torch.tensor([0, 4, 4, 9])
    report = check(fn, *args, grad=True, options={"disable_ops": [disabled]})
    assert library_ops(report) - {"aten.sort.stable"} == {f"aten.{disabled}.default"}


def test_bad_bags_raise(target):
    compiled = compile_strictly(lambda t, i, o: F.embedding_bag(i, t, o, mode="sum"), target=target)
    bad_ids = [(ids, [0, 1, 2]) for ids in ([0, -1, 2], [0, 1, 4])]
    for ids, starts in bad_ids + [([0, 1, 2], starts) for starts in ([1, 1, 2], [0, 1, 4], [0, 2, 1])]:
        with pytest.raises((IndexError, RuntimeError), match="embedding_bag"):
            compiled(whole(4, 3), torch.tensor(ids), torch.tensor(starts))


ROWS, SOURCE = torch.tensor([0, 2]), torch.ones(2, 2)
REFUSED = {
    "a source of lower rank": lambda x: x.index_add(0, ROWS, SOURCE[0]),
    "a source with one column": lambda x: x.index_add(0, ROWS, SOURCE[:, :1]),
    "a source with one row": lambda x: x.index_reduce(0, ROWS, SOURCE[:1], "amax"),
    "a source of another dtype": lambda x: x.index_put((ROWS,), SOURCE.double()),
    "a mask of one element": lambda x: x.index_put((ROWS[:1] == 0,), SOURCE[0, 0]),
    "a short index": lambda x: x.index_put((ROWS.short(),), SOURCE),
    "an index of rank 2": lambda x: x.index_select(0, ROWS[None]),
    "a fill that overflows": lambda x: x.half().index_fill(0, ROWS, 1e9),
    "boundaries of rank 2": lambda x: torch.bucketize(SOURCE, x[:2]),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_only_eager_checks_raises_eagers_error(fault):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        REFUSED[fault](torch.ones(3, 2))
    with pytest.raises(eager.type) as compiled:
        compile_strictly(REFUSED[fault])(torch.ones(3, 2))
    assert str(compiled.value).startswith(str(eager.value))  # Dynamo adds the source line, if tracing raised
