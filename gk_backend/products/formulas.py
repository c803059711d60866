"""The ops that the rewrites emit. Tracing takes each apart into ordinary ops, and autograd gives their derivatives.

`dtype` is always that of the program's product: operands are rounded to it, as autocast would, and then widened.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gk_backend.compat import miniature
from gk_backend.compat.ambient import under_autocast
from gk_backend.ir import dtypes

_library = torch.library.Library("graphkernel", "FRAGMENT")


def composite(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Replaces a function by an op, which AOTAutograd's cache accepts in a graph. It runs without autocast."""

    def register(function: Callable[..., Any]) -> Any:
        def run(*arguments: Any) -> Any:
            with under_autocast(()):
                return function(*arguments)

        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, run, "CompositeImplicitAutograd")
        return getattr(torch.ops.graphkernel, function.__name__).default

    return register


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(dtypes.wide(dtype))


def _times(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = rows @ weight if bias is None else torch.addmm(bias, rows, weight)
    return product.view(*x.shape[:-1], weight.shape[1])


def _with_width(index: Tensor, width: int) -> Tensor:
    """For an index that is expanded along its last axis."""
    return index[..., :1].expand(*index.shape[:-1], width)


# Splitting and hoisting


@composite("(Tensor[] parts, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor")
def partial_product(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Eager saves the concat, not its parts, so the program may change those before backward."""
    x = torch.cat([part.to(dtype) for part in parts], -1) if len(parts) > 1 else parts[0]
    x = x.clone() if weight.requires_grad and len(parts) == 1 else x
    return _times(widened(x, dtype), widened(weight, dtype), None if bias is None else widened(bias, dtype))


@composite("(Tensor table, int dim, Tensor index, str op) -> Tensor")
def rows_read(table: Tensor, dim: int, index: Tensor, op: str) -> Tensor:
    """A private copy for backward, with zeros in the other rows. A bad index is left for the gather to refuse."""
    count = table.shape[dim]
    if op == "gather":
        read = index.new_zeros((*table.shape[:-1], 1), dtype=torch.bool)
        read = read.scatter(dim, index[..., :1].long().clamp(0, count - 1), True)
    else:
        read = table.new_zeros(count, dtype=torch.bool)
        read = read.index_fill(0, index.flatten().to(table.device, torch.int64).clamp(-count, count - 1), True)
        read = read.view(count, *[1] * (table.ndim - 1 - dim))
    return torch.where(read, table, 0).contiguous()


@composite("(Tensor table, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor")
def table_product(table: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = widened(table, dtype)
    if table.requires_grad and table.dtype != dtype and dtype in dtypes.HALVES:
        # Eager sums a row's gradients in the table's own type, where they have room. So the rounding has no derivative.
        x = (table + (x - table).detach().nan_to_num(0, math.inf, -math.inf)).to(x.dtype)
    return _times(x, widened(weight, dtype), None if bias is None else widened(bias, dtype))


@composite("(Tensor rows, Tensor table, int dim, Tensor index, str op) -> Tensor")
def gathered(rows: Tensor, table: Tensor, dim: int, index: Tensor, op: str) -> Tensor:
    """What the program's own op reads from `table`, read from `rows` instead."""
    if rows.requires_grad and not table.requires_grad:  # eager does not save the index then
        index = (index[..., :1] if op == "gather" else index).clone()
    if op == "gather":
        return rows.gather(dim, _with_width(index, rows.shape[-1]))
    if op == "embedding":
        return torch.nn.functional.embedding(index, rows)
    return rows.index_select(dim, index) if op == "index_select" else torch.ops.aten.index(rows, [*[None] * dim, index])


@composite("(Tensor[] terms, SymInt[]? shape, ScalarType dtype) -> Tensor")
def rounded_sum(terms: Sequence[Tensor], shape: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """`shape` has all axes but the last. Like a product, the result is contiguous and no view."""
    first, *others = terms if shape is None else [term.reshape(*shape, term.shape[-1]) for term in terms]
    return sum(others, first).to(dtype).clone(memory_format=torch.contiguous_format)


# Sinking


def scattered(base: Tensor, dim: int, index: Tensor, values: Tensor, op: str) -> Tensor:
    """The program's own op, on rows of another width."""
    if op == "index_add":
        return base.index_add(dim, index, values)
    if op == "scatter_add":
        return base.scatter_add(dim, _with_width(index, values.shape[-1]), values)
    return base.scatter_reduce(dim, _with_width(index, values.shape[-1]), values, "sum")


@composite(
    "(Tensor base, int dim, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? scale, ScalarType dtype,"
    " str op, bool is_mean, bool includes_base) -> Tensor"
)
def product_of_sums(
    base: Tensor,
    dim: int,
    index: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    op: str,
    is_mean: bool,
    includes_base: bool,
) -> Tensor:
    """Scatters `(x @ weight + bias) * scale` onto `base`, as the program's own op does."""

    def sums(values: Tensor) -> Tensor:
        return scattered(values.new_zeros((*base.shape[:-1], values.shape[-1])), dim, index, values, op)

    edges = list(base.shape[:-1] if op == "index_add" else index.shape[:-1])
    edges[dim] = index.shape[0 if op == "index_add" else dim]
    # A scale's gradient reads all three, which eager may not have saved.
    x, weight = (widened(each, dtype) for each in (x.clone(), weight if scale is None else weight.clone()))
    x = x.reshape(*edges, x.shape[-1])
    count = sums(x.new_ones((*edges, 1), dtype=torch.int64))
    if scale is not None:
        scale = scale.to(x).expand(*edges, 1)
    total = _times(sums(x if scale is None else x * scale), weight, None)
    if bias is not None:
        total = total + (count.to(x.dtype) if scale is None else sums(scale)) * widened(bias, dtype).clone()
    if includes_base:
        total = base.to(total.dtype) + total
    if is_mean:
        total = total / (count + 1 if includes_base else count.clamp(min=1))
    return torch.where(count > 0, total.to(base.dtype), base).contiguous()


# Merging


def _with_own_gradient(x: Tensor) -> Tensor:
    """The same values. Their gradient is a dense tensor in their layout, and no slice of a joined one."""
    if not x.requires_grad:
        return x
    if x.ndim == 2 and not miniature.is_row_major(x):
        return _with_own_gradient(x.t().contiguous()).t()
    return x.flatten().view(x.shape) * 1


@composite("(Tensor[] weights, Tensor?[] biases) -> Tensor")
def joined_biases(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(weights, biases, strict=True)
    filled = (weight.new_zeros(weight.shape[1]) if bias is None else bias for weight, bias in pairs)
    return torch.cat(list(map(_with_own_gradient, filled)))


@composite("(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor")
def projection(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _times(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@composite("(Tensor[] weights) -> Tensor")
def joined_weights(weights: Sequence[Tensor]) -> Tensor:
    """In the layout of the first."""
    weights = list(map(_with_own_gradient, weights))
    if miniature.is_row_major(weights[0]):
        return torch.cat(weights, 1)
    return torch.cat([weight.t() for weight in weights]).t()
