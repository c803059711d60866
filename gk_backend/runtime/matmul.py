"""Send large float32 matrix products on a CPU to the faster of PyTorch's two libraries.

Eager always calls BLAS, but on some processors oneDNN, which PyTorch also ships, takes half the time. The two
round differently, so no timing may choose between them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch.backends import mkldnn

from gk_backend.compat.operators import onednn_linear

#: Multiply-adds from which a product outweighs oneDNN's set-up.
LARGE = 1 << 22


@cache
def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors. That matters from Zen 5 on, the first of them with AVX-VNNI."""
    processor, has_both = torch.cpu.get_capabilities(), torch.backends.mkl.is_available() and mkldnn.is_available()
    return has_both and all(processor.get(feature) for feature in ("sse4a", "avx512_f", "avx_vnni"))  # SSE4a is AMD's


def _suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() * b.size(1) < LARGE or torch.are_deterministic_algorithms_enabled():
        return False
    dense = all(x.is_contiguous() or x.t().is_contiguous() for x in (a, b))
    return dense and bool(mkldnn.enabled) and _onednn_is_faster()


def mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not _suits(a, b):
        return torch.mm(a, b)
    # oneDNN copies a transposed left operand, so the product is turned round if that copies less.
    if not a.is_contiguous() and a.numel() > b.numel() + a.size(0) * b.size(1):
        return onednn_linear(b.t(), a, None).t().contiguous()
    return onednn_linear(a, b.t(), None)


def addmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if bias.shape == b.shape[1:] and bias.is_contiguous() and _suits(a, b):
        return onednn_linear(a, b.t(), bias)
    return torch.addmm(bias, a, b)


PRODUCTS: dict[str, Callable[..., torch.Tensor]] = {"aten.mm.default": mm, "aten.addmm.default": addmm}
