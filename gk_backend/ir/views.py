"""Following an element through views."""

from __future__ import annotations

from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.symbolic.index import Axis, Coordinates, Index
from gk_backend.symbolic.sizes import Shape


def coordinates_of(shape: Shape) -> Coordinates:
    """An element in general: a new axis for each extent."""
    return tuple(Index.of(Axis(number, extent)) for number, extent in enumerate(shape))


def through_views(node: Node, at: Coordinates) -> tuple[Node, Coordinates]:
    """The node beneath a chain of views, and where an element lies in it."""
    while isinstance(node.op, ops.View):
        at = node.op.source(at, node.inputs[0].shape)
        node = node.inputs[0]
    return node, at
