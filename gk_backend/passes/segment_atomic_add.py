"""Give each scatter a strategy, and a filled buffer to add into, so that its producers can fuse into it.

    y = scatter(zeros, messages, index)   ->   buffer = store(zeros)
                                               y = scatter(buffer, messages, index, strategy=atomic)

Where threads own rows instead, as on a CPU, the scatter becomes a reduction that its consumers can join too:

                                          ->   offsets, order = plan(index)
                                               y = segment(messages, offsets, order)
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from gk_backend.base.context import Context
from gk_backend.ir import dtypes
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import kind
from gk_backend.passes.scatter_form import Scatter, onto, segmented
from gk_backend.passes.scatter_strategy import Choice, choose, on_trial
from gk_backend.symbolic import sizes


def segment_atomic_add(graph: LiteGraph, context: Context) -> LiteGraph:
    scatters = {node: Scatter.of(node.inputs, node.attrs) for node in graph.ordered_nodes() if node.op == "scatter"}
    return Composer().rebuild(graph, _Rewrite(graph, scatters, context)) if scatters else graph


class _Rewrite:
    def __init__(self, graph: LiteGraph, scatters: dict[Node, Scatter], context: Context) -> None:
        self.scatters, self.users, self.context = scatters, graph.users(), context
        self.results = set(graph.results)
        self.written = {value: parameter for parameter, value in graph.writes}
        self.choices = {
            node: on_trial(context.strategy, scatter, graph.hint, context.machine(node.device))
            or choose(scatter, graph.hint, context.machine(node.device), context.deterministic)
            for node, scatter in scatters.items()
        }
        planned = {scatters[node].plan_key for node, choice in self.choices.items() if choice.strategy == "segmented"}
        # One plan serves ops that wrap negative indices and ops that reject them, as the program fails anyway.
        self.strictest: dict[Hashable, dict[str, Any]] = {}
        for node, scatter in scatters.items():
            if scatter.plan_key in planned and scatter.attrs["combiner"] != "replace":
                if self.choices[node].strategy != "segmented":
                    self.choices[node] = Choice("segmented", "another scatter plans the same index")
                strictest = self.strictest.setdefault(scatter.plan_key, scatter.attrs)
                if scatter.attrs["policy"] == "reject" != strictest["policy"]:
                    self.strictest[scatter.plan_key] = scatter.attrs
            context.decide("segment_atomic_add", f"{scatter.attrs['label']} ({node.name})", *self.choices[node][:2])
        self.partials: dict[Node, tuple[Node, Node]] = {}  # the base and the private copies of a rewritten scatter

    def __call__(self, b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != "scatter":
            return None
        scatter, choice = Scatter.of(inputs, node.attrs), self.choices[node]
        if 0 in scatter.values.shape:
            return None
        if choice.strategy == "segmented":
            strictest = self.strictest[self.scatters[node].plan_key]
            return segmented(b, scatter, strictest["policy"], strictest["label"])
        if choice.strategy == "partials":
            return self._through_partials(b, node, scatter, choice.copies)
        if choice.strategy == "elect":
            scatter, choice = _with_one_writer(b, scatter), choice._replace(strategy="store")
        if self._last_of_chain(node) in self.written:
            scatter = _without_reading(b, scatter)
        buffer = scatter.base if self._continues(node) else b.store(scatter.base, self._layout(node), private=True)
        return _emit(b, replace(scatter, base=buffer), choice.strategy)

    def _continues(self, node: Node) -> bool:
        """Whether a scatter can share the pass, and so the buffer, of the scatter that is its base."""
        base, values = node.inputs[:2]
        if base.op != "scatter" or self.users[base] != [node] or base in self.results or base in node.inputs[1:]:
            return False
        alike = all(base.attrs[key] == node.attrs[key] for key in ("axes", "combiner"))
        same_way = self.choices[base][::2] == self.choices[node][::2]
        return alike and same_way and base.inputs[1].shape == values.shape and node.attrs["combiner"] != "replace"

    def _last_of_chain(self, node: Node) -> Node:
        """The last of the scatters that each take the one before as their base."""
        while node not in self.written:
            later = [user for user in self.users[node] if user.op == "scatter" and user.inputs[0] is node]
            if len(later) != 1:
                break
            node = later[0]
        return node

    def _layout(self, node: Node) -> sizes.Shape | None:
        """The strides that the result must end up with, if any."""
        node = self._last_of_chain(node)
        if node in self.written:
            return self.written[node].strides
        return next((user.strides for user in self.users[node] if user.op == "store"), None)

    def _through_partials(self, b: Composer, node: Node, scatter: Scatter, copies: int) -> Node:
        combiner, base = scatter.attrs["combiner"], scatter.base
        if self._continues(node):
            base, private = self.partials[node.inputs[0]]
        else:
            identity = b.constant(dtypes.identity(combiner, base.dtype), base.dtype, (copies, *base.shape))
            private = b.store(identity, private=True)
        axis = max(scatter.meeting_axes, key=lambda axis: b.hint(scatter.values.shape[axis]))
        length = scatter.values.shape[axis]
        if self.context.machine(node.device).has_atomics:
            copy = b.bit_and(b.map("shift_right", b.iota(length), 7), copies - 1)
            indices = (b.along(copy, axis, scatter.values.rank), *scatter.indices)
            attrs = {**scatter.attrs, "axes": (None, *scatter.attrs["axes"])}
            private = _emit(b, replace(scatter, base=private, indices=indices, attrs=attrs), "atomic")
        else:
            attrs = {**scatter.attrs, "axis": axis, "chunk": sizes.add(sizes.floor_div(length, copies), 1)}
            private = _emit(b, replace(scatter, base=private, attrs=attrs), "serial")
        self.partials[node] = base, private
        return onto(b, combiner, base, b.reduce(combiner, private, [0]))


def _emit(b: Composer, scatter: Scatter, strategy: str) -> Node:
    operands = [scatter.base, scatter.values, scatter.mask, *scatter.indices]
    return b.node("scatter", operands, **scatter.attrs, strategy=strategy)


def _with_one_writer(b: Composer, scatter: Scatter) -> Scatter:
    """Mask out every update but the last one for its row."""
    shape, attrs = scatter.edge_shape, scatter.attrs
    live = b.broadcast_to(unbroadcast(scatter.mask), shape)
    turn = b.reshape(b.iota(scatter.edges), shape)
    rows = [1 if axis in scatter.carried else extent for axis, extent in enumerate(scatter.base.shape)]
    nobody = b.store(b.constant(-1, torch.int64, rows), private=True)
    last = _emit(b, Scatter(nobody, turn, live, scatter.indices, {**attrs, "combiner": "max"}), "atomic")
    indices = [b.select(live, index, 0) for index in scatter.indices]
    winner = b.take(last, indices, attrs["axes"], shape, attrs["policy"], attrs["label"])
    return replace(scatter, mask=b.broadcast_to(b.bit_and(live, b.equal(winner, turn)), scatter.values.shape))


def _without_reading(b: Composer, scatter: Scatter) -> Scatter:
    """Store the updates first if they read the base, so that the base itself can be written."""
    pending, seen = [scatter.values], set()
    while pending and scatter.base not in seen:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.inputs if kind(node) in ("map", "view", "concat", "take") else ()
    return replace(scatter, values=b.store(scatter.values, private=True)) if scatter.base in seen else scatter
