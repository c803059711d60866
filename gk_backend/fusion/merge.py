"""Step 3: merge groups, of the pairs that are legal and profitable the most profitable first."""

from __future__ import annotations

import heapq
from itertools import count, pairwise
from typing import NamedTuple

from gk_backend.base.causes import Cause, Hazard, Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Estimates, Rule, Verdict
from gk_backend.fusion.groups import Group, absorb, between
from gk_backend.fusion.legality import Illegal, Legality
from gk_backend.fusion.profit import Profit
from gk_backend.fusion.space import Space
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import buffer_of


class _Offer(NamedTuple):
    """Sorts by its gain, and then by age."""

    loss: float
    ticket: int
    first: Group
    second: Group
    members: int  # if either group has grown since, the offer is stale
    space: Space
    estimates: Estimates


def merge_groups(graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
    _Merging(graph, groups, context).run()


class _Merging:
    def __init__(self, graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
        self.groups, self.context = groups, context
        readers: dict[Node, list[Node]] = {}
        for node, group in groups.items():
            for operand in group.operands():
                readers.setdefault(operand, []).append(node)
        buffers = {buffer_of(node) for node in groups if isinstance(node.op, ops.Scatter)}
        self.legality, self.profit = Legality(graph, buffers), Profit(graph, buffers, readers, context)
        self.neighbours = _neighbours(groups, readers)
        self.queue: list[_Offer] = []
        self.tickets = count()
        self.refusals: dict[tuple[Group, Group], Decision] = {}

    def run(self) -> None:
        for group in dict.fromkeys(self.groups.values()):
            self._offer(group, only_earlier=True)
        while self.queue:
            offer = heapq.heappop(self.queue)
            first, second = sorted((offer.first, offer.second), key=lambda group: group.place)
            if not (first.nodes and second.nodes) or len(first.nodes) + len(second.nodes) != offer.members:
                continue
            moved = between(first, second)
            if moved is None:
                self._refuse(first, second, Hazard.STEPS_BETWEEN, estimates=offer.estimates)
                continue
            names = first.name, second.name
            self.context.record(Decision(Rule.MERGE, names, Verdict.FUSED, Motive.FASTER, estimates=offer.estimates))
            self.groups.update(dict.fromkeys(first.nodes, second))
            absorb(first, second, offer.space, moved)
            self._offer(second)
        for (first, second), refusal in self.refusals.items():
            if first.nodes and second.nodes:
                self.context.record(refusal)

    def _offer(self, group: Group, only_earlier: bool = False) -> None:
        for other in dict.fromkeys(self.groups[near] for node in group.nodes for near in self.neighbours[node]):
            if other is not group and not (only_earlier and other.place > group.place):
                self._judge(*sorted((group, other), key=lambda group: group.place))

    def _judge(self, first: Group, second: Group) -> None:
        if illegal := self.legality.hazard(first, second):
            return self._refuse(first, second, *illegal)
        if drawback := self.profit.drawback(first, second):
            return self._refuse(first, second, drawback)
        space = self.legality.joined(first, second)
        if isinstance(space, Illegal):
            return self._refuse(first, second, *space)
        estimates, drawback = self.profit.weigh(first, second, space)
        if drawback:
            return self._refuse(first, second, drawback, estimates=estimates)
        loss, members = estimates[Verdict.FUSED] - estimates[Verdict.APART], len(first.nodes) + len(second.nodes)
        heapq.heappush(self.queue, _Offer(loss, next(self.tickets), first, second, members, space, estimates))

    def _refuse(
        self,
        first: Group,
        second: Group,
        cause: Cause,
        obstacle: Node | None = None,
        estimates: Estimates | None = None,
    ) -> None:
        """Only the last refusal of a pair is logged, and only if both groups are left in the end."""
        names, blamed = (first.name, second.name), obstacle.name if obstacle else ""
        self.refusals[first, second] = Decision(
            Rule.MERGE, names, Verdict.APART, cause, obstacle=blamed, estimates=estimates or {}
        )


def _neighbours(groups: dict[Node, Group], readers: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    """For each root, those worth trying with it: its producers and consumers, and near readers of its operands."""
    found: dict[Node, list[Node]] = {node: [] for node in groups}
    for operand, own in readers.items():
        kernels = [node for node in own if groups[node].space]
        pairs = [*pairwise(kernels), *zip(kernels, kernels[2:], strict=False)]
        pairs += [(operand, reader) for reader in kernels if operand in groups and groups[operand].space]
        for a, b in pairs:
            found[a].append(b)
            found[b].append(a)
    return found
