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
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.kernel.tiles import channels_last
from gk_backend.symbolic import sizes

#: Bytes that a core moves to or from its cache in the time of one addition.
CACHED_BYTES_PER_OPERATION = 2


def restaged(graph: LiteGraph, group: Group, cut: ops.Cut, context: Context) -> tuple[Stage, ...]:
    """Its present stages, if the new ones would not all keep to their tile."""
    body, device = _subgraph(graph, group), group.nodes[0].device
    machine = context.machine(device)
    cached = replace(machine, launch_seconds=0, bytes_per_second=CACHED_BYTES_PER_OPERATION * machine.ops_per_second)
    along_rows = {node for node in body.ops if sizes.exact_div(first_extent(node), cut.rows)}
    given = [*group.nodes, *(() if machine.is_gpu else _to_turn(body, along_rows))]
    roots = {*group.nodes, *choose_roots(body, context.on({device: cached}), given, along_rows)}
    leaves, stages = roots.union(body.inputs), []
    for root in (node for node in body.ops if node in roots):
        space = None if isinstance(root.op, ops.Contract) else space_of(root, leaves, keeps_seams=True)[0]
        found = row_wise(Stage((root,), space), cut)
        # Only the kernel's own results may leave their tile, and no stage may read those.
        if found is None or not roots.isdisjoint(found.beyond - {root}.intersection(group.nodes)):
            return group.stages
        stages.append(found.stage)
    return tuple(stages)


def _subgraph(graph: LiteGraph, group: Group) -> LiteGraph:
    """Made of the graph's own nodes."""
    operands = group.operands()
    inside, pending = set(group.nodes), list(group.nodes)
    for node in pending:
        fresh = set(node.inputs).difference(inside, operands)
        inside |= fresh
        pending += fresh
    computed = [node for node in graph.ops if node in inside]
    return LiteGraph(graph.name, operands, computed, group.nodes, hints=graph.hints)


def _to_turn(body: LiteGraph, along_rows: set[Node]) -> list[Node]:
    """Where flat rows become channels of a few components each, or the reverse. In between, channels come last."""
    found = []
    for node in body.ops:
        if node in along_rows and isinstance(node.op, ops.Reshape) and node.inputs[0] in along_rows:
            turned = [each for each in (node, node.inputs[0]) if channels_last(each.shape)]
            found += turned if len(turned) == 1 else []
    return found
