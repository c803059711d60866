"""Print values and stores as C++ statements, on scalars or on the lanes of one axis."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count

import torch

from gk_backend.ir.dtypes import Number
from gk_backend.ir.primitives import COMBINERS
from gk_backend.kernel.values import Buffer, Check, Nest, Store, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Atom, Axis, Index, Loaded
from gk_backend.symbolic.sizes import Size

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
    *("const", "cast", "select", "after", "reduce", "neg", "abs", "maximum", "minimum"),
    *("add", "sub", "mul", "div", "fma", "sqrt", "exp", "log", "tanh", "erf"),
}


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


def counts_in_int32(value: Value, axis: Axis) -> bool:
    """Whether a value is a position along the axis as an int32, which needs no 64-bit lanes."""
    narrowed = value.op == "cast" and value.dtype == torch.int32 and value.args[0].op == "index"
    return narrowed and value.args[0].attr.stride(axis) == 1


def _with_tame_nans(nest: Nest, buffers: tuple[Buffer, ...]) -> set[Value]:
    """The floats whose NaNs can only be a bfloat16's or the processor's own, and so survive any rounding."""
    tame: set[Value] = set()
    for value in nest.values:
        held = buffers[value.attr.slot].dtype if value.op == "load" else value.attr if value.op == "narrow" else None
        floats = [arg for arg in value.args if arg.dtype.is_floating_point]
        if held == torch.bfloat16 or (value.op in _PASS_NANS_ON and tame.issuperset(floats)):
            tame.add(value)
    return tame


@dataclass(frozen=True)
class Lanes:
    """The innermost loop: `width` points of its axis at a time, of which `count` exist in the last step."""

    axis: Axis
    width: int
    count: str | None = None


def interleaved(lines: list[str], lanes: Lanes, copies: int) -> list[str]:
    """A straight-line loop body for several consecutive vectors, statement by statement. They share accumulators."""
    own = re.findall(r"auto (\w+) =", "\n".join(lines))

    def copy(number: int) -> list[str]:
        names = {name: f"{name}_{number}" for name in own}
        names[str(lanes.axis)] = f"({lanes.axis} + {number * lanes.width})"
        return [re.sub(r"\w+", lambda word: names.get(word[0], word[0]), line) for line in lines]

    return list(chain.from_iterable(zip(lines, *map(copy, range(1, copies)), strict=True)))


@dataclass(frozen=True)
class Table:
    """A value for every point of some looped axes. Rows are padded, so a last step needs no mask."""

    name: str
    steps: dict[Axis, Size]
    address: str


class Statements:
    def __init__(self, nest: Nest, buffers: tuple[Buffer, ...], checks: list[Check]) -> None:
        self.buffers, self.checks, self.tame = buffers, checks, _with_tame_nans(nest, buffers)
        self.lines: list[str] = []
        self.known: dict[Value, str | Table] = {}
        self.lanes: Lanes | None = None
        self._depth = 1
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    @contextmanager
    def block(self, head: str = "", lanes: Lanes | None = None, end: str = "}") -> Iterator[None]:
        """A scope: what is computed inside it is forgotten after it."""
        outside = dict(self.known), self.lanes
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        self.lanes = lanes
        yield
        self.known, self.lanes = outside
        self._depth -= 1
        self.line(end)

    def varies(self, item: Value | Index | Atom) -> bool:
        return self.lanes is not None and self.lanes.axis in item.axes

    def name(self, value: Value) -> str:
        """The value's variable, after the statements that it needs."""
        if value.op == "const":
            return literal(value.attr, value.dtype)
        pending = [value]
        while pending:
            top = pending[-1]
            missing = (
                [x for x in top.operands if x not in self.known and x.op != "const"] if top not in self.known else []
            )
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self.known:
                self.known[top] = self._compute(top)
        held = self.known[value]
        if isinstance(held, Table):
            held = self.known[value] = self.let(self.read_table(held))
        return held

    def let(self, expression: str) -> str:
        name = self.fresh()
        self.line(f"auto {name} = {expression};")
        return name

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
        parts = [self._atom(atom, vector) + f"*{sizes.code(scale)}" * (scale != 1) for atom, scale in index.terms]
        return " + ".join(parts + [sizes.code(index.constant)] * (index.constant != 0)) or "0"

    def _atom(self, atom: Atom, vector: bool) -> str:
        if isinstance(atom, Axis):
            spread = vector and self.lanes and atom is self.lanes.axis
            return f"({atom} + iota<i64, {self.lanes.width}>())" if spread and self.lanes else str(atom)
        if isinstance(atom, Loaded):
            name = self.name(atom.value)
            return name if atom.value.dtype == torch.int64 else f"cast<i64>({name})"
        divisor = atom.divisor if isinstance(atom.divisor, int) else f"most({sizes.code(atom.divisor)}, 1)"
        return f"(({self.index(atom.index, vector)}) {'%' if atom.remainder else '/'} {divisor})"

    def _compute(self, value: Value) -> str:
        vector, op = self.varies(value), value.op
        if op == "after":
            return self.let(self.spread(value.args[0], vector))
        if op == "load":
            return self.let(self._load(value))
        if op in ("checked", "divisor"):
            return self._checked(value)
        if op in ("index", "negative"):
            index = self.index(value.attr, True) if vector else f"i64({self.index(value.attr)})"
            return self.let(index if op == "index" else f"less({index}, {self.splat('i64(0)', vector)})")
        if self.lanes and vector and counts_in_int32(value, self.lanes.axis):
            first = self.splat(f"i32({self.index(value.args[0].attr)})")
            return self.let(f"{first} + iota<i32, {self.lanes.width}>()")
        args = [self.spread(arg, vector) for arg in value.args]
        source = value.args[0].dtype
        if op == "cast" and value.dtype == torch.bool:
            return self.let(f"not_equal({args[0]}, {self.splat(literal(0, source), vector)})")
        if op == "cast" and source == torch.bool:
            args[0] += " & 1"
        template = {"cast": value.dtype, "bitcast": value.dtype, "narrow": value.attr}.get(op)
        kind = f"<{self._storage(template, value.args[0])}>" if template else ""
        return self.let(f"gk::{op}{kind}({', '.join(args)})")

    def _storage(self, dtype: torch.dtype, source: Value) -> str:
        return "tame_bf16" if dtype == torch.bfloat16 and source in self.tame else STORAGE[dtype]

    def _load(self, value: Value) -> str:
        pointer, address = self.buffers[value.attr.slot].name, value.attr.address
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
        text = text if step == 1 else f"load_strided<{width}>({start}, {sizes.code(step)}, {tail or width})"
        return text if guard is None else f"{self.name(guard)} ? {text} : {self.splat(zero)}"

    def _checked(self, value: Value) -> str:
        check, vector = value.attr, self.varies(value)
        given, extent = self.spread(value.args[0], vector), f"i64({sizes.code(check.extent)})"
        if value.op == "divisor":
            result, given = self.let(given), self.splat("i64(0)", vector)
            bad = f"equal({result}, {self.splat(literal(0, value.dtype), vector)})"
        else:
            given = self.let(f"cast<i64>({given})") if value.args[0].dtype != torch.int64 else given
            result = self.let(f"{given} + ({given} >> 63 & {extent})" if check.wraps else given)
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
        number *= 1 if value.op == "checked" else -1
        self.line(f"if (any({bad})) return fail(failure, {number}, {culprit}, {extent});")
        return result

    def read_table(self, table: Table) -> str:
        start = f"{table.name} + {table.address}"
        if not self.lanes or self.lanes.axis not in table.steps:
            return f"load<1>({start})"
        width, step = self.lanes.width, table.steps[self.lanes.axis]
        if step == 1:
            return f"load<{width}>({start})"
        return f"load_strided<{width}>({start}, {sizes.code(step)}, {self.lanes.count or width})"

    def write_table(self, table: Table, text: str) -> None:
        start = f"{table.name} + {table.address}"
        if not self.lanes or self.lanes.axis not in table.steps:
            self.line(f"store<1>({start}, {text});")
        elif table.steps[self.lanes.axis] == 1:
            self.line(f"store<{self.lanes.width}>({start}, {text});")
        else:
            step, width = sizes.code(table.steps[self.lanes.axis]), self.lanes.width
            self.line(f"store_strided<{width}>({start}, {step}, {text}, {self.lanes.count or width});")

    def store(self, store: Store) -> None:
        pointer, address = self.buffers[store.access.slot].name, store.access.address
        combine = COMBINERS.get(store.combiner or "")
        if self._storage(self.buffers[store.access.slot].dtype, store.value) == "tame_bf16" and not combine:
            pointer = f"(tame_bf16*){pointer}"

        def write(width: int, start: str, text: str, tail: str = "") -> str:
            text = f"gk::{combine}(load<{width}>({start}{tail}), {text})" if combine else text
            return f"store<{width}>({start}, {text}{tail});"

        guard = "" if store.guard is None else f"if ({self.name(store.guard)}) "
        if not self.lanes:
            return self.line(guard + write(1, f"{pointer} + {self.index(address)}", self.name(store.value)))
        width, tail, step = self.lanes.width, self.lanes.count, address.stride(self.lanes.axis)
        text, masked = self.spread(store.value), store.guard is not None and self.varies(store.guard)
        if step == 1 and not masked:
            return self.line(
                guard + write(width, f"{pointer} + {self.index(address)}", text, f", {tail}" if tail else "")
            )
        if step and not masked and not combine:
            start = f"{pointer} + {self.index(address)}"
            return self.line(f"{guard}store_strided<{width}>({start}, {sizes.code(step)}, {text}, {tail or width});")
        # Lanes may meet at one address, so they take turns.
        offsets = self.let(
            self.index(address, True) if self.varies(address) else self.splat(f"i64({self.index(address)})")
        )
        guard = f"if (lane({self.name(store.guard)}, l)) " if masked and store.guard else guard
        each = write(1, f"{pointer} + lane({offsets}, l)", f"lane({self.let(text)}, l)")
        unrolled = "" if tail else f'_Pragma("GCC unroll {width}") '  # a fixed lane is read from its register
        return self.line(f"{unrolled}for (int l = 0; l < {tail or width}; ++l) {guard}{each}")
