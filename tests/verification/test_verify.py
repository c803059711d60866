"""`verify` locates a planted miscompile, however small its elements, and raises no alarm at a right kernel."""

import re
import runpy
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gk_backend
from gk_backend.base.errors import VerificationError
from gk_backend.base.machine import machine_for
from gk_backend.targets.registry import target_for
from gk_backend.verification.launches import Verification
from support import check, compile_strictly, launches

pytestmark = pytest.mark.filterwarnings("error::gk_backend.GraphKernelWarning")


@pytest.fixture
def verified(tmp_path, target):
    def compile_verified(fn, **settings):
        return compile_strictly(fn, target=target, options={"verify": True, "dump_dir": tmp_path}, **settings)

    return compile_verified


@pytest.fixture
def spoil(monkeypatch):
    """Applies a function to the last buffer of every kernel, once the kernel has run."""

    def install(change):
        launch = Verification.launch

        def spoilt(check, run, *rest):
            (slot, *_) = check.unit.parts[-1].outputs
            launch(check, lambda *tensors: (run(*tensors), change(tensors[slot])), *rest)

        monkeypatch.setattr(Verification, "launch", spoilt)

    return install


def three_kernels(x, w):
    h = x.tanh() @ w
    h = h.sin() + 1  # miscompiled
    return (h @ w).softmax(-1)


def test_a_planted_miscompile_is_located_and_reproduced(verified, target, monkeypatch, capsys):
    printer = type(target_for(machine_for(torch.device("cpu"), target)))
    generate = printer.generate

    def miscompile(*args):
        source = generate(*args)
        return replace(source, text=re.sub(r"(?<!h\.)\bsin\(", "cos(", source.text))

    x, w = torch.randn(5, 8), torch.randn(8, 8)
    with monkeypatch.context() as patch, pytest.raises(VerificationError) as caught:
        patch.setattr(printer, "generate", miscompile)
        verified(three_kernels, dynamic=True)(x, w)
    message, h = str(caught.value), x.tanh() @ w
    errors = (h.cos() - h.sin()).abs()
    assert message.startswith("the kernel sin_add_0 disagrees")
    assert re.findall(r"test_verify.py:\d+: (.*)", message) == ["h = h.sin() + 1  # miscompiled"]
    assert f"40 of 40 elements are wrong. The largest error is {errors.max():.3g}, " in message
    assert f"at {list(divmod(int(errors.argmax()), 8))}" in message

    # The kernel wrote over its input, which the script must have as it was before.
    script = Path(message.rpartition(", run ")[2])
    with pytest.raises(SystemExit) as again:
        runpy.run_path(script)
    assert str(again.value) == message.rpartition("\n")[0]
    (source,) = script.parent.glob("kernel.*")
    source.write_text(source.read_text().replace("cos(", "sin("))
    runpy.run_path(script)
    assert "agrees" in capsys.readouterr().out


def scaled_rows(dtype=torch.float32):
    """The first row is a millionth of the last."""
    return ((torch.rand(4, 64) + 1) * torch.logspace(-3, 3, 4)[:, None]).to(dtype)


def first(tensor):
    return tensor[(0,) * tensor.dim()]


@pytest.mark.parametrize(
    ("fn", "dtype", "change"),
    [
        (lambda x: x * 3 + x, torch.float32, lambda y: y.copy_(y.nextafter(y * 2))),
        (lambda x: x * 3 + x, torch.bfloat16, lambda y: y.copy_(y.nextafter(y * 2))),
        (lambda x: x.tanh() * x, torch.float32, lambda y: y.mul_(1 + 1e-5)),
        (lambda x: x.sum(1), torch.float32, lambda y: y.mul_(1 + 1e-4)),
        (lambda x: x.sum(1), torch.float64, lambda y: y.mul_(1 + 1e-12)),
        (lambda x: x.sum(1), torch.bfloat16, lambda y: y.mul_(1.02)),
        (lambda x: x.cumsum(1), torch.float32, lambda y: y.mul_(1 + 1e-6)),
        (lambda x: (x.t().log1p()).softmax(1), torch.float32, lambda y: y.mul_(1 + 1e-4)),
        (lambda x: F.layer_norm(x, (64,)), torch.float32, lambda y: y.add_(1e-3)),
        (lambda x: (x.tanh() + 1).prod(1), torch.float32, lambda y: y.mul_(1.001)),
        (lambda x: (x * 2).argmin(0), torch.float32, lambda y: y.add_(1)),
        (lambda x: x.sum(1), torch.float32, lambda y: y.fill_(torch.nan)),
        (lambda x: (-x).log(), torch.float32, lambda y: y.zero_()),
    ],
)
def test_a_small_error_in_one_small_element_is_seen(fn, dtype, change, spoil, tmp_path):
    compiled, x = compile_strictly(fn, options={"verify": True, "dump_dir": tmp_path}), scaled_rows(dtype)
    spoil(lambda result: change(first(result)))
    with pytest.raises(VerificationError, match=r"1 of \d+ elements are wrong"):
        compiled(x)


