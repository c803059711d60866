"""Attention with many queries in the CPU's own routine, against eager."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gk_backend.base import machine
from gk_backend.base.errors import CompileError, GraphKernelWarning
from gk_backend.targets.cpu import attention
from support import assert_same, both_kinds_of_size, check, compile_strictly, deterministic, explain_strictly

pytestmark = pytest.mark.skipif(not machine._has_fma(), reason="the routine needs fused multiply-adds")


@pytest.fixture(autouse=True)
def calls(monkeypatch, set_threads):
    """Any processor counts as one on which the routine wins. Gives whether each of its runs was of use."""

    def noted(*args):
        results.append(run(*args))
        return results[-1]

    results, run = [], attention._Call.run
    set_threads(2)
    monkeypatch.setattr(machine, "_slab_cost", lambda: 0.9)
    monkeypatch.setattr(machine, "_native_halves", tuple)
    monkeypatch.setattr(attention._Call, "run", noted)
    return results


def operands(queries=70, keys=107, width=36, groups=4, dtype=torch.float32):
    """With the heads inside the rows, as projections leave them."""
    shapes = (2, queries, 4, width), (2, keys, groups, width), (2, keys, groups, width)
    return [torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes]


def with_gradients(fn, args, seeds):
    leaves = [x.detach().requires_grad_() for x in args]
    result = fn(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, seeds)]


@both_kinds_of_size
@pytest.mark.parametrize("settings", [{}, {"is_causal": True, "enable_gqa": True}, {"scale": 0.3}], ids=str)
def test_values_strides_and_gradients(settings, dynamic, calls):
    def fn(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, **settings)

    args = operands(107, 70, groups=2) if "enable_gqa" in settings else operands()
    check(fn, *args, dynamic=dynamic, grad=True, gradient_strides=True, rtol=1e-4, atol=2e-5)
    assert calls == [True, True]


@pytest.mark.parametrize("shape", [(70, 107), (2, 1, 1, 107), (2, 4, 70, 107)], ids=str)
def test_masks_may_hide_every_key_of_a_query(shape, calls):
    visible = torch.rand(shape) < 0.5
    visible[0] = False
    check(F.scaled_dot_product_attention, *operands(), visible, grad=True, rtol=1e-4, atol=2e-5)
    assert calls == [True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [1, 30])
def test_it_is_as_accurate_as_eager(dtype, spread, calls):
    def fn(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    def errors(run):
        pairs = zip(with_gradients(run, args, seeds), exact, strict=True)
        return torch.stack([(found.double() - wanted).norm() for found, wanted in pairs])

    args = operands(300, 300, dtype=dtype)
    args[0], seeds = args[0] * spread, torch.randn_like(args[0])
    exact = with_gradients(fn, [x.double() for x in args], seeds.double())
    assert (errors(compile_strictly(fn)) < 1.5 * errors(fn)).all()
    assert calls == [True, True]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spreads_as_in_eager(value, calls):
    def fn(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    compiled = compile_strictly(fn)
    for spoilt in range(4):
        *args, seeds = tensors = [*operands(200, 200), torch.randn(2, 4, 200, 36)]
        tensors[spoilt][1, 2, 100, 5] = value
        found, wanted = (with_gradients(run, args, seeds) for run in (compiled, fn))
        torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-4, atol=2e-5)
    assert calls[1::2] == [False] * 4


@pytest.mark.parametrize("hidden", ["value", "mask"])
def test_so_does_one_that_a_causal_mask_hides(hidden):
    def fn(query, key, value, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, True, attn_mask=mask)[0]

    args = [*operands(64, 128), None] if hidden == "value" else [*operands(128, 128), torch.zeros(1, 1, 128, 128)]
    args[2 if hidden == "value" else 3][0, 0, -1 if hidden == "value" else 0, -1] = torch.nan
    torch.testing.assert_close(compile_strictly(fn)(*args), fn(*args), equal_nan=True)


def test_a_report_names_the_routine():
    report = explain_strictly(lambda *args: F.scaled_dot_product_attention(*args) * 2, *operands())
    assert "graphkernel's own routine" in str(report) and "PyTorch's attention kernel" not in str(report)


def test_deterministic_bits_do_not_depend_on_the_threads(set_threads, calls):
    compiled, args, found = compile_strictly(F.scaled_dot_product_attention), operands(), []
    for threads in 1, 9:
        set_threads(threads)
        with deterministic():
            found.append(with_gradients(compiled, args, torch.ones_like(args[0])))
    assert all(map(torch.equal, *found)) and calls == [True] * 4


def test_each_call_chooses_by_its_own_sizes(calls):
    compiled = compile_strictly(F.scaled_dot_product_attention, dynamic=True)
    for queries, keys, is_ours in (5, 7, False), (70, 107, True), (3, 2000, False), (50, 8000, False):
        args = operands(queries, keys)
        calls.clear()
        assert_same(compiled(*args), F.scaled_dot_product_attention(*args))
        assert calls == [True] * is_ours


@pytest.mark.parametrize(
    "settings",
    [{"disable_passes": ["choose_libraries"]}, {"disable_ops": ["_scaled_dot_product_flash_attention_for_cpu"]}],
    ids=str,
)
def test_options_leave_it_to_pytorch(settings, calls):
    check(F.scaled_dot_product_attention, *operands(), options=settings, exact=True)
    assert not calls


def test_without_a_build_pytorch_takes_over(monkeypatch):
    monkeypatch.setattr(attention, "prebuild", mock.Mock(return_value=CompileError("no compiler")))
    args = operands()
    with pytest.raises(CompileError, match="no compiler"):
        compile_strictly(F.scaled_dot_product_attention)(*args)
    with pytest.warns(GraphKernelWarning, match="no compiler"):
        found = compile_strictly(F.scaled_dot_product_attention, options={"strict": False})(*args)
    assert torch.equal(found, F.scaled_dot_product_attention(*args))
