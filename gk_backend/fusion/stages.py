"""Cut a kernel that works in tiles into stages anew, now that it is known what will pass through the cache.

There, storing a value costs a few additions. So whatever costs more is computed once, and each root gets a plain loop.
"""

from __future__ import annotations

from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.fusion.groups import Group, Stage
from gk_backend.fusion.inline import choose_roots
from gk_backend.fusion.rows import first_extent, row_wise
from gk_backend.fusion.space import space_of
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph
from gk_backend.symbolic import sizes

#: Bytes that a core moves to or from its cache in the time of one addition.
CACHED_BYTES_PER_OPERATION = 2


def restaged(graph: LiteGraph, group: Group, cut: ops.Cut, context: Context) -> tuple[Stage, ...]:
    """Its present stages, if the new ones would not all keep to their tile."""
    operands = group.operands()
    inside, pending = set(group.nodes), list(group.nodes)
    for node in pending:
        fresh = set(node.inputs).difference(inside, operands)
        inside |= fresh
        pending += fresh
    body = LiteGraph(
        graph.name, operands, [node for node in graph.ops if node in inside], group.nodes, hints=graph.hints
    )
    device = group.nodes[0].device
    machine = context.machine(device)
    cached = replace(machine, launch_seconds=0, bytes_per_second=CACHED_BYTES_PER_OPERATION * machine.ops_per_second)
    along_rows = {node for node in body.ops if sizes.exact_div(first_extent(node), cut.rows)}
    roots = {*group.nodes, *choose_roots(body, context.on({device: cached}), group.nodes, along_rows)}
    leaves, stages = roots.union(operands), []
    for root in (node for node in body.ops if node in roots):
        space = None if isinstance(root.op, ops.Contract) else space_of(root, leaves, keeps_seams=True)[0]
        found = row_wise(Stage((root,), space), cut)
        if (
            found is None
            or not roots.isdisjoint(found.beyond - {root})
            or (root in found.beyond and root not in group.nodes)
        ):
            return group.stages
        stages.append(found.stage)
    return tuple(stages)
