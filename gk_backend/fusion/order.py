"""Order the groups: as the program had them, except where another order keeps the peak of memory lower."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from gk_backend.fusion.groups import Group
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import buffer_of, writers_of


def storage_of(node: Node) -> Node:
    while isinstance(node.op, (ops.AsStrided, ops.Scatter)):
        node = node.inputs[0]
    return node


def ordered(graph: LiteGraph, groups: Sequence[Group]) -> list[Group]:
    groups = sorted(groups, key=lambda group: group.place)
    reads = {group: dict.fromkeys(map(storage_of, group.operands())) for group in groups}
    readers: dict[Node, dict[Group, None]] = defaultdict(dict)
    for group, storages in reads.items():
        for storage in storages:
            readers[storage][group] = None
    rank, late = _ranks(graph, groups, readers)
    kept = {storage_of(node) for node in graph.results}
    read_outside = {node for group in groups for node in group.operands()} | set(graph.results)

    def nbytes(node: Node) -> int:
        return 0 if node.dtype is None else graph.hint(node.numel) * node.dtype.itemsize

    def frees_memory(group: Group) -> bool:
        if group in late or not (group.space or group.stages):
            return False
        own = (s for s in reads[group] if s.is_lent or not isinstance(s.op, ops.Parameter))
        dying = [s for s in own if len(readers[s]) == 1 and s not in kept]
        made = [node for node in group.nodes if node in read_outside and not isinstance(node.op, ops.Scatter)]
        return sum(map(nbytes, dying)) > sum(map(nbytes, made))

    waiting = {group: len(group.before) for group in groups}
    number = {group: position for position, group in enumerate(groups)}
    queue = [(rank[group], number[group]) for group in groups if not group.before]
    heapq.heapify(queue)
    done: dict[Group, None] = {}
    while queue:
        group = groups[heapq.heappop(queue)[1]]
        if group in done:
            continue
        done[group] = None
        affected = list(group.after)
        for later in group.after:
            waiting[later] -= 1
        for storage in reads[group]:
            del readers[storage][group]
            affected += readers[storage] if len(readers[storage]) == 1 else ()
        for other in affected:
            if not waiting[other]:
                heapq.heappush(queue, (-1 if frees_memory(other) else rank[other], number[other]))
    return list(done)


def _ranks(
    graph: LiteGraph, groups: Sequence[Group], readers: dict[Node, dict[Group, None]]
) -> tuple[dict[Group, float], set[Group]]:
    """When each group would best run, and the groups that gain from running late."""
    rank: dict[Group, float] = {group: position for position, group in enumerate(groups)}
    group_of = {node: group for group in groups for node in group.nodes}
    late = set()
    for parameter, value in graph.writes:
        # Once the old value has no other reader, the new one can take its place.
        for writer in filter(None, map(group_of.get, writers_of(value))):
            rank[writer] = max(
                [rank[writer], *(rank[other] + 0.5 for other in readers[parameter] if other is not writer)]
            )
            late.add(writer)
    for node, group in group_of.items():
        if node.is_final:
            rank[group] += len(groups)
        elif isinstance(node.op, ops.Scatter) and group_of[buffer_of(node)].nodes == [buffer_of(node)]:
            # A fill or copy waits for its scatter, by which time what it copies may be dead.
            filler = group_of[buffer_of(node)]
            rank[filler] = max(rank[filler], rank[group] - 0.25)
    return rank, late
