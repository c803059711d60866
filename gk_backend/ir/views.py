"""A view as a map from its coordinates to its source's."""

from __future__ import annotations

from gk_backend.ir.graph import Node
from gk_backend.symbolic.index import ZERO, Coordinates, reshaped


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
