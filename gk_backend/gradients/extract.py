"""Cut the last step of a tape loose, as a graph that reads only what the steps before it saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from gk_backend.base.errors import CompileError
from gk_backend.compat import operators, partitioner, retrace, symbols
from gk_backend.frontend.importer import view_chain
from gk_backend.frontend.registry import expander_for
from gk_backend.gradients.joint import is_tensor, maker, packet, reads_a_size
from gk_backend.gradients.names import Names, names_of
from gk_backend.gradients.norm_results import follow_forward
from gk_backend.gradients.repeats import NORMS, branches, pin_repeats, repeat_exactly, rounds_by_order
from gk_backend.gradients.tape import Tape

aten = torch.ops.aten


class Extract(NamedTuple):
    """The graph takes the variables, the values that it reads and the seeds. It gives the gradients and `kept`."""

    module: fx.GraphModule
    reads: tuple[int, ...]
    kept: tuple[Names, ...]


def extract(tape: Tape, saved: Sequence[Names], keeps: bool) -> Extract:
    """`saved` has the names of the values at hand. With `keeps`, the graph also returns what a later step needs."""
    nodes, gradients = tape.module.graph.nodes, tape.gradients
    positions = {name: position for position, names in enumerate(saved) for name in names}
    follow_forward(tape.module.graph, positions)
    at_hand = {
        node: positions[name] for node in filter(_can_be_read, nodes) for name in positions.keys() & names_of(node)
    }
    builder = _Builder(tape, at_hand)
    needed = builder.needed_for([*gradients, *filter(operators.takes_a_token, tape.nodes)])
    computed = needed - at_hand.keys()
    pin_repeats([node for node in nodes if node in computed], computed)
    reads = builder.add_inputs(needed)
    for node in nodes:
        if node in needed:
            builder.add(node)
    for node in computed.difference(tape.nodes, tape.seeds):
        if is_tensor(node):
            partitioner.mark_as_forward(builder.made[node])
    returned = {view_chain(gradient)[-1] for gradient in gradients}
    costly = [node for node in tape.nodes if keeps and node in needed and node not in at_hand and _is_costly(node)]
    # The caller may change a seed or a gradient. The rest is private.
    copied = [*tape.seeds, *(node for node in costly if node in returned and operators.draws(maker(node)))] * keeps
    private = [node for node in costly if node not in returned]
    copies = [partitioner.traced_call(builder.graph, aten.clone.default, builder.made[n], like=n) for n in copied]
    builder.graph.output((*(builder.made[node] for node in (*gradients, *private)), *copies))
    module = fx.GraphModule(tape.module, builder.graph)
    partitioner.merge_duplicates(module)
    module.recompile()
    return Extract(module, reads, tuple(map(names_of, (*private, *copied))))


def _can_be_read(node: fx.Node) -> bool:
    """A size that depends on data is saved too. Any other number comes from the variables."""
    return is_tensor(node) or reads_a_size(node)


def _is_costly(node: fx.Node) -> bool:
    """Library calls and sums store their results anyway, and may not give the same bits again."""
    source = maker(node)
    if not is_tensor(node) or source.op != "call_function" or operators.is_view(source.target):
        return False
    return expander_for(operators.operator_name(source.target) or "") is None or rounds_by_order(source)


class _Builder:
    def __init__(self, tape: Tape, at_hand: dict[fx.Node, int]) -> None:
        self.tape, self.at_hand, self.graph = tape, at_hand, fx.Graph()
        self.made: dict[fx.Node, Any] = {}
        self.defined: dict[sympy.Symbol, fx.Node] = {}
        #: Where a symbol that is no variable shows: a saved size, or an axis of a saved tensor or a seed.
        self.shown: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
        for node in (*at_hand, *tape.seeds):
            value = node.meta["val"]
            for axis, size in enumerate(value.shape) if is_tensor(node) else [(None, value)]:
                if symbols.is_size(size) and (symbol := symbols.expression(size)).is_Symbol:
                    self.shown.setdefault(symbol, (node, axis))
        for symbol in tape.symbols.variables:
            self.shown.pop(symbol, None)

    def needed_for(self, results: list[fx.Node]) -> set[fx.Node]:
        needed, compared, own = {*results, *self.tape.seeds}, set(), set(self.tape.nodes)
        for node in reversed(self.tape.module.graph.nodes):
            if node not in needed or node in self.at_hand or node in self.tape.seeds or self._is_known(node):
                continue
            if node.op == "placeholder" or (
                node not in own and (operators.draws(node) or operators.takes_a_token(node))
            ):
                raise CompileError(f"a derivative needs a value that forward did not save: {node.format_node()}")
            needed.update(node.all_input_nodes)
            if node in compared and node not in own and packet(node) in NORMS:
                repeat_exactly(node)
            if node in compared or branches(node):
                compared.update(node.all_input_nodes)
        return needed | {node for node, _ in self.shown.values()}

    def _is_known(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        if not symbols.is_number(value):
            return isinstance(value, (int, float))
        return all(s in self.tape.symbols.variables or s in self.shown for s in symbols.expression(value).free_symbols)

    def add_inputs(self, needed: set[fx.Node]) -> tuple[int, ...]:
        """Gives the position of each saved value that the graph takes."""
        for symbol, value in self.tape.symbols.variables.items():
            self.defined[symbol] = self._placeholder(str(symbol), {"val": value})
        # A value and its copy have one name. Their views rely on their layouts, so each layout is an input.
        # So is each symbol of a size that depends on data: forward may have made one of two that differ here.
        inputs: dict[tuple[int, str], fx.Node] = {}
        for node in (node for node in self.at_hand if node in needed):
            value = node.meta["val"]
            key = self.at_hand[node], str((value.shape, value.stride()) if is_tensor(node) else value)
            if key not in inputs:
                inputs[key] = self._placeholder(node.name, node.meta)
            self.made[node] = inputs[key]
        for seed in self.tape.seeds:
            self.made[seed] = self._placeholder("seed", seed.meta)
        return tuple(position for position, _ in inputs)

    def _placeholder(self, stem: str, meta: dict[str, Any]) -> fx.Node:
        node = self.graph.placeholder(f"{stem}_{len(self.graph.nodes)}")
        node.meta = {"val": meta["val"]}
        return node

    def add(self, node: fx.Node) -> None:
        if node in self.made:
            return
        if self._is_known(node):
            self.made[node] = retrace.number_node(self.graph, node.meta["val"], self._symbol)
        else:
            self.made[node] = self.graph.node_copy(node, self.made.__getitem__)

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        if symbol not in self.defined:
            node, axis = self.shown[symbol]
            size = self.made[node]
            if axis is not None:
                size = partitioner.traced_call(self.graph, aten.sym_size.int, size, axis, like=size)
            self.defined[symbol] = size
        return self.defined[symbol]
