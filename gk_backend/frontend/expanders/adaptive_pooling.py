"""Pooling to a given size. Equal windows are a reshape, and unequal ones a gather."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import chain

from gk_backend.frontend.expanders.pooling import pooled_axes
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.frontend.registry import Unsupported
from gk_backend.ir import primitives
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


class _Windows:
    """In `shape`, each pooled axis has become two: the window, and the position within it."""

    def __init__(self, x: Term, pooled: Shape) -> None:
        if 0 in (*x.shape, *pooled):
            raise Unsupported("it has no elements")
        self.x, axes = x, pooled_axes(x)
        exact = [sizes.exact_div(x.shape[axis], pooled[axis]) for axis in axes]
        widths = [n or sizes.add(sizes.ceil_div(x.shape[a], pooled[a]), 1) for n, a in zip(exact, axes, strict=True)]
        self.tiled = None not in exact
        self.shape = (*x.shape[: axes[0]], *chain.from_iterable(zip(pooled[axes[0] :], widths, strict=True)))
        self.within = range(axes[0] + 1, len(self.shape), 2)
        self.axes = (*range(axes[0]), *(None for _ in axes))
        lengths, wanted, self.coordinates = [], [], []
        for axis, within in zip(axes, self.within, strict=True):
            whole, count, window = x.shape[axis], pooled[axis], self._positions(within - 1)
            start = (window * whole).map(primitives.TRUNC_DIV, count)
            last = ((window + 1) * whole - 1).map(primitives.TRUNC_DIV, count)
            lengths.append(last - start + 1)
            wanted.append(start + self._positions(within))
            self.coordinates.append(wanted[-1].minimum(last))  # a short window repeats its last element
        self.area = x.like(sizes.product(widths) if self.tiled else reduce(operator.mul, lengths))
        self.inside = reduce(operator.and_, map(Term.eq, wanted, self.coordinates))

    def _positions(self, axis: int) -> Term:
        return Term(self.x.b, self.x.b.iota(self.shape[axis])).along(axis, len(self.shape))

    def contents(self) -> Term:
        if self.tiled:
            return self.x.reshape(self.shape)
        indices = [coordinate.node for coordinate in self.coordinates]
        b, table = self.x.b, self.x.node
        return Term(b, b.take(table, indices, self.axes, self.shape, Policy.REJECT, "adaptive_pool", computed=True))


@formula("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(x: Term, size: Sequence[Size]) -> Term:
    windows = _Windows(x, x.b.result_shape())
    contents = windows.contents() if windows.tiled else where(windows.inside, windows.contents(), 0)
    return contents.sum(windows.within) / windows.area


@formula("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(grad: Term, x: Term) -> Term:
    b, windows = x.b, _Windows(x, grad.shape)
    share = grad.reshape([1 if axis in windows.within else extent for axis, extent in enumerate(windows.shape)])
    share = (share / windows.area).expand(windows.shape)
    if windows.tiled:
        return share.reshape(x.shape)
    zeros, indices = b.constant(0, x.dtype, x.shape), [coordinate.node for coordinate in windows.coordinates]
    return Term(
        b,
        b.scatter(
            Combiner.SUM,
            zeros,
            share.node,
            indices,
            windows.axes,
            Policy.REJECT,
            "adaptive_pool",
            windows.inside.node,
            computed=True,
        ),
    )


@formula("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Term, size: Sequence[Size]) -> tuple[Term, Term]:
    """The first of equal maxima wins, but the last NaN."""
    windows = _Windows(x, x.b.result_shape())
    contents, steps = windows.contents(), sizes.dense_strides(x.shape[pooled_axes(x)[0] :])
    position = reduce(operator.add, map(operator.mul, windows.coordinates, steps))
    top = contents.reduce(Combiner.MAX, windows.within)
    rank = where(contents.is_nan(), position, where(contents.eq(top), -position, sizes.mul(-1, x.node.numel)))
    return top, rank.reduce(Combiner.MAX, windows.within).abs()