def test_an_edge_that_a_scatter_drops_is_seen(verified, spoil):
    x, index = scaled_rows(), torch.arange(400) % 4
    compiled = verified(lambda x, index: x.index_add(0, index, x[index].sqrt()))
    compiled(x, index)
    torch.compiler.reset()
    spoil(lambda result: first(result).mul_(0.99))
    with pytest.raises(VerificationError, match=r"1 of \d+ elements are wrong"):
        compiled(x, index)


def test_a_fault_in_backward_is_seen(verified, spoil):
    loss = verified(lambda x: x.sin().sum())(scaled_rows().requires_grad_())
    spoil(lambda result: first(result).mul_(1.001))
    with pytest.raises(VerificationError, match=r"(?s)1 of 256 elements are wrong.*x\.sin\(\)\.sum\(\)"):
        loss.backward()


def test_a_fault_is_reported_even_if_no_script_can_be_written(spoil, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "save", Mock(side_effect=OSError("the disk is full")))
    spoil(lambda result: first(result).zero_())
    with pytest.raises(VerificationError, match=r"(?s)elements are wrong.*No script .* the disk is full"):
        compile_strictly(lambda x: x + 1, options={"verify": True, "dump_dir": tmp_path})(scaled_rows())


def test_a_kernel_whose_reference_fails_is_said_to_be_unverified():
    """The reference reads every row, and so finds a bad index after the last bag, which eager ignores."""

    def bags(table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)

    compiled = compile_strictly(bags, options={"verify": True})
    with pytest.warns(gk_backend.GraphKernelWarning, match="is not verified.* 9 "):
        assert compiled(torch.ones(3, 1), torch.tensor([0, 2, 9]), torch.tensor([0, 2])).tolist() == [[2]]


def cancelling(x, index):
    centred = x - x.mean(-1, keepdim=True)
    return centred.sum(-1), centred.cumsum(-1), 1 / centred.sum(-1), centred.sum(-1).sqrt(), x.var(-1)


def deciding(x, index):
    """A last bit of a sum or of `exp` decides a comparison, a rounding or an index."""
    ones = x.softmax(-1).sum(-1, keepdim=True)
    same = x.abs().exp().log()
    picked = x.gather(1, ones.long())
    return ones >= 1, ones.floor(), picked, torch.where(same == x.abs(), x, -x), (same - x.abs()).argmax(-1), ones % 1


def scattering(x, index):
    zeros, wide = torch.zeros_like(x), index[0, :, None].expand(-1, x.size(1))
    messages = x[index[1]].tanh()
    top = zeros.scatter_reduce(0, wide, messages, "amax")
    return zeros.index_add(0, index[0], messages), top, zeros.add(1).scatter_reduce(0, wide, messages, "prod")


def writing(x, index):
    x.mul_(2).sin_()
    x.index_add_(0, index[0], x[index[1]])
    return (x @ x.t()).relu().sum(0), F.dropout(x) * 0


def extreme(x, index):
    x = torch.where(x > 2, torch.inf, torch.where(x < -2.5, torch.nan, x))
    huge = x * torch.finfo(x.dtype).max
    return huge.sum(-1), (x * 100).exp(), x.logsumexp(-1), (x * 9).prod(-1), x.log().tan(), x.pow(x), x.lgamma()


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("triton", torch.float32),
        *(("auto", each) for each in (torch.float32, torch.bfloat16, torch.half, torch.double)),
    ],
    ids=str,
    indirect=["target"],
)
@pytest.mark.parametrize("fn", [cancelling, deciding, scattering, writing, extreme])
def test_right_kernels_raise_no_alarm(fn, dtype, verified, target):
    rows = 300 if target == "auto" else 12
    with gk_backend.record() as report:
        verified(fn)(torch.randn(rows, 70).to(dtype), torch.randint(rows, (2, 8 * rows)))
    assert launches(report)


def test_long_sums_of_equal_terms_raise_no_alarm():
    def fn(x, index):
        return x.sum(), x.cumsum(0), x.new_zeros(2).index_add(0, index, x)

    args = torch.full((1_000_000,), 0.1), torch.zeros(1_000_000, dtype=torch.int64)
    total, *_ = compile_strictly(fn, options={"verify": True})(*args)
    assert total.item() == pytest.approx(1e5, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow("bfloat16")
def test_training_a_transformer_raises_no_alarm(dtype):
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 4, 48, activation="gelu")).to(dtype)
    tokens = torch.randint(50, (24, 6))
    loss = compile_strictly(lambda: F.cross_entropy(model(tokens).mT, tokens[:, :] % 32), options={"verify": True})
    with gk_backend.record() as report:
        loss().backward()
    assert [graph.kind for graph in report.graphs if graph.launches] == ["forward", "backward"]


def test_a_bad_index_is_the_same_error_as_without_verify():
    with pytest.raises(IndexError, match="index 9 is out of range"):
        compile_strictly(lambda x, i: x[i] + 1, options={"verify": True})(torch.ones(3), torch.tensor([0, 9]))


def test_verify_changes_no_result(target):
    args = torch.randn(5, 8), torch.randn(8, 8)
    assert launches(check(three_kernels, *args, grad=True, target=target, options={"verify": True}, atol=1e-4))
