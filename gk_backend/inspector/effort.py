"""Count what each op and each step of a graph has to do, at given sizes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from gk_backend.base.context import Context
from gk_backend.base.cost import Work, multiply_add_cost
from gk_backend.inspector import memory
from gk_backend.inspector.flow import Block, Flow, Op, call_of, short_name
from gk_backend.ir import ops
from gk_backend.ir.graph import CPU, Node
from gk_backend.pipeline.compiled import native_name
from gk_backend.program.steps import Call, Launch, Program, Step, names_used
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Hints

#: The two operands that each multiplies come last.
_PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"


class Effort(NamedTuple):
    moved_bytes: int = 0  # the least, with each operand once
    indexed_bytes: int = 0  # that are gathered or scattered, with each row as often as it is
    multiply_adds: int = 0
    other_operations: int = 0  # in additions

    @property
    def operations(self) -> int:
        return 2 * self.multiply_adds + self.other_operations


def total(*efforts: Effort) -> Effort:
    return Effort(*map(sum, zip(*efforts, strict=True)))


class StepEffort(NamedTuple):
    name: str
    reason: str  # why it is a library call; empty for generated code
    effort: Effort
    estimate: float  # in seconds
    shares: dict[Op, float]  # of its work, which is all that tells the ops of one kernel apart
    largest: Node | None  # of the values that it reads, computes or writes
    dtype: torch.dtype  # of its products


class Efforts:
    def __init__(self, program: Program, flow: Flow, measured: Hints | None = None) -> None:
        """`measured` are the sizes of a call."""
        self.program, self.flow = replace(program, hints={**program.hints, **(measured or {})}), flow
        self._values = program.values()
        devices = (value.device for value in self._values.values())
        self.device = max(devices, key=lambda each: each.type == "cuda", default=CPU)
        self.machine = Context(program.options).machine(self.device)

    def steps(self) -> dict[int, StepEffort]:
        """By their numbers, those that do work."""
        blocks: dict[Step, list[Block]] = {}
        for block in self.flow.blocks:
            blocks.setdefault(block.step, []).append(block)
        traffic, steps = memory.traffic(self.program).items(), self.program.steps
        return {number: self._step(steps[number], blocks.get(steps[number], []), moved) for number, moved in traffic}

    def _step(self, step: Step, blocks: list[Block], moved: int) -> StepEffort:
        each = {op: self.of(op) for block in blocks for op in block.ops}
        effort = total(Effort(), *each.values())._replace(moved_bytes=moved)
        values = [*(node for op in each for node in op.nodes), *(self._values[name] for name in names_used(step))]
        values += [step.value] if isinstance(step, Call) else []
        largest = max((value for value in values if value.dtype), key=self.bytes_of, default=None)
        factors = (node.inputs[0] for op in each for node in op.nodes if self._multiply_adds(node))
        dtype = next(factors, largest).dtype if largest and effort.multiply_adds else torch.float32
        weights = Counter({op: self.seconds(own, dtype, overlaps=False) + 1e-12 for op, own in each.items()})
        shares = {op: weight / weights.total() for op, weight in weights.items()}
        own = step.unit.kernel.name if isinstance(step, Launch) else native_name(step, self.program)
        name, reason = call_of(step, self.program) or (own, "")
        estimate = self.machine.launch_seconds + self.seconds(effort, dtype)
        return StepEffort(str(name), str(reason), effort, estimate, shares, largest, dtype)

    def of(self, op: Op) -> Effort:
        block = self.flow.block_of[op]
        from_memory = [value for source, value in op.reads.items() if self.flow.block_of.get(source) is not block]  # type: ignore[arg-type]
        indexed = sum(map(self._indexed_bytes, op.nodes))
        # A lookup reads no more of its table than it returns.
        read = sum(min(size, indexed or size) for size in map(self.bytes_of, from_memory))
        moved = read + sum(map(self.bytes_of, op.writes))
        if isinstance(block.step, Call):
            return Effort(moved + self.bytes_of(block.step.value), multiply_adds=self._of_call(block.step))
        return Effort(moved, indexed, sum(map(self._multiply_adds, op.nodes)), sum(map(self._additions, op.nodes)))

    def seconds(self, effort: Effort, dtype: torch.dtype = torch.float32, overlaps: bool = True) -> float:
        """By the planner's model of the machine, which only ranks alternatives."""
        products = effort.multiply_adds * multiply_add_cost(dtype, self.machine) if dtype.is_floating_point else 0
        traffic, operations = max(effort.moved_bytes, effort.indexed_bytes), effort.other_operations + products
        works = [Work(0, traffic, operations)] if overlaps else [Work(0, traffic), Work(0, 0, operations)]
        return sum(work.seconds(self.machine) for work in works)

    def bytes_of(self, value: Node) -> int:
        return memory.bytes_of(value, self.program.hints)

    def shape(self, value: Node) -> list[int]:
        return [sizes.hint(size, self.program.hints) for size in value.shape]

    def _count(self, value: Node) -> int:
        return math.prod(self.shape(value))

    def _indexed_bytes(self, node: Node) -> int:
        match node.op:
            case ops.Scatter() if any(map(_is_data, node.inputs[3:])):
                return self.bytes_of(node.inputs[1])
            case ops.Segment():
                return self.bytes_of(node.inputs[0])
            case ops.Take() if any(map(_is_data, node.inputs[1:])):
                return self.bytes_of(node)
        return 0

    def _additions(self, node: Node) -> int:
        match node.op:
            case ops.Elementwise() if not isinstance(node.op, (ops.Cast, ops.Bitcast)):
                return node.op.cost * self._count(node)
            case ops.Reduction() | ops.Scan():
                return self._count(node.inputs[0])
            case ops.Scatter():
                return self._count(node.inputs[1])
        return 0

    def _multiply_adds(self, node: Node) -> int:
        match node.op:
            case ops.SlabProduct():
                depth = sizes.hint(node.op.depth(*(each.shape for each in node.inputs[:2])), self.program.hints)
                return self._count(node) * depth // getattr(node.op, "strips", 1)
            case ops.Contract():
                return self._count(node.inputs[0]) * self.shape(node)[-1]
        return 0

    def _of_call(self, call: Call) -> int:
        """The multiply-adds of a product, a convolution or attention. Those of other ops are not counted."""
        op = call.value.op
        if not isinstance(op, ops.Extern):
            return 0
        name, shapes = short_name(op.target_name), [self.shape(self._values[each]) for each in call.operands]
        given = [shapes[arg.position] for arg in op.args if isinstance(arg, ops.Operand)]
        if name in _PRODUCTS:
            return math.prod([*given[-2], *given[-1][1:][-1:]])
        if name == "convolution":
            return math.prod([*(given[0] if op.args[6] else self.shape(call.value)), *given[1][1:]])
        if name == "convolution_backward":
            return math.prod([*given[bool(op.args[7])], *given[2][1:]]) * sum(op.args[10][:2])
        if name.startswith("scaled_dot_product"):
            (query, key, value), products = (given[1:4], 2.5) if "backward" in name else (given[:3], 1)
            return int(products * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))
        return 0


def _is_data(index: Node) -> bool:
    """Unlike an index that is computed from positions, as for a diagonal or a pad."""
    seen = {index}
    for node in (pending := [index]):
        if not isinstance(node.op, (ops.Elementwise, ops.View, ops.Iota, ops.Scalar)):
            return True
        pending += (new := set(node.inputs) - seen)
        seen |= new
    return False
