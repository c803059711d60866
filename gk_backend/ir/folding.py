"""Rewrites applied to every node as it is emitted. None changes a value, not even NaN or -0.0.

Broadcasts move outwards, so that arithmetic runs on the smaller shape and an expanded index shows as one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sympy
import torch

from gk_backend.ir import dtypes
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import combiner_of, kind
from gk_backend.symbolic import sizes

if TYPE_CHECKING:
    from gk_backend.ir.emitter import Emitter


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast_to" else node


def fill_value(node: Node) -> Any:
    """The number that fills a constant node, else None."""
    source = unbroadcast(node)
    value = source.attrs["value"] if source.op == "scalar" else None
    return None if isinstance(value, sympy.Expr) else value


def fold(b: Emitter, node: Node) -> Node | None:
    """A simpler node with the same value, if there is one."""
    if node.op == "scalar" and type(node.attrs["value"]) is int and node.dtype not in dtypes.INTEGERS:
        return b.constant(node.attrs["value"], node.dtype)  # a size that has become a number
    node_kind = kind(node)
    if node_kind in ("leaf", "extern", "alias", "store") or node.opaque:
        return None
    source = node.inputs[0]
    if 0 in node.shape and node_kind != "scatter" and not (node.op == "broadcast_to" and source.op == "scalar"):
        return b.constant(0, node.dtype, node.shape)
    if node_kind == "map":
        return _fold_map(b, node)
    if node_kind == "view":
        return _fold_view(b, node, source)
    if node_kind == "concat":
        parts = [part for part in node.inputs if part.shape[node.attrs["axis"]] != 0]
        if any(0 in part.shape for part in parts):  # the result is empty too, though its shape does not show it
            return b.constant(0, node.dtype, node.shape)
        return parts[0] if len(parts) == 1 else b.copy(node, parts) if len(parts) < len(node.inputs) else None
    if node_kind == "reduce" and 0 in source.shape:
        return b.constant(dtypes.identity(combiner_of(node), node.dtype), node.dtype, node.shape)
    if node.op.startswith("reduce_") and node.shape == source.shape and combiner_of(node) != "sum":
        return source  # a sum of one -0.0 is 0.0
    return source if node_kind == "scatter" and 0 in node.inputs[1].shape else None


def _fold_map(b: Emitter, node: Node) -> Node | None:
    first = node.inputs[0]
    if node.op in ("cast", "bitcast") and first.dtype == node.dtype:
        return first
    if node.op == "cast":
        value = fill_value(first)
        if value is not None and (node.dtype in dtypes.FLOATS or not isinstance(value, float)):
            return b.constant(value, node.dtype, node.shape)
        if first.op == "cast" and _widens(first.inputs[0].dtype, first.dtype):
            return b.copy(node, first.inputs)
    if node.op == "select" and fill_value(first) is not None:
        return node.inputs[1 if fill_value(first) else 2]
    if node.op in ("mul", "div") and fill_value(node.inputs[1]) == 1:
        return first
    sources = [unbroadcast(operand) for operand in node.inputs]
    ranked = [source.shape for source in sources if source.rank]
    needed = tuple(
        extent if any(shape[axis] != 1 for shape in ranked) else 1 for axis, extent in enumerate(node.shape) if ranked
    )
    if needed == node.shape:
        return None
    small = b.copy(node, [b.node("broadcast_to", [source], shape=needed) for source in sources])
    return b.node("broadcast_to", [small], shape=node.shape)


def _widens(source: torch.dtype, result: torch.dtype) -> bool:
    same_kind = {source, result} <= dtypes.FLOATS or {source, result} <= dtypes.INTEGERS - {torch.uint8}
    return source == torch.bool or (same_kind and source.itemsize < result.itemsize and result != torch.float64)


def _fold_view(b: Emitter, node: Node, source: Node) -> Node | None:
    attrs, under = node.attrs, unbroadcast(source)
    if node.op == "transpose":
        moved = [axis for axis in attrs["perm"] if source.shape[axis] != 1]
        if moved == sorted(moved):
            return b.node("reshape", [source], shape=node.shape)
        if source.op == "transpose":
            return b.node("transpose", source.inputs, perm=tuple(source.attrs["perm"][i] for i in attrs["perm"]))
    elif node.shape == source.shape and (node.op != "slice" or _takes_all(node)):
        return source
    if node.op == "reshape" and source.op == "reshape":
        return b.node("reshape", source.inputs, shape=node.shape)
    if node.op == "broadcast_to":
        return None if under is source else b.node("broadcast_to", [under], shape=node.shape)
    if under.op == "scalar" or (under is not source and not under.rank):
        return b.node("broadcast_to", [under], shape=node.shape)
    if under is source:
        return None
    if node.op == "transpose":
        return b.node("broadcast_to", [b.copy(node, [under])], shape=node.shape)
    if node.op == "reshape" and [n for n in node.shape if n != 1] == [n for n in source.shape if n != 1]:
        kept = iter([small for small, full in zip(under.shape, source.shape, strict=True) if full != 1])
        small_shape = tuple(1 if extent == 1 else next(kept) for extent in node.shape)
        return b.node("broadcast_to", [b.node("reshape", [under], shape=small_shape)], shape=node.shape)
    return None


def _takes_all(node: Node) -> bool:
    return all(start == 0 for start in node.attrs["starts"]) and all(sizes.known_le(1, s) for s in node.attrs["steps"])
