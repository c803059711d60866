"""Rewrites applied to every node as it is emitted. None changes a value, not even NaN or -0.0.

Broadcasts move outwards, so that arithmetic runs on the smaller shape and an expanded index shows as one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import sympy
import torch

from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Op, replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


class Emits(Protocol):
    """What a fold needs of the emitter that calls it."""

    def node(self, op: Op, inputs: Sequence[Node] = ...) -> Node: ...
    def copy(self, node: Node, inputs: Sequence[Node]) -> Node: ...
    def constant(self, value: dtypes.Number, dtype: torch.dtype, shape: Sequence[Size] = ...) -> Node: ...


def unbroadcast(node: Node) -> Node:
    return node.beneath(ops.BroadcastTo)


def fill_value(node: Node) -> Any:
    """The number that fills a constant node, else None."""
    op = unbroadcast(node).op
    return op.value if isinstance(op, ops.Scalar) and not isinstance(op.value, sympy.Expr) else None


def fold(b: Emits, node: Node) -> Node | None:
    """A simpler node with the same value, if there is one."""
    op = node.op
    if isinstance(op, ops.Scalar) and type(op.value) is int and node.dtype not in dtypes.INTEGERS:
        return b.constant(op.value, node.dtype)  # a size that has become a number
    if isinstance(op, (ops.Leaf, ops.Call, ops.AsStrided, ops.Store, ops.Joined)) or node.opaque:
        return None
    source = node.inputs[0]
    if isinstance(op, ops.Scatter):
        return source if 0 in node.inputs[1].shape else None
    if 0 in node.shape and not (isinstance(op, ops.BroadcastTo) and isinstance(source.op, ops.Scalar)):
        return b.constant(0, node.dtype, node.shape)
    match op:
        case ops.Elementwise():
            return _fold_elementwise(b, node)
        case ops.View():
            return _fold_view(b, node, source)
        case ops.Concat(axis):
            parts = [part for part in node.inputs if part.shape[axis] != 0]
            if any(0 in part.shape for part in parts):  # the result is empty too, though its shape does not show it
                return b.constant(0, node.dtype, node.shape)
            return parts[0] if len(parts) == 1 else b.copy(node, parts) if len(parts) < len(node.inputs) else None
        case ops.Reduction(combiner) if 0 in source.shape:
            return b.constant(combiner.identity(node.dtype), node.dtype, node.shape)
        case ops.Reduce(combiner) if node.shape == source.shape and combiner is not Combiner.SUM:
            return source  # a sum of one -0.0 is 0.0
    return None


def _fold_elementwise(b: Emits, node: Node) -> Node | None:
    first = node.inputs[0]
    match node.op:
        case ops.Cast() | ops.Bitcast() if first.dtype == node.dtype:
            return first
        case ops.Cast():
            value = fill_value(first)
            if value is not None and (node.dtype in dtypes.FLOATS or not isinstance(value, float)):
                return b.constant(value, node.dtype, node.shape)
            if isinstance(first.op, ops.Cast) and _widens(first.inputs[0].dtype, first.dtype):
                return b.copy(node, first.inputs)
        case ops.Select() if fill_value(first) is not None:
            return node.inputs[1 if fill_value(first) else 2]
        case primitives.MUL | primitives.DIV if fill_value(node.inputs[1]) == 1:
            return first
        case primitives.ADD if joined := _padded_parts_joined(b, node):
            return joined
    sources = [unbroadcast(operand) for operand in node.inputs]
    ranked = [source.shape for source in sources if source.rank]
    needed = tuple(
        extent if any(shape[axis] != 1 for shape in ranked) else 1 for axis, extent in enumerate(node.shape) if ranked
    )
    if needed == node.shape:
        return None
    small = b.copy(node, [b.node(ops.BroadcastTo(needed), [source]) for source in sources])
    return b.node(ops.BroadcastTo(node.shape), [small])


def _padded_parts_joined(b: Emits, node: Node) -> Node | None:
    """concat(a, 0) + concat(0, c) is concat(a + 0, 0 + c). The gradients of slices add up like that."""
    concat = node.inputs[0].op
    if not isinstance(concat, ops.Concat) or node.inputs[1].op != concat:
        return None
    axis, sides = concat.axis, [list(side.inputs) for side in node.inputs]
    if not all(isinstance(part.shape[axis], int) for side in sides for part in side):
        return None
    pairs = []
    while all(sides):
        pair = [side.pop(0) for side in sides]
        shape = min((part.shape for part in pair), key=lambda shape: shape[axis])
        for at, part in enumerate(pair):
            if rest := part.shape[axis] - shape[axis]:
                if not _is_zero(part):
                    return None
                pair[at] = b.constant(0, node.dtype, shape)
                sides[at].insert(0, b.constant(0, node.dtype, replaced(shape, axis, rest)))
        pairs.append(pair)
    if not any(_is_zero(part) for pair in pairs for part in pair):
        return None
    return b.node(concat, [_sum(b, node, *sorted(pair, key=_is_zero)) for pair in pairs])


def _is_zero(node: Node) -> bool:
    value = fill_value(node)
    return value == 0 and math.copysign(1, value) > 0


def _sum(b: Emits, add: Node, first: Node, second: Node) -> Node:
    """Adding zero only turns -0.0 into 0.0, so once is enough."""
    is_settled = _is_zero(first) or (first.op is primitives.ADD and _is_zero(first.inputs[1]))
    return first if is_settled and _is_zero(second) else b.copy(add, [first, second])


def _widens(source: torch.dtype, result: torch.dtype) -> bool:
    same_kind = {source, result} <= dtypes.FLOATS or {source, result} <= dtypes.INTEGERS - {torch.uint8}
    return source == torch.bool or (same_kind and source.itemsize < result.itemsize and result != torch.float64)


def _fold_view(b: Emits, node: Node, source: Node) -> Node | None:
    op, under = node.op, unbroadcast(source)

    def broadcast(small: Node) -> Node:
        return b.node(ops.BroadcastTo(node.shape), [small])

    if isinstance(op, ops.Transpose):
        moved = [axis for axis in op.perm if source.shape[axis] != 1]
        if moved == sorted(moved):
            return b.node(ops.Reshape(node.shape), [source])
        if isinstance(source.op, ops.Transpose):
            return b.node(ops.Transpose(tuple(source.op.perm[axis] for axis in op.perm)), source.inputs)
    elif node.shape == source.shape and (not isinstance(op, ops.Slice) or _takes_all(op)):
        return source
    if isinstance(op, ops.Reshape) and isinstance(source.op, ops.Reshape):
        return b.node(ops.Reshape(node.shape), source.inputs)
    if isinstance(op, ops.BroadcastTo):
        return None if under is source else broadcast(under)
    if isinstance(under.op, ops.Scalar) or (under is not source and not under.rank):
        return broadcast(under)
    if under is source:
        return None
    if isinstance(op, ops.Transpose):
        return broadcast(b.copy(node, [under]))
    if isinstance(op, ops.Reshape) and [n for n in node.shape if n != 1] == [n for n in source.shape if n != 1]:
        kept = iter([small for small, full in zip(under.shape, source.shape, strict=True) if full != 1])
        small_shape = tuple(1 if extent == 1 else next(kept) for extent in node.shape)
        return broadcast(b.node(ops.Reshape(small_shape), [under]))
    return None


def _takes_all(op: ops.Slice) -> bool:
    return all(start == 0 for start in op.starts) and all(sizes.known_le(1, step) for step in op.steps)
