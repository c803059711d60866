"""Combine a few updates of a large input among themselves, so that its other rows are never touched.

    table <- narrow(scatter(widen(table), values, i))   ->   slot = searchsorted(sort(i), i)
                                                             totals = scatter(zeros, values, slot)[slot]
                                                             table[i] <- narrow(widen(table[i]) + totals)

A narrow type accumulates in a wide one, and a GPU's segments write every row. Either would cost the whole table.
"""

from __future__ import annotations

import torch

from gk_backend.base.causes import Library, Motive, Reason
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import Operand, Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import NO_TENSOR, Declaration
from gk_backend.passes.scatter_form import ScatterForm
from gk_backend.passes.scatter_strategy import needs_segments
from gk_backend.passes.segments import row_of_each_edge

#: Sorting an edge costs about as much as passing over this many elements of the table.
ELEMENTS_PER_SORTED_EDGE = 64
#: The further launches and calls cost about as much as passing over this many.
SMALLEST_TABLE = 1 << 15
_REASON = Reason(Library.FEW_UPDATES)


def compact_updates(graph: LiteGraph, context: Context) -> LiteGraph:
    updates: dict[Node, tuple[Node, Node]] = {}
    for parameter, value in graph.writes:
        chain = {}
        while isinstance((scatter := value.beneath(ops.Cast)).op, ops.Scatter):
            chain[value] = scatter, scatter.inputs[0].beneath(ops.Cast) if scatter is not value else scatter.inputs[0]
            value = chain[value][1]
        if value is parameter and all(new.dtype == parameter.dtype for new in chain):
            updates |= {new: pair for new, pair in chain.items() if _pays(graph, new, pair[0], context)}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in updates:
            return None
        scatter, table = updates[node]
        context.record(Decision(Rule.COMPACT_UPDATES, (scatter.name,), Verdict.COMPACT, Motive.FEW_OF_MANY))
        b.origin = scatter.origin
        return _on_own_rows(b, ScatterForm.of(scatter, [b.rebuilt[x] for x in scatter.inputs]), b.rebuilt[table])

    return Composer().rebuild(graph, rule) if updates else graph


def _pays(graph: LiteGraph, new: Node, node: Node, context: Context) -> bool:
    scatter = ScatterForm.of(node)
    by_segments = context.machine(node.device).is_gpu and needs_segments(scatter, context.deterministic)
    if scatter.op.combiner is Combiner.REPLACE or (new is node and not by_segments):
        return False
    touched = graph.hint(scatter.edges) * (4 * graph.hint(scatter.width) + ELEMENTS_PER_SORTED_EDGE)
    return SMALLEST_TABLE + touched < graph.hint(node.numel)


def _on_own_rows(b: Composer, scatter: ScatterForm, table: Node) -> Node:
    combiner, axes, policy, label = scatter.op.combiner, scatter.op.axes, scatter.op.policy, scatter.op.label
    shape, dtype = scatter.values.shape, scatter.values.dtype
    rows = b.store(b.reshape(b.broadcast_to(row_of_each_edge(b, scatter), scatter.edge_shape), [scatter.edges]))
    slot = b.library_call("aten.searchsorted.Tensor", [_sorted(b, rows), rows], rows.shape, torch.int64, _REASON)
    by_slot = [b.reshape(slot, scatter.edge_shape)], (None, *scatter.carried.values())
    width = [shape[axis] for axis in scatter.carried.values()]
    empty = b.constant(combiner.identity(dtype), dtype, (scatter.edges, *width))
    totals = b.take(
        b.scatter(combiner, empty, scatter.values, *by_slot, Policy.REJECT, label),
        *by_slot,
        shape,
        Policy.REJECT,
        label,
    )
    live = [b.select(unbroadcast(scatter.mask), index, 0) for index in scatter.indices]
    old = b.cast(b.take(table, live, axes, shape, policy, label), dtype)
    new = b.store(b.cast(b.combine(combiner, old, totals), table.dtype), private=True)
    # Updates that meet now write the same value.
    return b.scatter(Combiner.REPLACE, table, new, scatter.indices, axes, policy, label, scatter.mask, unique=True)


def _sorted(b: Composer, row: Node) -> Node:
    both = b.node(ops.Extern(NO_TENSOR, target="aten.sort.default", args=(Operand(0),), reason=_REASON), [row], "sort")
    return b.node(ops.TupleGetItem(Declaration.dense(row.shape, row.dtype), 0), [both], "sorted")
