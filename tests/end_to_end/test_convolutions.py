"""Convolutions in the CPU's own kernels, and on channels-last images in libraries, against eager."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gk_backend
from fuzz_convolutions import random_layers, slabs_everywhere
from gk_backend.base import machine
from support import assert_same, both_kinds_of_size, check, compile_strictly, explain_strictly, library_ops, whole

CONVOLUTIONS = {"aten.convolution.default", "aten.convolution_backward.default"}


class Block(nn.Module):
    """An inverted residual block behind a strided convolution."""

    def __init__(self, groups=1):
        super().__init__()

        def layer(inputs, outputs, taps, **settings):
            norm = nn.BatchNorm2d(outputs)
            nn.init.uniform_(norm.running_mean, -1, 1), nn.init.uniform_(norm.running_var, 0.5, 2)
            return nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **settings), norm, nn.SiLU()

        self.stem = nn.Sequential(*layer(3, 12, 3, stride=2))
        self.body = nn.Sequential(*layer(12, 40, 1, groups=groups), *layer(40, 40, 5, groups=40), *layer(40, 12, 1))

    def forward(self, x):
        x = self.stem(x)
        return x + self.body(x)


def graph_of(report, kind):
    (graph,) = (graph for graph in report.graphs if graph.kind == kind)
    return graph


@pytest.mark.parametrize("seed", range(2))
def test_random_layers(seed, set_threads):
    set_threads(3)
    fn, args = random_layers(random.Random(seed), 5)
    with slabs_everywhere():
        check(fn, *args, grad=True, exact=True, gradient_strides=True, options={"verify": True})


@both_kinds_of_size
def test_a_norm_an_activation_and_a_residual_ride_in_each_convolutions_kernel(dynamic):
    model, x = Block().eval(), torch.randn(4, 3, 21, 18).to(memory_format=torch.channels_last)
    (graph,) = check(model, x, dynamic=dynamic).graphs
    assert graph.launches == 4 and not graph.library_calls


@both_kinds_of_size
def test_filters_with_few_channels_keep_their_planes(dynamic):
    def fn(x, across, down):
        return (F.conv2d(x, across, padding=(0, 2), groups=3) * F.conv2d(x, down, padding=(1, 0))).relu()

    args = whole(2, 3, 17, 45), whole(3, 1, 1, 5), whole(3, 3, 3, 1)
    check(fn, *args, dynamic=dynamic, grad=True, exact=True, gradient_strides=True)
    (graph,) = explain_strictly(fn, *args).graphs
    assert graph.launches == 1 and not graph.library_calls


@pytest.mark.parametrize("channels", [1, 9])
def test_a_lone_depthwise_convolution_of_a_long_signal_is_generated(channels):
    model, x = (
        nn.Conv1d(channels, channels, 4, padding=3, groups=channels).double(),
        torch.randn(2, channels, 70).double(),
    )
    report = check(model, x, grad=True, gradient_strides=True)
    assert not graph_of(report, "forward").library_calls


def test_one_program_serves_images_of_any_size():
    model = Block().eval().requires_grad_(False)
    compiled = compile_strictly(model, dynamic=True)
    with gk_backend.record() as report:
        for shape in (4, 3, 21, 18), (2, 3, 5, 40), (7, 3, 12, 9):
            x = torch.randn(shape)
            assert_same(compiled(x), model(x))
    assert len(report.graphs) == 1


def test_changing_sizes_keep_their_epilogues_along_the_channels():
    model = nn.Sequential(nn.Conv2d(9, 16, 3, stride=2), nn.ReLU(), nn.Conv2d(16, 24, (5, 2)), nn.ReLU())
    (graph,) = check(model, torch.randn(4, 9, 21, 18).to(memory_format=torch.channels_last), dynamic=True).graphs
    assert graph.launches == 2 and not graph.library_calls
    for nest in (nest for unit in graph.program.units for nest in unit.kernel.nests):
        assert [store.access.address.stride(nest.owner[1]) for store in nest.stores] == [1]


def test_training_changes_the_layout_only_of_what_the_program_sees():
    report = check(Block().double(), torch.randn(4, 3, 21, 18).double(), grad=True, gradient_strides=True)
    assert not library_ops(report)
    saved = graph_of(report, "backward").program.inputs
    between = [each for each in saved if each.rank == 4 and each.shape[1:] == (40, 11, 9)]
    assert between and all(each.strides[1] == 1 for each in between)


def test_a_hook_may_hand_back_a_saved_image_in_another_layout():
    def gradients(fn):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda packed: packed):
            return torch.autograd.grad(fn(x).square().sum(), [x, *model.parameters()])

    model, x = Block().double().eval(), torch.randn(2, 3, 9, 8, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(gradients(compile_strictly(model)), gradients(model))


def test_a_gradient_penalty_through_convolutions():
    def penalty_gradients(fn):
        (slope,) = torch.autograd.grad(fn(x, *filters).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), filters)

    def critic(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).tanh(), second, stride=2, groups=8).sin()

    shapes = (2, 3, 7, 6), (8, 3, 3, 3), (8, 1, 2, 2)
    x, *filters = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    torch.testing.assert_close(penalty_gradients(compile_strictly(critic)), penalty_gradients(critic))


def test_weights_may_change_unnoticed_between_calls():
    def fn(x, filters, weight):
        return F.linear(F.conv2d(F.conv2d(x, filters), filters).flatten(1), weight)

    args = whole(6, 8, 7, 7, largest=1), whole(8, 8, 3, 3, largest=1), whole(20, 72, largest=1)
    with slabs_everywhere(), gk_backend.record() as report:
        compiled = compile_strictly(fn)
        for each in (*args, args[0]):
            assert torch.equal(compiled(*args), fn(*args))
            each.data.copy_(whole(*each.shape, largest=1))
    assert not library_ops(report)


def test_a_value_that_no_window_reads_brings_in_no_nan():
    def fn(x, first, second):
        return F.conv2d(x, first, stride=3), F.conv2d(x, second, stride=3, groups=5)

    x = whole(2, 5, 8, 8)
    x[:, :, 2::3] = x[..., 2::3] = torch.nan
    check(fn, x, whole(7, 5, 2, 2), whole(5, 1, 2, 2), exact=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "layout"),
    [
        (torch.float32, (1, 19, 5, 4), torch.contiguous_format),
        (torch.float32, (2, 19, 5, 4), torch.contiguous_format),
        (torch.float32, (2, 19, 5, 4), torch.channels_last),
        (torch.float32, (2, 3, 5, 30), torch.contiguous_format),
        (torch.float64, (2, 3, 5, 30), torch.contiguous_format),
        (torch.float64, (2, 19, 5, 4), torch.contiguous_format),
        (torch.bfloat16, (2, 19, 5, 4), torch.contiguous_format),
    ],
)
def test_the_padding_times_a_value_that_is_not_finite_gives_what_eager_does(dtype, shape, layout, monkeypatch):
    """That depends on its algorithm: oneDNN mostly skips the padding, and PyTorch's own code multiplies by it."""

    def fn(x, plain, depthwise, dilated, transposed):
        return (
            F.conv2d(x, plain, padding=1) + 1,
            F.conv2d(x, depthwise, padding=(1, 3), groups=channels),
            F.conv2d(x, dilated, padding=2, dilation=2, stride=2),
            F.conv_transpose2d(x, transposed, padding=1, stride=2, output_padding=1),
        )

    def results(run):
        outputs = run(*args)
        found = [*outputs, *torch.autograd.grad(outputs, args, seeds)]
        return [each.where(each.isfinite(), torch.nan) for each in found]

    monkeypatch.setattr(machine, "_native_halves", tuple)
    channels = shape[1]
    shapes = shape, (channels, channels, 3, 3), (channels, 1, 3, 3), (3, channels, 3, 3), (channels, 3, 3, 3)
    args = [whole(*each, dtype=dtype, largest=1).contiguous(memory_format=layout).requires_grad_() for each in shapes]
    seeds, compiled = [whole(*each.shape, dtype=dtype, largest=1) for each in fn(*args)], compile_strictly(fn)
    with gk_backend.record() as report:
        for spoilt, corner, value in (args[1:], 0, torch.inf), (args[1:], -1, torch.nan), (seeds, -1, -torch.inf):
            for each in spoilt:
                each.data[(corner,) * 4] = value
            torch.testing.assert_close(results(compiled), results(fn), equal_nan=True)
            for each in spoilt:
                each.data[(corner,) * 4] = 1
    assert not library_ops(report)


