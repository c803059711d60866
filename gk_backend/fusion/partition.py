"""Partition a LiteGraph into fused subgraphs, each of them a LiteGraph itself, and order them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import sympy

from gk_backend.base.context import Context
from gk_backend.fusion.groups import Group, Stage, single_groups
from gk_backend.fusion.inline import choose_roots
from gk_backend.fusion.layouts import choose_layouts
from gk_backend.fusion.merge import merge_groups
from gk_backend.fusion.order import ordered
from gk_backend.fusion.slabs import slab_groups
from gk_backend.fusion.tiles import tile_groups
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.spec import Declaration, Op
from gk_backend.kernel.lowering import Frame
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


@dataclass
class Fused:
    """One kernel's subgraph, and the values of the whole graph that are its inputs and outputs."""

    graph: LiteGraph
    stages: list[Frame | Node]  # one frame; or, for a kernel that works in tiles or slabs, frames and matrix products
    inputs: list[Node]
    outputs: list[Node]
    layouts: list[Shape]  # of the outputs
    sizes: tuple[Size, ...]  # the value of each of the subgraph's symbols


def partition(graph: LiteGraph, context: Context) -> list[Fused | Node]:
    """The steps that compute a graph: fused subgraphs, library calls and views."""
    roots = choose_roots(graph, context)
    group_of = single_groups(graph, roots)
    layouts = choose_layouts(graph)
    slab_groups(graph, group_of, layouts, context)
    if context.options.runs("merge"):
        merge_groups(graph, group_of, context)
    tile_groups(graph, group_of, context)
    groups = ordered(graph, list(dict.fromkeys(group_of.values())))
    stored = {node for group in groups for node in group.operands()} | set(graph.results)
    places = {node: place for place, node in enumerate(graph.ops)}
    steps: list[Fused | Node] = []
    for group in groups:
        if not (group.space or group.stages):
            steps.append(group.nodes[0])
        elif stored.intersection(group.nodes):
            outputs = sorted(stored.intersection(group.nodes), key=places.__getitem__)
            steps.append(_extract(graph, group, outputs, layouts))
    return steps


def _extract(graph: LiteGraph, group: Group, outputs: list[Node], layouts: dict[Node, Shape]) -> Fused:
    """Copy a group out of the graph. Names and symbols count from 0, so equal layers give equal subgraphs."""
    operands = set(group.operands())
    symbols = _Symbols(extent for node in (*operands, *group.nodes) for extent in node.shape[2:])  # of images
    new: dict[Node, Node] = {}
    names: Counter[str] = Counter()

    def copy(node: Node, op: Op, stem: str, strides: Shape | None) -> None:
        op, shape, strides = sizes.map_sizes((op, node.shape, strides), symbols.renamed)
        inputs = () if isinstance(op, ops.Parameter) else tuple(new[operand] for operand in node.inputs)
        new[node] = replace(node, op=op, inputs=inputs, name=f"{stem}{names[stem]}", shape=shape, strides=strides)
        names[stem] += 1

    computed = []
    pending = outputs[::-1]
    while pending:  # depth first, so that the order does not depend on what other layers share
        node = pending[-1]
        missing = [] if node in operands else [operand for operand in node.inputs if operand not in new]
        if missing:
            pending += reversed(missing)
        elif pending.pop() in new:
            continue
        elif node in operands:
            copy(node, ops.Parameter(Declaration(node.shape, node.dtype, layouts[node])), "in", layouts[node])
        else:
            # Who shares a buffer is no concern of a kernel's, and would keep equal ones apart.
            op = replace(node.op, private=False) if isinstance(node.op, ops.Store) else node.op
            copy(node, op, op.name, layouts[node] if node in outputs else node.strides)
            computed += [] if node.is_constant else [node]
    inputs = [node for node in new if node in operands]
    stages = group.stages or (Stage(tuple(outputs), group.space),)
    passed_on = (node for stage in group.stages for node in stage.operands() if node not in operands)
    frames = _frames(stages, {node: new[node] for node in (*outputs, *passed_on) if node in new}, symbols)
    hints = {symbol: graph.hint(size) for size, symbol in symbols.names.items()}
    parameters, body, results = ([new[node] for node in nodes] for nodes in (inputs, computed, outputs))
    subgraph = LiteGraph("fused", parameters, body, results, hints=hints)
    return Fused(subgraph, frames, inputs, outputs, [layouts[node] for node in outputs], tuple(symbols.names))


def _frames(stages: Sequence[Stage], results: dict[Node, Node], symbols: _Symbols) -> list[Frame | Node]:
    """`results` has the copies of the nodes that leave their stage."""
    found: list[Frame | Node] = []
    for nodes, space in stages:
        if own := {node: copy for node, copy in results.items() if node in nodes}:
            found += [space.frame(own, symbols.renamed)] if space else own.values()
    return found


class _Symbols:
    """Gives a kernel one argument for each symbol, quotient, maximum or minimum, so that its sizes are polynomials."""

    def __init__(self, extents: Iterable[Size]) -> None:
        """An extent such as `(s - 3) // 2 + 1` is an argument as a whole. Only then is it known not to be negative."""
        self.names: dict[Size, sympy.Symbol] = {}
        self._shifts: dict[sympy.Expr, int] = {}
        for extent in (extent for extent in extents if not sizes.known_le(0, extent)):
            factor = sizes.factors(extent)[0]
            if isinstance(shift := sizes.sub(extent, factor), int):
                self._shifts[factor] = min(shift, self._shifts.get(factor, shift))

    def renamed(self, size: Size) -> Size:
        return sizes.substitute(size, {factor: self._renamed(factor) for factor in sizes.factors(size)})

    def _renamed(self, factor: sympy.Expr) -> Size:
        shift, is_signed = self._shifts.get(factor, 0), not (factor in self._shifts or factor.is_nonnegative)
        name = self.names.setdefault(sizes.add(factor, shift), sizes.symbol(f"n{len(self.names)}", is_signed))
        return sizes.sub(name, shift)
