"""The core of graph building: infer a node's type, fold it, and share it with an equal one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import sympy
import torch

from gk_backend.base.errors import GraphError
from gk_backend.ir import dtypes, ops
from gk_backend.ir.folding import fold
from gk_backend.ir.graph import CPU, LiteGraph, Node, Origin
from gk_backend.ir.spec import Op, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

Self = TypeVar("Self", bound="Emitter")


class Names:
    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, stem: str) -> str:
        name = stem
        while self._uses[name]:
            name = f"{stem}_{self._uses[stem]}"
            self._uses[stem] += 1
        self._uses[name] += 1
        return name


class Emitter:
    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.device = CPU  # of the nodes emitted next
        self.origin = Origin()
        self.hints: dict[sympy.Symbol, int] = {}
        self.effects: list[Node] = []
        self.writes: dict[Node, Node] = {}
        self.rebuilt: dict[Node, Node] = {}  # during `rebuild`, what each old node has become
        self._inputs: list[Node] = []
        self._ops: list[Node] = []
        self._outputs: list[Node] = []
        self._interned: dict[Hashable, Node] = {}
        self._names = Names()
        self._own: set[Node] = set()
        self._defined: dict[sympy.Symbol, int] = {}  # the order in which sizes become known at run time
        self._solved: dict[sympy.Symbol, Size] = {}
        self._simpler: dict[Size, Size] = {}  # for equalities that cannot be solved, such as that of equal chunks
        self.equalities: list[tuple[Size, Size]] = []

    def node(self, op: Op, inputs: Sequence[Node] = (), name: str | None = None) -> Node:
        """Add one op, or return an existing node that has the same value."""
        inputs = tuple(inputs)
        if self._solved or self._simpler:
            op = op.resized(self.canonical)
        key = (op.key(), inputs, self.device) if _is_shared(op) else None
        if key in self._interned:
            return self._interned[key]
        try:
            require(self._own.issuperset(inputs), "an operand belongs to another graph")
            result = op.infer(self.equate, *inputs)
        except GraphError as error:
            raise GraphError(f"{op.name}({', '.join(operand.type for operand in inputs)}): {error}") from None
        shape = tuple(map(self.canonical, result.shape))
        node = Node(shape, result.dtype, result.strides, op=op, inputs=inputs, device=self.device, origin=self.origin)
        node = fold(self, node) or self._append(node, name)
        if key:
            self._interned[key] = node
        return node

    def _append(self, node: Node, name: str | None) -> Node:
        self._own.add(node)
        node.name = self._names.unique(name or node.op.name)
        if isinstance(node.op, ops.Parameter):
            self._inputs.append(node)
        elif not node.is_constant:
            self._ops.append(node)
        if isinstance(node.op, (ops.Parameter, ops.Extern, ops.TupleGetItem)):
            for symbol in sorted(sizes.symbols_in([node.shape, node.strides, node.size]), key=str):
                self._defined.setdefault(symbol, len(self._defined))
        if node.is_effect:
            self.effects.append(node)
        return node

    def fork(self: Self) -> Self:
        """An empty graph that starts with all that this one knows of the sizes."""
        other = type(self)(self.name)
        other._defined, other._solved, other.equalities = dict(self._defined), dict(self._solved), self.equalities[:]
        return other

    def canonical(self, size: Size) -> Size:
        """A size in terms of the symbols that no op has proven equal to earlier ones."""
        solved = sizes.substitute(size, self._solved)
        return self._simpler.get(solved, solved)

    def is_defined(self, tree: Any) -> bool:
        """Whether an input or an earlier op gives a value to every symbol in nested sizes."""
        return sizes.symbols_in(sizes.map_sizes(tree, self.canonical)) <= self._defined.keys()

    def hint(self, size: Size) -> int:
        return sizes.hint(size, self.hints)

    def equate(self, a: Size, b: Size) -> None:
        """Record that an op needs two sizes to be equal, and solve for the symbol that is known last."""
        a, b = self.canonical(a), self.canonical(b)
        gap = sizes.sub(a, b)
        if gap == 0:
            return
        require(not (sizes.known_le(1, gap) or sizes.known_le(gap, -1)), f"the sizes {a} and {b} differ")
        latest = max(sizes.symbols(gap), key=lambda s: (self._defined.get(s, len(self._defined)), s.name))
        solution = sizes.solve_linear(gap, latest)
        value = sizes.exact_div(*solution) if solution and isinstance(solution[1], int) else None
        if value is not None:
            self._solved = {symbol: sizes.substitute(old, {latest: value}) for symbol, old in self._solved.items()}
            self._solved[latest] = value
        elif sizes.symbols(a) == sizes.symbols(b):
            short, long = sorted((a, b), key=lambda size: (len(str(size)), str(size)))
            self._simpler = {old: short if new == long else new for old, new in self._simpler.items()} | {long: short}
        if (a, b) not in self.equalities:
            self.equalities.append((a, b))

    def constant(self, value: dtypes.Number | sympy.Expr, dtype: torch.dtype, shape: Sequence[Size] = ()) -> Node:
        """A tensor filled with a number or a size."""
        value = sizes.size(value) if isinstance(value, sympy.Expr) else value
        held = value if isinstance(value, sympy.Expr) else dtypes.converted(value, dtype)
        return self.node(ops.BroadcastTo(tuple(shape)), [self.node(ops.Scalar(held, dtype))])

    def set_outputs(self, nodes: Iterable[Node]) -> None:
        self._outputs = list(nodes)
        for position, node in enumerate(self._outputs):
            require(isinstance(node, Node) and node in self._own, f"output {position} is not a node of this graph")

    def get(self) -> LiteGraph:
        """The graph, with each size in terms of the fewest symbols."""
        graph = LiteGraph(
            self.name,
            list(self._inputs),
            list(self._ops),
            list(self._outputs),
            list(self.effects),
            list(self.writes.items()),
            dict(self.hints),
            list(self.equalities),
        )
        if (self._solved or self._simpler) and any(map(self._is_stale, (*graph.inputs, *graph.ops))):
            builder = type(self)(self.name)
            builder._solved, builder._simpler = dict(self._solved), dict(self._simpler)
            return builder.rebuild(graph)
        solved = partial(sizes.substitute, replacements=self._solved)
        return replace(graph, equalities=[(solved(a), solved(b)) for a, b in graph.equalities])

    def _is_stale(self, node: Node) -> bool:
        return any(self.canonical(size) != size for size in sizes.sizes_in([node.shape, node.op]))

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The same op on other operands."""
        return self.node(node.op, inputs, node.name)

    def rebuild(
        self: Self, graph: LiteGraph, rule: Callable[[Self, Node, list[Node]], Node | None] | None = None
    ) -> LiteGraph:
        """Emit a graph again. `rule(builder, node, new_inputs)` may return a replacement for each op."""
        self.name, self.hints, self.equalities = graph.name, dict(graph.hints), list(graph.equalities)
        new = self.rebuilt

        def emitted(node: Node) -> Node:
            if node not in new:
                inputs = [emitted(operand) for operand in node.inputs]
                self.device, self.origin = node.device, node.origin
                new[node] = (rule and rule(self, node, inputs)) or self.copy(node, inputs)
            return new[node]

        for node in (*graph.inputs, *graph.ordered_nodes()):
            emitted(node)
        self.writes = {emitted(parameter): emitted(value) for parameter, value in graph.writes}
        self.set_outputs(map(emitted, graph.outputs))
        return self.get()


def _is_shared(op: Op) -> bool:
    """Whether one node may stand for all that have this op and the same operands."""
    if isinstance(op, (ops.Extern, ops.Store)):
        return not (op.effect or op.private)
    return not (op.barrier if isinstance(op, ops.TupleGetItem) else isinstance(op, ops.Parameter))
