"""Writes through an index. Each becomes the IR's one scatter, which always combines with its base."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gk_backend.frontend.expanders.gathers import (
    MASKS,
    Selection,
    at_least_1d,
    clamped,
    elements,
    masked,
    slices,
    subscripts,
)
from gk_backend.frontend.expanders.promotion import checked
from gk_backend.frontend.expanders.views import converted
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes, primitives
from gk_backend.ir.composer import Value
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

#: The combiner behind each name that PyTorch has for a reduction.
COMBINER_OF = {
    **dict.fromkeys(("sum", "add", "mean"), Combiner.SUM),
    **dict.fromkeys(("prod", "multiply"), Combiner.PROD),
    **dict.fromkeys(("amax", "max"), Combiner.MAX),
    **dict.fromkeys(("amin", "min"), Combiner.MIN),
}


def _reduced(b: Expansion, where: Selection, reduce: str, x: Node, values: Node, include_self: bool) -> Node:
    if reduce not in COMBINER_OF or (reduce == "mean" and x.dtype == torch.bool):
        raise Unsupported(f"there is no {reduce} of {dtypes.name(x.dtype)} values")
    if x.dtype in dtypes.HALVES and reduce == "mean":
        x, values = b.widen(x), b.widen(values)
    combiner = COMBINER_OF[reduce]
    identity = combiner.identity(x.dtype)
    starts_from_x = include_self or fill_value(x) == identity
    result = where.write(combiner, x if starts_from_x else b.constant(identity, x.dtype, x.shape), values)
    if reduce == "mean":
        count = where.count(x.shape)
        result = _quotient(b, result, b.add(count, 1) if include_self else b.maximum(count, 1))
    return result if starts_from_x else b.select(b.not_equal(where.count(x.shape), 0), result, x)


def _quotient(b: Expansion, total: Node, count: Node) -> Node:
    """`total / count` for a positive count, rounded down for integers."""
    if total.dtype in dtypes.FLOATS:
        return b.div(total, b.cast(count, total.dtype))
    wide = b.widen(total)
    count = b.cast(count, wide.dtype)
    truncated = b.map(primitives.TRUNC_DIV, wide, count)
    return b.cast(b.sub(truncated, b.cast(b.less(wide, b.mul(truncated, count)), wide.dtype)), total.dtype)


def _require_unbroadcast(given: Shape, wanted: Shape) -> None:
    require_valid([extent == 1 for extent in given] == [extent == 1 for extent in wanted])


def _slices_for(b: Expansion, x: Node, dim: int, index: Node, source: Node, label: str) -> Selection:
    where = slices(b, x, dim, index, label)
    require_valid(source.dtype == x.dtype)
    _require_unbroadcast(source.shape or (1,), where.shape)
    return where


@expander("index_add.default")
def index_add(b: Expansion, x: Node, dim: int, index: Node, source: Node, alpha: Value = 1) -> Node:
    where = _slices_for(b, x, dim, index, source, "index_add")
    if x.dtype == torch.bool:
        source = source if alpha == 1 else b.bit_and(source, converted(b, alpha, torch.bool))
    elif alpha != 1:
        source = b.mul(source, converted(b, checked(b, alpha, x.dtype), x.dtype))
    return where.write(Combiner.SUM, x, source)


@expander("index_reduce.default")
def index_reduce(
    b: Expansion, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    require_valid(reduce in ("prod", "mean", "amax", "amin"))
    return _reduced(b, _slices_for(b, x, dim, index, source, "index_reduce"), reduce, x, source, include_self)


@expander("index_copy.default")
def index_copy(b: Expansion, x: Node, dim: int, index: Node, source: Node) -> Node:
    require_valid(index.dtype == torch.int64)
    return _slices_for(b, x, dim, index, source, "index_copy").write(Combiner.REPLACE, x, source)


@expander("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(b: Expansion, x: Node, dim: int, index: Node, value: Value) -> Node:
    require_valid(index.dtype == torch.int64)
    fill = converted(b, checked(b, value, x.dtype), x.dtype)
    return slices(b, x, dim, index, "index_fill", Policy.WRAP).write(Combiner.REPLACE, x, fill)


def _scatter_elements(
    b: Expansion, x: Node, dim: int, index: Node, src: Value, reduce: str | None, include_self: bool, label: str
) -> Node:
    if 0 in index.shape:  # an empty index may have any rank and dtype
        return x
    where, values = elements(b, x, dim, index, label), converted(b, checked(b, src, x.dtype), x.dtype)
    for axis in range(values.rank):  # the source may be larger than the index
        values = b.narrow(values, axis, 0, where.shape[axis])
    if reduce is None:
        return where.write(Combiner.REPLACE, x, values)
    return _reduced(b, where, reduce, x, values, include_self)


@expander("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(b: Expansion, x: Node, dim: int, index: Node, src: Value, reduce: str | None = None) -> Node:
    return _scatter_elements(b, x, dim, index, src, reduce, True, "scatter")


@expander("scatter_add.default")
def scatter_add(b: Expansion, x: Node, dim: int, index: Node, src: Node) -> Node:
    return _scatter_elements(b, x, dim, index, src, "sum", True, "scatter_add")


@expander("scatter_reduce.two")
def scatter_reduce(
    b: Expansion, x: Node, dim: int, index: Node, src: Node, reduce: str, include_self: bool = True
) -> Node:
    return _scatter_elements(b, x, dim, index, src, reduce, include_self, "scatter_reduce")


@expander("index_put.default", "index_put.hacked_twin", "_unsafe_index_put", "_index_put_impl.default")
def index_put(
    b: Expansion, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False, unsafe: bool = False
) -> Node:
    require_valid(values.dtype == x.dtype or values.numel == 1)
    values = b.cast(values, x.dtype)
    while values.shape[:1] == (1,):
        values = b.reshape(values, values.shape[1:])
    (axis, first), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    trailing = x.rank - axis - first.rank
    if first.dtype in MASKS and not others and values.rank <= trailing:
        _require_unbroadcast(first.shape, x.shape[axis : axis + first.rank])
        mask = b.reshape(b.cast(first, torch.bool), first.shape + (1,) * trailing)
        if accumulate:
            values = b.bit_or(x, values) if x.dtype == torch.bool else b.add(x, values)
        return b.select(mask, values, x)
    if first.dtype in MASKS and not others:
        return _put_under_mask(b, x, axis, first, values, accumulate)
    where = subscripts(b, x, indices, "index_put")
    where = where if fill_value(x) is None else where.with_one_index(x.shape)
    return where.write(Combiner.SUM if accumulate else Combiner.REPLACE, x, values)


def _put_under_mask(b: Expansion, x: Node, axis: int, mask: Node, values: Node, accumulate: bool) -> Node:
    """Tracing checks no size of the values, and only the call shows how many the mask takes."""
    rank = x.rank - mask.rank + 1
    require_valid(values.rank <= rank)
    values = b.reshape(values, (1,) * (rank - values.rank) + values.shape)
    given, others = values.shape[axis], (*x.shape[:axis], None, *x.shape[axis + mask.rank :])
    pairs = zip(values.shape, others, strict=True)
    require_valid(all(n is None or b.canonical(ours) in (1, b.canonical(n)) for ours, n in pairs))
    where = masked(b, x, axis, mask, "index_put")
    if b.canonical(given) not in (1, count := b.canonical(where.shape[axis])):
        gap = sizes.minimum(_distance(given, count), _distance(given, 1))
        b.require_nonzero(sizes.maximum(0, sizes.sub(1, gap)), "shape mismatch between the values and the mask")
        step = sizes.minimum(1, _distance(given, 1))
        values = slices(b, values, axis, b.mul(b.iota(count), step), "index_put").read(values)
    if accumulate:
        values = b.bit_or(where.read(x), values) if x.dtype == torch.bool else b.add(where.read(x), values)
    return where.write(Combiner.REPLACE, x, values)


def _distance(a: Size, b: Size) -> Size:
    return sizes.maximum(sizes.sub(a, b), sizes.sub(b, a))


@expander("put.default")
def put(b: Expansion, x: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    require_valid(source.dtype == x.dtype and index.dtype == torch.int64)
    _require_unbroadcast((source.numel,), (index.numel,))
    row, index, source = (b.reshape(node, [node.numel]) for node in (x, index, source))
    combiner = Combiner.SUM if accumulate else Combiner.REPLACE
    return b.reshape(subscripts(b, row, [index], "put").write(combiner, row, source), x.shape)


@expander("_unsafe_masked_index_put_accumulate")
def masked_index_put(b: Expansion, x: Node, mask: Node, indices: Sequence[Node | None], values: Node) -> Node:
    if 0 in x.shape:
        return x
    return subscripts(b, x, clamped(b, x, indices), "index_put").write(Combiner.SUM, x, values, mask)


@expander("embedding_dense_backward.default")
def embedding_backward(
    b: Expansion, grad: Node, indices: Node, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Node:
    zeros = b.constant(0, dtypes.wide(grad.dtype), (num_weights, grad.shape[-1]))
    rows = subscripts(b, zeros, [at_least_1d(b, indices)], "embedding_backward", Policy.REJECT)
    wanted = None if b.proves_le(padding_idx, -1) else b.not_equal(rows.indices[0], padding_idx)
    total = rows.write(Combiner.SUM, zeros, b.widen(grad), wanted)
    return _quotient(b, total, b.maximum(rows.count(zeros.shape), 1)) if scale_grad_by_freq else total
