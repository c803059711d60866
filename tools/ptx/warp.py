"""A warp's registers and control flow, and the table of what executes each instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptx.counters import Counters
from ptx.errors import Fault
from ptx.formats import DIRECTED, Array, bits_in, decoded, dtype_of, encoded, rounding, unsigned
from ptx.memory import WINDOWS, GlobalMemory, PrivateMemory
from ptx.syntax import COLLECTIVES, CONTROL, SPECIAL, WARP, Address, Function, Instruction, Module, Negated, Register


class Warp:
    """The warp with one number in each block of a batch. Lane `32 * b + l` is lane `l` of it in block `b`."""

    def __init__(
        self, module: Module, lanes: int, memory: GlobalMemory, shared: PrivateMemory, counters: Counters | None
    ) -> None:
        self.module, self.lanes, self.counters = module, lanes, counters
        self._last_access: object = None  # to global memory, in this run of straight-line code
        local = PrivateMemory("local", lanes, 1, 0, module.local_bytes)
        self.spaces: dict[str, GlobalMemory | PrivateMemory] = {
            "global": memory,
            "const": memory,
            "shared": shared,
            "local": local,
        }
        self.registers: dict[str, Array] = {}
        self.all_lanes = np.arange(lanes)
        self.mask: Array | None = None  # the lanes that execute the current instruction, unless all do

    def start(self, number: int, threads: int, ids: Array, grid: Sequence[int], arguments: Sequence[bytes]) -> None:
        lane, block = self.all_lanes % WARP, np.unravel_index(ids.repeat(WARP), grid, order="F")
        special = [number * WARP + lane, 0, 0, threads, 1, 1, *block, *grid, lane, number]
        for name, value in zip(SPECIAL, special, strict=True):
            self.registers[name] = np.array(value, np.uint32, ndmin=1)
        for parameter, argument in zip(self.module.kernel.parameters, arguments, strict=True):
            self.registers[parameter.key] = np.frombuffer(argument, np.uint8)[None]

    def run(self, function: Function, alive: Array) -> Iterator[bool]:
        """Yields whenever every lane that has not returned is at a barrier."""
        ready: dict[int, Array] = {0: alive}
        parked: dict[int, Array] = {}
        while ready or parked:
            if not ready:
                yield True
                ready, parked = parked, {}
            pc, here = self._choose(function, ready, alive)
            end, count = function.runs[pc], int(np.count_nonzero(here))
            if self.counters:
                self.counters.instructions += count * (end - pc)
                self._last_access = None
            for instruction in function.code[pc:end]:
                self._execute(instruction, None if count == self.lanes else here)
            last = function.code[end - 1]
            if last.name in CONTROL:
                taken = here if last.guard is None else here & self.bits(last.guard, 1)
                here = here & ~taken
                if last.name == "bra":
                    _join(ready, function.labels[last.operands[0]], taken)
                elif last.name == "brx":
                    for n, label in enumerate(function.tables[last.operands[1]]):
                        _join(ready, function.labels[label], taken & (self.bits(last.operands[0], 32) == n))
                elif last.name in ("ret", "exit"):
                    alive = alive & ~taken
                else:
                    _join(parked, end, taken)
            _join(ready, end, here)

    def _choose(self, function: Function, ready: dict[int, Array], alive: Array) -> tuple[int, Array]:
        """Take the lanes at the lowest program counter. At a collective, a lane waits for the rest of its warp."""
        for pc in sorted(ready):
            waiting = ready.pop(pc)
            if function.code[pc].name not in COLLECTIVES:
                return pc, waiting
            whole = (waiting | ~alive).reshape(-1, WARP).all(1).repeat(WARP)
            _join(ready, pc, waiting & ~whole)
            if (waiting & whole).any():
                return pc, waiting & whole
        raise Fault(f"part of a warp waits for ever in {function.name}, at: {function.code[min(ready)].text}")

    def _execute(self, instruction: Instruction, mask: Array | None) -> None:
        if instruction.guard is not None:
            guard = self.bits(instruction.guard, 1)
            mask = guard if mask is None else guard & mask
            count = np.count_nonzero(mask)
            if not count:
                return
            mask = None if count == len(mask) else mask
        self.mask = mask
        if mode := instruction.flag(DIRECTED):
            with rounding(mode):
                HANDLERS[instruction.name].run(self, instruction)
        else:
            HANDLERS[instruction.name].run(self, instruction)

    def bits(self, operand: Any, bits: int) -> Array:
        """The low bits of an operand, as unsigned integers."""
        if isinstance(operand, Register):
            held = self.registers.get(operand.key)
            return self.bits(-1, bits) if held is None else held.astype(unsigned(bits), copy=False)
        if isinstance(operand, Negated):
            return ~self.bits(operand.predicate, 1)
        return np.array([operand % (1 << bits)], unsigned(bits))

    def get(self, operand: Any, kind: str) -> Array:
        return decoded(self.bits(operand, bits_in(kind)), kind)

    def each(self, operand: Any, kind: str) -> Array:
        """With an entry for every lane, also where all agree."""
        value = self.get(operand, kind)
        return value if len(value) == self.lanes else value.repeat(self.lanes, 0)

    def set_bits(self, register: Any, value: Array) -> None:
        """A signed value is sign-extended to the register's width."""
        if register != "_":
            value = value.astype(unsigned(register.bits), copy=False)
            merged = value if self.mask is None else np.where(self.mask, value, self.bits(register, register.bits))
            self.registers[register.key] = merged

    def set(self, register: Any, value: Array, kind: str) -> None:
        bits = encoded(value, kind)
        self.set_bits(register, bits.view(dtype_of(kind[:3])) if kind in ("s8", "s16", "s32") else bits)

    def set_active(self, register: Any, values: Array) -> None:
        """`values` has entries for the executing lanes only."""
        if self.mask is not None:
            values, found = np.zeros(self.lanes, values.dtype), values
            values[self.mask] = found
        self.set_bits(register, np.ascontiguousarray(values))

    def active(self) -> Array:
        return self.all_lanes if self.mask is None else np.flatnonzero(self.mask)

    def parameter(self, register: Register) -> Array:
        """Its bytes, a row for each lane."""
        if register.key not in self.registers:
            self.registers[register.key] = np.full((self.lanes, register.bits // 8), 0xFF, np.uint8)
        return self.registers[register.key]

    def reach(
        self, op: Instruction, space: str, where: Address, lanes: Array, bits: int, count: int
    ) -> tuple[Array, Array]:
        """Check an access to `count` elements. Gives memory as such elements, and a row of indices for each lane."""
        size, width = bits // 8 * count, where.base.bits if isinstance(where.base, Register) else 64
        address = (self.each(where.base, f"s{width}")[lanes] + where.offset).astype(np.int64)
        if not space:
            space = next((name for name, base in WINDOWS.items() if address[0] >> 32 == base >> 32), "global")
            address = address - WINDOWS.get(space, 0)
        memory = self.spaces[space]
        offsets, allowed = memory.locate(address, lanes, size)
        for problem, bad in (("misaligned", address & size - 1 != 0), ("out-of-bounds", ~allowed)):
            if np.count_nonzero(bad):
                first = bad.argmax()
                access = f"{problem} {size}-byte access to {memory.name} address {address[first]:#x}"
                raise Fault(f"{access} by {self.describe(lanes[first])}, at: {op.text}")
        if self.counters and space == "global":
            # Triton may repeat a load for each element of a vector, and ptxas keeps only the first.
            last, self._last_access = self._last_access, (op.opcode, lanes.tobytes(), address.tobytes())
            if op.name != "ld" or last != self._last_access:
                self.counters.traffic[op.opcode].count(lanes // WARP, address, size)
        return memory.data.view(unsigned(bits)), (offsets // (bits // 8))[:, None] + np.arange(count)

    def describe(self, lane: int) -> str:
        thread, *block = (int(self.registers[name][lane]) for name in ("%tid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z"))
        return f"thread {thread} of block {tuple(block)} of {self.module.kernel.name}"


def _join(places: dict[int, Array], pc: int, lanes: Array) -> None:
    if np.count_nonzero(lanes):
        places[pc] = places[pc] | lanes if pc in places else lanes


class Handler(NamedTuple):
    run: Callable[[Warp, Instruction], None]
    flags: frozenset[str]


HANDLERS: dict[str, Handler] = {}


def handles(names: str, flags: str = "") -> Callable[[Callable[[Warp, Instruction], None]], None]:
    """Register what executes some instructions, with all the modifiers that it understands or may ignore."""
    return lambda run: HANDLERS.update(dict.fromkeys(names.split(), Handler(run, frozenset(flags.split()))))
