"""A compiled graph in its user's terms: blocks of work, the ops that each holds, and the tensors between them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gk_backend.base.causes import Library, Reason
from gk_backend.base.words import Word
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node, Origin
from gk_backend.pipeline.compiled import is_native_plan
from gk_backend.program.steps import (
    Call,
    Copy,
    Launch,
    Piece,
    Program,
    Reuse,
    Step,
    View,
    is_kept_plan,
    lists_positions,
)


class Input(NamedTuple):
    name: str
    is_state: bool = False  # a parameter, a buffer, a constant, or something that forward saved
    is_declared: bool = False  # as a constant index


class Labels(NamedTuple):
    """What only PyTorch knows of a graph's inputs and outputs."""

    inputs: Mapping[str, Input]
    returned: int | None  # the outputs after these are saved for backward


class Mark(Word):
    """How an op writes its result."""

    IN_PLACE = "in place"
    ATOMIC = "atomic"
    IN_STRIPS = "in strips"
    SAVED = "saved"


@dataclass(eq=False)
class Op:
    """One op of the user's program, or as much of it as one block computes."""

    name: str
    origin: Origin
    reads: dict[Op | Input, Node] = field(default_factory=dict)  # where each operand comes from, and its type
    marks: set[Mark] = field(default_factory=set)
    nodes: list[Node] = field(default_factory=list)  # that a kernel computes for it
    writes: list[Node] = field(default_factory=list)  # to memory


@dataclass(eq=False)
class Block:
    """A fused subgraph, a plan of an index or a list of positions, or a library call."""

    kind: Literal["kernel", "plan", "library"]
    name: str
    step: Step  # of the final Program, where several subgraphs may share a launch
    ops: list[Op]
    reason: Reason | None = None  # for a library call


def call_of(step: Step, program: Program) -> tuple[str, Reason] | None:
    """The op and the reason, if a step is a library call."""
    match step:
        case Copy():
            return "aten.copy_.default", Reason(Library.NOT_IN_PLACE)
        case Call(Node(op=ops.Plan(recipe=None))) if not is_native_plan(step, program):
            return "aten.sort.stable", Reason(Library.GROUPING)
        case Call(Node(op=ops.Extern(idle=False, native=False) as call)):
            return call.target_name, call.reason
    return None


def short_name(op: str) -> str:
    """With "aten.native_layer_norm.default" as "layer_norm"."""
    return re.sub(r"^(?:aten|prims)\._?(?:native_)?(\w+)\.\w+$|\.default$", r"\1", op)


