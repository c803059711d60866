"""The few ops that are taken apart before forward and backward are partitioned.

Everything else is expanded afterwards, which is cheaper and keeps eager's strides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gk_backend.compat import decomp
from gk_backend.compat.sparse_gradients import sparse_rows
from gk_backend.frontend.expanders.bags import MAX, MEAN, SPREAD_OVER_BAGS
from gk_backend.ir import dtypes

aten = torch.ops.aten


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """Backward rebuilds the result from x and two numbers a row, so cross-entropy never stores it."""
    if x.dtype not in dtypes.FLOATS or x.dim() == 0 or any(isinstance(n, int) and n == 0 for n in x.shape):
        return NotImplemented
    logits = x.clone(memory_format=torch.contiguous_format)
    with decomp.recomputed_in_backward():
        wide = logits.to(dtypes.wide(x.dtype))
    top = wide.amax(dim, keepdim=True)
    with decomp.recomputed_in_backward():
        shifted = wide - top
    log_total = shifted.exp().sum(dim, keepdim=True).log()
    with decomp.recomputed_in_backward():
        return shifted - log_total if half_to_float else (shifted - log_total).to(x.dtype)


def _sparse_bag_backward(
    grad: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    offset2bag: torch.Tensor,
    bag_size: torch.Tensor,
    maximum_indices: torch.Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: torch.Tensor | None,
    padding_idx: int = -1,
) -> Any:
    """The values are dense tensor ops. They need no record of each id's bag, so forward saves none."""
    if not sparse or scale_grad_by_freq or mode == MAX:
        return NotImplemented
    if mode == MEAN:
        grad = grad * bag_size[: grad.shape[0], None].to(grad.dtype).reciprocal()
    values = SPREAD_OVER_BAGS(grad, offsets, indices.shape[0])
    if per_sample_weights is not None:
        values = values * per_sample_weights[:, None]
    return sparse_rows(values, indices, num_weights, padding_idx)


def decompositions(disabled: Callable[[str], bool]) -> dict[Any, Callable[..., Any]]:
    """AOTAutograd's table, without the ops that the user has turned off."""
    table: dict[Any, Callable[..., Any]]
    table = {aten._log_softmax.default: _log_softmax, aten._embedding_bag_backward.default: _sparse_bag_backward}
    return {op: rule for op, rule in table.items() if not disabled(str(op))}
