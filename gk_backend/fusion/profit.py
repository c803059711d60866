"""Whether two groups are worth merging. Nothing here bears on whether the result is right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gk_backend.base.causes import Drawback
from gk_backend.base.context import Context
from gk_backend.base.cost import Work
from gk_backend.base.decisions import Estimates, Verdict
from gk_backend.base.machine import Machine
from gk_backend.fusion.groups import Group, crossing
from gk_backend.fusion.rows import along_rows
from gk_backend.fusion.space import Space
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import buffer_of
from gk_backend.kernel.lowering import domain
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis

MOST_VALUES, MOST_OPERANDS = 320, 32
#: The most results of one reduction that a program holds at once.
MOST_HELD = 4096
#: Kernels that only share an input merge if at most this many ops lie between them: moving one keeps buffers alive.
NEAR = 96
#: ... and if that saves at least this share of the smaller one's time.
LEAST_SHARED = 0.1
#: Elements that one GPU program handles at a time.
PROGRAM_LANES = 2048
#: Slowdown when an owner's elements are not next to each other.
STRIDED = 1.5


class Profit:
    def __init__(
        self, graph: LiteGraph, buffers: set[Node], readers: Mapping[Node, Sequence[Node]], context: Context
    ) -> None:
        """`buffers` are the stores that scatters update."""
        self.graph, self.buffers, self.readers, self.context = graph, buffers, readers, context
        self.results = set(graph.results)
        self.written = {value for _, value in graph.writes}
        self.factors = {x: node.op.cut for node in graph.ops if isinstance(node.op, ops.Contract) for x in node.inputs}

    def drawback(self, first: Group, second: Group) -> Drawback | None:
        """One that shows without joining their spaces, which takes far longer."""
        if first.values + second.values > MOST_VALUES or len({*first.operands(), *second.operands()}) > MOST_OPERANDS:
            return Drawback.TOO_LARGE
        passed, hint = crossing(first, second), self.graph.hint
        for node in self.written.intersection(passed):
            if any(hint(other.numel) > hint(node.numel) for other in second.nodes):
                return Drawback.WRITE_NOT_IN_PLACE
        if any(node in self.buffers and node.inputs[0].strides is not None for node in first.nodes + second.nodes):
            return Drawback.NEEDLESS_COPY
        for ours, theirs in ((first, second), (second, first)):
            bases = {buffer_of(node).inputs[0] for node in ours.nodes if isinstance(node.op, ops.Scatter)}
            if not bases.isdisjoint(theirs.operands()):
                return Drawback.BASE_IS_READ
            if not passed and self.factors.keys() & ours.nodes and _walks_edges(theirs) and not self._cuts(theirs):
                return Drawback.FEEDS_A_PRODUCT
        return Drawback.FAR_APART if not passed and second.place[0] - first.place[0] > NEAR else None

    def _cuts(self, group: Group) -> set[ops.Cut]:
        """Of the products that it feeds or follows."""
        fed = {self.factors[node] for node in group.nodes if node in self.factors}
        return fed | {node.op.cut for node in group.operands() if isinstance(node.op, ops.Contract)}

    def weigh(self, first: Group, second: Group, joined: Space) -> tuple[Estimates, Drawback | None]:
        """Their time apart and as one kernel, and why they should stay apart, if they should."""
        assert first.space and second.space
        if self._holds_too_much(joined):
            return {}, Drawback.HOLDS_TOO_MUCH
        for group, space in (first, first.space), (second, second.space):
            if any(along_rows(space, cut) and not along_rows(joined, cut) for cut in self._cuts(group)):
                return {}, Drawback.LEAVES_TILES
        apart = self._seconds(first.space, first.operations), self._seconds(second.space, second.operations)
        fused = self._seconds(joined, first.operations + second.operations)
        estimates: Estimates = {Verdict.APART: sum(apart), Verdict.FUSED: fused}
        if fused >= sum(apart):
            return estimates, Drawback.SLOWER
        is_marginal = sum(apart) - fused < LEAST_SHARED * min(apart)
        if is_marginal and not crossing(first, second) and not (_walks_edges(first) and _walks_edges(second)):
            return estimates, Drawback.LITTLE_SHARED
        return estimates, None

    def _holds_too_much(self, space: Space) -> bool:
        owned = _owned(space)
        totals = (at for node, at in space.positions.items() if isinstance(node.op, ops.Reduction))
        held = (sizes.product(axis.extent for axis in at.axes if axis not in owned) for at in totals)
        return any(self.graph.hint(count) > MOST_HELD for count in held)

    def _seconds(self, space: Space, operations: float) -> float:
        machine = self.context.machine(next(iter(space.positions)).device)
        traffic = self._traffic(space) * (STRIDED if self._is_strided(space) else 1)
        return Work(1, traffic, operations, occupancy=self._occupancy(space, machine)).seconds(machine)

    def _traffic(self, space: Space) -> int:
        hint, touched = self.graph.hint, dict[Node, int]()
        for node, _, count in space.reads:
            if node not in space.positions:
                touched[node] = min(hint(node.numel), touched.get(node, 0) + hint(count))
        for node in space.positions:
            if node in self.results or any(reader not in space.positions for reader in self.readers.get(node, ())):
                touched[node] = hint(sizes.product(domain(node)))
        return sum(count * node.dtype.itemsize for node, count in touched.items())

    def _occupancy(self, space: Space, machine: Machine) -> float:
        owners = max(1, self.graph.hint(sizes.product(axis.extent for axis in space.owner)))
        if not machine.is_gpu:
            return owners / machine.workers
        shapes = (
            node.inputs[0].shape if isinstance(node.op, ops.Reduction) else domain(node) for node in space.positions
        )
        largest = max(self.graph.hint(sizes.product(shape)) for shape in shapes)
        return min(max(1, largest), owners * PROGRAM_LANES) / (machine.workers * PROGRAM_LANES)

    def _is_strided(self, space: Space) -> bool:
        """Whether an elementwise root has an inner axis outside an owner axis."""
        owned = _owned(space)
        for node, position in space.positions.items():
            steps = [(self.graph.hint(step), atom in owned) for atom, step in position.terms]
            inner, outer = [step for step, own in steps if not own], [step for step, own in steps if own]
            if not isinstance(node.op, (ops.Reduction, ops.Scatter)) and inner and outer and max(inner) > min(outer):
                return True
        return False


def _owned(space: Space) -> set[Axis]:
    return {*space.owner, *(space.strip[:1] if space.strip else ())}


def _walks_edges(group: Group) -> bool:
    return any(isinstance(node.op, (ops.Segment, ops.Scatter)) for node in group.nodes)
