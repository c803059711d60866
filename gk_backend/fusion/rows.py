"""Whether a group can run on one tile of some rows at a time, and which values it then touches only in that tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gk_backend.fusion.groups import Stage
from gk_backend.fusion.space import Space
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.kernel.lowering import Lowering
from gk_backend.kernel.scalar_ops import Access
from gk_backend.kernel.tiles import row_axis
from gk_backend.kernel.values import Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Coordinates, Index, flatten


class RowWise(NamedTuple):
    stage: Stage
    beyond: frozenset[Node]  # the operands and results that it touches outside the rows of its tile


def first_extent(node: Node) -> sizes.Size:
    return next((extent for extent in node.shape if extent != 1), 1)


def row_wise(stage: Stage, cut: ops.Cut) -> RowWise | None:
    first = stage.nodes[0]
    if isinstance(first.op, ops.Contract):
        beyond = frozenset([first if first.op.across else first.inputs[1]])
        beyond = frozenset() if isinstance(first.op, ops.BatchContract) else beyond
        return RowWise(stage, beyond) if first.op.cut == cut else None
    if stage.space is None or any(isinstance(node.op, (ops.Segment, ops.Scan, ops.Spread)) for node in stage.nodes):
        return None
    space = along_rows(stage.space, cut)
    if space is None:
        return None
    beyond = _touched_beyond(space, stage.operands())
    # Only a scatter adds to what the strip's earlier tiles have left.
    spans_tiles = space.strip is not None and space.strip.chunk != cut.tile
    if spans_tiles and any(not isinstance(node.op, ops.Scatter) for node in beyond.intersection(stage.nodes)):
        return None
    return RowWise(Stage(stage.nodes, space), beyond)


def along_rows(space: Space, cut: ops.Cut) -> Space | None:
    """The space with the rows as its strip, or as its first owner axis. That may have several points to a row."""
    if space.strip:
        return space if space.strip.axis.extent == cut.rows and space.strip.chunk in (cut.tile, cut.strip) else None
    root, position = next(iter(space.positions.items()))
    whole = root.inputs[1].numel if isinstance(root.op, ops.Scatter) else root.numel
    for axis in space.owner:
        if sizes.mul(position.coefficient(axis), axis.extent) == whole and sizes.exact_div(axis.extent, cut.rows):
            return replace(space, owner=(axis, *(other for other in space.owner if other is not axis)))
    return None


def nest_of(space: Space, operands: Sequence[Node]) -> tuple[Nest, dict[Node, list[Coordinates]]]:
    """As if all values were dense; and, in the order of their slots, where it touches them."""
    touched: dict[Node, list[Coordinates]] = defaultdict(list)

    def locate(node: Node, at: Coordinates) -> Access:
        touched[node].append(at)
        return Access(list(touched).index(node), flatten(at, sizes.dense_strides(node.shape)))

    frame = space.frame({node: node for node in space.positions}, sizes.size)
    nest = Lowering(set(operands), locate).nest(frame, {node: partial(locate, node) for node in space.positions})
    return nest, touched


def _touched_beyond(space: Space, operands: Sequence[Node]) -> frozenset[Node]:
    nest, touched = nest_of(space, operands)
    axis = row_axis(nest)
    within = {node for node, places in touched.items() if all(_keeps_to(axis, at, node) for at in places)}
    return frozenset(
        node for node in (*operands, *space.positions) if node not in within or isinstance(node.op, ops.Scatter)
    )


def _keeps_to(axis: Axis, at: Coordinates, node: Node) -> bool:
    """Whether each step of an axis has its own share of a node's first axis, in order."""
    index, extent = next(((i, n) for i, n in zip(at, node.shape, strict=True) if n != 1), (Index(), 1))
    step = index.stride(axis)
    return (
        bool(step)
        and sizes.mul(step, axis.extent) == extent
        and (index + Index.of(axis) * sizes.mul(-1, step)).within(step)
    )
