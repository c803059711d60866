"""Write a large matrix times a few vectors as a sum that reads the matrix once, in the order of its memory."""

from __future__ import annotations

from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes

#: A sum down the columns takes this many distant rows at a time: they stream side by side, and share one update.
ROWS_AT_ONCE = 4
#: It is cut into at most this many strips for the threads, each of at least that many steps.
STRIPS, SHORTEST_STRIP = 16, 4


def times_vectors(b: Composer, vectors: Node, matrix: Node, depth_is_contiguous: bool) -> Node:
    """`vectors @ matrix`, in the type that they are computed in."""
    (count, depth), width = vectors.shape, matrix.shape[1]
    vectors, matrix = b.widen(vectors), b.widen(_without_view(b, matrix))
    if depth_is_contiguous:
        terms = b.mul(b.reshape(vectors, (count, 1, depth)), b.reshape(b.transpose(matrix, (1, 0)), (1, width, depth)))
        return b.reshape(b.reduce_sum(terms, [2]), (count, width))
    factors = b.reshape(b.transpose(vectors, (1, 0)), (depth, count, 1)), b.reshape(matrix, (depth, 1, width))
    parts = next(n for n in range(ROWS_AT_ONCE, 0, -1) if sizes.exact_div(depth, n) is not None)
    length = sizes.floor_div(depth, parts)
    first, *others = ([b.narrow(x, 0, sizes.mul(part, length), length) for x in factors] for part in range(parts))
    terms = b.mul(*first)
    for pair in others:
        terms = b.map(primitives.FMA, *pair, terms)
    strips = b.node(ops.Strips(Combiner.SUM, 0, max(SHORTEST_STRIP, -(-b.hint(length) // STRIPS))), [terms])
    return b.reshape(b.reduce_sum(strips, [0]), (count, width))


def _without_view(b: Composer, matrix: Node) -> Node:
    """A kernel reads `weight.t()` from the weight itself, so that no call has to make the view."""
    if not isinstance(matrix.op, ops.AsStrided) or matrix.op.offset != 0:
        return matrix
    base = matrix.inputs[0]
    is_turned = (base.shape[::-1], (base.strides or ())[::-1]) == (matrix.shape, matrix.strides)
    return b.transpose(base, (1, 0)) if is_turned and base.dtype == matrix.dtype and not base.opaque else matrix