def test_a_filter_that_is_not_finite_leaves_the_others_their_single_rounding(monkeypatch):
    def fn(x, filters, bias):
        return F.conv2d(x, filters, bias, padding=1)

    monkeypatch.setattr(machine, "_native_halves", tuple)
    x = torch.full((2, 19, 5, 4), 20).half().contiguous(memory_format=torch.channels_last)
    filters, bias, compiled = (
        torch.full((19, 19, 3, 3), 20).half(),
        torch.full((19,), -6e4).half(),
        compile_strictly(fn),
    )
    before = compiled(x, filters, bias)
    filters[18, 0, 0, 0] = torch.inf
    after = compiled(x, filters, bias)
    assert before.isfinite().all() and torch.equal(after[:, :18], before[:, :18]) and after[:, 18, 1:, 1:].isinf().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_convolution_is_rounded_once_with_its_bias(dtype, monkeypatch):
    def fn(x, first, bias, second):
        return F.conv2d(F.conv2d(x, first, bias, padding=1).relu(), second, groups=9)

    def rounded_once(x, first, bias, second):
        hidden = F.conv2d(x.float(), first.float(), bias.float(), padding=1).to(dtype).relu()
        return F.conv2d(hidden.float(), second.float(), groups=9).to(dtype)

    monkeypatch.setattr(machine, "_native_halves", tuple)
    args = [whole(*shape, dtype=dtype) for shape in ((2, 20, 6, 5), (9, 20, 3, 3), (9,), (9, 1, 2, 2))]
    with gk_backend.record() as report:
        assert torch.equal(compile_strictly(fn)(*args), rounded_once(*args))
    assert not library_ops(report)


