"""Give each scatter a strategy, and a filled buffer to add into, so that its producers can fuse into it.

    y = scatter(zeros, messages, index)   ->   buffer = store(zeros)
                                               y = scatter(buffer, messages, index, strategy=atomic)

Where threads or programs own rows instead, the scatter becomes a reduction that its consumers can join too:

                                          ->   offsets, order = plan(index)
                                               y = segment(messages, offsets, order)
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Estimates, Rule
from gk_backend.base.strategy import Strategy
from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.cuts import cuts_of
from gk_backend.ir.extents import upper_bounds
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.passes.index_facts import is_sorted, only_rearranges, sources
from gk_backend.passes.scatter_form import ScatterForm, onto
from gk_backend.passes.scatter_strategy import (
    Choice,
    choose,
    for_the_gain,
    in_tiles,
    may_repay_a_sort,
    on_trial,
    plan_or_atomics,
)
from gk_backend.passes.segments import Grouping, Segments, piece_length, planned, segmented
from gk_backend.symbolic import sizes


def segment_atomic_add(graph: LiteGraph, context: Context) -> LiteGraph:
    scatters = {node: ScatterForm.of(node) for node in graph.ordered_nodes() if isinstance(node.op, ops.Scatter)}
    return Composer().rebuild(graph, _Rewrite(graph, scatters, context)) if scatters else graph


def index_inputs(graph: LiteGraph, context: Context) -> list[int]:
    """The inputs that a GPU would treat otherwise if they were declared constant."""
    nodes = (node for node in graph.ordered_nodes() if isinstance(node.op, ops.Scatter))
    scatters = (ScatterForm.of(node) for node in nodes if context.machine(node.device).is_gpu)
    combining = (scatter for scatter in scatters if scatter.op.combiner is not Combiner.REPLACE)
    return sorted({position for scatter in combining for position in _index_inputs(graph, scatter)})


def _index_inputs(graph: LiteGraph, scatter: ScatterForm) -> list[int]:
    return sources(graph, [*scatter.indices, scatter.mask], [scatter.rows, scatter.edge_shape])


class _Group(NamedTuple):
    policy: Policy
    label: str
    grouping: Grouping
    splits: bool


class _Rewrite:
    def __init__(self, graph: LiteGraph, scatters: dict[Node, ScatterForm], context: Context) -> None:
        self.scatters, self.users, self.context = scatters, graph.users(), context
        self.results, self.bounds = set(graph.results), upper_bounds(graph)
        self.written = {value: parameter for parameter, value in graph.writes}
        self.cuts = cuts_of(graph)
        self.choices = {
            node: on_trial(context.strategy, scatter, graph.hint, context.machine(node.device))
            or in_tiles(scatter, self.cuts.get(scatter.edges), graph.hint, context.machine(node.device))
            or choose(scatter, graph.hint, context.machine(node.device), context.deterministic)
            for node, scatter in scatters.items()
        }
        sharing: dict[Hashable, list[Node]] = {}
        for node, scatter in scatters.items():
            if scatter.op.combiner is not Combiner.REPLACE:
                sharing.setdefault(scatter.plan_key, []).append(node)
        self.estimates: dict[Node, Estimates] = {}
        self.groups = {key: group for key, nodes in sharing.items() if (group := self._grouped(graph, nodes))}
        self.plans: dict[Hashable, Segments] = {}
        for node, scatter in scatters.items():
            strategy, motive, detail, _ = self.choices[node]
            label, estimates = scatter.op.label, self.estimates.get(node, {})
            context.record(Decision(Rule.STRATEGY, (node.name,), strategy, motive, detail, label, estimates=estimates))
        self.partials: dict[Node, tuple[Node, Node]] = {}  # the base and the private copies of a rewritten scatter

    def _grouped(self, graph: LiteGraph, nodes: list[Node]) -> _Group | None:
        """Whether the scatters that one plan could serve use it. Either all do, or none."""
        scatters, machine = [self.scatters[node] for node in nodes], self.context.machine(nodes[0].device)
        # One plan serves ops that wrap negative indices and ops that reject them, as the program fails anyway.
        strictest = min(scatters, key=lambda scatter: scatter.op.policy is not Policy.REJECT)
        grouping, splits = self._grouping(graph, strictest) if machine.is_gpu else (Grouping.SORT, False)
        strategies = {self.choices[node].strategy for node in nodes}
        choice = Choice(Strategy.SEGMENTED, Motive.SHARED_PLAN)
        if Strategy.SEGMENTED not in strategies:
            is_open = machine.is_gpu and self.context.strategy is None and Strategy.PARTIALS not in strategies
            can_gain = is_open and strictest.meeting_axes and not strictest.has_index_per_element
            if not can_gain or (grouping is Grouping.SORT and not may_repay_a_sort(scatters, graph.hint)):
                return None
            estimates = plan_or_atomics(scatters, grouping, splits, graph.hint, machine)
            self.estimates.update(dict.fromkeys(nodes, estimates))
            if estimates[Strategy.SEGMENTED] >= estimates[Strategy.ATOMIC]:
                return None
            choice = for_the_gain(grouping, len(nodes))
        self.choices.update({node: choice for node in nodes if self.choices[node].strategy is not Strategy.SEGMENTED})
        return _Group(strictest.op.policy, strictest.op.label, grouping, splits)

    def _grouping(self, graph: LiteGraph, scatter: ScatterForm) -> tuple[Grouping, bool]:
        """How a GPU would group an index, and whether it would split long segments."""
        declared, index = dict(self.context.declared), scatter.indices[0]
        is_short = isinstance(scatter.edges, int) and scatter.edges <= 2 * piece_length(scatter.edges)
        may_split = not is_short and self.context.strategy is not Strategy.UNSPLIT
        is_plain = scatter.index_is_row and index.numel == scatter.edges
        inputs = _index_inputs(graph, scatter)
        if inputs and declared.keys() >= set(inputs):
            is_even = is_plain and only_rearranges(index) and not any(declared[position] for position in inputs)
            return Grouping.KEEP, may_split and not is_even
        is_in_order = is_plain and is_sorted(index, scatter.op.policy is Policy.WRAP)
        return Grouping.SEARCH if is_in_order else Grouping.SORT, may_split

    def __call__(self, b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Scatter):
            return None
        scatter, choice = ScatterForm.of(node, inputs), self.choices[node]
        if 0 in scatter.values.shape:
            return None
        if choice.strategy is Strategy.SEGMENTED:
            key = self.scatters[node].plan_key
            group = self.groups[key]
            if key not in self.plans:
                is_bounded = sizes.symbols(scatter.edges) <= self.bounds.keys()
                self.plans[key] = planned(b, scatter, group.policy, group.label, group.grouping, is_bounded)
            return segmented(b, scatter, self.plans[key], group.splits)
        if choice.strategy is Strategy.PARTIALS:
            return self._through_partials(b, node, scatter, choice.copies)
        if choice.strategy is Strategy.ELECT:
            scatter, choice = _with_one_writer(b, scatter), choice._replace(strategy=Strategy.STORE)
        if self._last_of_chain(node) in self.written:
            scatter = _without_reading(b, scatter)
        buffer = scatter.base if self._continues(node) else b.store(scatter.base, self._layout(node), private=True)
        return _emit(b, replace(scatter, base=buffer), choice.strategy)

    def _continues(self, node: Node) -> bool:
        """Whether a scatter can share the pass, and so the buffer, of the scatter that is its base."""
        base, values = node.inputs[:2]
        if base not in self.scatters or self.users[base] != [node] or base in self.results or base in node.inputs[1:]:
            return False
        ours, theirs = self.scatters[node].op, self.scatters[base].op
        alike = (ours.axes, ours.combiner) == (theirs.axes, theirs.combiner) and base.inputs[1].shape == values.shape
        ways = {(self.choices[each].strategy, self.choices[each].copies) for each in (node, base)}
        return alike and len(ways) == 1 and ours.combiner is not Combiner.REPLACE

    def _last_of_chain(self, node: Node) -> Node:
        """The last of the scatters that each take the one before as their base."""
        while node not in self.written:
            later = [user for user in self.users[node] if isinstance(user.op, ops.Scatter) and user.inputs[0] is node]
            if len(later) != 1:
                break
            node = later[0]
        return node

    def _layout(self, node: Node) -> sizes.Shape | None:
        """The strides that the result must end up with, if any."""
        node = self._last_of_chain(node)
        if node in self.written:
            return self.written[node].strides
        return next((user.strides for user in self.users[node] if isinstance(user.op, ops.Store)), None)

    def _through_partials(self, b: Composer, node: Node, scatter: ScatterForm, copies: int) -> Node:
        combiner, base = scatter.op.combiner, scatter.base
        if self._continues(node):
            base, private = self.partials[node.inputs[0]]
        else:
            identity = b.constant(combiner.identity(base.dtype), base.dtype, (copies, *base.shape))
            private = b.store(identity, private=True)
        axis = max(scatter.meeting_axes, key=lambda axis: b.hint(scatter.values.shape[axis]))
        length = scatter.values.shape[axis]
        if self.context.machine(node.device).is_gpu:
            copy = b.bit_and(b.map(primitives.SHIFT_RIGHT, b.iota(length), 7), copies - 1)
            indices = (b.along(copy, axis, scatter.values.rank), *scatter.indices)
            op = replace(scatter.op, axes=(None, *scatter.op.axes))
            private = _emit(b, replace(scatter, base=private, indices=indices, op=op), Strategy.ATOMIC)
        else:
            cut = self.cuts.get(length)
            chunk = cut.strip if cut and cut.strips == copies else sizes.add(sizes.floor_div(length, copies), 1)
            op = replace(scatter.op, chunks=ops.Chunks(axis, chunk))
            private = _emit(b, replace(scatter, base=private, op=op), Strategy.SERIAL)
        self.partials[node] = base, private
        return onto(b, combiner, base, b.reduce(combiner, private, [0]))


def _emit(b: Composer, scatter: ScatterForm, strategy: Strategy) -> Node:
    operands = [scatter.base, scatter.values, scatter.mask, *scatter.indices]
    return b.node(replace(scatter.op, strategy=strategy), operands)


def _with_one_writer(b: Composer, scatter: ScatterForm) -> ScatterForm:
    """Mask out every update but the last one for its row."""
    shape, op = scatter.edge_shape, scatter.op
    live = b.broadcast_to(unbroadcast(scatter.mask), shape)
    turn = b.reshape(b.iota(scatter.edges), shape)
    rows = [1 if axis in scatter.carried else extent for axis, extent in enumerate(scatter.base.shape)]
    nobody = b.store(b.constant(-1, torch.int64, rows), private=True)
    last = _emit(
        b, ScatterForm(nobody, turn, live, scatter.indices, replace(op, combiner=Combiner.MAX)), Strategy.ATOMIC
    )
    indices = [b.select(live, index, 0) for index in scatter.indices]
    winner = b.take(last, indices, op.axes, shape, op.policy, op.label)
    return replace(scatter, mask=b.broadcast_to(b.bit_and(live, b.equal(winner, turn)), scatter.values.shape))


def _without_reading(b: Composer, scatter: ScatterForm) -> ScatterForm:
    """Store the updates first if they read the base, so that the base itself can be written."""
    pending, seen = [scatter.values], set()
    while pending and scatter.base not in seen:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.inputs if isinstance(node.op, ops.INLINED) else ()
    return replace(scatter, values=b.store(scatter.values, private=True)) if scatter.base in seen else scatter
