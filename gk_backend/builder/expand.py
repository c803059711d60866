"""Write a hand-built graph in primitives, for one device.

graph(x: complex64[n]):            graph(n, x: float32[n, 2]):
  y = abs(x)               ->        y = hypot(slice(x, 0), slice(x, 1))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from gk_backend.builder import parts
from gk_backend.builder.definitions import as_tensor, define
from gk_backend.builder.written import Written
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node, Origin
from gk_backend.ir.spec import NO_TENSOR
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def expand(
    graph: LiteGraph[Written],
    device: torch.device,
    hints: Mapping[sympy.Symbol, int],
    equalities: Sequence[tuple[Size, Size]],
) -> LiteGraph:
    """The result takes the value of each hinted symbol, and then the tensors as `parts.as_stored` gives them."""
    b = Composer(graph.name)
    b.hints = dict(hints)
    for symbol in hints:
        b.node(ops.Parameter(replace(NO_TENSOR, size=symbol)), (), str(symbol))
    for pair in equalities:
        b.equate(*pair)
    b.device = device
    stored = {
        node: b.parameter(*parts.stored_type(node.attrs["shape"], node.dtype), node.name) for node in graph.inputs
    }
    values: dict[Written, Any] = {node: parts.unpack(b, parameter, node.dtype) for node, parameter in stored.items()}

    def value_of(node: Written) -> Any:
        if node.op == "scalar":
            return sizes.map_sizes(node.attrs["value"], b.canonical)
        if node not in values:
            operands = list(map(value_of, node.inputs))
            b.origin = node.origin
            values[node] = define(b, node.op, operands, sizes.map_sizes(node.attrs, b.canonical))
        return values[node]

    def packed(node: Written) -> Node:
        value, b.origin = value_of(node), Origin()
        return parts.pack(b, as_tensor(b, value))

    for node in graph.ordered_nodes():
        value_of(node)
    b.writes = {stored[parameter]: packed(value) for parameter, value in graph.writes}
    b.set_outputs(map(packed, graph.outputs))
    return b.get()


def own_outputs(graph: LiteGraph) -> LiteGraph:
    """Give each output contiguous memory of its own. The first to ask for a library call's result keeps that."""
    stores: list[Node] = []
    claimed: set[Node] = set()
    for position, node in enumerate(graph.outputs):
        source = node.beneath(ops.Reshape)
        private = not isinstance(source.op, ops.Call) or source in claimed
        claimed.add(source)
        op = ops.Store(sizes.dense_strides(node.shape), private)
        stores.append(
            replace(node, op=op, inputs=(node,), strides=op.strides, name=f"output{position}", origin=Origin())
        )
    return Composer().rebuild(replace(graph, ops=graph.ops + stores, outputs=stores))
