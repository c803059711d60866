"""Matrix products in oneDNN. A call whose sizes or settings have come to rule that out goes to BLAS, as in eager."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.backends import mkldnn

from gk_backend.compat.operators import onednn_linear
from gk_backend.program.libraries import LARGE


def _suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() * b.size(1) < LARGE or torch.are_deterministic_algorithms_enabled():
        return False
    dense = all(x.is_contiguous() or x.t().is_contiguous() for x in (a, b))
    return dense and bool(mkldnn.enabled)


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


PRODUCTS: dict[object, Callable[..., torch.Tensor]] = {"aten.mm.default": mm, "aten.addmm.default": addmm}
