"""The geometry of a scatter."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import fill_value, unbroadcast
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


@dataclass(frozen=True, eq=False)
class ScatterForm:
    """Updates are called edges, the places that they go to rows, and what moves along with an edge its width."""

    base: Node
    values: Node
    mask: Node
    indices: tuple[Node, ...]
    op: ops.Scatter

    @staticmethod
    def of(node: Node, inputs: Sequence[Node] = ()) -> ScatterForm:
        """On its own operands, unless others are given."""
        base, values, mask, *indices = inputs or node.inputs
        return ScatterForm(base, values, mask, tuple(indices), node.op_as(ops.Scatter))

    @property
    def masked(self) -> bool:
        return fill_value(self.mask) is not True

    @cached_property
    def carried(self) -> dict[int, int]:
        """The axes of the base that an edge covers whole, each with its axis of the values."""
        deciders = [node for node in (*self.indices, unbroadcast(self.mask)) if node.rank]
        return {
            target: axis
            for target, axis in enumerate(self.op.axes)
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
        return [axis for axis, n in enumerate(self.values.shape) if axis not in self.op.axes and n != 1]

    @property
    def has_index_per_element(self) -> bool:
        """Whether an axis that could move along with an edge has an index of its own at each position."""
        return any(self.op.axes[axis] is not None and self.base.shape[axis] != 1 for axis in self.row_axes)

    @property
    def index_is_row(self) -> bool:
        """Whether the one index can be planned as it is."""
        plain = not self.masked and self.op.policy is not Policy.SKIP
        return plain and len(self.indices) == 1 and self.rows == self.base.shape[self.op.axes.index(None)]

    @property
    def plan_key(self) -> Hashable:
        """Equal for scatters that one plan can serve."""
        index = self.indices[0]
        while isinstance(index.op, ops.Reshape):
            index = index.inputs[0]
        return (index, self.edges, self.rows) if self.index_is_row else self


def onto(b: Composer, combiner: Combiner, base: Node, total: Node) -> Node:
    return total if fill_value(base) == combiner.identity(base.dtype) else b.combine(combiner, base, total)
