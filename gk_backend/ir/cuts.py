"""The rows that a graph's products take in tiles. Other work on those rows is cut alike, so that it can join."""

from __future__ import annotations

from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph
from gk_backend.symbolic.sizes import Size


def cuts_of(graph: LiteGraph) -> dict[Size, ops.Cut]:
    return {node.op.cut.rows: node.op.cut for node in graph.ops if isinstance(node.op, ops.Contract)}
