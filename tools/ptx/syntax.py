"""A parsed module: its functions, their instructions and their operands."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

from ptx.formats import Array

WARP = 32
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"] + ["%laneid", "%warpid"]
CONTROL = ("bra", "brx", "ret", "exit", "bar", "barrier")
COLLECTIVES = ("shfl", "redux", "vote", "warp_barrier", "mma", "ldmatrix", "stmatrix")


class Register(NamedTuple):
    key: str  # unique in the module
    bits: int


class Address(NamedTuple):
    base: Register | int
    offset: int


class Negated(NamedTuple):
    predicate: Register


@dataclass(frozen=True)
class Instruction:
    """An operand is a Register, Address, Negated, the bits of a constant, a label, or a list of operands."""

    text: str
    opcode: str
    name: str
    types: tuple[str, ...]
    flags: frozenset[str]
    guard: Register | Negated | None
    operands: tuple[Any, ...]

    def flag(self, choices: Container[str]) -> str:
        return next((flag for flag in self.flags if flag in choices), "")


@dataclass
class Function:
    name: str
    results: list[Register]
    parameters: list[Register]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)  # of labels, for `brx`
    #: The runs of straight-line code, as start: end.
    runs: dict[int, int] = field(default_factory=dict)

    def finish(self) -> None:
        self.code.append(Instruction("ret", "ret", "ret", (), frozenset(), None, ()))
        targets = chain((each.operands[0] for each in self.code if each.name == "bra"), *self.tables.values())
        starts = {0, len(self.code), *(self.labels[target] for target in targets)}
        starts |= {pc for pc, each in enumerate(self.code) if each.name in COLLECTIVES}
        starts |= {pc + 1 for pc, each in enumerate(self.code) if each.name in CONTROL}
        self.runs = dict(pairwise(sorted(starts)))


@dataclass
class Module:
    """PTX with one kernel."""

    kernel: Function
    functions: dict[str, Function]
    variables: list[Array]  # in global memory
    local_bytes: int
    required_threads: int | None


def listed(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]
