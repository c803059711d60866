"""Whether two groups may be one kernel. No estimate and no hint of a size can make a merge legal."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

from gk_backend.base.causes import Hazard
from gk_backend.fusion.groups import Group, crossing
from gk_backend.fusion.space import Space, join
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import guarded_updates
from gk_backend.symbolic.index import Index, reshaped


class Illegal(NamedTuple):
    hazard: Hazard
    node: Node | None = None  # that stands in the way


class Legality:
    """The first group of a pair comes earlier. `groups.between` rules out cycles, at the moment of merging."""

    def __init__(self, graph: LiteGraph, buffers: set[Node]) -> None:
        """`buffers` are the stores that scatters update."""
        self.graph, self.buffers, self.updates = graph, buffers, guarded_updates(graph)

    def hazard(self, first: Group, second: Group) -> Illegal | None:
        """One that holds however their axes are matched."""
        assert first.space and second.space
        if hazard := self.hazard_in_any_form(first, second):
            return Illegal(hazard)
        for node in crossing(first, second):
            if isinstance(node.op, ops.Scatter):
                return Illegal(Hazard.UNFINISHED_SCATTER, node)
            if node in self.buffers:
                return Illegal(Hazard.UNFILLED_BUFFER, node)
        for node, position, _ in second.space.reads:
            if position is None and node in first.space.positions:
                return Illegal(Hazard.READ_THROUGH_INDEX, node)
        return None

    def hazard_in_any_form(self, first: Group, second: Group) -> Hazard | None:
        """One that keeps them from being stages of one kernel too."""
        if first.nodes[0].device != second.nodes[0].device:
            return Hazard.DEVICES
        if any(isinstance(node.op, (ops.Scan, ops.Spread)) for node in first.nodes + second.nodes):
            return Hazard.SCAN
        if any(one.may_fail and self.updates.intersection(other.nodes) for one, other in permutations((first, second))):
            return Hazard.HALF_WRITTEN
        return None

    def joined(self, first: Group, second: Group) -> Space | Illegal:
        """The space of one kernel for two groups that have no `hazard`."""
        a, b = first.space, second.space
        assert a and b
        edges = [(a.positions[node], at) for node, at, _ in b.reads if node in a.positions and at is not None]
        options = [edges] if edges else [[edge] for edge in self._shared_reads(a, b)[:2]]
        space = next(filter(None, (join(a, b, option) for option in options)), None)
        if space is None:
            return Illegal(Hazard.DIFFERENT_WALKS if edges else Hazard.DIFFERENT_ORDERS)
        for node in space.positions:
            if isinstance(node.op, ops.Segment) and not _owns_rows(space, node):
                return Illegal(Hazard.UNSHARED_SEGMENTS, node)
        return space

    def _shared_reads(self, a: Space, b: Space) -> list[tuple[Index, Index]]:
        """Pairs of positions in the inputs of both, those along the most axes of the largest inputs first."""
        pairs = [
            (self.graph.hint(count), ours, theirs)
            for node, ours, count in a.reads
            for other, theirs, _ in b.reads
            if node is other and ours and theirs and ours.constant == theirs.constant
        ]
        return [(ours, theirs) for _, ours, theirs in sorted(pairs, key=lambda pair: -pair[0])]


def _owns_rows(space: Space, node: Node) -> bool:
    row = reshaped([space.positions[node]], [node.numel], node.shape)[0]
    return row.axes <= set(space.owner)
