"""The Program IR. Buffers and mutation exist only at this level, and all of it pickles as plain data.

A value is described by a Node without inputs, and referred to by its name.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

import sympy

from gk_backend.base.decisions import Decision
from gk_backend.base.machine import Machine
from gk_backend.base.options import Options
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.kernel.values import Kernel
from gk_backend.symbolic.shape_function import ShapeFunction
from gk_backend.symbolic.sizes import Size


@dataclass(frozen=True)
class Part:
    """A fused subgraph within a kernel, with the places of its operands among the kernel's buffers and sizes."""

    graph: LiteGraph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Unit:
    """A kernel with the subgraphs that it computes. Equal launches share one unit."""

    kernel: Kernel
    parts: tuple[Part, ...]
    machine: Machine


@dataclass(frozen=True)
class Alloc:
    value: Node


@dataclass(frozen=True)
class Reuse:
    """The value takes over the storage of `base`; with `as_is`, it holds its contents already.

    With `if_alone`, the base is lent by the caller, and the value gets new memory if anything else still holds it.
    """

    value: Node
    base: str
    as_is: bool = False
    if_alone: bool = False


@dataclass(frozen=True)
class View:
    value: Node
    base: str
    offset: Size


@dataclass(frozen=True)
class Piece(View):
    """A view that one launch fills. The pieces of a base do not overlap, and together they give it its value."""


@dataclass(frozen=True)
class Call:
    """A library call, a plan, or an item of the tuple that one returned; `value.op` says which."""

    value: Node
    operands: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    unit: Unit
    buffers: tuple[str, ...]
    sizes: tuple[Size, ...]
    roots: tuple[str, ...]  # for each of `writes`, the name of its node in the partitioned graph

    @property
    def reads(self) -> list[str]:
        return [self.buffers[slot] for part in self.unit.parts for slot in part.inputs]

    @property
    def writes(self) -> list[str]:
        return [self.buffers[slot] for part in self.unit.parts for slot in part.outputs]


@dataclass(frozen=True)
class Copy:
    """Gives an input its new value."""

    destination: str
    source: str


@dataclass(frozen=True)
class InferShapes:
    function: ShapeFunction
    results: tuple[sympy.Symbol, ...]


@dataclass(frozen=True)
class Free:
    names: tuple[str, ...]


Step: TypeAlias = Alloc | Reuse | View | Call | Launch | Copy | InferShapes | Free


@dataclass
class Program:
    name: str
    inputs: list[Node]
    constants: list[Node]
    steps: list[Step]
    outputs: list[str]
    writes: dict[str, str]  # for each input that the program changes, the name of its new value
    hints: dict[sympy.Symbol, int]
    equalities: list[tuple[Size, Size]]
    options: Options
    decisions: list[Decision] = field(default_factory=list)
    peak_bytes: int = 0
    #: Whether the caller vouches for the strides of the inputs, as Dynamo's guards do.
    guarded: bool = True

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def units(self) -> list[Unit]:
        return list(dict.fromkeys(launch.unit for launch in self.launches))

    def values(self) -> dict[str, Node]:
        defined = [step.value for step in self.steps if isinstance(step, (Alloc, Reuse, View, Call))]
        return {value.name: value for value in (*self.inputs, *self.constants, *defined)}

    def dump(self) -> str:
        lines = [f"{self.name}({', '.join(map(repr, self.inputs))}):", *(f"  {_text(step)}" for step in self.steps)]
        return "\n".join([*lines, f"  return {', '.join(self.outputs)}"])


def is_library_call(value: Node) -> bool:
    """One that does work, unlike a view or an allocation."""
    return isinstance(value.op, ops.Extern) and not (value.op.idle or value.op.native)


def lists_positions(step: Step) -> bool:
    """With the CPU target's own code."""
    return isinstance(step, Call) and isinstance(step.value.op, ops.Extern) and step.value.op.native


def is_idle_call(step: Step) -> bool:
    """One that only wraps or views its operands, so that its place among other steps does not matter."""
    op = step.value.op if isinstance(step, Call) else None
    return isinstance(op, ops.Extern) and op.idle and not (op.effect or op.barrier)


def is_kept_plan(value: Node) -> bool:
    """Whether a call gives the plan of a constant index, and so does no work after the first time."""
    return isinstance(value.op, ops.Plan) and value.op.recipe is not None


def names_used(step: Step) -> tuple[str, ...]:
    match step:
        case Reuse(_, base) | View(_, base):
            return (base,)
        case Call(_, operands) | Launch(_, operands):
            return operands
        case Copy(destination, source):
            return destination, source
    return ()


def _text(step: Step) -> str:
    match step:
        case Alloc(value):
            return f"{value!r} = alloc"
        case Reuse(value, base, if_alone=True):
            return f"{value!r} = reuse {base} if nothing else holds it"
        case Reuse(value, base) | View(value, base):
            return f"{value!r} = {type(step).__name__.lower()} {base}"
        case Call(value, operands):
            if not isinstance(value.op, ops.Extern):
                return f"{value!r} = {value.op.name}({', '.join(operands)})"
            return f"{value!r} = {value.op.target_name}({', '.join(operands)}){' in oneDNN' * value.op.onednn}"
        case Launch(unit):
            return f"launch {unit.kernel.name}({', '.join(step.reads)}) -> {', '.join(step.writes)}"
        case Copy(destination, source):
            return f"copy {source} -> {destination}"
        case InferShapes(function, results):
            return f"{', '.join(map(str, results))} = {function.name}({', '.join(map(str, function.arguments))})"
        case Free(names):
            return f"free {', '.join(names)}"
