"""A norm's result from its input and its statistics, by the formula that the norm itself has."""

from __future__ import annotations

from typing import Any

import torch

from gk_backend.frontend.expanders.norms import MaybeTerm, by_batch, by_group, by_layer
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.terms import Term


@formula("graphkernel.normalised")
def normalised(x: Term, mean: MaybeTerm, rstd: Term, weight: MaybeTerm, bias: MaybeTerm, kind: str) -> Term:
    apply: Any = {"layer": by_layer, "group": by_group, "batch": by_batch}[kind]
    return apply(x, mean, rstd, weight, bias)


def _as_library_call(x: torch.Tensor, mean: Any, rstd: Any, weight: Any, bias: Any, kind: str) -> torch.Tensor:
    """It rounds after the same steps as the formula."""
    if kind == "group":
        mean, rstd = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (mean, rstd))
    if kind != "layer":
        spread = (..., *(None,) * (x.dim() - 2))
        rstd, weight = rstd if weight is None else rstd * weight, None
        mean, rstd, bias = (None if each is None else each[spread] for each in (mean, rstd, bias))
    y = (x if mean is None else x - mean) * rstd
    y = y if weight is None else y * weight
    return torch.empty_like(x).copy_(y if bias is None else y + bias)


_library = torch.library.Library("graphkernel", "FRAGMENT")
_library.define("normalised(Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, Tensor? bias, str kind) -> Tensor")
_library.impl("normalised", _as_library_call, "CompositeExplicitAutograd")
_library.impl("normalised", lambda x, *others: torch.empty_like(x), "Meta")
NORMALISED = torch.ops.graphkernel.normalised.default
