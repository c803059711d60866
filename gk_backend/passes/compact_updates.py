"""Combine a few updates of a large input among themselves, so that its other rows are never touched.

    table <- narrow(scatter(widen(table), values, i))   ->   slot = searchsorted(sort(i), i)
                                                             totals = scatter(zeros, values, slot)[slot]
                                                             table[i] <- narrow(widen(table[i]) + totals)

A narrow type accumulates in a wide one, and a GPU's segments write every row. Either would cost the whole table.
"""

from __future__ import annotations

import torch

from gk_backend.base.context import Context
from gk_backend.ir import dtypes
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node, Operand
from gk_backend.passes.scatter_form import Scatter
from gk_backend.passes.scatter_strategy import needs_segments
from gk_backend.passes.segments import row_of_each_edge
from gk_backend.symbolic import sizes

#: Sorting an edge costs about as much as passing over this many elements of the table.
ELEMENTS_PER_SORTED_EDGE = 64
#: The further launches and calls cost about as much as passing over this many.
SMALLEST_TABLE = 1 << 15
_REASON = "the updates of one row of a large input must be found and combined"


def compact_updates(graph: LiteGraph, context: Context) -> LiteGraph:
    updates: dict[Node, tuple[Node, Node]] = {}
    for parameter, value in graph.writes:
        chain = {}
        while (scatter := _uncast(value)).op == "scatter":
            chain[value] = scatter, _uncast(scatter.inputs[0]) if scatter is not value else scatter.inputs[0]
            value = chain[value][1]
        if value is parameter and all(new.dtype == parameter.dtype for new in chain):
            updates |= {new: pair for new, pair in chain.items() if _pays(graph, new, pair[0], context)}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in updates:
            return None
        scatter, table = updates[node]
        context.decide("compact_updates", scatter.name, "touches only its own rows", "they are few")
        b.origin = scatter.origin
        return _on_own_rows(b, Scatter.of([b.rebuilt[x] for x in scatter.inputs], scatter.attrs), b.rebuilt[table])

    return Composer().rebuild(graph, rule) if updates else graph


def _uncast(node: Node) -> Node:
    return node.inputs[0] if node.op == "cast" else node


def _pays(graph: LiteGraph, new: Node, node: Node, context: Context) -> bool:
    scatter = Scatter.of(node.inputs, node.attrs)
    by_segments = context.machine(node.device).is_gpu and needs_segments(scatter, context.deterministic)
    if node.attrs["combiner"] == "replace" or (new is node and not by_segments):
        return False
    touched = graph.hint(scatter.edges) * (4 * graph.hint(scatter.width) + ELEMENTS_PER_SORTED_EDGE)
    return SMALLEST_TABLE + touched < graph.hint(node.numel)


def _on_own_rows(b: Composer, scatter: Scatter, table: Node) -> Node:
    combiner, axes, policy, label = (scatter.attrs[key] for key in ("combiner", "axes", "policy", "label"))
    shape, dtype = scatter.values.shape, scatter.values.dtype
    rows = b.store(b.reshape(b.broadcast_to(row_of_each_edge(b, scatter), scatter.edge_shape), [scatter.edges]))
    slot = b.library_call("aten.searchsorted.Tensor", [_sorted(b, rows), rows], rows.shape, torch.int64, _REASON)
    by_slot = [b.reshape(slot, scatter.edge_shape)], (None, *scatter.carried.values())
    width = [shape[axis] for axis in scatter.carried.values()]
    empty = b.constant(dtypes.identity(combiner, dtype), dtype, (scatter.edges, *width))
    totals = b.take(
        b.scatter(combiner, empty, scatter.values, *by_slot, "reject", label), *by_slot, shape, "reject", label
    )
    live = [b.select(unbroadcast(scatter.mask), index, 0) for index in scatter.indices]
    old = b.cast(b.take(table, live, axes, shape, policy, label), dtype)
    new = b.store(b.cast(b.combine(combiner, old, totals), table.dtype), private=True)
    # Updates that meet now write the same value.
    return b.scatter("replace", table, new, scatter.indices, axes, policy, label, scatter.mask, unique=True)


def _sorted(b: Composer, row: Node) -> Node:
    call = {"target": "aten.sort.default", "args": (Operand(0),), "kwargs": {}, "reason": _REASON}
    both = b.node("extern", [row], "sort", shape=(), dtype=None, strides=None, **call)
    layout = {"shape": row.shape, "dtype": row.dtype, "strides": sizes.dense_strides(row.shape)}
    return b.node("tuple_get_item", [both], "sorted", index=0, **layout)
