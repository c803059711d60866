"""Have backward repeat a norm's result, or a cheap activation, from values that it holds anyway.

    forward:  y = norm(x); a = silu(y)           forward:  the same
              save x, mean, rstd, y, a     ->              save x, mean, rstd, and a copy of the bias

A kernel repeats such a value as it goes. A library needs it in memory, so that must cost little beside the call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.cost import Work, multiply_add_cost
from gk_backend.base.options import Options
from gk_backend.compat import operators, partitioner, symbols
from gk_backend.frontend.externs import LEFT_TO_LIBRARY
from gk_backend.frontend.registry import expander_for
from gk_backend.gradients import norm_results
from gk_backend.gradients.edge_work import GATHERS
from gk_backend.gradients.joint import Joint, elements, is_tensor, is_view, maker, occupied_bytes, packet, tensors
from gk_backend.gradients.reads import Readable
from gk_backend.gradients.recompute import is_elementwise
from gk_backend.gradients.repeats import PRODUCTS, factors
from gk_backend.ir import dtypes

aten = torch.ops.aten

#: A smaller value is not worth a launch, or a copy of a bias.
LEAST_BYTES = 1 << 18
#: Bounds on what is repeated for one value: its ops, and the saved values of about its size that they read.
MOST_OPS, MOST_SOURCES = 12, 2
#: A value is small beside one that has this many times its elements.
SMALL = 16
#: Writing a value out again may take this share of the time of the library calls that read it.
MOST_ADDED_TIME = 1 / 16


class _Recipe(NamedTuple):
    ops: frozenset[fx.Node] = frozenset()
    sources: frozenset[fx.Node] = frozenset()


def without_cheap_values(
    joint: Joint, saved: set[fx.Node], repeated: set[fx.Node], readable: Readable, options: Options
) -> set[fx.Node]:
    """What is still to be saved, apart from inputs. The norms whose results are now repeated change in the graph."""
    if options.opt_level < 2:
        return saved
    choice = _Choice(joint, saved, repeated, readable, options)
    ops = {op for node in joint.graph.nodes if node in saved for op in choice.drop_if_cheap(node)}
    for node in list(joint.graph.nodes):
        if node in ops and (operands := norm_results.operands_of(node)):
            norm_results.make_elementwise(node)
            if operands.bias is not None:
                readable.note_unread(operands.bias)
    return choice.kept


class _Choice:
    def __init__(
        self, joint: Joint, saved: set[fx.Node], repeated: set[fx.Node], readable: Readable, options: Options
    ) -> None:
        self.joint, self.repeated, self.readable, self.context = joint, repeated, readable, Context(options)
        self.kept = set(saved)

    def drop_if_cheap(self, node: fx.Node) -> frozenset[fx.Node]:
        """Gives the ops that backward then repeats for it."""
        is_held_anyway = node.op == "placeholder" or (node in self.readable and not self.readable.is_private(node))
        if is_held_anyway or not is_tensor(node) or occupied_bytes(node) < LEAST_BYTES:
            return frozenset()
        recipe = self._recipe(node, elements(node), 2 * MOST_OPS)
        if recipe is None or not self._is_cheap(node, recipe):
            return frozenset()
        self.kept.remove(node)
        return recipe.ops

    def _recipe(self, node: fx.Node, count: int, depth: int) -> _Recipe | None:
        """How to get a node from what is kept, for a value of `count` elements."""
        if not depth or (operands := self._operands(node)) is None:
            return None
        ops, sources = {node}, set()
        for operand in operands:
            if symbols.is_size(operand.meta.get("val")):
                continue
            if self._is_at_hand(operand, count):
                sources.update([operand] if elements(operand) * SMALL > count else [])
            elif inner := self._recipe(operand, count, depth - 1):
                ops, sources = ops | inner.ops, sources | inner.sources
            else:
                return None
            if sum(not is_view(op) for op in ops) > MOST_OPS or len(sources) > MOST_SOURCES:
                return None
        return _Recipe(frozenset(ops), frozenset(sources))

    def _is_at_hand(self, node: fx.Node, count: int) -> bool:
        if not is_tensor(node) or node in self.kept:
            return is_tensor(node)
        is_input = partitioner.is_primal(node) and not partitioner.is_unchecked(node)
        return is_input and (node in self.readable or elements(node) * SMALL <= count)

    def _operands(self, node: fx.Node) -> list[fx.Node] | None:
        """None if the node is not to be repeated."""
        op = maker(node)
        must_be_saved = partitioner.has_policy(node) and node not in self.repeated
        if node.op != "call_function" or not tensors(node) or must_be_saved:
            return None
        if is_view(node):
            return None if packet(node) is aten.as_strided else node.all_input_nodes
        if not self._is_generated(op) or (op in self.repeated and op is not node):
            return None
        if operands := norm_results.operands_of(node):
            return operands.nodes()
        # Not a norm by running statistics: a call in training mode changes them, and no version check tells.
        return op.all_input_nodes if is_elementwise(node) else None

    def _is_generated(self, op: fx.Node) -> bool:
        name = operators.operator_name(op.target) or ""
        is_refused = LEFT_TO_LIBRARY in op.meta or self.context.options.disables(name)
        return bool(expander_for(name)) and not is_refused and not any(x.is_complex() for x in tensors(op))

    def _is_cheap(self, node: fx.Node, recipe: _Recipe) -> bool:
        calls = [reader for reader in self._readers(node) if not self._takes_it_unstored(reader, node)]
        value = node.meta["val"]
        if not calls or value.dtype not in dtypes.FLOATS:
            return not calls
        machine = self.context.machine(value.device)
        again = Work(launches=1, traffic=sum(map(occupied_bytes, (node, *recipe.sources))))
        beside = Work(operations=sum(map(_multiply_adds, calls)) * multiply_add_cost(value.dtype, machine))
        return again.seconds(machine) <= MOST_ADDED_TIME * beside.seconds(machine)

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in node.users:
            if tensors(user) and (user in self.repeated or user in self.joint.backward):
                yield from self._readers(user) if is_view(user) or packet(user) is aten._unsafe_view else [user]

    def _takes_it_unstored(self, reader: fx.Node, node: fx.Node) -> bool:
        reads_once = packet(reader) not in GATHERS and elements(reader) <= elements(node)
        return reads_once and not _multiply_adds(reader) and self._is_generated(reader)


def _multiply_adds(op: fx.Node) -> int:
    """Of a matrix product, or of one gradient of a convolution. 0 for any other op."""
    if packet(op) in PRODUCTS:
        left, right = factors(op)
        extents = (*left.shape, *right.shape[1:][-1:])
    elif packet(op) is aten.convolution_backward:
        seed, x, weight = (each.meta["val"] for each in cast(list[fx.Node], op.args[:3]))
        extents = (*(x if op.args[7] else seed).shape, *weight.shape[1:])
    else:
        return 0
    return math.prod(map(partitioner.generous_hint, extents))
