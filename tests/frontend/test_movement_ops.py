"""Views, joins and gathers move values exactly as eager does, and leave nothing to the library."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, both_kinds_of_size, check, check_generated, compile_strictly, library_ops, whole

pytestmark = pytest.mark.slow("triton-static")

aten = torch.ops.aten
check_moved = partial(check_generated, exact=True)


def computed(*views):
    """A returned view is rebuilt from strides alone; arithmetic on it goes through its expander."""
    return [view * 2 for view in views]


@both_kinds_of_size
def test_views(target, dynamic):
    def fn(x):
        return computed(
            x.permute(2, 0, 1).reshape(-1, x.shape[1]),
            x.transpose(-1, 0)[None].squeeze(0),
            x[1].t().expand(2, -1, -1),
            x[-1, 1:-1, ::2],
            x[:, -100:3, 2:100],
            x.diagonal(1, 2, 0),
            x.flip(0, -1),
            *x.split([1, x.shape[2] - 1], 2),
        )

    check_moved(fn, whole(3, 4, 6), target=target, dynamic=dynamic, grad=True)


def test_views_with_many_results_and_copying_forms(target):
    def fn(x, scalar):
        return computed(
            *x.unbind(1),
            *x.chunk(2),
            x.unfold(0, 3, 2),
            torch.narrow_copy(x, 0, -3, 2),
            torch.t_copy(x),
            x.view(torch.int32),
            x[3:1],
            scalar.t().flip(0).unsqueeze(-1),
        )

    check_moved(fn, whole(7, 2), whole(), target=target)


def test_symbolic_positions_of_either_sign(target):
    def fn(x, y):
        n = y.shape[0]
        return computed(
            x[n - 6 :], x[-n:-1], x[n - 6 :: 2], x[n // 2], x[-(n // 2)], x.roll(n - 6, 0), F.pad(x, (n - 4, 1))
        )

    compiled = compile_strictly(fn, target=target, dynamic=True)
    for rows, n in [(8, 3), (9, 7), (7, 12)]:
        x, y = whole(rows, 5), whole(n)
        assert_same(compiled(x, y), fn(x, y), exact=True)


def test_select_checks_a_size_that_depends_on_data(target):
    def fn(x):
        return x[x > 0][2] * 2

    compiled = compile_strictly(fn, target=target)
    assert compiled(torch.tensor([1.0, -2.0, 3.0, 4.0])) == 8
    with pytest.raises((IndexError, RuntimeError)):
        compiled(torch.tensor([1.0, -2.0, 3.0, -4.0]))


@both_kinds_of_size
def test_repeat_and_roll(target, dynamic):
    def fn(x):
        return x.repeat(2, 1, 3), x.roll(1, 0), x.roll((-2, 13), (0, 1)), x.roll(3)

    check_moved(fn, whole(3, 5), target=target, dynamic=dynamic, grad=True)


@both_kinds_of_size
def test_joins_and_pads(target, dynamic):
    def fn(x, counts, nothing):
        return (
            torch.cat([x, nothing, counts], -1),
            torch.stack([x, -x], 1),
            F.pad(x, (2, 1, 0, 1), value=-7),
            F.pad(x, (-1, 2, 1, -2)),
        )

    x = whole(4, 5).requires_grad_()
    check_moved(fn, x, whole(4, 2, dtype=torch.int32), torch.empty(0), target=target, dynamic=dynamic, grad=True)


def test_pads_that_repeat_the_input(target):
    def fn(x):
        return (
            F.pad(x, (2, 1, 0, 3), "reflect"),
            F.pad(x, (3, -1, 1, 2), "replicate"),
            F.pad(x, (1, 2, 2, 0), "circular"),
        )

    check_moved(fn, whole(2, 4, 5), target=target)


def test_a_join_keeps_its_length_when_only_some_parts_are_known_to_be_empty(target):
    def fn(x, empty):
        tail = x[:, 4::2]  # empty too, but its width is an expression
        orders = (tail, empty), (empty, tail), (tail, empty, tail), (tail * empty, empty)
        return [join(parts).sum(-1) + 1 for parts in orders for join in (torch.cat, torch.stack)]

    check_moved(fn, whole(5, 4), whole(5, 0), target=target, dynamic=True)


def test_a_long_cat_of_inputs_is_a_library_call():
    report = check(lambda xs: torch.cat([*xs, xs[0] + 1]), [whole(3) for _ in range(17)], exact=True)
    assert library_ops(report) == {"aten.cat.default"}


@both_kinds_of_size
def test_updates_of_a_part(target, dynamic):
    def fn(x, row):
        y = x * 2
        y[1:3] = row
        y[-1] += row
        y[:, 1::3] = 5
        y.diagonal(-1).zero_()
        return y

    check_moved(fn, whole(6, 8), whole(8), target=target, dynamic=dynamic, grad=True)


@both_kinds_of_size
def test_subscripts(target, dynamic):
    def fn(x, i, j):
        return x[i], x[:, j], x[:, i, j], x[i, :, j], x[..., j[:1]], x[i, j, j]

    i, j = torch.tensor([[-3], [2]]), torch.tensor([0, -1, 2, 2, 1, -2], dtype=torch.int32)
    check_moved(fn, whole(3, 4, 5), i, j, target=target, dynamic=dynamic, grad=True)


@both_kinds_of_size
def test_gathers(target, dynamic):
    def fn(x, rows, cells):
        return (
            x.index_select(-1, rows.int()),
            x.gather(0, cells),
            x.gather(0, rows[:, None].expand(-1, x.shape[1])),
            F.embedding(cells, x, padding_idx=1),
        )

    rows, cells = torch.randint(4, (7,)), torch.randint(4, (6, 3))
    check_moved(fn, whole(4, 5), rows, cells, target=target, dynamic=dynamic, grad=True)


def test_gathers_of_scalars_and_of_nothing(target):
    def fn(x, scalar, zero, none):
        return (
            scalar.index_select(0, zero),
            scalar.gather(0, zero[None]),
            x.index_select(1, zero),
            x[0].gather(0, zero),
            x.take(zero - 2),
            x[none],
            x.index_select(1, none),
            F.embedding(zero, x),
        )

    check_moved(fn, whole(3, 4), whole(), torch.tensor(0), torch.empty(0, dtype=torch.int64), target=target)


def test_masked_index_ignores_what_its_mask_excludes(target):
    def fn(x, i):
        return aten._unsafe_masked_index(x, (i >= 0) & (i < 4), [i], -1.0)

    check_moved(fn, whole(4), torch.tensor([-9, 0, 3, 4, 100]), target=target)


@pytest.mark.parametrize(
    ("fn", "label", "bad"),
    [
        (lambda x, i: x[i], "index", (-5, 4)),
        (lambda x, i: x.index_select(0, i), "index_select", (-1, 4)),
        (lambda x, i: x.gather(0, i[:, None]), "gather", (-1, 4)),
        (lambda x, i: F.embedding(i, x), "embedding", (-1, 4)),
    ],
)
def test_an_index_out_of_range_raises(target, fn, label, bad):
    compiled = compile_strictly(fn, target=target)
    for index in bad:
        with pytest.raises((IndexError, RuntimeError), match=f"{label}.*{index}.*4"):
            compiled(whole(4, 3), torch.tensor([1, index, 2]))


@both_kinds_of_size
def test_rearranged_images(target, dynamic):
    def fn(x):
        shuffled = F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2), x.rot90(3, (2, 3))
        return *shuffled, F.unfold(x, (2, 3), dilation=(2, 1), padding=(1, 2), stride=(1, 2))

    check_moved(fn, whole(2, 8, 6, 9), target=target, dynamic=dynamic)


@both_kinds_of_size
def test_blocks_and_diagonals(target, dynamic):
    def fn(x, y):
        return torch.block_diag(x, y, x[0, 0]), x.diag_embed(-1, 0, 2), torch._chunk_cat([x, y], 0, 2)

    check_moved(fn, whole(3, 4), whole(5), target=target, dynamic=dynamic)


def test_cropping_more_than_a_mask_selected_raises():
    def fn(x, mask):
        return F.pad(x[mask], (-3, 2)) + 1

    x, compiled = whole(5), compile_strictly(fn)
    assert_same(compiled(x, torch.arange(5) < 4), fn(x, torch.arange(5) < 4))
    with pytest.raises(RuntimeError, match="non-negative|assertion"):
        compiled(x, torch.arange(5) < 2)


@both_kinds_of_size
def test_several_indices_on_the_last_axes_of_many_rows(dynamic):
    def fn(x, i, j):
        return x[:, i, j] * 2, x[:, :, j][:, i[:, None], i] * 2

    x, i, j = whole(70, 4, 5), torch.tensor([0, -1, 3, 3]), torch.tensor([-5, 4, 4, 4]).int()
    check_moved(fn, x, i, j, grad=True, dynamic=dynamic)
    with pytest.raises(IndexError, match="index: index 5 is out of range for size 5"):
        compile_strictly(lambda x, i, j: x[:, i, j], dynamic=dynamic)(x, i, j.abs())
