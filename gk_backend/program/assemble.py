"""Give the steps of a partitioned graph their buffers."""

from __future__ import annotations

import re
from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.fusion.partition import Fused
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import buffer_of
from gk_backend.program.steps import Alloc, Call, Copy, Launch, Piece, Program, Step, View
from gk_backend.program.units import Units
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape


def assemble(graph: LiteGraph, order: list[Fused | Node], context: Context) -> Program:
    values: dict[Node, Node] = {}
    constants: list[Node] = []

    def define(node: Node, strides: Shape | None = None) -> Node:
        name = f"t{len(values)}_{re.sub(r'[^A-Za-z0-9]+', '_', node.name).strip('_')}"
        values[node] = replace(node, inputs=(), name=name, strides=node.strides if strides is None else strides)
        return values[node]

    def name(node: Node) -> str:
        if node.is_constant and node not in values:
            constants.append(define(node))
        return values[buffer_of(node)].name

    wholes = {part: node for node in graph.ordered_nodes() if isinstance(node.op, ops.Joined) for part in node.inputs}

    def allocate(node: Node, strides: Shape) -> list[Step]:
        if node not in wholes:
            return [Alloc(define(node, strides))]
        if (whole := wholes[node]) in values:
            return []
        made: list[Step] = [Alloc(define(whole))]
        axis, start = whole.op_as(ops.Joined).axis, 0
        for part in whole.inputs:
            made.append(Piece(define(part), name(whole), sizes.mul(start, strides[axis])))
            start = sizes.add(start, part.shape[axis])
        return made

    inputs = [define(node) for node in graph.inputs]
    units = Units(context)
    steps: list[Step] = []
    last: list[Step] = []
    for item in order:
        if isinstance(item, Fused):
            fresh = [
                (node, strides)
                for node, strides in zip(item.outputs, item.layouts, strict=True)
                if not isinstance(node.op, ops.Scatter)
            ]
            steps += [step for node, strides in fresh for step in allocate(node, strides)]
            buffers = (*map(name, item.inputs), *(name(node) for node, _ in fresh))
            steps.append(Launch(units.of(item), buffers, item.sizes, tuple(node.name for node in item.outputs)))
        elif isinstance(item.op, ops.AsStrided):
            steps.append(View(define(item), name(item.inputs[0]), item.op.offset))
        elif not isinstance(item.op, ops.Joined):
            (last if item.is_final else steps).append(Call(define(item), tuple(map(name, item.inputs))))
    writes = {name(parameter): name(value) for parameter, value in graph.writes}
    steps += [*(Copy(*pair) for pair in writes.items()), *last]
    outputs = [name(node) for node in graph.outputs]
    return Program(
        graph.name,
        inputs,
        constants,
        steps,
        outputs,
        writes,
        graph.hints,
        graph.equalities,
        context.options,
        context.decisions,
    )


def node_name(value: str) -> str:
    """The name that a value's node had, if that was made of words and numbers."""
    return value.partition("_")[2]
