"""A view as a map from its coordinates to its source's."""

from __future__ import annotations

from gk_backend.ir.graph import Node
from gk_backend.ir.ops import kind
from gk_backend.symbolic.index import ZERO, Axis, Coordinates, Index, reshaped
from gk_backend.symbolic.sizes import Shape


def source_coordinates(view: Node, at: Coordinates) -> Coordinates:
    """Where an element of a view lies in its source."""
    source = view.inputs[0]
    if view.op == "reshape":
        return reshaped(at, view.shape, source.shape)
    if view.op == "broadcast_to":
        return tuple(ZERO if extent == 1 else index for extent, index in zip(source.shape, at, strict=False))
    if view.op == "transpose":
        return tuple(at[view.attrs["perm"].index(axis)] for axis in range(source.rank))
    steps = zip(at, view.attrs["steps"], view.attrs["starts"], strict=True)
    return tuple(index * step + start for index, step, start in steps)


def coordinates_of(shape: Shape) -> Coordinates:
    """An element in general: a new axis for each extent."""
    return tuple(Index.of(Axis(number, extent)) for number, extent in enumerate(shape))


def through_views(node: Node, at: Coordinates) -> tuple[Node, Coordinates]:
    """The node beneath a chain of views, and where an element lies in it."""
    while kind(node) == "view":
        node, at = node.inputs[0], source_coordinates(node, at)
    return node, at
