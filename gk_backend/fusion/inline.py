"""Step 1: choose the roots, the values that a kernel is built around. Every other op is inlined into its users."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.cost import Work
from gk_backend.base.decisions import Decision, Estimates, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.ir import dtypes, ops
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes

#: Bounds on one root's expression, which keep lowering shallow and kernels compilable.
MOST_DEPTH, MOST_OPS = 48, 160
#: A kernel evaluates a node at no more than this many different coordinates, or diamonds grow exponentially.
MOST_READINGS = 4
LOAD_COST = 4
FEW_OPS = 8


def in_memory(node: Node) -> bool:
    """Whether a value gets into memory without a nest of loops."""
    kinds = ops.Call, ops.Contract, ops.SlabProduct, ops.AsStrided, ops.Joined, ops.Parameter, ops.Tensor, ops.Tuple
    return isinstance(node.op, kinds)


def _works(node: Node) -> bool:
    """Widening is part of every load, and a position comes in any width."""
    if not isinstance(node.op, ops.Cast):
        return not isinstance(node.op, (ops.View, ops.Leaf))
    source = node.inputs[0].inputs[0] if isinstance(node.inputs[0].op, ops.Reshape) else node.inputs[0]
    return not isinstance(source.op, ops.Iota) and node.dtype != dtypes.wide(source.dtype)


@dataclass(frozen=True)
class _Expression:
    """What inlining a node would bring along."""

    nodes: frozenset[Node] = frozenset()
    loads: frozenset[Node] = frozenset()
    depth: int = 0

    @property
    def cost(self) -> int:
        arithmetic = sum(
            node.op.cost if isinstance(node.op, ops.Elementwise) else 1 for node in self.nodes if _works(node)
        )
        return arithmetic + LOAD_COST * max(len(self.loads) - 1, 0)


#: For each kernel, and each path of views that leads from it to a node, how many elements are evaluated.
Readings = dict[tuple[Hashable, int], float]


def choose_roots(
    graph: LiteGraph, context: Context, given: Iterable[Node] = (), storable: Container[Node] | None = None
) -> list[Node]:
    """Those that are `given` stay roots. To save work, any node may become one, or only those that are `storable`."""
    nodes = graph.ordered_nodes()
    bases = (node.inputs[0] for node in nodes if isinstance(node.op, ops.Scatter))
    continued = {base for base in bases if isinstance(base.op, ops.Scatter)}
    roots = {node for node in nodes if isinstance(node.op, (ops.Store, ops.Spread, *ops.COMBINING))} - continued
    roots.update(node for node in given if not in_memory(node))
    expressions = _expressions(graph, nodes, roots)
    readings: dict[Node, Readings] = {}
    paths: dict[tuple[int, Node, int], int] = {}
    for node in reversed(nodes):
        if in_memory(node):
            continue
        is_open = node not in roots and (storable is None or node in storable)
        if (
            is_open
            and isinstance(node.op, (ops.Elementwise, ops.Take, ops.Concat))
            and not _pads_pixels(node, expressions[node])
        ):
            decision = _to_store(graph, node, expressions[node], readings[node], context.machine(node.device))
            if decision:
                roots.add(node)
                context.record(decision)
        if node in roots:
            # Segments of one plan end up in one kernel, which cannot store what lies along their edges.
            kernel: Hashable = node.inputs[1:3][-1:] if isinstance(node.op, ops.Segment) else node
            readings[node] = {(kernel, 0): graph.hint(node.numel)}
        for position, operand in enumerate(node.inputs):
            share = _share(graph, node, position)
            for (kernel, path), count in readings[node].items():
                if isinstance(node.op, (ops.View, ops.Take, ops.Concat)):
                    path = paths.setdefault((path, node, position), len(paths) + 1)
                found = readings.setdefault(operand, {})
                found[kernel, path] = max(found.get((kernel, path), 0), count * share)
    return [node for node in nodes if node in roots]


def _expressions(graph: LiteGraph, nodes: list[Node], roots: set[Node]) -> dict[Node, _Expression]:
    """Estimates, in one sweep forwards. Adds to the roots where an expression grows too large."""
    found: dict[Node, _Expression] = {}
    users, likely_stored = graph.users(), set()

    def seen_by_users(node: Node) -> _Expression:
        whole = found.get(node, _Expression())
        if node in roots or in_memory(node):
            return _Expression(loads=frozenset([node]))
        return _Expression(frozenset(), frozenset([node]), whole.depth) if node in likely_stored else whole

    for node in nodes:
        parts = [] if in_memory(node) else [seen_by_users(operand) for operand in node.inputs]
        expression = found[node] = _Expression(
            frozenset([node]).union(*(part.nodes for part in parts)),
            frozenset().union(*(part.loads for part in parts)),
            1 + max((part.depth for part in parts), default=0),
        )
        if isinstance(node.op, (ops.Elementwise, ops.Take, ops.Concat)):
            if expression.depth > MOST_DEPTH or len(expression.nodes) > MOST_OPS:
                roots.add(node)
            elif len(users[node]) > 1 and _bytes(graph, expression.loads) > 3 * _bytes(graph, [node]):
                likely_stored.add(node)
    return found


def _pads_pixels(node: Node, expression: _Expression) -> bool:
    """Padding costs channels-last pixels one test each. What it pads is better stored, by the convolution's kernel."""
    is_padding = isinstance(node.op, ops.Concat) and sum(fill_value(part) is None for part in node.inputs) == 1
    return is_padding and any(isinstance(load.op, ops.SlabConvolution) for load in expression.loads)


