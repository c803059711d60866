"""Print values and stores as C++ statements, on scalars or on the lanes of one axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gk_backend.ir import ops
from gk_backend.ir import primitives as p
from gk_backend.ir.dtypes import Number
from gk_backend.ir.primitives import Combiner, Primitive
from gk_backend.kernel.scalar_ops import (
    After,
    Check,
    Const,
    InRange,
    Load,
    Narrow,
    OfIndex,
    Position,
    Reduction,
    Running,
)
from gk_backend.kernel.values import Buffer, Nest, Store, Value
from gk_backend.symbolic.index import Atom, Axis, Index, Loaded
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.schedule import Blocks, Temporary, counts_in_int32

STORAGE = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "b8",
}
#: A NaN that these give has the payload of an operand, or none.
_PASS_NANS_ON = {
    p.NEG,
    p.ABS,
    p.MAXIMUM,
    p.MINIMUM,
    p.ADD,
    p.SUB,
    p.MUL,
    p.DIV,
    p.FMA,
    p.SQRT,
    p.EXP,
    p.ONE_PLUS_EXP,
    p.LOG,
    p.TANH,
    p.ERF,
}
_ALSO_PASS_NANS_ON = Const, ops.Cast, ops.Select, After, Reduction


def compute_type(dtype: torch.dtype) -> str:
    return "i32" if dtype == torch.bool else STORAGE[dtype]


def literal(number: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "-1" if number else "0"
    if not dtype.is_floating_point:
        return f"{STORAGE[dtype]}({number if number > -(1 << 63) else '1ull << 63'})"
    suffix = "f" if dtype == torch.float32 else ""
    if math.isfinite(number):
        return f"{float(number)!r}{suffix}"
    return f'__builtin_nan{suffix}("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf{suffix}()"


def _with_tame_nans(nest: Nest, buffers: tuple[Buffer, ...]) -> set[Value]:
    """The floats whose NaNs can only be a bfloat16's or the processor's own, and so survive any rounding."""
    tame: set[Value] = set()
    for value in nest.values:
        op = value.op
        held = buffers[op.access.slot].dtype if isinstance(op, Load) else op.dtype if isinstance(op, Narrow) else None
        passes_on = op in _PASS_NANS_ON if isinstance(op, Primitive) else isinstance(op, _ALSO_PASS_NANS_ON)
        floats = [arg for arg in value.args if arg.dtype.is_floating_point]
        if held == torch.bfloat16 or (passes_on and tame.issuperset(floats)):
            tame.add(value)
    return tame


@dataclass(frozen=True)
class Lanes:
    """The innermost loop: `width` points of its axis at a time, of which `count` exist in the last step."""

    axis: Axis
    width: int
    count: str | None = None
    offset: int = 0  # of the first lane from the loop's variable, in a later copy of the body


@dataclass(frozen=True)
class Variable:
    """A temporary that has been declared."""

    temporary: Temporary
    name: str
    steps: dict[Axis, str]  # between the elements of a table; empty for a scalar
    length: Size

    @property
    def pointer(self) -> str:
        return self.name if self.steps else f"&{self.name}"


class Expressions:
    """Prints a value where it is first needed, and remembers it until that scope ends."""

    def __init__(
        self, code: Code, nest: Nest, blocks: Blocks, buffers: tuple[Buffer, ...], checks: list[Check]
    ) -> None:
        self.code, self.blocks, self.buffers, self.checks = code, blocks, buffers, checks
        self.tame = _with_tame_nans(nest, buffers)
        self.known: dict[Value, str | Variable] = {}  # a name, or a table to read it from
        self.running: dict[Value, Variable] = {}  # the total of each scan
        self.keeping: dict[Value, Variable] = {}  # the table to write a value to once it is computed
        self.lanes: Lanes | None = None
        self.has_streamed = False

    @contextmanager
    def scope(self, lanes: Lanes | None = None) -> Iterator[None]:
        """What is computed inside it is forgotten after it."""
        outside = dict(self.known), self.lanes
        self.lanes = lanes
        yield
        self.known, self.lanes = outside

    def pointer(self, slot: int) -> str:
        return self.code.parameter(self.buffers[slot].name)

    def varies(self, item: Value | Index | Atom) -> bool:
        return self.lanes is not None and self.lanes.axis in item.axes

    def name(self, value: Value) -> str:
        """The value's variable, after the statements that it needs."""
        if isinstance(value.op, Const):
            return literal(value.op.number, value.dtype)
        pending = [value]
        while pending:
            top = pending[-1]
            missing = (
                [x for x in top.operands if x not in self.known and not isinstance(x.op, Const)]
                if top not in self.known
                else []
            )
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self.known:
                self.known[top] = self.compute(top)
        held = self.known[value]
        if isinstance(held, Variable):
            held = self.known[value] = self.code.let(self.read(held))
        return held

    def spread(self, value: Value, vector: bool = True) -> str:
        """The value, on every lane if a vector is wanted."""
        return self.splat(self.name(value), vector and not self.varies(value))

    def splat(self, scalar: str, vector: bool = True) -> str:
        return f"splat<{self.lanes.width}>({scalar})" if vector and self.lanes else scalar

    def live(self, guard: Value | None, vector: bool) -> str | None:
        """The lanes that exist and pass the guard; None for all."""
        masks = [self.spread(guard, vector)] if guard is not None else []
        if vector and self.lanes and self.lanes.count:
            masks.append(f"first<{self.lanes.width}>({self.lanes.count})")
        return " & ".join(masks) or None

    def index(self, index: Index, vector: bool = False) -> str:
        """An index at the first lane, or as a vector."""
        parts = [self._atom(atom, vector) + f"*{self.code.size(scale)}" * (scale != 1) for atom, scale in index.terms]
        return " + ".join(parts + [self.code.size(index.constant)] * (index.constant != 0)) or "0"

    def _atom(self, atom: Atom, vector: bool) -> str:
        if isinstance(atom, Axis):
            spread = vector and self.lanes and atom is self.lanes.axis
            first = self._position(atom)
            return f"({first} + iota<i64, {self.lanes.width}>())" if spread and self.lanes else first
        if isinstance(atom, Loaded):
            name = self.name(atom.value)
            return name if atom.value.dtype == torch.int64 else f"cast<i64>({name})"
        divisor = atom.divisor if isinstance(atom.divisor, int) else f"most({self.code.size(atom.divisor)}, 1)"
        return f"(({self.index(atom.index, vector)}) {'%' if atom.remainder else '/'} {divisor})"

    def _position(self, axis: Axis) -> str:
        """At the first lane."""
        shifted = self.lanes and self.lanes.offset and axis is self.lanes.axis
        return f"({axis} + {self.lanes.offset})" if shifted and self.lanes else str(axis)

    def compute(self, value: Value) -> str:
        """A new variable for a value whose operands are at hand."""
        if isinstance(value.op, Running):
            self.accumulate(self.running[value], self.spread(value.args[0]))
            return self.code.let(self.read(self.running[value]))
        name = self._operation(value)
        if value in self.keeping:
            self.write(self.keeping[value], name)
        return name

    def _operation(self, value: Value) -> str:
        vector = self.varies(value)
        match op := value.op:
            case After():
                return self.code.let(self.spread(value.args[0], vector))
            case Load():
                return self.code.let(self._load(value))
            case Check():
                return self._checked(value, op)
            case OfIndex(index):
                text = self.index(index, True) if vector else f"i64({self.index(index)})"
                is_position = isinstance(op, Position)
                return self.code.let(text if is_position else f"less({text}, {self.splat('i64(0)', vector)})")
        if self.lanes and vector and (counted := counts_in_int32(value, self.lanes.axis)):
            first = self.splat(f"i32({self.index(counted)})")
            return self.code.let(f"{first} + iota<i32, {self.lanes.width}>()")
        args = [self.spread(arg, vector) for arg in value.args]
        source = value.args[0].dtype
        if isinstance(op, ops.Cast) and value.dtype == torch.bool:
            return self.code.let(f"not_equal({args[0]}, {self.splat(literal(0, source), vector)})")
        if isinstance(op, ops.Cast) and source == torch.bool:
            args[0] += " & 1"
        converts = isinstance(op, (ops.Cast, ops.Bitcast, Narrow))
        kind = (
            f"<{self._storage(op.dtype if isinstance(op, Narrow) else value.dtype, value.args[0])}>" if converts else ""
        )
        return self.code.let(f"gk::{op.name}{kind}({', '.join(args)})")

    def _storage(self, dtype: torch.dtype, source: Value) -> str:
        return "tame_bf16" if dtype == torch.bfloat16 and source in self.tame else STORAGE[dtype]

    def _load(self, value: Value) -> str:
        pointer, address = self.pointer(value.access.slot), value.access.address
        guard = value.args[0] if value.args else None
        zero = literal(0, value.dtype)
        if not self.lanes or not self.varies(address):
            text = f"load<1>({pointer} + {self.index(address)})"
            if guard is not None and self.varies(guard):
                mask = self.live(guard, True)
                return f"select({mask}, {self.splat(f'any({mask}) ? {text} : {zero}')}, {self.splat(zero)})"
            return text if guard is None else f"{self.name(guard)} ? {text} : {zero}"
        width, tail, step = self.lanes.width, self.lanes.count, address.stride(self.lanes.axis)
        masked = guard is not None and self.varies(guard)
        if step is None or (masked and step != 1):
            return (
                f"gather<{width}>({pointer}, {self.index(address, True)}, {self.live(guard, True) or self.splat('-1')})"
            )
        start = f"{pointer} + {self.index(address)}"
        if masked:
            return f"load_where<{width}>({start}, {self.live(guard, True)})"
        text = f"load<{width}>({start}{f', {tail}' if tail else ''})"
        text = text if step == 1 else f"load_strided<{width}>({start}, {self.code.size(step)}, {tail or width})"
        return text if guard is None else f"{self.name(guard)} ? {text} : {self.splat(zero)}"

    def _checked(self, value: Value, check: Check) -> str:
        vector, size = self.varies(value), check.extent if isinstance(check, InRange) else 0
        given, extent = self.spread(value.args[0], vector), f"i64({self.code.size(size)})"
        if not isinstance(check, InRange):
            result, given = self.code.let(given), self.splat("i64(0)", vector)
            bad = f"equal({result}, {self.splat(literal(0, value.dtype), vector)})"
        else:
            given = self.code.let(f"cast<i64>({given})") if value.args[0].dtype != torch.int64 else given
            result = self.code.let(f"{given} + ({given} >> 63 & {extent})" if check.wraps else given)
            zero, limit = self.splat("i64(0)"), self.splat(extent)
            bad = (
                f"(less({result}, {zero}) | less_equal({limit}, {result}))"
                if vector
                else f"-(u64({result}) >= u64({extent}))"
            )
        bad = " & ".join(filter(None, [bad, self.live(value.args[1] if len(value.args) > 1 else None, vector)]))
        self.checks += [check] * (check not in self.checks)
        culprit = f"first_where({bad}, {given})" if vector else given
        number = self.checks.index(check) + 1
        number *= 1 if isinstance(check, InRange) else -1
        self.code.line(f"if (any({bad})) return fail(failure, {number}, {culprit}, {extent});")
        return result

    def read(self, variable: Variable) -> str:
        if not variable.steps:
            return variable.name
        start = self._element(variable)
        if not self.lanes or self.lanes.axis not in variable.steps:
            return f"load<1>({start})"
        width, step = self.lanes.width, variable.steps[self.lanes.axis]
        if step == "1":
            return f"load<{width}>({start})"
        return f"load_strided<{width}>({start}, {step}, {self.lanes.count or width})"

    def write(self, variable: Variable, text: str) -> None:
        if not variable.steps:
            return self.code.line(f"{variable.name} = {text};")
        start = self._element(variable)
        if not self.lanes or self.lanes.axis not in variable.steps:
            return self.code.line(f"store<1>({start}, {text});")
        width, step = self.lanes.width, variable.steps[self.lanes.axis]
        if step == "1":
            return self.code.line(f"store<{width}>({start}, {text});")
        return self.code.line(f"store_strided<{width}>({start}, {step}, {text}, {self.lanes.count or width});")

    def accumulate(self, variable: Variable, text: str) -> None:
        self.write(variable, f"gk::{variable.temporary.value.combiner.primitive.name}({self.read(variable)}, {text})")

    def _element(self, table: Variable) -> str:
        """The address of the current point in a table, which covers only the task's blocks."""
        parts = [table.name]
        for axis, step in table.steps.items():
            position = self._position(axis)
            parts.append(f"({position} - {axis}_start)*{step}" if axis in self.blocks else f"{position}*{step}")
        return " + ".join(parts)

    def store(self, store: Store, overflow: Size | None = None) -> None:
        pointer, address = self.pointer(store.access.slot), store.access.address
        combine = store.combiner.primitive.name if store.combiner and store.combiner is not Combiner.REPLACE else None
        if self._storage(self.buffers[store.access.slot].dtype, store.value) == "tame_bf16" and not combine:
            pointer = f"(tame_bf16*){pointer}"

        def put(width: int, start: str, text: str, tail: str = "") -> str:
            text = f"gk::{combine}(load<{width}>({start}{tail}), {text})" if combine else text
            return f"store<{width}>({start}, {text}{tail});"

        guard = "" if store.guard is None else f"if ({self.name(store.guard)}) "
        if not self.lanes:
            return self.code.line(guard + put(1, f"{pointer} + {self.index(address)}", self.name(store.value)))
        width, tail, step = self.lanes.width, self.lanes.count, address.stride(self.lanes.axis)
        text, masked = self.spread(store.value), store.guard is not None and self.varies(store.guard)
        if step == 1 and overflow is not None and not (tail or combine or store.guard):
            self.has_streamed = True
            start = f"{pointer} + {self.index(address)}"
            return self.code.line(f"stream<{width}>({start}, {text}, {self.code.size(overflow)} >= 0);")
        if step == 1 and not masked:
            return self.code.line(
                guard + put(width, f"{pointer} + {self.index(address)}", text, f", {tail}" if tail else "")
            )
        if step and not masked and not combine:
            start = f"{pointer} + {self.index(address)}"
            return self.code.line(
                f"{guard}store_strided<{width}>({start}, {self.code.size(step)}, {text}, {tail or width});"
            )
        # Lanes may meet at one address, so they take turns.
        offsets = self.code.let(
            self.index(address, True) if self.varies(address) else self.splat(f"i64({self.index(address)})")
        )
        guard = f"if (lane({self.name(store.guard)}, l)) " if masked and store.guard else guard
        each = put(1, f"{pointer} + lane({offsets}, l)", f"lane({self.code.let(text)}, l)")
        unrolled = "" if tail else f'_Pragma("GCC unroll {width}") '  # a fixed lane is read from its register
        return self.code.line(f"{unrolled}for (int l = 0; l < {tail or width}; ++l) {guard}{each}")
