"""Step 4: join the groups around a matrix product into one kernel, which takes them in turn on each tile of rows.

    gather -> product -> activation -> product -> scatter

Each group becomes a stage, and what only later stages read is never stored whole. The pairs that pass on the most
bytes are joined first, so that a value which several layers read goes to the first of them, and not they to it.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from itertools import count

from gk_backend.base.causes import Cause, Drawback, Hazard, Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.fusion.groups import Group, Stage, absorb, between
from gk_backend.fusion.legality import Legality
from gk_backend.fusion.profit import NEAR
from gk_backend.fusion.registers import Registers
from gk_backend.fusion.rows import row_wise
from gk_backend.fusion.stages import restaged
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node

MOST_STAGES = 48


@dataclass(frozen=True)
class _Tiled:
    """A group as it would run in tiles."""

    stages: tuple[Stage, ...]
    beyond: frozenset[Node]


def tile_groups(graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
    """Afterwards every product is in a group that has stages."""
    if products := [node for node in groups if isinstance(node.op, ops.Contract)]:
        _Tiling(graph, groups, context).run(products)


class _Tiling:
    def __init__(self, graph: LiteGraph, groups: dict[Node, Group], context: Context) -> None:
        self.graph, self.groups, self.context = graph, groups, context
        self.legality, self.registers = Legality(graph, set()), Registers()
        self.readers: dict[Node, list[Node]] = {}
        for group in dict.fromkeys(groups.values()):
            for operand in group.operands():
                self.readers.setdefault(operand, []).append(group.nodes[0])
        self.cuts: dict[Group, ops.Cut] = {}  # of the groups that have stages
        self.forms: dict[tuple[Group, ops.Cut], _Tiled | None] = {}
        self.queue: list[tuple[int, int, Node, Node]] = []
        self.tickets = count()
        self.refusals: dict[tuple[Group, Group], Cause] = {}

    def run(self, products: list[Node]) -> None:
        for node in products:
            group, cut = self.groups[node], node.op_as(ops.Contract).cut
            form = self._form(group, cut)
            assert form
            group.stages, self.cuts[group] = form.stages, cut
            if self.context.options.runs("merge"):
                self._offer(group, form)
        while self.queue:
            *_, ours, theirs = heapq.heappop(self.queue)
            first, second = sorted((self.groups[ours], self.groups[theirs]), key=lambda group: group.place)
            if first is not second and (cause := self._join(first, second, self.cuts[self.groups[ours]])):
                self.refusals[first, second] = cause
        for group, cut in self.cuts.items():
            if group.nodes:
                stages = restaged(self.graph, group, cut, self.context)
                group.stages = group.stages if self._obstacle(stages, cut) is Hazard.NOT_IN_REGISTERS else stages
        for (first, second), cause in self.refusals.items():
            if first.nodes and second.nodes:
                self.context.record(Decision(Rule.TILE, (first.name, second.name), Verdict.APART, cause))

    def _form(self, group: Group, cut: ops.Cut) -> _Tiled | None:
        if (group, cut) not in self.forms:
            found = None if group in self.cuts else row_wise(Stage(tuple(group.nodes), group.space), cut)
            self.forms[group, cut] = found and _Tiled((found.stage,), found.beyond)
        return self.forms[group, cut]

    def _offer(self, group: Group, form: _Tiled) -> None:
        """Queue the groups that write or read the rows which this one does. Sharing an operand saves half as much."""
        for node in (node for node in (*group.operands(), *group.nodes) if node not in form.beyond):
            nbytes = self.graph.hint(node.numel) * node.dtype.itemsize
            writers = [node] if node in self.groups and _computes(self.groups[node]) else []
            for other in (*writers, *self.readers.get(node, ())):
                if self.groups[other] is not group and _computes(self.groups[other]):
                    saved = nbytes * (2 if other is node or node in group.nodes else 1)
                    heapq.heappush(self.queue, (-saved, next(self.tickets), group.nodes[0], other))

    def _join(self, first: Group, second: Group, cut: ops.Cut) -> Cause | None:
        """Or why not."""
        earlier, later = self._form(first, cut), self._form(second, cut)
        passed = set(first.nodes).intersection(second.operands())
        if earlier is None or later is None or not passed.isdisjoint(earlier.beyond | later.beyond):
            return Hazard.OTHER_ROWS
        if hazard := self.legality.hazard_in_any_form(first, second):
            return hazard
        if len(earlier.stages) + len(later.stages) > MOST_STAGES:
            return Drawback.TOO_LARGE
        if cause := self._obstacle(earlier.stages + later.stages, cut):
            return cause
        if not passed and second.place[0] - first.place[0] > NEAR:
            return Drawback.FAR_APART
        if (moved := between(first, second)) is None:
            return Hazard.STEPS_BETWEEN
        self.context.record(Decision(Rule.TILE, (first.name, second.name), Verdict.FUSED, Motive.STAYS_IN_CACHE))
        self.groups.update(dict.fromkeys(first.nodes, second))
        absorb(first, second, None, moved)
        self.forms = {key: form for key, form in self.forms.items() if key[0] is not second}
        joined = self.forms[second, cut] = _Tiled(earlier.stages + later.stages, earlier.beyond | later.beyond)
        second.stages, self.cuts[second] = joined.stages, cut
        self._offer(second, joined)
        return None

    def _obstacle(self, stages: tuple[Stage, ...], cut: ops.Cut) -> Cause | None:
        is_gpu = self.context.machine(stages[0].nodes[0].device).is_gpu
        return self.registers.obstacle(stages, cut) if is_gpu else None


def _computes(group: Group) -> bool:
    return group.space is not None or bool(group.stages) or isinstance(group.nodes[0].op, ops.Contract)
