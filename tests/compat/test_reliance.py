"""Programs that depend on strides which Dynamo has wrong, or which are not known until they run."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.compat import program_code, restart
from support import assert_same, check, compile_strictly, launches, our_warnings

pytestmark = pytest.mark.usefixtures("nothing_warned_yet")
MISJUDGED = pytest.mark.parametrize(
    "op", [lambda x: F.group_norm(x, 2), lambda x: x.roll(1, 2), lambda x: 2**x], ids=["group_norm", "roll", "pow"]
)


def image():
    return torch.randn(2, 4, 4, 6).contiguous(memory_format=torch.channels_last)


def in_memory_order(x):
    return x.as_strided((x.numel(),), (1,)) * 1


def assert_right_in_eager(program, cause, *calls, fullgraph=True):
    compiled = compile_strictly(program, fullgraph=fullgraph)
    with our_warnings() as warned:
        for arguments in calls:
            assert_same(compiled(*arguments), program(*arguments))
    assert [cause in message for message in warned()] == [True]


@MISJUDGED
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_program_reads_eagers_strides_and_is_compiled(op, dynamic):
    def program(x):
        y = op(x)
        batch, channel, row, column = y.stride()
        windows = y.as_strided((2, 4, 3, 5, 2, 2), (batch, channel, row, column, row, column)).sum((-1, -2))
        flat = (y if y.is_contiguous() else y.contiguous()).view(2, -1)
        return windows, flat, in_memory_order(y), channel

    assert launches(check(program, image(), dynamic=dynamic))


def test_gradients_after_a_stride_was_read():
    check(lambda x: in_memory_order(y := 2**x) * y.stride(1), image(), grad=True)


def test_eagers_strides_may_lead_to_a_graph_break():
    def program(x):
        y = 2**x
        if y.is_contiguous():
            torch._dynamo.graph_break()
        return in_memory_order(y) + 1

    assert len(check(program, image(), fullgraph=False).graphs) == 2


def test_a_stride_is_read_under_vmap_and_under_autocast():
    def scaled(x):
        y = 2**x
        return y * y.stride(1)

    def narrowed(x):
        with torch.autocast("cpu"):
            return scaled(x) + (x @ x.mT.bfloat16()).sum()

    check(torch.vmap(scaled), torch.stack([image().movedim(1, -1)] * 2).movedim(-1, 2))
    check(narrowed, image(), rtol=0.02)


def test_dynamo_traces_once_where_its_strides_are_right():
    def program(x):
        y = x.transpose(1, 2).sin() @ x[0, 0].mT
        return y.as_strided(y.shape, y.stride()) + 1

    with patch.object(restart, "trace_again_with_eager_strides", side_effect=AssertionError):
        assert launches(check(program, image()))


def test_explain_sees_the_graph_of_the_second_trace():
    assert len(gk_backend.explain(lambda x: (y := 2**x) * y.stride(1), image()).graphs) == 1


def test_the_code_is_scanned_once_however_many_pieces_there_are():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, seed):
            return seed.clamp(-1, 1)

    with patch.object(program_code, "may_ask_a_result", wraps=program_code.may_ask_a_result) as scanned:
        report = check(lambda x: Clipped.apply(x.sin()).cos(), torch.randn(4), grad=True)
    assert len(report.graphs) > 2 and scanned.call_count == 1


def branches(x):
    y = torch.cond(x.sum() > 0, lambda x: 2**x, lambda x: x.sin(), (x,))
    return y, in_memory_order(y)


def test_the_branches_of_a_cond_may_differ_in_layout():
    assert_right_in_eager(branches, "control flow", [image().abs()], [-image().abs()])


@MISJUDGED
def test_a_misjudged_result_beside_a_cond(op):
    def program(x):
        return in_memory_order(op(x)) + torch.cond(x.sum() > 0, torch.sum, torch.mean, (x,))

    assert_right_in_eager(program, "control flow", [image()])


def test_a_stride_is_read_from_a_cond():
    def program(x):
        y, flat = branches(x)
        return flat * y.stride(1)

    assert_right_in_eager(program, "control flow", [image().abs()], [-image().abs()], fullgraph=False)


def test_a_misjudged_result_inside_a_loop():
    def program(x):
        start = torch.zeros((), dtype=torch.int64)
        _, y = torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, 2**y), (start, x.tanh()))
        return y, in_memory_order(y)

    assert_right_in_eager(program, "control flow", [image()])


@pytest.mark.parametrize("other", [torch.sin, F.hardtanh, F.hardswish])
def test_control_flow_whose_strides_are_right_is_compiled(other):
    def program(x):
        return in_memory_order(torch.cond(x.sum() > 0, torch.cos, other, (x.exp() - 1,))).tanh()

    with our_warnings() as warned:
        for sign in 1, -1:
            assert launches(check(program, sign * image().abs(), grad=True))
    assert not warned()


def test_the_branches_of_a_cond_may_differ_in_the_layout_of_a_gradient():
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: F.mse_loss(x, x * 2), lambda x: x.sin().sum(), (x.exp(),))

    with our_warnings() as warned:
        check(program, image().abs(), grad=True)
    assert ["gradient" in message for message in warned()] == [True]


def test_a_shift_that_depends_on_data():
    def program(x, shift):
        return x.roll(shift.item(), 2)

    assert_right_in_eager(program, "`roll`", *([image(), torch.tensor(shift)] for shift in (1, 4)))


def test_memory_is_addressed_after_an_op_whose_strides_eager_cannot_be_asked_for():
    def program(x, mask):
        return x[:, mask].as_strided((8,), (1,)) * 1

    assert_right_in_eager(program, "as_strided", [image(), torch.tensor([True, False, True, True])])
