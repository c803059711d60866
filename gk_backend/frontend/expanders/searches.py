"""Ops that find positions: among sorted values, in a short list, or under a mask."""

from __future__ import annotations

from typing import Any

import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.gathers import masked, slices, subscripts
from gk_backend.frontend.expanders.promotion import common_dtype, operand, results, term
from gk_backend.frontend.expanders.scans import running
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import primitives
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

#: Against more values than this, the library's sort is the quicker test of membership.
MOST_COMPARED = 64


@expander("searchsorted")
def searchsorted(b: Expansion, table: Node, x: Value, *, right: bool = False, **options: Any) -> Node:
    """Eager's bisection, unrolled, so that even a NaN or an unsorted table gives the same position."""
    side, dtype = options.get("side"), common_dtype(table, x)
    if options.get("sorter") or side not in (None, "right", "right" if right else "left") or dtype == torch.bool:
        raise Unsupported("only a direct search among numbers is expanded")
    if not table.rank or not isinstance(length := table.shape[-1], int):
        raise Unsupported(Library.RUN_TIME_ARGUMENT, "the number of steps in the search")
    shape, wanted = b.result_shape(), operand(b, x, dtype)
    low, high = (term(b, bound, torch.int64).expand(shape) for bound in (0, length))
    for _ in range(length.bit_length()):
        middle = (low + high).map(primitives.SHIFT_RIGHT, 1)
        probe = b.take(table, [middle.node], [*range(table.rank - 1), None], shape, Policy.SKIP, "searchsorted")
        found = operand(b, probe, dtype)
        above = (found > wanted if right or side == "right" else found >= wanted) | low.eq(high)
        low, high = where(above, low, middle + 1), where(above, middle, high)
    return low.node


@expander("bucketize")
def bucketize(b: Expansion, x: Value, boundaries: Node, **options: Any) -> Node:
    require_valid(boundaries.rank == 1)
    return searchsorted(b, boundaries, x, **options)


@expander("isin.Tensor_Tensor")
def isin(b: Expansion, x: Node, among: Node, *, assume_unique: bool = False, invert: bool = False) -> Node:
    if b.hint(among.numel) > MOST_COMPARED or torch.bool in (x.dtype, among.dtype):
        raise Unsupported(f"only numbers are compared, and with at most {MOST_COMPARED} others")
    dtype = common_dtype(x, among)
    matches = operand(b, x, dtype).reshape((*x.shape, 1)).eq(operand(b, among, dtype).reshape([among.numel]))
    count = matches.to(torch.int32).sum([x.rank])
    return results(b, count.eq(0) if invert else count.ne(0))


def _ranks(b: Expansion, mask: Node) -> tuple[Term, Term]:
    """A mask as one row, and the number of true elements before each that is true."""
    row = term(b, mask, torch.bool).reshape([mask.numel])
    return row, running(Combiner.SUM, row.to(torch.int64), 0) - 1


@expander("masked_scatter")
def masked_scatter(b: Expansion, x: Node, mask: Node, source: Node) -> Node:
    require_valid(mask.dtype == torch.bool)
    shape, supply = b.result_shape(), b.reshape(source, [source.numel])
    if not b.proves_le(1, source.numel):  # then it has no element to read where the mask is false
        base = b.broadcast_to(x, shape)
        places = masked(b, base, 0, b.broadcast_to(mask, shape), "masked_scatter")
        values = slices(b, supply, 0, b.iota(places.shape[0]), "masked_scatter").read(supply)
        return places.write(Combiner.REPLACE, base, values)
    chosen, rank = _ranks(b, b.broadcast_to(mask, shape))
    values = subscripts(b, supply, [where(chosen, rank, 0).node], "masked_scatter", Policy.REJECT).read(supply)
    return b.select(mask, b.reshape(values, shape), x)


@expander("nonzero_static")
def nonzero_static(b: Expansion, x: Node, *, size: Size, fill_value: int = -1) -> Node:
    if not x.rank or 0 in x.shape:
        raise Unsupported("there are no positions to list")
    chosen, rank = _ranks(b, x)
    absent, every = b.constant(-1, torch.int64, [size]), b.iota(x.numel)
    found = b.scatter(
        Combiner.REPLACE, absent, every, [rank.node], [None], Policy.SKIP, "nonzero_static", chosen.node, unique=True
    )
    flat, steps = Term(b, found).along(0, 2), sizes.dense_strides(x.shape)
    columns = (
        flat.map(primitives.TRUNC_DIV, step).map(primitives.FMOD, extent)
        for step, extent in zip(steps, x.shape, strict=True)
    )
    return b.concat([where(flat < 0, fill_value, column).node for column in columns], 1)
