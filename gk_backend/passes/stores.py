"""Settle where values live, so that nothing is copied or computed twice for the sake of a layout.

store(reshape(mm))            ->   as_strided(mm)        it is in memory with those strides already
store(y), add(y, z)           ->   s = store(y), add(s, z)
"""

from __future__ import annotations

from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.spec import Declaration
from gk_backend.ir.views import coordinates_of, through_views
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import flatten


def store_results(graph: LiteGraph, context: Context) -> LiteGraph:
    """Put in memory what is written to an input, with that input's strides."""
    if not graph.writes:
        return graph
    stores = [_new_value(target, value) for target, value in graph.writes]
    writes = [(target, store) for (target, _), store in zip(graph.writes, stores, strict=True)]
    return replace(graph, ops=graph.ops + stores, writes=writes)


def _new_value(target: Node, value: Node) -> Node:
    assert target.strides is not None
    op = ops.Store(target.strides, private=True)
    return replace(target, op=op, inputs=(value,), name=f"new_{target.name}", origin=value.origin)


def settle_stores(graph: LiteGraph, context: Context) -> LiteGraph:
    nodes = graph.ordered_nodes()
    buffers = {node.inputs[0] for node in nodes if isinstance(node.op, ops.Scatter)}  # a scatter changes these
    for node in nodes:
        if isinstance(node.op, ops.Extern) and node.op.overwrites is not None:
            buffers.add(node.inputs[node.op.overwrites])
        elif isinstance(node.op, ops.Joined):
            buffers.update(node.inputs)
    homes: dict[Node, Node] = {}
    for node in nodes:
        if isinstance(node.op, ops.Store) and node not in buffers:
            source = node.inputs[0].inputs[0] if isinstance(node.inputs[0].op, ops.Reshape) else node.inputs[0]
            is_computed = isinstance(source.op, (ops.Elementwise, ops.Concat, ops.Reduction, ops.Take))
            if is_computed and source.device == node.device:
                homes.setdefault(source, node)
    written = {value for _, value in graph.writes}
    placed: dict[Node, Node] = {}
    claimed: set[Node] = set()

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node in homes:
            home = homes[node]
            placed[home] = b.copy(home, [b.reshape(b.copy(node, inputs), home.shape)])
            return b.reshape(placed[home], node.shape)
        if not isinstance(node.op, ops.Store) or node in buffers:
            return None
        if node in placed:
            return placed[node]
        if not node.op.private:
            return _in_place(b, inputs[0], node)
        # The buffer of such an op belongs to no other result until one claims it.
        source = inputs[0] if node in written else _all_of(inputs[0])
        owners = ops.Scatter, ops.Scan, *(() if node in written else (ops.Joined, ops.Spread, ops.SlabProduct))
        is_free = isinstance(source.op, owners) and source not in claimed
        view = _in_place(b, inputs[0], node) if is_free else None
        claimed.update([source] if view else [])
        return view

    return Composer().rebuild(graph, rule)


def _all_of(view: Node) -> Node:
    """The first value that has the same elements, in whatever order."""
    return _all_of(view.inputs[0]) if isinstance(view.op, (ops.Reshape, ops.Transpose)) else view


def _in_place(b: Composer, value: Node, store: Node) -> Node | None:
    """A view of the memory that already holds the value with the store's strides, if there is such memory."""
    axes = coordinates_of(value.shape)
    source, at = through_views(value, axes)
    if source.strides is None or store.strides is None or source.device != store.device:
        return None
    address = flatten(at, source.strides)
    if address.terms != flatten(axes, store.strides).terms:
        return None
    if source is value and sizes.same_layout(value.shape, source.strides, store.strides):
        return source
    return b.node(ops.AsStrided(Declaration(value.shape, value.dtype, store.strides), address.constant), [source])