class Flow:
    """Built from the graph that was partitioned, the Program that this gave, and the Program after all passes."""

    def __init__(self, graph: LiteGraph, partitioned: Program, final: Program, labels: Labels) -> None:
        self.values = partitioned.values()
        self.blocks: list[Block] = []
        self.block_of: dict[Op, Block] = {}
        self.block_of_node: dict[str, Block] = {}
        self.writers: dict[str, Op] = {}  # the first of each value that a kernel writes
        given = zip(partitioned.inputs, graph.inputs, strict=True)
        self.inputs = {value.name: labels.inputs.get(node.name, Input(node.name)) for value, node in given}
        #: For each value, what has last written it.
        self.sources: dict[str, list[Op | Input]] = {name: [given] for name, given in self.inputs.items()}
        self.sources |= {
            v.name: [Input("constant", True)] for v in partitioned.constants if isinstance(v.op, ops.Tensor)
        }
        self._launches = {key: launch for launch in final.launches for key in _keys(launch)}
        self._reuses = {step.value.name: step for step in final.steps if isinstance(step, Reuse)}
        self._wholes: dict[str, str] = {}  # of the pieces
        self._nodes = {node.name: node for node in graph.ops}
        copies = [step for step in final.steps if isinstance(step, Copy)]
        calls = {step.value.name: step for step in final.steps if isinstance(step, Call)}
        for step in partitioned.steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Piece):
                self._wholes[step.value.name] = step.base
            elif isinstance(step, (View, Call)):
                last = calls.get(step.value.name, step)
                self._call(step, last, call_of(last, final))
            elif isinstance(step, Copy) and step in copies and (call := call_of(step, final)):
                name, origin = f"copy to {self.inputs[step.destination].name}", self.values[step.source].origin
                op = Op(name, origin, self._reads([step.source]), {Mark.IN_PLACE})
                self._add(Block("library", call[0], step, [op], call[1]))
        returned = partitioned.outputs[: labels.returned]
        self.results = [pair for name in returned for pair in self._reads([name]).items()]
        kept = self._reads(partitioned.outputs[len(returned) :])
        self.saved = {source: value for source, value in kept.items() if isinstance(source, Op)}
        for op in self.saved:
            op.marks.add(Mark.SAVED)

    def describe(self, value: str) -> str:
        source, *_ = self.sources.get(value) or [Input(value)]
        return f"`{source.name}`" if isinstance(source, Input) else f"the result of `{source.name}`"

    def _add(self, block: Block) -> None:
        self.blocks.append(block)
        self.block_of.update(dict.fromkeys(block.ops, block))

    def _reads(self, names: Iterable[str]) -> dict[Op | Input, Node]:
        tensors = (name for name in names if self.values[name].dtype is not None)
        return {source: self.values[name] for name in tensors for source in self.sources.get(name, ())}

    def _call(self, step: View | Call, last: Step, call: tuple[str, Reason] | None) -> None:
        value, operands = step.value, [step.base] if isinstance(step, View) else step.operands
        is_plan = isinstance(value.op, ops.Plan) and not is_kept_plan(value)
        if not (call or is_plan or lists_positions(step)):  # it does no work, like a view
            self.sources[value.name] = list(dict.fromkeys(s for name in operands for s in self.sources.get(name, ())))
            return
        name, reason = call or ("plan" if is_plan else "positions", None)
        label = "group by row" if isinstance(value.op, ops.Plan) else short_name(name)
        op = Op(label, value.origin, self._reads(operands))
        self._add(Block("library" if call else "plan", name, last, [op], reason))
        self.sources[value.name] = [op]

    def _launch(self, launch: Launch) -> None:
        final, (part,) = self._launches.get(_keys(launch)[0]), launch.unit.parts
        if final is None:  # a copy that took over its source
            self.sources.update({name: self.sources[self._reuses[name].base] for name in launch.writes})
            return
        # Equal layers share one subgraph, so each one's own lines and sizes are looked up in the whole graph.
        written = dict(zip(part.graph.outputs, launch.writes, strict=True))
        own = {node: self._nodes[name] for node, name in zip(part.graph.outputs, launch.roots, strict=True)}
        for node in reversed(part.graph.ops):
            own.update(zip(node.inputs, own[node].inputs, strict=True))
        reads = {node: self._reads([name]) for node, name in zip(part.graph.inputs, launch.reads, strict=True)}
        block = Block("kernel", final.unit.kernel.name, final, _ops(part.graph, own, reads))
        stores = (store for nest in launch.unit.kernel.nests for store in nest.stores)
        atomic = {launch.buffers[store.access.slot] for store in stores if store.atomic}
        for node, name in written.items():
            (op,) = self.sources[name] = list(reads[node])
            assert isinstance(op, Op)
            self.writers.setdefault(name, op)
            op.writes.append(own[node])
            if name in self._wholes:
                self.sources.setdefault(self._wholes[name], []).append(op)
            reuse = self._reuses.get(name)
            in_strips = isinstance(node.op, ops.Strips) or (isinstance(node.op, ops.Contract) and node.op.across)
            op.marks.update([Mark.ATOMIC] * (name in atomic) + [Mark.IN_STRIPS] * in_strips)
            op.marks.update([Mark.IN_PLACE] if reuse and (reuse.as_is or not isinstance(node.op, ops.Scatter)) else [])
            self.block_of_node[own[node].name] = block
        for node in part.graph.ops if launch.unit.kernel.staged else ():  # a refusal may name any root of a stage
            self.block_of_node.setdefault(own[node].name, block)
        self._add(block)


def _ops(graph: LiteGraph, own: Mapping[Node, Node], reads: dict[Node, dict[Op | Input, Node]]) -> list[Op]:
    """Group a subgraph's nodes by the op that they were expanded from. `reads` gets what reading each node means."""
    found: dict[int, Op] = {}
    for node in graph.ops:
        operands = {source: value for operand in node.inputs for source, value in reads.get(operand, {}).items()}
        only_moves = isinstance(node.op, (ops.View, ops.Store)) or not operands
        is_computed_here = len(operands) == 1 and next(iter(operands)) in found.values()
        if only_moves and (node not in graph.outputs or is_computed_here):
            reads[node] = operands
            continue
        # The nodes of one op share one Origin, but a store has that of the op which needs it.
        origin, is_store = own[node].origin, isinstance(node.op, ops.Store)
        name = ("copy" if operands else "fill") if is_store else short_name(origin.op) or node.op.name
        op = found.setdefault(id(node if is_store else origin), Op(name, origin))
        op.nodes.append(own[node])
        scatters = isinstance(node.op, (ops.Scatter, ops.Segment))
        if scatters and op.name in ("add", "sub"):  # `absorb_updates` has joined the two
            op.name = f"scatter and {op.name}"
        op.reads.update({source: value for source, value in operands.items() if source is not op})
        reads[node] = {op: own[node]}
    return list(found.values())


def _keys(launch: Launch) -> list[tuple[str, ...]]:
    """What identifies each subgraph of a launch, both before packing and after."""
    return [
        (part.graph.name, *(launch.buffers[slot] for slot in part.inputs + part.outputs)) for part in launch.unit.parts
    ]
