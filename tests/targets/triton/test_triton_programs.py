"""Whole programs on the Triton target, in the forms that only large tensors would otherwise get."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from forms import Forms
from gk_backend.targets.triton.target import TritonTarget
from support import check, compile_strictly


def attention(x, score, source, target):
    at = target[:, None].expand_as(score)
    top = score.new_zeros(len(x), 3).scatter_reduce(0, at, score.detach(), "amax", include_self=False)
    weight = (score - top[target]).exp()
    share = weight / torch.zeros_like(top).index_add(0, target, weight)[target]
    return torch.zeros_like(x).index_add(0, target, share[..., None] * x[source])


def attention_inputs(nodes=11, edges=70):
    return torch.randn(nodes, 3, 10), torch.randn(edges, 3), *torch.randint(nodes, (2, edges)).unbind()


def rotary(x, angle):
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


PROGRAMS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (21,), w, b), lambda: map(torch.randn, [(13, 21), 21, 21])),
    "cross_entropy": (F.cross_entropy, lambda: (torch.randn(13, 21), torch.randint(21, (13,)))),
    "batch_statistics": (lambda x: torch.var_mean(x, (0, 2)), lambda: [torch.randn(9, 5, 11)]),
    "pad_and_flip": (lambda x: F.pad(x, (2, 3, 1, 0), value=2.0).flip(1).square().sum(0), lambda: [torch.randn(9, 12)]),
    "rotary": (rotary, lambda: (torch.randn(2, 9, 12), torch.randn(9, 12))),
    "attention": (attention, attention_inputs),
}


@pytest.fixture
def forced():
    with Forms(wide=True, looped=True).everywhere():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow("False")
def test_looped_with_64_bit_indices(name, dynamic, forced):
    fn, inputs = PROGRAMS[name]
    report = check(fn, *inputs(), target="triton", dynamic=dynamic, grad=True, rtol=1e-4, atol=1e-4)
    assert all("tl.program_id(0).to(tl.int64)" in kernel.source for graph in report.graphs for kernel in graph.kernels)


@pytest.mark.parametrize("forms", [Forms(), Forms(wide=True, looped=True)], ids=["natural", "forced"])
def test_deterministic_attention_has_no_atomics(forms, deterministic):
    with forms.everywhere():
        report = check(attention, *attention_inputs(), target="triton", grad=True, rtol=1e-4, atol=1e-4)
        assert not any("atomic" in kernel.source for graph in report.graphs for kernel in graph.kernels)


@pytest.mark.slow
def test_batches_of_many_sizes_share_a_few_variants(monkeypatch):
    variants, generate = {}, TritonTarget.generate

    def counted(target, kernel, variant):
        variants.setdefault(kernel, set()).add(variant)
        return generate(target, kernel, variant)

    monkeypatch.setattr(TritonTarget, "generate", counted)
    compiled = compile_strictly(attention, target="triton", dynamic=True)
    for batch in range(50):
        inputs = attention_inputs(nodes=23 + 7 * batch, edges=101 + 37 * (batch * 7 % 50))
        torch.testing.assert_close(compiled(*inputs), attention(*inputs), rtol=1e-4, atol=1e-4)
    assert 1 <= max(map(len, variants.values())) <= 3
