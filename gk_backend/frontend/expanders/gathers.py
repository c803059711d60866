"""Reads through an index, and the addressing that they share with the scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.positions import selected
from gk_backend.frontend.expanders.views import converted
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes
from gk_backend.ir.composer import Value, axis_of
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape

MASKS = (torch.bool, torch.uint8)
MANY_ROWS = 64


@dataclass(frozen=True)
class Selection:
    """Some elements of a tensor, arranged in `shape`. The fields are those of the IR's `take`."""

    b: Expansion
    indices: Sequence[Node]
    axes: Sequence[int | None]
    shape: Shape
    policy: Policy
    label: str
    #: For positions that are known to be in range: the tensor's shape, with the axes that they count through as one.
    merged: Shape | None = None
    distinct: bool = False

    def _table(self, x: Node) -> Node:
        return self.b.reshape(x, self.merged or x.shape or (1,))

    def read(self, x: Node) -> Node:
        where = self.indices, self.axes, self.shape, self.policy, self.label
        return self.b.take(self._table(x), *where, computed=bool(self.merged))

    def write(self, combiner: Combiner, base: Node, values: Node, mask: Node | None = None) -> Node:
        b = self.b
        values = b.broadcast_to(values, self.shape)
        where, in_range = (self.indices, self.axes, self.policy, self.label), bool(self.merged)
        result = b.scatter(combiner, self._table(base), values, *where, mask, unique=self.distinct, computed=in_range)
        return b.reshape(result, base.shape)

    def with_one_index(self, table: Shape) -> Selection:
        """In `x[:, i, j]`, a CPU would wrap and check both indices anew for every row. This does it once."""
        b, first = self.b, self.axes.index(None)
        if b.device.type != "cpu" or len(self.indices) < 2 or any(axis is not None for axis in self.axes[first:]):
            return self
        if b.hint(sizes.product(table[:first])) < MANY_ROWS:
            return self
        numbers = b.reshape(b.iota(sizes.product(table[first:])), table[first:])
        shape = b.joint_shape(*(index.shape for index in self.indices))
        index = b.store(b.take(numbers, self.indices, self.axes[first:], shape, self.policy, self.label))
        merged = (*table[:first], numbers.numel)
        return Selection(b, [index], self.axes[: first + 1], self.shape, Policy.REJECT, self.label, merged)

    def count(self, base_shape: Shape) -> Node:
        """How often each element is selected, with size 1 along the axes that make no difference."""
        b, extents = self.b, base_shape or (1,)
        varying = b.joint_shape((1,) * len(self.shape), *(unbroadcast(index).shape for index in self.indices))
        uniform = {axis: kept for axis, kept in enumerate(self.axes) if kept is not None and varying[kept] == 1}
        zeros = b.constant(0, torch.int32, [1 if axis in uniform else extent for axis, extent in enumerate(extents)])
        ones = b.constant(1, torch.int32, [1 if axis in uniform.values() else n for axis, n in enumerate(self.shape)])
        count = b.scatter(Combiner.SUM, zeros, ones, self.indices, self.axes, self.policy, self.label)
        for axis, kept in uniform.items():
            if not b.proves_le(b.canonical(extents[axis]), b.canonical(self.shape[kept])):
                reached = b.less(b.iota(extents[axis]), self.shape[kept])
                count = b.select(b.along(reached, axis, len(extents)), count, 0)
        return count if base_shape else b.reshape(count, ())


def at_least_1d(b: Expansion, x: Node) -> Node:
    return b.reshape(x, x.shape or (1,))


def slices(b: Expansion, x: Node, dim: int, index: Node, label: str, policy: Policy = Policy.REJECT) -> Selection:
    """Whole slices along one axis, as in `index_select`."""
    require_valid(index.rank <= 1 and index.dtype in dtypes.INDICES)
    axis, extents = axis_of(dim, x.rank), x.shape or (1,)
    axes, shape = replaced(range(len(extents)), axis, None), replaced(extents, axis, index.numel)
    return Selection(b, [b.along(index, axis, len(extents))], axes, shape, policy, label)


