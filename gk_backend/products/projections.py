"""On a GPU, multiply once by the weights of all the projections that share an input.

q, k, v = x @ a, x @ b, x @ c     ->     q, k, v = (x @ cat([a, b, c], 1)).split(...)

The results then have gaps between their rows, so each must reach only ops that make the same of it either way. A CPU
needs no such copy of the weights: there, products of one shape share a kernel (`fusion/slabs.py`).
"""

from __future__ import annotations

from torch import fx

from gk_backend.compat import effects, traced
from gk_backend.products import spellings
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.spellings import Product

#: Attention and the matrix units need rows that start at multiples of 16 bytes.
ALIGNMENT = 8
_MOVES = "transpose", "permute", "unsqueeze", "expand", "getitem", "chunk", "split", "unbind", "narrow"
_RESHAPES = "view", "reshape", "unflatten", "flatten", "contiguous"
#: The layout of their results follows from the order of their operands' axes alone.
_BLIND_TO_GAPS = (
    *("scaled_dot_product_attention", "matmul", "bmm", "cat", "layer_norm", "rms_norm", "to", "float", "pow"),
    *("add", "sub", "mul", "truediv", "div", "neg", "silu", "gelu", "relu", "sigmoid", "tanh"),
)


def may_have_gaps(rewriter: Rewriter, product: Product) -> bool:
    node, width = product.node, spellings.width(product.node)
    is_aligned = isinstance(width, int) and width % ALIGNMENT == 0
    if not (is_aligned and rewriter.context.machine(traced.value(node).device).is_gpu):
        return False
    return bool(spellings.readers(node)) and rewriter.hazards.is_private(node) and _hides_gaps(node)


def views_of(node: fx.Node) -> list[fx.Node]:
    """Its users that share its memory, and theirs. Those that read only its shape are left out."""
    views = [user for user in spellings.readers(node) if traced.aliased(user) is node]
    return [*views, *(further for view in views for further in views_of(view))]


def _hides_gaps(node: fx.Node) -> bool:
    def hides(user: fx.Node) -> bool:
        if not traced.has_value(user) or "out" in user.kwargs:
            return False
        name = effects.name_of(user)
        if traced.aliased(user) is not node:
            return name in (*_BLIND_TO_GAPS, *_RESHAPES) and (spellings.is_float(user) or name == "to")
        # A reshape that must now copy gives a contiguous tensor.
        is_reshape = name in _RESHAPES and spellings.is_float(user) and spellings.is_contiguous(user)
        is_reshape = is_reshape and (name != "view" or spellings.is_plain_reshape(user))
        is_same_type = all(each.dtype == traced.tensors([node])[0].dtype for each in traced.tensors([user]))
        return (is_reshape or name in (*_MOVES, "to")) and is_same_type and _hides_gaps(user)

    return all(map(hides, spellings.readers(node)))
