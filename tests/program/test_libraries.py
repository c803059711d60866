"""The library for a matrix product follows from the processor and the shapes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gk_backend.base import machine
from gk_backend.program import libraries
from gk_backend.runtime import onednn
from support import check, compile_strictly

PROCESSORS = {
    "Zen 3": {"sse4a": True, "avx512_f": False, "avx_vnni": False},
    "Zen 4": {"sse4a": True, "avx512_f": True, "avx_vnni": False},
    "Zen 5": {"sse4a": True, "avx512_f": True, "avx_vnni": True},
    "Sapphire Rapids": {"sse4a": False, "avx512_f": True, "avx_vnni": True},
    "Graviton": {"neon": True},
}


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs a build of torch with MKL")
@pytest.mark.parametrize("name", PROCESSORS)
def test_only_a_large_product_on_a_zen_5_goes_to_onednn(name, monkeypatch):
    assert PROCESSORS["Zen 5"].keys() <= torch.cpu.get_capabilities().keys()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: PROCESSORS[name])
    for fact in "_has_fma", "_prefers_onednn", "_slab_cost", "_native_halves":
        monkeypatch.setattr(machine, fact, getattr(machine, fact).__wrapped__)
    monkeypatch.setattr(onednn, "onednn_linear", mock.Mock(wraps=onednn.onednn_linear))
    compiled = compile_strictly(lambda x: x @ x, dynamic=True)
    for size in 256, 16:
        x = torch.randint(-3, 4, (size, size)).float()
        assert torch.equal(compiled(x), x @ x)
    assert onednn.onednn_linear.call_count == (name == "Zen 5")


@pytest.mark.parametrize("rows", [40, 700])
def test_products_are_right_in_either_library(rows, monkeypatch):
    monkeypatch.setattr(machine, "_prefers_onednn", lambda: True)
    monkeypatch.setattr(libraries, "LARGE", 1)
    monkeypatch.setattr(onednn, "LARGE", 1)
    monkeypatch.setattr(onednn, "onednn_linear", mock.Mock(wraps=onednn.onednn_linear))
    x, weight, bias = (torch.randint(-3, 4, shape).float() for shape in ((rows, 24), (300, 24), (300,)))
    check(lambda x, w, b: (F.linear(x, w, b), x[:, ::2] @ w.t()[::2]), x, weight, bias, grad=True, exact=True)
    assert onednn.onednn_linear.called
