"""Programs that depend on strides which Dynamo has wrong, or which are not known until they run."""

import operator
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.compat import miniature, reliance, restart
from gk_backend.pipeline import driver
from support import assert_same, check, compile_strictly, launches, our_warnings

pytestmark = pytest.mark.usefixtures("nothing_warned_yet")
MISJUDGED = pytest.mark.parametrize(
    "op", [lambda x: F.group_norm(x, 2), lambda x: x.roll(1, 2), lambda x: 2**x], ids=["group_norm", "roll", "pow"]
)


def image():
    return torch.randn(2, 4, 4, 6).contiguous(memory_format=torch.channels_last)


def in_memory_order(x):
    return x.as_strided((x.numel(),), (1,)) * 1


def assert_right_in_eager(program, cause, *calls):
    compiled = compile_strictly(program)
    with our_warnings() as warned, gk_backend.record() as report:
        for arguments in calls:
            assert_same(compiled(*arguments), program(*arguments))
    assert [cause in message for message in warned()] == [True]
    assert cause in report.graphs[0].failure and cause in str(report)


def assert_compiled(program, *arguments, **settings):
    with our_warnings() as warned:
        assert launches(check(program, *arguments, **settings))
    assert not warned()


def traced_once():
    return patch.object(restart, "trace_again", side_effect=AssertionError)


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


NAME = "ide"
INDIRECT_READS = {
    "getattr": lambda y: getattr(y, "str" + NAME)(1),
    "methodcaller": lambda y: operator.methodcaller("str" + NAME, 1)(y),
    "attrgetter": lambda y: operator.attrgetter("str" + NAME)(y)(1),
    "__getattribute__": lambda y: y.__getattribute__("str" + NAME)(1),
    "unbound method": lambda y, method=torch.Tensor.stride: method(y, 1),
    "bound method": lambda y: (lambda method: method())(getattr(y, "IS_CONTIGUOUS".lower())),
    "in torch's own code": torch._prims_common.is_contiguous,
    "ATen op": lambda y: torch.ops.aten.sym_stride(y, 1),
    "offset of a view": lambda y: y[:, 1].storage_offset(),
    "identity": lambda y: y.contiguous() is y,
}


@pytest.mark.parametrize("read", INDIRECT_READS.values(), ids=INDIRECT_READS)
def test_a_stride_is_read_without_being_named(read):
    def program(x):
        return x * read(2**x)

    x = image()
    assert_same(compile_strictly(program, fullgraph=False)(x), program(x))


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

    with traced_once():
        assert launches(check(program, image()))


def test_no_call_is_made_again_if_all_are_row_major():
    with patch.object(reliance, "_compare", side_effect=AssertionError):
        assert_compiled(lambda x: (y := 2**x) * y.stride(1), image().contiguous())


def test_explain_sees_the_graph_of_the_second_trace():
    assert len(gk_backend.explain(lambda x: (y := 2**x) * y.stride(1), image()).graphs) == 1


def test_strides_are_compared_once_however_many_pieces_there_are():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, seed):
            return seed.clamp(-1, 1)

    with patch.object(reliance, "_compared", wraps=reliance._compared) as compared:
        report = check(lambda x: Clipped.apply(x.sin()).cos(), torch.randn(4), grad=True)
    assert len(report.graphs) > 2 and compared.call_count == 1


def branches(x):
    y = torch.cond(x.sum() > 0, lambda x: 2**x, lambda x: x.sin(), (x,))
    return y, in_memory_order(y)


def test_the_branches_of_a_cond_may_differ_in_layout():
    assert_right_in_eager(branches, "control flow", [image().abs()], [-image().abs()])


@MISJUDGED
def test_a_misjudged_result_beside_a_cond(op):
    def program(x):
        return in_memory_order(op(x)) + torch.cond(x.sum() > 0, torch.sum, torch.mean, (x,))

    assert_compiled(program, image())


@MISJUDGED
def test_a_cond_takes_a_misjudged_result(op):
    def program(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (op(x),))
        return y, in_memory_order(y) * y.stride(1)

    assert_compiled(program, image())


def test_a_cond_does_not_depend_on_the_strides_of_other_tensors():
    def program(x, vector):
        return F.group_norm(x, 2), torch.cond(vector.sum() > 0, torch.sin, torch.cos, (vector,))

    assert_compiled(program, image(), torch.randn(5))


def test_a_conversion_is_judged_with_its_own_dtypes():
    def program(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x[:1].expand(4, 8).float() * 2,))

    with traced_once():
        assert_compiled(program, torch.randn(4, 8).bfloat16())


@pytest.mark.parametrize("read", [lambda y: y.stride(1), INDIRECT_READS["getattr"]], ids=["named", "getattr"])
def test_a_stride_is_read_from_a_cond(read):
    def program(x):
        y, flat = branches(x)
        return flat * read(y)

    assert_right_in_eager(program, "control flow", [image().abs()], [-image().abs()])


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


@pytest.mark.parametrize("hits", [1, 2, 5])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_strides_of_a_permuted_tensor_under_a_mask_are_learnt(hits):
    def program(x, mask):
        y = x[:, :, mask] * 2
        torch._dynamo.graph_break()
        return in_memory_order(y)

    x = torch.randn(10).as_strided((1, 1, 5, 2), (1, 10, 1, 5))
    assert_compiled(program, x, torch.arange(5) < hits, fullgraph=False)


def large_windows():
    """A roll by half of the last axis is channels-last. It would not be if there were gaps instead of overlaps."""
    return torch.randn(1 << 21).as_strided((30_000, 4, 3, 4), (60, 1, 8, 4))


def after_a_graph_break(y):
    torch._dynamo.graph_break()
    return in_memory_order(y)