def elements(b: Expansion, x: Node, dim: int, index: Node, label: str) -> Selection:
    """One element for each entry of the index, as in `gather`."""
    index = at_least_1d(b, index)
    return Selection(
        b, [index], replaced(range(index.rank), axis_of(dim, x.rank), None), index.shape, Policy.REJECT, label
    )


def masked(b: Expansion, x: Node, first: int, mask: Node, label: str) -> Selection:
    """The elements under a mask that covers some axes from `first` on. Those become one axis."""
    before, covered, after = x.shape[:first], x.shape[first : first + mask.rank], x.shape[first + mask.rank :]
    require_valid(mask.rank and list(map(b.canonical, covered)) == list(map(b.canonical, mask.shape)))
    found, rank = selected(b, mask), len(before) + 1 + len(after)
    axes, shape = replaced(range(rank), first, None), (*before, found.numel, *after)
    merged = (*before, sizes.product(covered), *after)
    return Selection(b, [b.along(found, first, rank)], axes, shape, Policy.REJECT, label, merged, distinct=True)


def subscripts(
    b: Expansion, x: Node, indices: Sequence[Node | None], label: str, policy: Policy = Policy.WRAP
) -> Selection:
    """`x[indices]`. The indices' joint shape replaces their axes if those are adjacent, and else comes first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in MASKS for index in given.values()):
        if len(given) > 1:
            raise Unsupported(Library.BOOLEAN_MASK)
        return masked(b, x, *given.popitem(), label)
    if not given:
        raise Unsupported("it has no index tensor")
    require_valid(all(index.dtype in dtypes.INDICES for index in given.values()))
    joint = b.joint_shape(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    places = {axis: place if place < first else place + len(joint) for place, axis in enumerate(others)}
    shape = (*x.shape[:first], *joint, *(x.shape[axis] for axis in others[first:]))
    padded = [(1,) * (first + len(joint) - i.rank) + i.shape + (1,) * len(others[first:]) for i in given.values()]
    laid_out = [b.reshape(index, extents) for index, extents in zip(given.values(), padded, strict=True)]
    return Selection(b, laid_out, [places.get(axis) for axis in range(x.rank)], shape, policy, label)


@expander("index.Tensor", "index.Tensor_hacked_twin", "_unsafe_index")
def index(b: Expansion, x: Node, indices: Sequence[Node | None]) -> Node:
    where = subscripts(b, x, indices, "index")
    is_dense = x.strides is not None and sizes.same_layout(x.shape, x.strides, sizes.dense_strides(x.shape))
    return (where.with_one_index(x.shape) if is_dense else where).read(x)


def clamped(b: Expansion, x: Node, indices: Sequence[Node | None]) -> list[Node | None]:
    """Indices moved into range, for ops whose mask excuses those that are not."""
    pairs = zip(indices, x.shape, strict=False)
    return [index and b.maximum(b.minimum(index, extent - 1), -extent) for index, extent in pairs]


@expander("_unsafe_masked_index")
def masked_index(b: Expansion, x: Node, mask: Node, indices: Sequence[Node | None], fill: Value) -> Node:
    if 0 in x.shape:
        return b.broadcast_to(converted(b, fill, x.dtype), b.result_shape())
    return b.select(mask, index(b, x, clamped(b, x, indices)), converted(b, fill, x.dtype))


@expander("index_select.default")
def index_select(b: Expansion, x: Node, dim: int, index: Node) -> Node:
    return b.reshape(slices(b, x, dim, index, "index_select").read(x), b.result_shape())


@expander("gather.default")
def gather(b: Expansion, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if 0 in index.shape:  # an empty index may have any rank and dtype
        return b.constant(0, x.dtype, b.result_shape())
    return b.reshape(elements(b, x, dim, index, "gather").read(x), b.result_shape())


@expander("take.default")
def take(b: Expansion, x: Node, index: Node) -> Node:
    row = b.reshape(x, [x.numel])
    return subscripts(b, row, [index], "take").read(row)


@expander("embedding.default")
def embedding(
    b: Expansion,
    weight: Node,
    indices: Node,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Node:
    return subscripts(b, weight, [indices], "embedding", Policy.REJECT).read(weight)