def _bytes(graph: LiteGraph, nodes: Iterable[Node]) -> int:
    return sum(graph.hint(node.numel) * node.dtype.itemsize for node in nodes)


def _share(graph: LiteGraph, node: Node, position: int) -> float:
    """The elements of an operand that are evaluated for each element of the node."""
    operand, count = node.inputs[position], max(1, graph.hint(node.numel))
    if isinstance(node.op, ops.BroadcastTo) or (isinstance(node.op, ops.Take) and position):
        # A value that is broadcast along the last axes is hoisted out of their loops.
        varying = max((axis + 1 for axis, extent in enumerate(operand.shape) if extent != 1), default=0)
        return graph.hint(sizes.product(node.shape[:varying])) / count
    once_each = ops.Concat, ops.Reduction, ops.Scatter, ops.Spread
    return graph.hint(operand.numel) / count if isinstance(node.op, once_each) else 1


def _crowds_memory(graph: LiteGraph, node: Node, expression: _Expression, kernels: set[Hashable]) -> bool:
    """Whether many kernels, each reading a part of it, would keep its larger operands alive beside their results."""
    held = _bytes(
        graph, (load for load in expression.loads if isinstance(load.op, (ops.Call, ops.Contract, ops.SlabProduct)))
    )
    made = _bytes(graph, (kernel for kernel in kernels if isinstance(kernel, Node)))
    own = _bytes(graph, [node])
    return len(kernels) > MOST_READINGS and made > own and held >= 2 * own


def _to_store(
    graph: LiteGraph, node: Node, expression: _Expression, readings: Readings, machine: Machine
) -> Decision | None:
    kernels = {kernel for kernel, _ in readings}
    along_one_plan = len(kernels) == 1 and isinstance(next(iter(kernels)), tuple)
    is_counting = not expression.loads and len(expression.nodes) <= FEW_OPS  # any number of kernels may repeat it
    is_widespread = len(readings) > 8 * MOST_READINGS and not is_counting
    if len(readings) > MOST_READINGS * len(kernels) * (1 + along_one_plan) or is_widespread:
        return Decision(Rule.INLINE, (node.name,), Verdict.STORED, Motive.MANY_READINGS, str(len(readings)))
    count = graph.hint(node.numel)
    repeats = sum(readings.values()) - count
    if repeats <= 0 and _crowds_memory(graph, node, expression, kernels):
        return Decision(Rule.INLINE, (node.name,), Verdict.STORED, Motive.FREES_OPERANDS)
    if repeats <= 0 or (along_one_plan and max(readings.values()) <= count):
        return None
    # Both fall to kernels that have other work, so neither can count on overlapping with the other.
    arithmetic = Work(operations=repeats * expression.cost)
    reads = Work(traffic=(len(kernels) - 1) * _bytes(graph, expression.loads))
    storing = Work(launches=1, traffic=(1 + len(kernels)) * _bytes(graph, [node]))
    estimates: Estimates = {
        Verdict.RECOMPUTED: arithmetic.seconds(machine) + reads.seconds(machine),
        Verdict.STORED: storing.seconds(machine),
    }
    if estimates[Verdict.RECOMPUTED] <= estimates[Verdict.STORED]:
        return None
    return Decision(Rule.INLINE, (node.name,), Verdict.STORED, Motive.COSTLY_TO_REPEAT, estimates=estimates)