def test_a_grouped_convolution_goes_to_the_library_channels_last():
    report = check(Block(groups=4).double().eval(), torch.randn(2, 3, 9, 8).double(), grad=True, gradient_strides=True)
    assert library_ops(report) == CONVOLUTIONS
    values = graph_of(report, "forward").program.values().values()
    assert [each.strides[1] for each in values if each.origin.op in CONVOLUTIONS and each.op.name == "extern"] == [1]


def test_the_library_may_get_a_size_beside_its_images():
    pytest.importorskip("triton")

    def fn(x, filters, bias):
        return F.conv2d(F.conv2d(x, filters, bias), filters, bias)

    check(fn, whole(3, 8, 5, 6), whole(8, 8, 1, 1), whole(8), target="triton", dynamic=True, grad=True, exact=True)


def test_groups_of_a_symbolic_number_of_channels():
    def fn(x, filters):
        return F.conv_transpose2d(F.conv_transpose2d(x, filters, groups=7), filters, groups=7)

    check(fn, whole(3, 7, 5, 6), whole(7, 1, 1, 1), dynamic=True, grad=True, exact=True)


def test_on_triton_the_library_keeps_every_convolution_and_gets_channels_last_images():
    pytest.importorskip("triton")
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3, stride=2)), torch.randn(2, 3, 9, 8)
    report = check(model, x, target="triton", grad=True, gradient_strides=True)
    assert library_ops(report) == CONVOLUTIONS
    values = graph_of(report, "forward").program.values().values()
    assert [each.strides[1] for each in values if each.op.name == "extern"] == [1, 1]
    (in_float64,) = explain_strictly(model.double().requires_grad_(False), x.double(), target="triton").graphs
    assert all(each.strides[3] == 1 for each in in_float64.program.values().values() if each.op.name == "extern")


def test_a_convolution_that_is_repeated_and_compared_stays_in_the_library():
    def fn(x, filters):
        return checkpoint(lambda x: F.conv2d(F.conv2d(x, filters), filters).amax(1), x, use_reentrant=False)

    assert "aten.convolution.default" in library_ops(check(fn, whole(2, 4, 7, 7), whole(4, 4, 3, 3), grad=True))


@pytest.mark.parametrize("wrong", ["bias", "dtype", "output_padding"])
def test_what_eager_refuses_is_refused(wrong):
    def fn(x, filters, bias):
        extra = int(wrong == "output_padding")
        return F.conv_transpose2d(F.conv2d(x, filters.float()), filters, bias, output_padding=extra)

    filters = torch.randn(4, 4, 1, 1, dtype=torch.float64 if wrong == "dtype" else torch.float32)
    args = torch.randn(2, 4, 5, 5), filters, torch.randn(1 if wrong == "bias" else 4, dtype=filters.dtype)
    for run in fn, compile_strictly(fn):
        with pytest.raises(RuntimeError):
            run(*args)


def test_a_result_in_another_layout_is_turned_by_a_kernel_of_its_own():
    def fn(x, filters):
        return F.conv2d(F.conv2d(x, filters, padding=1), filters, padding=1).relu()

    (graph,) = explain_strictly(fn, torch.ones(2, 16, 8, 8), torch.ones(16, 16, 3, 3)).graphs
    assert [bool(launch.unit.kernel.slabs) for launch in graph.program.launches] == [False, True, True, False]


@pytest.mark.parametrize(
    ("op", "shapes"),
    [(F.conv2d, [(2, 1, 10, 30), (1, 1, 3, 3)]), (torch.mm, [(60, 50), (50, 40)]), (torch.mm, [(3000, 16), (16, 16)])],
    ids=["planes", "slabs", "tiles"],
)
def test_one_epilogue_may_read_products_of_two_precisions(op, shapes):
    def fn(x, weights, wide_x, wide_weights):
        return (op(x, weights) + op(wide_x, wide_weights)).relu()

    args = [whole(*shape, dtype=dtype) for dtype in (torch.float32, torch.float64) for shape in shapes]
    with slabs_everywhere() if shapes[0][0] < 100 else contextlib.nullcontext():
        check(fn, *args, exact=True)


def test_the_layout_of_a_signals_filters_does_not_change_where_a_nan_spreads():
    def fn(x, filters):
        return F.conv1d(x, filters, padding=7)

    x, filters = torch.ones(2, 3, 30), torch.ones(5, 1, 3).permute(1, 2, 0)
    filters[0, 2, 4] = torch.nan
    torch.testing.assert_close(compile_strictly(fn)(x, filters), fn(x, filters), equal_nan=True)
