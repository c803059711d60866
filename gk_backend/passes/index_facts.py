"""What the making of an index shows: which inputs it depends on, and whether it is sorted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they are computed from, in topological order."""
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        missing = [operand for operand in pending[-1].inputs if operand not in found]
        if missing:
            pending += missing
        else:
            found[pending.pop()] = None
    return list(found)


def sources(graph: LiteGraph, roots: Sequence[Node], extents: Any) -> list[int]:
    """The positions of the inputs that decide some values, if those are all indices that the graph only reads.

    Besides them only sizes may count, and those, like `extents`, must be known before the graph runs.
    """
    parameters, seen, pending = set[Node](), set[Node](), list(roots)
    while pending:
        node = pending.pop()
        if isinstance(node.op, (*ops.COMBINING, ops.Spread, ops.Call, ops.Tensor)):
            return []
        if isinstance(node.op, ops.Parameter):
            parameters.add(node)
        fresh = set(node.inputs) - seen
        seen |= fresh
        pending += fresh
    written = {parameter for parameter, _ in graph.writes}
    known = sizes.symbols_in([[node.shape, node.strides, node.size] for node in graph.inputs])
    if any(node.dtype not in dtypes.INDICES or node in written for node in parameters):
        return []
    if not sizes.symbols_in([extents, *([node.shape, node.op] for node in (*roots, *seen))]) <= known:
        return []
    return [position for position, node in enumerate(graph.inputs) if node in parameters]


def only_rearranges(index: Node) -> bool:
    """Whether no value of an index can occur much more often than in its inputs."""
    moves = ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Store, ops.AsStrided
    plain = ops.Parameter, ops.Iota, ops.Cast, *moves
    return all(isinstance(node.op, plain) for node in ancestors([index]))


def is_sorted(index: Node, wraps: bool) -> bool:
    """Whether the rows of an index never fall, read row by row. A negative index that wraps would break the order."""
    source = index.inputs[0] if index.inputs else index
    match index.op:
        case ops.Iota():
            return True
        case ops.Reshape() | ops.Store():
            return is_sorted(source, wraps)
        case ops.Cast():
            return (source.dtype, index.dtype) == (torch.int32, torch.int64) and is_sorted(source, wraps)
        case ops.BroadcastTo():
            last = max((axis for axis, extent in enumerate(source.shape) if extent != 1), default=-1)
            return source.shape[: last + 1] == index.shape[: last + 1] and is_sorted(source, wraps)
        case ops.Slice():
            return index.rank == 1 and sizes.known_le(1, index.op.steps[0]) and is_sorted(source, wraps)
        case primitives.TRUNC_DIV:
            return (fill_value(index.inputs[1]) or 0) > 0 and is_sorted(source, wraps)
        case ops.Select() if index.origin.op in ("aten.floor_divide.default", "aten.div.Tensor_mode"):
            return index.inputs[2].op is primitives.TRUNC_DIV and is_sorted(index.inputs[2], wraps)
        case ops.Scan():
            counts = (
                isinstance(source.op, ops.Cast) and source.inputs[0].dtype == torch.bool and index.dtype == torch.int64
            )
            return index.rank == 1 and index.op.combiner is Combiner.SUM and counts
        case ops.Take() if source.rank == 1 and len(index.inputs) == 2 and index.op.policy is not Policy.SKIP:
            positions = index.inputs[1]
            in_order = is_sorted(source, wraps) and is_sorted(positions, index.op.policy is Policy.WRAP)
            return positions.shape == index.shape and (in_order or (not wraps and _orders(positions, source)))
        case ops.Extern():
            return index.op.target == "aten.repeat_interleave.Tensor"
        case ops.TupleGetItem():
            return not wraps and index.op.index == 0 and _sorts_a_row(source)
    return False


def _sorts_a_row(call: Node) -> bool:
    """`sort(x, dim, descending)`, or `sort(x, stable=..., descending=...)`."""
    if not isinstance(call.op, ops.Extern) or call.op.target not in ("aten.sort.default", "aten.sort.stable"):
        return False
    return call.inputs[0].rank == 1 and not (any(call.op.args[2:]) or call.op.kwargs.get("descending"))


def _orders(positions: Node, x: Node) -> bool:
    """Whether `positions` is `x.argsort()`."""
    is_order = isinstance(positions.op, ops.TupleGetItem) and positions.op.index == 1
    if not (is_order and _sorts_a_row(positions.inputs[0])):
        return False
    operand = positions.inputs[0].inputs[0]
    return operand is x or (isinstance(operand.op, ops.Store) and operand.inputs[0] is x)
