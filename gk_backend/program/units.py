"""From a fused subgraph to its kernel. Equal subgraphs are lowered once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from gk_backend.base.context import Context
from gk_backend.base.machine import Machine
from gk_backend.fusion.partition import Fused
from gk_backend.ir import ops
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import buffer_of
from gk_backend.kernel.lowering import Frame, Lowering
from gk_backend.kernel.scalar_ops import Access
from gk_backend.kernel.tiles import channels_last
from gk_backend.kernel.values import Buffer, Factors, Kernel, Nest, Product, Slabs, Tiles
from gk_backend.program.steps import Part, Unit
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Coordinates, flatten

MOST_NAME_WORDS = 5


class Units:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lowered: dict[Hashable, Unit] = {}
        self._names: Counter[str] = Counter()

    def of(self, fused: Fused) -> Unit:
        key = _structure(fused)
        if key not in self._lowered:
            self._lowered[key] = self._lower(fused)
        return self._lowered[key]

    def _lower(self, fused: Fused) -> Unit:
        graph, device = fused.graph, fused.outputs[0].device
        stem = _describe(graph)
        graph.name = f"{stem}_{self._names[stem]}"
        self._names[stem] += 1
        fresh = [node for node in graph.outputs if not isinstance(node.op, ops.Scatter)]
        slots = {node: slot for slot, node in enumerate([*graph.inputs, *fresh])}
        outputs = tuple(slots[buffer_of(node)] for node in graph.outputs)
        buffers = [
            Buffer(
                f"out{outputs.index(slot)}" if slot in outputs else node.name,
                node.dtype,
                slot in outputs,
                node.device != device,
            )
            for node, slot in slots.items()
        ]
        machine = self._context.machine(device)
        nests, cut, within_tile = _lowered_stages(fused, slots, machine)
        sources = dict.fromkeys(_comment(node.origin.source) for node in graph.ops if node.origin.source)
        symbols, hints = tuple(graph.hints), tuple(graph.hints.values())
        kernel = Kernel(graph.name, (*buffers, *within_tile), nests, symbols, hints, device, tuple(sources))
        kernel = replace(kernel, slabs=cut) if isinstance(cut, Slabs) else replace(kernel, tiles=cut)
        part = Part(graph, tuple(range(len(graph.inputs))), outputs, tuple(range(len(graph.hints))))
        return Unit(kernel, (part,), machine)


def _lowered_stages(
    fused: Fused, arguments: dict[Node, int], machine: Machine
) -> tuple[tuple[Nest, ...], Tiles | Slabs | None, list[Buffer]]:
    """`arguments` has the slots of the inputs and outputs. The buffers that only stages pass on follow those."""
    passed_on = [node for stage in fused.stages for node in _results(stage) if node not in fused.graph.outputs]
    slots = arguments | {node: slot for slot, node in enumerate(passed_on, len(arguments))}
    layouts = {node: node.strides for node in arguments}
    for node in passed_on:
        as_it_is = machine.is_gpu or isinstance(node.op, ops.Contract)
        layouts[node] = sizes.dense_strides(node.shape, None if as_it_is else channels_last(node.shape))

    def locate(node: Node, at: Coordinates) -> Access:
        strides = layouts[node]
        assert strides is not None
        return Access(slots[node], flatten(at, strides))

    nests: list[Nest] = []
    products: dict[Node, int] = {}  # with the number of nests before each
    leaves = set(fused.graph.inputs)
    for stage in fused.stages:
        if isinstance(stage, Node):
            products[stage] = len(nests)
        else:
            destinations = {node: partial(locate, buffer_of(node)) for node in stage.coordinates}
            nests.append(Lowering(leaves, locate).nest(stage, destinations))
        leaves.update(_results(stage))
    if not products:
        return tuple(nests), None, []
    cut: Tiles | Slabs
    if isinstance((first := next(iter(products))).op, ops.Contract):
        each = (_product(node, slots, layouts, after) for node, after in products.items())
        cut = Tiles(first.op.cut.rows, first.op.cut.strips, first.op.cut.strip, first.op.cut.tile, tuple(each))
    else:
        cut = Slabs(first.shape[0], first.shape[1], tuple(_factors(node, slots, n) for node, n in products.items()))
    widths = (cut.columns if isinstance(cut, Slabs) else sizes.exact_div(node.numel, cut.rows) for node in passed_on)
    buffers = [
        Buffer(f"tile{number}", node.dtype, written=True, within_tile=width)
        for number, (node, width) in enumerate(zip(passed_on, widths, strict=True))
    ]
    return tuple(nests), cut, buffers


def _factors(node: Node, slots: dict[Node, int], after: int) -> Factors:
    op, (left, right) = node.op_as(ops.SlabProduct), node.inputs
    layouts = left.shape, left.strides or (), right.shape, right.strides or ()
    return Factors(op, slots[left], slots[right], slots[node], *layouts, op.depth(left.shape, right.shape), after)


def _results(stage: Frame | Node) -> list[Node]:
    return [stage] if isinstance(stage, Node) else list(stage.coordinates)


def _product(node: Node, slots: dict[Node, int], layouts: Mapping[Node, sizes.Shape | None], after: int) -> Product:
    left, right = node.inputs
    assert right.strides is not None
    operands = slots[left], slots[right], slots[node]
    if isinstance(node.op, ops.BatchContract):
        left_steps, right_steps = node.op.as_read(layouts[left] or (), layouts[right] or ())
        (_, height, depth), (*_, width) = node.op.as_read(left.shape, right.shape)
        return Product(*operands, depth, width, right_steps, False, after, height, left_steps)
    return Product(*operands, left.shape[1], right.shape[1], right.strides, node.op_as(ops.Contract).across, after)


def _structure(fused: Fused) -> Hashable:
    graph = fused.graph
    nodes = [*graph.inputs, *graph.ops]
    scalars = [operand for node in graph.ops for operand in node.inputs if isinstance(operand.op, ops.Scalar)]
    return (
        tuple((n.name, n.op.key(), repr(n.inputs), n.shape, n.dtype, n.strides, n.device) for n in nodes + scalars),
        tuple(node.name for node in graph.outputs),
        tuple(stage.name if isinstance(stage, Node) else _frame_structure(stage) for stage in fused.stages),
    )


def _frame_structure(frame: Frame) -> Hashable:
    axes = {axis for at in frame.coordinates.values() for index in at for axis in index.axes}.union(frame.owner)
    extents = tuple((axis.extent, repr(axis.limits)) for axis in sorted(axes, key=lambda axis: axis.number))
    return repr((frame.owner, frame.coordinates)), extents


def _describe(graph: LiteGraph) -> str:
    """A name from the ops, such as "index_mul_segment_sum"."""
    words: dict[str, None] = {}
    for node in graph.ops:
        if isinstance(node.op, (ops.Segment, ops.Scatter)):
            words[f"{node.op.name}_{node.op.combiner}"] = None
        elif not isinstance(node.op, (ops.View, ops.Store)):
            words[node.origin.op.split(".")[1] if node.origin.op.count(".") == 2 else node.op.name] = None
    chosen = [word.removeprefix("_").removeprefix("native_") for word in words]
    if len(chosen) > MOST_NAME_WORDS:
        del chosen[MOST_NAME_WORDS // 2 : -(MOST_NAME_WORDS + 1) // 2]
    return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(chosen)).strip("_") or ("fill" if is_fill(graph) else "copy")


def is_fill(graph: LiteGraph) -> bool:
    return all(isinstance(node.op, ops.Store) and fill_value(node.inputs[0]) is not None for node in graph.outputs)


def _comment(text: str) -> str:
    """Text that cannot end or continue a line comment, in C++ or in Python."""
    return re.sub(r"[^ -~]|\\", "?", text[:160])
