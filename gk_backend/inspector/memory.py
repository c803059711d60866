"""The bytes that a Program moves, and how long it holds each buffer. All sizes are the hinted ones."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import dataclass

from gk_backend.inspector.flow import call_of
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.pipeline.compiled import native_name
from gk_backend.program.memory import held_bytes, with_views
from gk_backend.program.steps import Alloc, Call, Free, Launch, Program, Reuse, Step, View, names_used
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import points

#: These read no more of an operand than they return.
_LOOKUPS = re.compile(r"aten\.(embedding|index|index_select|gather|take)\.")
#: These use only the shape of their operand.
_FILLS = re.compile(r"aten\.(\w+_like|new_\w+)\.")


def works(step: Step, program: Program) -> bool:
    return isinstance(step, Launch) or bool(native_name(step, program) or call_of(step, program))


def traffic(program: Program) -> dict[int, int]:
    """For the number of each step that does work, the least that it must read and write."""
    values = program.values()
    results: Counter[str] = Counter()  # the items of a tuple count for the call that returned it
    for step in program.steps:
        if isinstance(step, Call):
            results[step.operands[0] if isinstance(step.value.op, ops.TupleGetItem) else step.value.name] += bytes_of(
                step.value, program.hints
            )

    def moved(step: Step) -> int:
        operands = {name: bytes_of(values[name], program.hints) for name in names_used(step)}
        if isinstance(step, Launch):
            return _kernel_traffic(step, operands, program)
        if not isinstance(step, Call):
            return sum(operands.values())
        result, target = (
            results[step.value.name],
            step.value.op.target_name if isinstance(step.value.op, ops.Extern) else "",
        )
        if _LOOKUPS.match(target):
            return result + sum(min(result, size) for size in operands.values())
        return result + (0 if _FILLS.match(target) else sum(operands.values()))

    return {number: moved(step) for number, step in enumerate(program.steps) if works(step, program)}


def _kernel_traffic(launch: Launch, operands: dict[str, int], program: Program) -> int:
    kernel = launch.unit.kernel
    hints = {symbol: sizes.hint(size, program.hints) for symbol, size in zip(kernel.sizes, launch.sizes, strict=True)}
    touched: Counter[tuple[str, bool]] = Counter()

    def touch(slot: int, is_write: bool, count: int) -> None:
        if kernel.buffers[slot].within_tile is None:
            touched[launch.buffers[slot], is_write] += count * kernel.buffers[slot].dtype.itemsize

    for nest in kernel.nests:
        reads = [*nest.loads(), *(store.access for store in nest.stores if store.combiner)]
        for access, is_write in [*((load, False) for load in reads), *((s.access, True) for s in nest.stores)]:
            touch(access.slot, is_write, sizes.hint(points(access.address.axes), hints))
    for product in kernel.staged.products if kernel.staged else ():
        for slot in product.left, product.right, product.result:
            touch(slot, slot == product.result, sys.maxsize)
    return sum(min(size, operands[name]) for (name, _), size in touched.items())


def bytes_of(value: Node, hints: sizes.Hints) -> int:
    """An expanded axis has one element."""
    extents = [n for n, stride in zip(value.shape, value.strides or value.shape, strict=True) if stride != 0 or n == 0]
    return 0 if value.dtype is None else max(0, sizes.hint(sizes.product(extents), hints)) * value.dtype.itemsize


@dataclass
class Lifetime:
    """A value's stay in a buffer. Time counts the steps that do work."""

    value: str
    buffer: int  # in the order of allocation
    nbytes: int
    start: float
    stop: float
    is_reuse: bool = False


def lifetimes(program: Program) -> list[Lifetime]:
    found: list[Lifetime] = []
    tenants: dict[int, Lifetime] = {}  # the latest value in each buffer
    holders: dict[str, int] = {}
    references: Counter[int] = Counter()
    now, held = 0, [0, *held_bytes(program)]
    for number, step in enumerate(with_views(program).steps):
        match step:
            case Alloc(value) | Call(value) if (grown := held[number + 1] - held[number]) > 0:
                start = max(0, now - (isinstance(value.op, ops.TupleGetItem)))
                found.append(tenants.setdefault(number, Lifetime(value.name, number, grown, start, -1)))
                holders[value.name], references[number] = number, 1
            case Reuse(value, base) | View(value, base) if base in holders:
                buffer = holders[value.name] = holders[base]
                references[buffer] += 1
                if isinstance(step, Reuse):
                    earlier = tenants[buffer]
                    earlier.stop = now + 0.5
                    tenants[buffer] = Lifetime(value.name, buffer, earlier.nbytes, earlier.stop, -1, is_reuse=True)
                    found.append(tenants[buffer])
            case Free(names):
                for buffer in (holders[name] for name in names if name in holders):
                    references[buffer] -= 1
                    tenants[buffer].stop = -1 if references[buffer] else now
        now += works(step, program)
    for lifetime in found:
        lifetime.stop = now if lifetime.stop < 0 else lifetime.stop
    return found
