"""Where PyTorch's tracing departs from eager: result strides, writes to permuted tensors, and resizing."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, check, compile_strictly, launches, library_ops


def channels_last(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).movedim(1, -1).contiguous().movedim(-1, 1)


def in_memory_order(x):
    return x.as_strided((x.numel(),), (1,)) * 1


def misjudged_by_tracing(x, y):
    return (
        *(F.logsigmoid(x), 2**x, x.roll(1, 2), F.channel_shuffle(x, 2), F.group_norm(x, 2), torch.xlogy(y, x.abs())),
        *(F.batch_norm(x[..., 0], None, None, training=True), F.pad(x, (1,) * 6, mode="replicate")),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_are_laid_out_as_in_eager(dynamic, target):
    def program(x, y):
        results = misjudged_by_tracing(x, y)
        return results, [in_memory_order(result) for result in results[:4]]

    report = check(program, channels_last(2, 4, 3, 5), torch.randn(2, 4, 3, 5), dynamic=dynamic, target=target)
    assert not library_ops(report)


def test_a_reshape_is_a_view_only_where_it_is_in_eager():
    def program(x):
        view, copy = 2**x, x.roll(1, 2)
        view.reshape(-1).add_(1)
        copy.reshape(-1).add_(1)
        return view, copy

    check(program, channels_last(2, 4, 3, 5))


def test_a_second_derivative_sees_the_same_layouts():
    def curvature(program):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(program(leaf), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaf)

    def program(x):
        return (in_memory_order(2**x) * torch.arange(x.numel())).sum()

    x = channels_last(2, 4, 3, 5, dtype=torch.float64)
    torch.testing.assert_close(curvature(compile_strictly(program)), curvature(program))


def test_correcting_strides_adds_no_guard():
    compiled = compile_strictly(lambda x: (2**x, x.roll(1, 2), F.group_norm(x, 2)), dynamic=True)
    compiled(channels_last(3, 4, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = channels_last(7, 6, 9, 3)
        assert_same(compiled(x), (2**x, x.roll(1, 2), F.group_norm(x, 2)), rtol=1e-4, atol=1e-5)


def test_an_index_lends_its_layout():
    table, index = torch.randn(5, 1, 3).as_strided((5, 1, 3), (3, 1, 1)), torch.randint(5, (4, 6)).t()
    check(lambda table, index: (table[index], table[:, 0, 0][index], F.one_hot(index, 5)), table, index)


WRITES = {
    "index_add_": lambda x, index, rows: x.index_add_(0, index, rows),
    "scatter_add_": lambda x, index, rows: x.scatter_add_(0, index[:, None].expand_as(rows), rows),
    "tril_": lambda x, index, rows: x.tril_(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_written_tensor_keeps_its_layout(write, dynamic):
    def program(x, y, index, rows):
        own, base = x * 2, y * 2
        for written in (x, own, base.t()):
            WRITES[write](written, index, rows)
        return x + 1, own, in_memory_order(own), base + 1, in_memory_order(base)

    operands = torch.randn(3, 4).t(), torch.randn(3, 4), torch.tensor([0, 2, 2, 1]), torch.randn(4, 3)
    check(program, *operands, dynamic=dynamic)


def test_a_scatter_into_a_permuted_input_stays_in_place():
    def program(table, index, rows):
        table.index_add_(0, index, rows)

    operands = torch.tensor([0, 2, 2]), torch.randn(3, 8)
    permuted, plain = (check(program, table, *operands) for table in (torch.randn(8, 999).t(), torch.randn(999, 8)))
    assert launches(permuted) == launches(plain) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mode", "shape", "factors"),
    [
        ("nearest", (1, 2, 4), (1.2,)),
        ("nearest", (1, 2, 4, 6), (1.2, 2.5)),
        ("nearest", (1, 2, 4, 6), (2.2, 3.0)),
        ("nearest", (1, 4, 4, 3, 3), (1.2, 2.0, 2.0)),
        ("nearest-exact", (1, 2, 4, 6), (1.2, 2.5)),
        ("linear", (1, 2, 4), (1.2,)),
        ("bilinear", (1, 2, 4, 6), (1.2, 2.5)),
        ("trilinear", (1, 2, 4, 3, 3), (1.2, 2.0, 2.0)),
    ],
)
def test_resizing_by_a_factor_that_rounds_away(mode, shape, factors, dynamic):
    check(
        lambda x: F.interpolate(x, scale_factor=factors, mode=mode), channels_last(*shape), grad=True, dynamic=dynamic
    )


def test_resizing_other_dtypes():
    pixels = torch.randint(256, (1, 3, 5, 7), dtype=torch.uint8)
    check(lambda x: F.interpolate(x, size=(9, 11), mode="bilinear"), pixels)
    check(lambda x: F.interpolate(x, size=46), torch.randn(1, 2, 14, dtype=torch.float64), exact=True)


def test_blending_keeps_an_infinite_pixel_and_the_largest_ones():
    image = torch.randn(1, 1, 6, 6)
    image[0, 0, 2, 2], image[0, 0, 5, 3:5] = -torch.inf, torch.tensor([3e38, -2e38])
    assert not library_ops(check(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), image))


def test_ordinary_resizing_is_generated_and_contiguous():
    signal = torch.randn(5, 3, 2).permute(2, 1, 0)
    assert not library_ops(check(lambda x: F.interpolate(x, scale_factor=1.7) + 1, signal, dynamic=True))


def overlapping():
    """Its strides fall as those of a channels-last tensor do, but its rows overlap."""
    return torch.randn(200).as_strided((2, 4, 3, 5), (60, 1, 8, 4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_ops_on_a_tensor_that_overlaps_itself(dynamic):
    def program(x):
        results = x.roll(1, 2), x.roll(2, 3), x.roll((1, 2), (0, 3)), F.channel_shuffle(x, 2), F.group_norm(x, 2)
        results += F.batch_norm(x, None, None, training=True), F.pad(x, (1, 1, 1, 1), mode="replicate")
        return results, [*map(in_memory_order, results)]

    check(program, overlapping(), dynamic=dynamic)


def test_a_loss_orders_axes_of_equal_strides_by_their_lengths():
    x = torch.randn(200).as_strided((2, 4, 5, 3), (40, 12, 1, 1))
    check(lambda x: (F.mse_loss(x, x, reduction="none"), x // 2), x)


def test_padding_lengthens_an_axis_of_length_one():
    check(lambda x: in_memory_order(F.pad(x, (1,) * 6, mode="replicate")), channels_last(2, 2, 2, 1, 3))


@pytest.mark.parametrize("shifts", [(2, 3, 1, 6), (3, 2)])
def test_a_dynamic_shift_may_become_a_whole_turn(shifts):
    def program(x, shift):
        return in_memory_order(x.roll(shift, 2)), x.roll((1, shift), (3, 2))

    compiled, x = compile_strictly(program, dynamic=True), channels_last(2, 4, 3, 5)
    for shift in shifts:
        assert_same(compiled(x, shift), program(x, shift))


def test_a_shift_may_become_a_whole_turn_of_a_dynamic_axis():
    def program(x):
        return in_memory_order(x.roll(3, 2))

    for _ in "compiled", "from the cache":
        torch.compiler.reset()
        compiled = compile_strictly(program, dynamic=True)
        for x in channels_last(2, 4, 7, 5), channels_last(2, 4, 3, 5):
            assert_same(compiled(x), program(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_pooling_a_permuted_volume_without_a_batch_axis(dynamic):
    def program(x, weights):
        return (F.max_pool3d(x, 2) * weights).sum()

    x, weights = (torch.randn(*shape, 3).permute(3, 0, 1, 2) for shape in ((4, 4, 6), (2, 2, 3)))
    runs = compile_strictly(program, dynamic=dynamic), program
    assert_same(*(torch.autograd.grad(run(x.requires_grad_(), weights), x) for run in runs))
