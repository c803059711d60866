"""Sparse gradients of tables, in a form that can be traced.

PyTorch drops the rows of `padding_idx` by a mask, whose count tracing cannot know. That count is no part of a sparse
tensor's shape, so one op that hides it is enough.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def sparse_rows(values: Tensor, ids: Tensor, count: int, padding_idx: int) -> Tensor:
    """The gradient of a table of `count` rows, from a row of values for each id. Without padding it only wraps them."""
    # The derivative of PyTorch's constructor cannot be traced either.
    if padding_idx != -1 or (values.requires_grad and torch.is_grad_enabled()):
        return _UNPADDED(values, ids, count, padding_idx)
    return _wrapped(values, ids, count)


def _wrapped(values: Tensor, ids: Tensor, count: int) -> Tensor:
    indices, width = ids.reshape(1, ids.numel()).long(), values.shape[-1]
    return aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1,
        1,
        (count, width),
        indices,
        values.reshape(ids.numel(), width),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
    )


def embedding_sparse_backward(
    original: Callable[..., Tensor], grad: Tensor, ids: Tensor, count: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    if by_frequency:  # which eager refuses
        return original(grad, ids, count, padding_idx, by_frequency)
    return sparse_rows(grad, ids, count, padding_idx)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.padding_idx = inputs[3]


def _derivative(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    (ids,) = ctx.saved_tensors
    return grad.to_dense()[ids].masked_fill((ids == ctx.padding_idx).unsqueeze(-1), 0), None, None, None


_NAME = "graphkernel::unpadded_sparse_rows"
_library = torch.library.Library("graphkernel", "FRAGMENT")
_library.define(f"{_NAME}(Tensor values, Tensor ids, SymInt count, int padding_idx) -> Tensor")
_library.impl(_NAME, lambda *args: aten.embedding_sparse_backward(*args, False), "CompositeExplicitAutograd")
torch.library.register_fake(_NAME, lambda values, ids, count, _: _wrapped(values, ids, count), lib=_library)
torch.library.register_autograd(_NAME, _derivative, setup_context=_remember, lib=_library)
_UNPADDED = torch.ops.graphkernel.unpadded_sparse_rows.default
