"""Attention with a single query, as in decoding. It only multiplies matrices by vectors, so it needs no library."""

from __future__ import annotations

import math

from gk_backend.base.causes import Library
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes


@expander("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    b: Expansion,
    query: Node,
    key: Node,
    value: Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, Node]:
    """The result, and the logarithm of each softmax's sum. A row that is all masked gives zeros for both."""
    if not (b.runs_native_code and _has_one_query(b, query, key, value, attn_mask)) or dropout_p or is_causal:
        raise Unsupported(Library.ATTENTION)
    (batch, heads, _, width), (_, groups, length, _) = query.shape, key.shape
    members = sizes.exact_div(heads, groups)
    if members is None or not (isinstance(scale, float) or (scale is None and isinstance(width, int))):
        raise Unsupported(Library.ATTENTION)
    for pair in _equal(query, key, value):
        b.equate(*pair)

    query, key, value = map(b.from_memory, range(3))  # fused with what makes them, they would be made for each head
    queries = b.reshape(b.widen(query), (batch, groups, members, 1, width))
    keys, values = (b.reshape(b.widen(x), (batch, groups, 1, length, width)) for x in (key, value))
    scores = b.reduce(Combiner.SUM, b.mul(queries, keys), [4], keep_dims=True)
    scores = b.mul(scores, 1 / math.sqrt(b.hint(width)) if scale is None else scale)
    if attn_mask is not None:
        mask = b.broadcast_to(b.cast(attn_mask, scores.dtype), (batch, heads, 1, length))
        scores = b.add(scores, b.reshape(mask, scores.shape))
    top = b.reduce(Combiner.MAX, scores, [3], keep_dims=True)
    is_masked = b.equal(top, -math.inf)
    top = b.select(is_masked, 0, top)
    weights = b.exp(b.sub(scores, top))
    total = b.select(is_masked, 1, b.reduce(Combiner.SUM, weights, [3], keep_dims=True))
    result = b.div(b.reduce(Combiner.SUM, b.mul(weights, values), [3], keep_dims=True), total)
    return b.reshape(result, query.shape), b.reshape(b.add(top, b.log(total)), query.shape[:3])


def _has_one_query(b: Expansion, query: Node, key: Node, value: Node, mask: Node | None) -> bool:
    """And is a call that eager takes as it stands."""
    is_alike = query.dtype == key.dtype == value.dtype and query.rank == key.rank == value.rank == 4
    if not is_alike or (mask is not None and (mask.dtype != query.dtype or mask.rank not in (2, 4))):
        return False
    is_full = all(b.proves_le(1, extent) for extent in (*query.shape, *key.shape))
    return is_full and query.shape[2] == 1 and all(b.traced(x) == b.traced(y) for x, y in _equal(query, key, value))


def _equal(query: Node, key: Node, value: Node) -> list[tuple[sizes.Size, sizes.Size]]:
    return [*zip(key.shape, value.shape, strict=True), *zip(query.shape[::3], key.shape[::3], strict=True)]
