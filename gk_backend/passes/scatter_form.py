"""The geometry of a scatter, and its rewrite as a reduction over planned segments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch

from gk_backend.ir import dtypes
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import fill_value, unbroadcast
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


@dataclass(frozen=True)
class Scatter:
    """Updates are called edges, the places that they go to rows, and what moves along with an edge its width."""

    base: Node
    values: Node
    mask: Node
    indices: tuple[Node, ...]
    attrs: dict[str, Any]

    @staticmethod
    def of(inputs: Sequence[Node], attrs: dict[str, Any]) -> Scatter:
        return Scatter(inputs[0], inputs[1], inputs[2], tuple(inputs[3:]), attrs)

    @property
    def masked(self) -> bool:
        return fill_value(self.mask) is not True

    @cached_property
    def carried(self) -> dict[int, int]:
        """The axes of the base that an edge covers whole, each with its axis of the values."""
        deciders = [node for node in (*self.indices, unbroadcast(self.mask)) if node.rank]
        return {
            target: axis
            for target, axis in enumerate(self.attrs["axes"])
            if axis is not None
            and self.base.shape[target] == self.values.shape[axis]
            and all(node.shape[axis] == 1 for node in deciders)
        }

    @cached_property
    def edge_axes(self) -> list[int]:
        return [axis for axis in range(self.values.rank) if axis not in self.carried.values()]

    @cached_property
    def row_axes(self) -> list[int]:
        return [axis for axis in range(self.base.rank) if axis not in self.carried]

    @property
    def edge_shape(self) -> Shape:
        """The shape of the values, with 1 in place of the width."""
        return tuple(n if axis in self.edge_axes else 1 for axis, n in enumerate(self.values.shape))

    @property
    def edges(self) -> Size:
        return sizes.product(self.edge_shape)

    @property
    def rows(self) -> Size:
        return sizes.product(self.base.shape[axis] for axis in self.row_axes)

    @property
    def width(self) -> Size:
        return sizes.product(self.base.shape[axis] for axis in self.carried)

    @property
    def meeting_axes(self) -> list[int]:
        """The axes of the values along which two updates can go to the same element."""
        return [axis for axis, n in enumerate(self.values.shape) if axis not in self.attrs["axes"] and n != 1]

    @property
    def index_is_row(self) -> bool:
        """Whether the one index can be planned as it is."""
        plain = not self.masked and self.attrs["policy"] != "skip"
        return plain and len(self.indices) == 1 and self.rows == self.base.shape[self.attrs["axes"].index(None)]

    @property
    def plan_key(self) -> Hashable:
        """Equal for scatters that one plan can serve."""
        index = self.indices[0]
        while index.op == "reshape":
            index = index.inputs[0]
        return (index, self.edges, self.rows) if self.index_is_row else id(self.attrs)


def segmented(b: Composer, scatter: Scatter, policy: str, label: str) -> Node:
    """`scatter(base, values, index)` as `combine(base, segment(values, plan(index)))`."""
    base, combiner = scatter.base, scatter.attrs["combiner"]
    rows, edges = scatter.rows, scatter.edges
    if scatter.index_is_row:
        index, count = scatter.indices[0], rows
    else:
        index, count, policy = _row_of_each_edge(b, scatter), sizes.add(rows, 1), "reject"
    index = b.reshape(b.broadcast_to(index, scatter.edge_shape), [edges])
    dtype = torch.int32 if b.hint(edges) < 1 << 29 else torch.int64
    plan = b.node("plan", [b.store(index)], count=count, policy=policy, label=label, dtype=dtype)
    offsets, order = (
        b.node("tuple_get_item", [plan], name, index=i, shape=(length,), dtype=dtype, strides=(1,))
        for i, (name, length) in enumerate([("offsets", sizes.add(count, 1)), ("order", edges)])
    )
    width = [base.shape[axis] for axis in scatter.carried]
    values = b.reshape(b.transpose(scatter.values, [*scatter.edge_axes, *scatter.carried.values()]), [edges, *width])
    operands = [values, b.narrow(offsets, 0, 0, sizes.add(rows, 1)), order, index]
    total = b.node("segment", operands, combiner=combiner, policy=policy, label=label)
    layout = [*scatter.row_axes, *scatter.carried]
    total = b.reshape(total, [base.shape[axis] for axis in layout])
    return onto(b, combiner, base, b.transpose(total, [layout.index(axis) for axis in range(base.rank)]))


def onto(b: Composer, combiner: str, base: Node, total: Node) -> Node:
    return total if fill_value(base) == dtypes.identity(combiner, base.dtype) else b.combine(combiner, base, total)


def _row_of_each_edge(b: Composer, scatter: Scatter) -> Node:
    """Checked, flat row numbers. Edges that are left out go to one more row, which nothing reads."""
    shape, policy, remaining = scatter.edge_shape, scatter.attrs["policy"], iter(scatter.indices)
    live = b.broadcast_to(unbroadcast(scatter.mask), shape)
    digits = []
    for target in scatter.row_axes:
        axis, extent = scatter.attrs["axes"][target], scatter.base.shape[target]
        if axis is not None:
            digits.append(b.along(b.iota(shape[axis]), axis, len(shape)))
            continue
        index = b.cast(next(remaining), torch.int64)
        if policy == "skip":
            live = b.bit_and(live, b.bit_and(b.greater_equal(index, 0), b.less(index, extent)))
        else:
            index = b.take(b.iota(extent), [b.select(live, index, 0)], [None], shape, policy, scatter.attrs["label"])
        digits.append(index)
    steps = sizes.dense_strides([scatter.base.shape[axis] for axis in scatter.row_axes])
    return b.select(live, reduce(b.add, map(b.mul, digits, steps)), scatter.rows)
