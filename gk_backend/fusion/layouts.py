"""Strides for the values whose layout nothing dictates: they follow their operands, as in eager."""

from __future__ import annotations

from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape


class _Layouts(dict[Node, Shape]):
    def __init__(self) -> None:
        self.orders: dict[Node, list[int]] = {}

    def __missing__(self, node: Node) -> Shape:
        return node.strides if node.strides is not None else sizes.dense_strides(node.shape, self.orders.get(node))


def choose_layouts(graph: LiteGraph) -> dict[Node, Shape]:
    layouts = _Layouts()
    orders = layouts.orders  # of the axes, outermost first, where that is not their own order
    for node in (*graph.inputs, *graph.ordered_nodes()):
        order = None
        if node.strides is not None:
            steps = [-graph.hint(stride) for stride in node.strides]
            order = None if 0 in steps else sorted(range(node.rank), key=steps.__getitem__)
        elif isinstance(node.op, ops.Transpose):
            order = [node.op.perm.index(axis) for axis in orders.get(node.inputs[0], range(node.rank))]
        elif isinstance(node.op, (ops.Elementwise, ops.Concat, ops.Slice, ops.Reduce)):
            order = next(
                (orders.get(operand) for operand in node.inputs if not isinstance(operand.op, ops.BroadcastTo)), None
            )
        if order is not None and order != sorted(order):
            orders[node] = order
    return layouts
