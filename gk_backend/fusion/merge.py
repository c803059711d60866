"""Step 2: merge groups, the most profitable pair first."""

from __future__ import annotations

import heapq
from itertools import count, pairwise, permutations
from typing import NamedTuple

from gk_backend.base.context import Context
from gk_backend.fusion import cost
from gk_backend.fusion.groups import Group, absorb, between, buffer_of, guarded_updates
from gk_backend.fusion.space import Space, join
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import kind
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Index, reshaped

MOST_VALUES, MOST_OPERANDS = 320, 32
#: The most results of one reduction that a program holds at once.
MOST_HELD = 4096
#: Kernels that only share an input merge if at most this many ops lie between them: moving one keeps buffers alive.
NEAR = 96
#: ... and if that saves at least this share of the smaller one's time.
LEAST_SHARED = 0.1


class _Merger(NamedTuple):
    gain: float
    space: Space


def merge_groups(graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
    _Merging(graph, groups, context).run()


class _Merging:
    def __init__(self, graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
        self.graph, self.groups, self.context = graph, groups, context
        self.results = set(graph.results)
        self.written = {value for _, value in graph.writes}
        self.updates = guarded_updates(graph)
        self.buffers = {buffer_of(node) for node in groups if node.op == "scatter"}
        self.readers: dict[Node, list[Node]] = {}
        for node, group in groups.items():
            for operand in group.operands():
                self.readers.setdefault(operand, []).append(node)
        self.neighbours: dict[Node, list[Node]] = {node: [] for node in groups}
        for operand, readers in self.readers.items():
            kernels = [node for node in readers if groups[node].space]
            pairs = [*pairwise(kernels), *zip(kernels, kernels[2:], strict=False)]
            pairs += [(operand, reader) for reader in kernels if operand in groups and groups[operand].space]
            for a, b in pairs:
                self.neighbours[a].append(b)
                self.neighbours[b].append(a)
        self.queue: list[tuple[float, int, Group, Group, int, Space]] = []
        self.tickets = count()
        self.refusals: dict[tuple[Group, Group], str] = {}

    def run(self) -> None:
        for group in self.groups.values():
            self._offer(group, only_earlier=True)
        while self.queue:
            *_, first, second, members, space = heapq.heappop(self.queue)
            if not (first.nodes and second.nodes) or len(first.nodes) + len(second.nodes) != members:
                continue
            first, second = sorted((first, second), key=lambda group: group.place)
            moved = between(first, second)
            if moved is None:
                self.refusals[first, second] = "another step must run between them"
                continue
            self.context.decide("merge", f"{first.name} and {second.name}", "fused", "one kernel is estimated faster")
            self.groups.update(dict.fromkeys(first.nodes, second))
            absorb(first, second, space, moved)
            self._offer(second)
        for (first, second), reason in self.refusals.items():
            if first.nodes and second.nodes:
                self.context.decide("merge", f"{first.name} and {second.name}", "kept apart", reason)

    def _offer(self, group: Group, only_earlier: bool = False) -> None:
        for other in dict.fromkeys(self.groups[near] for node in group.nodes for near in self.neighbours[node]):
            if other is group or (only_earlier and other.place > group.place):
                continue
            first, second = sorted((group, other), key=lambda group: group.place)
            verdict = self._judge(first, second)
            if isinstance(verdict, str):
                self.refusals[first, second] = verdict
            else:
                members = len(first.nodes) + len(second.nodes)
                heapq.heappush(self.queue, (-verdict.gain, next(self.tickets), first, second, members, verdict.space))

    def _judge(self, first: Group, second: Group) -> _Merger | str:
        a, b = first.space, second.space
        assert a and b
        if first.nodes[0].device != second.nodes[0].device:
            return "they run on different devices"
        if any(node.op == "scan" for node in first.nodes + second.nodes):
            return "a running sum takes a kernel of its own"
        if first.values + second.values > MOST_VALUES or len({*first.operands(), *second.operands()}) > MOST_OPERANDS:
            return "one kernel would be too large"
        if any(one.may_fail and self.updates.intersection(other.nodes) for one, other in permutations((first, second))):
            return "a bad index in one would leave an input half written by the other"
        crossing = [node for node in second.operands() if node in a.positions]
        for node in crossing:
            if node.op == "scatter":
                return f"{node.name} is complete only when all its updates are"
            if node in self.buffers:
                return f"{node.name} must be complete before the scatter into it starts"
            if node in self.written and any(
                self.graph.hint(n.numel) > self.graph.hint(node.numel) for n in second.nodes
            ):
                return f"{node.name} could then not be written in place, since its old value would be broadcast"
        if any(self._is_plain_copy(node) for node in first.nodes + second.nodes):
            return "one is a copy that may not be needed"
        for ours, theirs in ((first, second), (second, first)):
            bases = {buffer_of(node).inputs[0] for node in ours.nodes if node.op == "scatter"}
            if not bases.isdisjoint(theirs.operands()):
                return "the scatter could then not write into its base, which the other reads"
        edges = [(a.positions[node], position) for node, position, _ in b.reads if node in a.positions]
        if any(position is None for _, position in edges):
            return f"{crossing[0].name} is read through an index"
        if not crossing and second.place[0] - first.place[0] > NEAR:
            return "they only share an input, and are far apart"
        options = [edges] if crossing else [[edge] for edge in self._shared_reads(a, b)[:2]]
        space = next(filter(None, (join(a, b, option) for option in options)), None)  # type: ignore[arg-type]
        if space is None:
            return "they do not walk the same elements in the same way"
        for node, position in space.positions.items():
            held = sizes.product(
                axis.extent for axis in position.axes if axis not in (*space.owner, *(space.strip or ())[:1])
            )
            if node.op == "segment" and not _owns_rows(space, node):
                return f"the segments of {node.name} would not be shared out"
            if kind(node) == "reduce" and self.graph.hint(held) > MOST_HELD:
                return f"one program would have to hold too much of {node.name}"
        apart = self._seconds(a, first.operations), self._seconds(b, second.operations)
        gain = sum(apart) - self._seconds(space, first.operations + second.operations)
        same_edges = all(any(node.op in ("segment", "scatter") for node in group.nodes) for group in (first, second))
        if not crossing and not same_edges and 0 < gain < LEAST_SHARED * min(apart):
            return "they share too little to be worth holding both results at once"
        return _Merger(gain, space) if gain > 0 else "one kernel would use the machine less well"

    def _is_plain_copy(self, node: Node) -> bool:
        return node in self.buffers and node.inputs[0].strides is not None

    def _shared_reads(self, a: Space, b: Space) -> list[tuple[Index, Index]]:
        """Pairs of positions in the inputs of both, those along the most axes of the largest inputs first."""
        pairs = [
            (self.graph.hint(count), ours, theirs)
            for node, ours, count in a.reads
            for other, theirs, _ in b.reads
            if node is other and ours and theirs and ours.constant == theirs.constant
        ]
        return [(ours, theirs) for _, ours, theirs in sorted(pairs, key=lambda pair: -pair[0])]

    def _seconds(self, space: Space, operations: float) -> float:
        stored = [
            node
            for node in space.positions
            if node in self.results or any(reader not in space.positions for reader in self.readers.get(node, ()))
        ]
        machine = self.context.machine(next(iter(space.positions)).device)
        return cost.seconds(self.graph, machine, space, stored, operations)


def _owns_rows(space: Space, node: Node) -> bool:
    row = reshaped([space.positions[node]], [node.numel], node.shape)[0]
    return row.axes <= set(space.owner)
