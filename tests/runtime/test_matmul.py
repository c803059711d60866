"""The library for a matrix product follows from the processor and the shapes."""

from unittest import mock

import pytest
import torch

from gk_backend.runtime import matmul
from support import compile_strictly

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
    monkeypatch.setattr(matmul, "_onednn_is_faster", matmul._onednn_is_faster.__wrapped__)
    monkeypatch.setattr(matmul, "onednn_linear", mock.Mock(wraps=matmul.onednn_linear))
    compiled = compile_strictly(lambda x: x @ x, dynamic=True)
    for size in 256, 16:
        x = torch.randint(-3, 4, (size, size)).float()
        assert torch.equal(compiled(x), x @ x)
    assert matmul.onednn_linear.call_count == (name == "Zen 5")
