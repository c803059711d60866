"""What every rule is given: the graph with its hazards and sizes, and the means to change it and to say so."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.base.causes import Cause, Drawback
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.compat import effects, traced
from gk_backend.compat.places import place_of
from gk_backend.compat.size_guards import Hints
from gk_backend.ir import dtypes
from gk_backend.products.costs import Costs
from gk_backend.products.hazards import Hazards
from gk_backend.products.spellings import Product, Scatter, name_of

aten = torch.ops.aten
#: What the spellings of a product trace to.
PRODUCT_OPS = "mm", "addmm", "bmm"
_ORIGIN = "stack_trace", "nn_module_stack", "source_fn_stack", "custom"


class Estimate(NamedTuple):
    """In seconds."""

    as_written: float
    rewritten: float

    @property
    def saving(self) -> float:
        return self.as_written - self.rewritten


class Rewriter:
    def __init__(self, graph: fx.Graph, context: Context) -> None:
        self.graph, self.context, self.has_changed = graph, context, False
        self.concat_parts: dict[fx.Node, fx.Node] = {}  # what stands for each, in all products of its concat
        self._erased: set[fx.Node] = set()

    @cached_property
    def hazards(self) -> Hazards:
        return Hazards(self.graph)

    @cached_property
    def _hints(self) -> Hints:
        return Hints(self.graph)

    @cached_property
    def _autocast(self) -> dict[fx.Node, frozenset[str]]:
        return effects.autocast_states(self.graph)

    def allows(self, rule: Rule, *ops: str) -> bool:
        """`ops` name the ATen ops besides the product that the rule would replace."""
        options = self.context.options
        disabled = {name.removeprefix("aten.").partition(".")[0] for name in options.disable_ops}
        return options.runs(rule.value) and disabled.isdisjoint((*ops, *PRODUCT_OPS))

    def eager_accepts(self, node: fx.Node, operands: Sequence[fx.Node]) -> bool:
        """Tracing lets some products of two dtypes pass, which only autocast allows."""
        result, given = traced.value(node), {tensor.dtype for tensor in traced.tensors(operands)}
        if given == {result.dtype}:
            return True
        return (
            result.dtype in dtypes.HALVES and torch.float64 not in given and result.device.type in self._autocast[node]
        )

    # Sizes

    def has_hints(self, nodes: Iterable[fx.Node]) -> bool:
        return all(self._hints.of(size) for tensor in traced.tensors(nodes) for size in tensor.shape)

    def shape(self, node: fx.Node) -> list[int]:
        return [self._hints.of(size) or 0 for size in traced.value(node).shape]

    def strides(self, node: fx.Node) -> list[int]:
        return [self._hints.of(step) or 0 for step in traced.value(node).stride()]

    def rows(self, node: fx.Node) -> int:
        return math.prod(self.shape(node)[:-1])

    def costs(self, nodes: Sequence[fx.Node]) -> Costs:
        """A graph with symbolic sizes may start small. Launches count for nothing there, so that it can grow."""
        tensors = traced.tensors(nodes)
        machine = self.context.machine(tensors[0].device)
        is_static = all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
        return Costs(machine if is_static else replace(machine, launch_seconds=0))

    # Changes

    def call(self, place: fx.Node, op: Any, *arguments: Any, origin: fx.Node | None = None) -> fx.Node:
        """A new node before `place`, from the same line of the program as that or as `origin`."""
        with self.graph.inserting_before(place):
            return _noted(self.graph.call_function(op, arguments), origin or place)

    def copy(self, place: fx.Node, node: fx.Node, others: Mapping[fx.Node, fx.Node] | None = None) -> fx.Node:
        """The same call before `place`, with `others` for some of its operands."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: (others or {}).get(operand, operand))
        with self.graph.inserting_before(place):
            return _noted(self.graph.create_node(node.op, node.target, args, kwargs), node)

    def size(self, place: fx.Node, node: fx.Node, axis: int) -> Any:
        size = traced.value(node).shape[axis]
        return size if isinstance(size, int) else self.call(place, aten.sym_size.int, node, axis)

    def matrix(self, place: fx.Node, product: Product) -> fx.Node:
        """The weight, with the contracted axis first."""
        return self.call(place, aten.t.default, product.weight) if product.is_transposed else product.weight

    def replace(self, node: fx.Node, op: Any, *arguments: Any, bypassed: Iterable[fx.Node] = ()) -> None:
        """The node keeps its place and its traced value. What is still asked for its shape dies in tracing."""
        node.op, node.target, node.args, node.kwargs = "call_function", op, arguments, {}
        self.erase_unused(bypassed)
        self.has_changed = True

    def replace_scatter(self, scatter: Scatter, op: Any, *arguments: Any, bypassed: Iterable[fx.Node]) -> None:
        """`op` gives the new value of the base, which is then written to it if the program's scatter was in place."""
        if scatter.is_in_place:
            op, arguments = aten.copy_.default, (scatter.base, self.call(scatter.node, op, *arguments))
        self.replace(scatter.node, op, *arguments, bypassed=bypassed)

    def erase_unused(self, nodes: Iterable[fx.Node]) -> None:
        for node in sorted({*nodes} - self._erased, reverse=True):
            if not node.users:
                self.graph.erase_node(node)
                self._erased.add(node)
                self.has_changed = True

    # Decisions

    def record(self, rule: Rule, nodes: Sequence[fx.Node], verdict: Verdict, cause: Cause, estimate: Estimate) -> None:
        estimates: Any = {Verdict.AS_WRITTEN: estimate.as_written, Verdict.REWRITTEN: estimate.rewritten}
        names, label, place = tuple(node.name for node in nodes), name_of(nodes[0]), place_of(nodes[0])
        self.context.record(Decision(rule, names, verdict, cause, label=label, estimates=estimates, place=place))

    def refuse(self, rule: Rule, nodes: Sequence[fx.Node], estimate: Estimate, hazard: Cause | None = None) -> None:
        self.record(rule, nodes, Verdict.AS_WRITTEN, hazard or Drawback.NO_LESS_WORK, estimate)


def _noted(node: fx.Node, origin: fx.Node) -> fx.Node:
    node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    return node


def row_count(node: fx.Node) -> Any:
    """Perhaps symbolic."""
    return math.prod(traced.value(node).shape[:-1])


def gradients(*nodes: fx.Node | None) -> int:
    """How many of them need one."""
    return sum(node is not None and traced.has_gradient(node) for node in nodes)
