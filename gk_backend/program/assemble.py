"""Give the steps of a partitioned graph their buffers."""

from __future__ import annotations

import re
from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.fusion.groups import buffer_of
from gk_backend.fusion.partition import Fused
from gk_backend.ir.graph import CONSTANTS, LiteGraph, Node
from gk_backend.program.steps import Alloc, Call, Copy, Launch, Program, Step, View
from gk_backend.program.units import Units


def assemble(graph: LiteGraph, order: list[Fused | Node], context: Context) -> Program:
    values: dict[Node, Node] = {}
    constants: list[Node] = []

    def define(node: Node, **changes: object) -> Node:
        name = f"t{len(values)}_{re.sub(r'[^A-Za-z0-9]+', '_', node.name).strip('_')}"
        values[node] = replace(node, inputs=(), name=name, **changes)  # type: ignore[arg-type]
        return values[node]

    def name(node: Node) -> str:
        if node.op in CONSTANTS and node not in values:
            constants.append(define(node))
        return values[buffer_of(node)].name

    inputs = [define(node) for node in graph.inputs]
    units = Units(context)
    steps: list[Step] = []
    last: list[Step] = []
    for item in order:
        if isinstance(item, Fused):
            fresh = [
                (node, strides)
                for node, strides in zip(item.outputs, item.layouts, strict=True)
                if node.op != "scatter"
            ]
            steps += [Alloc(define(node, strides=strides, attrs={})) for node, strides in fresh]
            buffers = (*map(name, item.inputs), *(name(node) for node, _ in fresh))
            steps.append(Launch(units.of(item), buffers, item.sizes))
        elif item.op == "as_strided":
            steps.append(View(define(item), name(item.inputs[0]), item.attrs["offset"]))
        else:
            (last if item.attrs.get("final") else steps).append(Call(define(item), tuple(map(name, item.inputs))))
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
