"""Products of vectors, and distances between them."""

from __future__ import annotations

from typing import Any

import torch

from gk_backend.frontend.expanders.promotion import formula, is_number
from gk_backend.frontend.expanders.reductions import Dims, vector_norm
from gk_backend.frontend.expanders.terms import Scalar, Term, where
from gk_backend.frontend.registry import Unsupported, require_valid
from gk_backend.ir import dtypes, primitives
from gk_backend.ir.ops import Policy
from gk_backend.symbolic import sizes


@formula("dot", "vdot")
def dot(x: Term, y: Term) -> Term:
    require_valid(x.b.result_dtype() != torch.bool)
    return (x * y).sum([0])


@formula("addr", promotes=True)
def add_outer_product(x: Term, column: Term, row: Term, *, beta: Scalar = 1, alpha: Scalar = 1) -> Term:
    if x.b.result_dtype() not in dtypes.FLOATS - dtypes.HALVES or not is_number(beta):
        raise Unsupported("only float32 and float64 with a constant beta are expanded")
    product = column.along(0, 2) * alpha * row
    return product if is_number(beta, 0) else x * beta + product


@formula("linalg_cross")
def cross(x: Term, y: Term, *, dim: int = -1) -> Term:
    axis = dim % x.rank

    def product(i: int, j: int) -> Term:
        return (x.narrow(axis, i % 3, 1) * y.narrow(axis, j % 3, 1)).rounded(x.b.result_dtype())

    return Term(x.b, x.b.concat([(product(i + 1, i + 2) - product(i + 2, i + 1)).node for i in range(3)], axis))


@formula("norm")
def norm(x: Term, order: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
    if 0 in x.shape:
        raise Unsupported("not every norm of nothing is defined")
    return vector_norm(x, 2 if order is None else order, dims)


@formula("dist")
def dist(x: Term, y: Term, order: Any = 2) -> Term:
    return norm((x - y).rounded(x.b.result_dtype()), order)


@formula("renorm")
def renorm(x: Term, order: Any, dim: int, limit: Any) -> Term:
    require_valid(is_number(order) and is_number(limit) and order > 0 and limit >= 0 and x.rank > 1)
    length = norm(x, order, [axis for axis in range(x.rank) if axis != dim % x.rank])
    return x * where(length > limit, limit / (length + 1e-7), 1).rounded(x.b.result_dtype())


def _distance(x: Term, y: Term, order: Any) -> Term:
    """Along the last axis."""
    if not is_number(order) or not 0 < order < float("inf") or x.dtype != x.b.result_dtype():
        raise Unsupported("only finite positive orders in float32 and float64 are expanded")
    return norm(x - y, order, -1)


@formula("_cdist_forward")
def cdist(x: Term, y: Term, order: Any, mode: int | None) -> Term:
    if mode == 1 and order == 2:
        raise Unsupported("the caller asks for a matrix product")
    rows, columns = (*x.shape[:-1], 1, x.shape[-1]), (*y.shape[:-2], 1, *y.shape[-2:])
    return _distance(x.reshape(rows), y.reshape(columns), order)


@formula("_pdist_forward")
def pdist(x: Term, order: Any = 2) -> Term:
    b, (pairs,), last = x.b, x.b.result_shape(), sizes.sub(x.shape[0], 1)
    # Counted from the end, the rows of the upper triangle hold 1, 2, 3, ... pairs.
    back = -Term(b, b.iota(pairs)) + sizes.sub(pairs, 1)
    row = (((back * 8 + 1).to(torch.float64).sqrt() - 1) / 2).to(torch.int64)
    ends = -row - 1 + last, (row * (row + 1)).map(primitives.SHIFT_RIGHT, 1) - back + last
    first, second = (
        b.take(x.node, [i.along(0, 2).node], [None, 1], (pairs, x.shape[1]), Policy.SKIP, "pdist") for i in ends
    )
    return _distance(Term(b, first), Term(b, second), order)
