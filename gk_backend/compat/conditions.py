"""Cut the ops behind some sizes out of the graph that Dynamo is making, so that a guard can run them by themselves."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import key_get

from gk_backend.compat import effects, retrace, symbols, traced

#: Every call pays for them.
MOST_OPS = 64
#: Their results, or the order of their ties, may differ from those of the compiled graph.
_NOT_REPEATABLE = re.compile(r"rand|empty|bernoulli|multinomial|poisson|geometric|sort|topk|scatter_?$|put|copy")
#: These round floats as any kernel does.
_EXACT = re.compile(r"(new_)?(ones|zeros|full)(_like)?|add|mul|cat|to|type|float")


class NotRepeatableError(Exception):
    pass


class Conditions:
    """`compute` gives the value of each expression, from `inputs`. Those are named by the Python that finds them."""

    def __init__(self, source: fx.Graph, shape_env: Any, expressions: Sequence[sympy.Expr]) -> None:
        self._nodes = [node for node in source.nodes if traced.has_value(node) or node.next is not source._root]
        self._shape_env, self._graph = shape_env, fx.Graph()
        bindings = ((node, node.meta.get("unbacked_bindings") or {}) for node in self._nodes)
        self._binders = {symbol: (node, path) for node, own in bindings for symbol, path in own.items()}
        self._writes = {node: traced.storages_of(*own) for node in self._nodes if (own := effects.written_by(node))}
        self._copies: dict[fx.Node, Any] = {}
        self._made: dict[str, fx.Node] = {}
        self.inputs: dict[str, Any] = {}
        for node in self._needed(expressions):
            self._copies[node] = self._copy(node)
        self._graph.output(tuple(map(self._number, expressions)))
        if len(self._graph.nodes) > MOST_OPS:
            raise NotRepeatableError
        self.compute = fx.GraphModule({}, self._graph).forward

    def _needed(self, expressions: Sequence[sympy.Expr]) -> list[fx.Node]:
        """With the writes to any of it."""
        inputs = traced.storages_of(*(node for node in self._nodes if node.op == "placeholder"))
        needed, pending = set[fx.Node](), self._makers_of(expressions)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                memory = traced.storages_of(node)
                pending += self._makers_of([_as_made(node)]) if self._is_derived(node) else node.all_input_nodes
                pending += [write for write, targets in self._writes.items() if targets & memory]
        memory = traced.storages_of(*needed)
        readers = (node for node in self._nodes if traced.storages_of(*node.all_input_nodes) & memory)
        is_input_written = any(targets & inputs for targets in self._writes.values())  # inputs may overlap
        if is_input_written or any(map(effects.is_opaque, readers)) or not all(map(_is_repeatable, needed)):
            raise NotRepeatableError
        return [node for node in self._nodes if node in needed]

    def _makers_of(self, expressions: Sequence[sympy.Expr]) -> list[fx.Node]:
        return [self._binders[each][0] for own in expressions for each in own.free_symbols if each in self._binders]

    def _is_derived(self, node: fx.Node) -> bool:
        """Whether it is arithmetic on symbols."""
        return symbols.is_number(traced.value(node)) and not node.meta.get("unbacked_bindings")

    def _copy(self, node: fx.Node) -> Any:
        if self._is_derived(node):
            return self._number(_as_made(node))
        if node.op == "placeholder":
            return self._input(node.meta["grapharg"].source, node.meta["grapharg"].example)
        is_written = node in self._writes or any(traced.storages_of(node) & each for each in self._writes.values())
        earlier_writes = sum(write in self._copies for write in self._writes)
        arguments = fx.map_arg((node.args, node.kwargs), self._copies.__getitem__)
        key = node.name if is_written and not traced.is_view(node) else repr((node.target, arguments, earlier_writes))
        if key not in self._made:  # layers repeat their tests
            self._made[key] = self._graph.create_node(node.op, node.target, *arguments)
        return self._made[key]

    def _number(self, expression: sympy.Expr) -> Any:
        return (
            retrace.expression_node(self._graph, expression, self._symbol)
            if expression.free_symbols
            else int(expression)
        )

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        if symbol not in self._binders:
            return self._input(self._shape_env.var_to_sources[symbol][0], symbols.hint(self._shape_env, symbol))
        node, path = self._binders[symbol]
        if (key := repr((self._copies[node], path))) not in self._made:
            self._made[key] = self._graph.call_function(lambda value: key_get(value, path), (self._copies[node],))
        return self._made[key]

    def _input(self, source: Any, value: Any) -> fx.Node:
        name = source.name() if callable(source.name) else source.name
        if name not in self.inputs:
            self.inputs[name], self._made[name] = value, self._graph.placeholder(f"input_{len(self.inputs)}")
        return self._made[name]


def _as_made(node: fx.Node) -> sympy.Expr:
    """Without what later branches have taught, which would take their outcomes for granted."""
    return traced.value(node).node._expr


def _is_repeatable(node: fx.Node) -> bool:
    """Whether eager gives exactly what the graph will."""
    name, values = effects.name_of(node) if node.op.startswith("call_") else "", traced.tensors([node])
    if node.op == "get_attr" or effects.is_opaque(node) or effects.changes_metadata(node):
        return False
    if isinstance(traced.value(node), torch.SymFloat) or not all(map(effects.is_ordinary, values)):
        return False
    if any(x.is_floating_point() or x.is_complex() for x in traced.tensors([node, *node.all_input_nodes])):
        return bool(_EXACT.fullmatch(name)) or name in ("long", "int") or symbols.is_number(traced.value(node))
    return not _NOT_REPEATABLE.search(name)
