"""What the making of an index shows: which inputs it depends on, and whether it is sorted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gk_backend.ir import dtypes
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import kind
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
        if kind(node) not in ("leaf", "map", "view", "concat", "take", "store", "alias") or node.op == "tensor":
            return []
        if node.op == "parameter":
            parameters.add(node)
        fresh = set(node.inputs) - seen
        seen |= fresh
        pending += fresh
    written = {parameter for parameter, _ in graph.writes}
    known = sizes.symbols_in([[node.shape, node.strides, node.attrs.get("size")] for node in graph.inputs])
    if any(node.dtype not in dtypes.INDICES or node in written for node in parameters):
        return []
    if not sizes.symbols_in([extents, *([node.shape, node.attrs] for node in (*roots, *seen))]) <= known:
        return []
    return [position for position, node in enumerate(graph.inputs) if node in parameters]


def only_rearranges(index: Node) -> bool:
    """Whether no value of an index can occur much more often than in its inputs."""
    plain = ("parameter", "iota", "cast", "reshape", "transpose", "slice", "concat", "store", "as_strided")
    return all(node.op in plain for node in ancestors([index]))


def is_sorted(index: Node, wraps: bool) -> bool:
    """Whether the rows of an index never fall, read row by row. A negative index that wraps would break the order."""
    source = index.inputs[0] if index.inputs else index
    match index.op:
        case "iota":
            return True
        case "reshape" | "store":
            return is_sorted(source, wraps)
        case "cast":
            return (source.dtype, index.dtype) == (torch.int32, torch.int64) and is_sorted(source, wraps)
        case "broadcast_to":
            last = max((axis for axis, extent in enumerate(source.shape) if extent != 1), default=-1)
            return source.shape[: last + 1] == index.shape[: last + 1] and is_sorted(source, wraps)
        case "slice":
            return index.rank == 1 and sizes.known_le(1, index.attrs["steps"][0]) and is_sorted(source, wraps)
        case "trunc_div":
            return (fill_value(index.inputs[1]) or 0) > 0 and is_sorted(source, wraps)
        case "select" if index.origin.op in ("aten.floor_divide.default", "aten.div.Tensor_mode"):
            return index.inputs[2].op == "trunc_div" and is_sorted(index.inputs[2], wraps)
        case "scan":
            counts = source.op == "cast" and source.inputs[0].dtype == torch.bool and index.dtype == torch.int64
            return index.rank == 1 and index.attrs["combiner"] == "sum" and counts
        case "take" if source.rank == 1 and len(index.inputs) == 2 and index.attrs["policy"] != "skip":
            positions = index.inputs[1]
            in_order = is_sorted(source, wraps) and is_sorted(positions, index.attrs["policy"] == "wrap")
            return positions.shape == index.shape and (in_order or (not wraps and _orders(positions, source)))
        case "extern":
            return index.attrs["target"] == "aten.repeat_interleave.Tensor"
        case "tuple_get_item":
            return not wraps and index.attrs["index"] == 0 and _sorts_a_row(source)
    return False


def _sorts_a_row(call: Node) -> bool:
    """`sort(x, dim, descending)`, or `sort(x, stable=..., descending=...)`."""
    if call.attrs.get("target") not in ("aten.sort.default", "aten.sort.stable"):
        return False
    return call.inputs[0].rank == 1 and not (any(call.attrs["args"][2:]) or call.attrs["kwargs"].get("descending"))


def _orders(positions: Node, x: Node) -> bool:
    """Whether `positions` is `x.argsort()`."""
    if positions.op != "tuple_get_item" or positions.attrs["index"] != 1 or not _sorts_a_row(positions.inputs[0]):
        return False
    operand = positions.inputs[0].inputs[0]
    return operand is x or (operand.op == "store" and operand.inputs[0] is x)