def after_a_write_to_a_copy(y):
    y.contiguous().zero_()
    return y.amax()


@pytest.mark.parametrize(
    "use",
    [in_memory_order, after_a_graph_break, after_a_write_to_a_copy, INDIRECT_READS["getattr"], lambda y: y],
    ids=["addressed", "graph break", "write", "read", "returned"],
)
def test_a_result_whose_strides_eager_cannot_be_asked_for(use):
    def program(x):
        return use(x.roll(2, 3))

    x = large_windows()
    with our_warnings() as warned:
        assert_same(compile_strictly(program, fullgraph=False)(x), program(x))
    assert ["not known" in message for message in warned()] == [True]


def test_what_is_called_beside_unknown_strides_is_still_compiled():
    def tail(y):
        return y[0].sin() + 1

    with our_warnings():
        assert launches(check(lambda x: tail(x.roll(2, 3)), large_windows(), fullgraph=False))


@pytest.mark.parametrize("error", [gk_backend.CompileError, RuntimeError])
def test_strict_raises_our_own_error_about_strides_beside_control_flow(error):
    compiled = compile_strictly(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2)
    failing = patch.object(driver, "run_passes", side_effect=error("it needs a stride for each axis"))
    with failing, pytest.raises(Exception, match="a stride for each axis"):
        compiled(torch.randn(3))


def test_a_shift_that_depends_on_data_of_a_tensor_that_only_eager_makes_channels_last():
    def program(x, shift):
        return F.group_norm(x, 2).roll(shift.item(), 2)

    assert_right_in_eager(program, "`roll`", *([image(), torch.tensor(shift)] for shift in (1, 4)))


def test_a_shift_that_depends_on_a_size_beside_an_item():
    def program(x, scale):
        scaled = x * scale.item()
        return x.roll(scaled.shape[2] // 2, 2) + scaled

    assert_compiled(program, image(), torch.tensor(2.0), dynamic=True)


def test_a_stride_is_read_under_a_mask():
    def program(x, mask):
        return x * x[:, :, mask].stride(3)

    assert_compiled(program, image(), torch.tensor([True, False, True, True]))


def reads_a_stride_of_a_roll(x, shift):
    y = x.roll(shift.item(), 2)
    return y * 2 if y.is_contiguous() else y * 3


def test_a_function_that_runs_as_python_keeps_its_closure_and_its_effects():
    calls = []

    def program(x, shift):
        calls.append(len(calls))
        y = (lambda: x.roll(shift.item(), 2))()
        return y * y.stride(1)

    assert_right_in_eager(program, "`roll`", *([image(), torch.tensor(shift)] for shift in (1, 4)))
    assert calls == [0, 1, 2, 3]


def test_a_function_runs_as_python_after_a_graph_break():
    def program(x, shift):
        x = x + 1
        torch._dynamo.graph_break()
        y = x.roll(shift, 2)
        return y * y.stride(1)

    compiled, x = compile_strictly(program, fullgraph=False), image()
    with our_warnings() as warned, torch._dynamo.config.patch(capture_scalar_outputs=True):
        for shift in torch.tensor(1), torch.tensor(4):
            assert_same(compiled(x, shift), program(x, shift))
    assert ["`roll`" in message for message in warned()] == [True]


@pytest.mark.parametrize("use", ["explain", "profile", "compile"])
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_function_that_ran_as_python_is_compiled_for_other_inputs_and_backends(use):
    program, shift, used = reads_a_stride_of_a_roll, torch.tensor(1), []
    with our_warnings() as warned:
        if use == "compile":
            compile_strictly(program)(image(), shift)
        else:
            getattr(gk_backend, use)(program, image(), shift)
    assert ["`roll`" in message for message in warned()] == [True]
    with gk_backend.record() as report:
        compile_strictly(program)(image().contiguous(), shift)
    torch.compile(program, backend=lambda module, _: used.append(module) or module.forward)(image(), shift)
    assert launches(report) and len(used) == 1


def largest_real_call(program, x):
    with patch.object(miniature, "_outcome", wraps=miniature._outcome) as asked, our_warnings() as warned:
        check(program, x, rtol=1e-4, atol=1e-4)
    operands = [value for call in asked.call_args_list for _, value in call.args[1]]
    return max((torch.Size(x.shape).numel() for x in operands if isinstance(x, miniature.Layout)), default=0), warned()


def test_the_layout_for_large_windows_is_learnt_from_small_ones():
    def program(x):
        return in_memory_order(F.layer_norm(x.unfold(2, 16, 2).transpose(0, 1), (16,)))

    elements, warned = largest_real_call(program, torch.randn(2, 8, 20_000))
    assert 0 < elements < 100 and not warned


def test_the_frames_of_a_long_signal_are_compiled():
    assert_compiled(lambda x: F.layer_norm(x.unfold(0, 16, 2), (16,)), torch.randn(300_000), rtol=1e-4, atol=1e-4)


def test_a_large_call_is_not_made_while_compiling():
    def program(x):
        return in_memory_order(x.roll(1, 2))

    elements, warned = largest_real_call(program, torch.randn(1 << 21).as_strided((30_000, 4, 3, 5), (60, 1, 8, 4)))
    assert elements < 100 and ["not known" in message for message in warned] == [True]


def test_a_lack_of_memory_is_not_taken_for_an_ops_answer():
    call = torch.ops.aten.roll.default, (torch.empty(3, 7, dtype=torch.int8), [1], [0]), {}, ()
    exhausted = patch.object(torch.Tensor, "as_strided", side_effect=torch.OutOfMemoryError)
    with exhausted, pytest.raises(torch.OutOfMemoryError):
        miniature.outcome_at_full_size(*call)
    assert miniature.outcome_at_full_size(*call)[0].shape == (3, 7)
