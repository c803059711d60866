"""The faults that can be read off a kernel compiled for sm_90."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch

from gk_backend.base.machine import H100
from gk_backend.compat.triton_usage import resource_usage, spilled_bytes
from gk_backend.kernel.scalar_ops import Access, Load
from gk_backend.kernel.tiles import with_tile_sizes
from gk_backend.kernel.values import Kernel, Value, loaded_in, reachable
from gk_backend.runtime.target import Source
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Divided
from gk_backend.targets.triton.buckets import bucket_of
from gk_backend.targets.triton.compiled import ALIGNMENT
from gk_backend.targets.triton.scheduler import scheduled
from gk_backend.targets.triton.tiling import Tiling

WARP = 32
#: ptxas may contract an add or a multiply that names no rounding.
INEXACT = re.compile(r"\.approx|\.full|\.ftz|^(fma|mad)\..*f(16|32|64)|^(add|sub|mul)\.b?f(16|32|64)")
#: Source lines whose arithmetic is meant to be fused or approximate. The online softmax calls libdevice's exp.
MAY_BE_INEXACT = re.compile(r"libdevice\.(?!nearbyint|trunc|copysign)|tl\.(fma|dot)|gk\.exponentials_")


class Instruction(NamedTuple):
    name: str
    line: str | None  # of the kernel; "" for one in a device function, and None if the compiler lost track

    @property
    def bytes(self) -> int:
        lanes, bits, pairs = re.findall(r"(?:\.v(\d))?\.(?:[bsuf]|bf)(\d+)(x2)?$", self.name)[0]
        return int(lanes or 1) * int(bits) // 8 * (2 if pairs else 1)


class MachineCode:
    """`kernel` has the real sizes as its hints, and `largest` counts the elements of its largest buffer."""

    def __init__(self, kernel: Kernel, source: Source, compiled: Any, largest: int) -> None:
        self.source, self.compiled, self.largest = source, compiled, largest
        self._widths = kernel.widths
        self._schedule = scheduled(kernel, bucket_of(kernel, kernel.hints), H100)
        self.kernel = replace(self._schedule.kernel, hints=kernel.hints)
        if kernel.tiles:
            self.kernel = with_tile_sizes(self.kernel)

    @cached_property
    def resources(self) -> dict[str, int]:
        return resource_usage(self.compiled)

    @cached_property
    def instructions(self) -> set[Instruction]:
        ptx, lines = self.compiled.asm["ptx"], dict(enumerate(self.source.text.splitlines(), 1))
        own = re.findall(r'\.file\s+(\d+)\s+"[^"]*<graphkernel', ptx)
        # Inline assembly counts its own lines onward from that of its statement.
        ptx = re.sub(r"(?s)// begin inline asm.*?// end inline asm", lambda asm: re.sub(r"\.loc.*", "", asm[0]), ptx)
        found, line = set(), None
        for text in ptx.splitlines():
            if place := re.match(r"\s*\.loc\s+(?:.*inlined_at )?(\d+) (\d+)", text):
                line = lines.get(int(place[2])) if place[1] in own else "" if int(place[2]) else None
            elif op := re.match(r"\s*(?:@!?%\w+\s+)?([a-z]\w*\.[\w.:]+)\s", text):
                found.add(Instruction(op[1], line))
        return found

    @cached_property
    def accesses(self) -> list[Instruction]:
        """From the LLVM IR, where each piece of inline assembly has one line."""
        ir, lines = self.compiled.asm["llir"], [None, *self.source.text.splitlines()]
        places = re.findall(r"(!\d+) = (?:distinct )?!DILocation\(line: (\d+)(?:.*inlinedAt: (!\d+))?", ir)
        callers = {place: (int(line), caller) for place, line, caller in places}

        def line_of(place: str) -> str | None:
            line, caller = callers[place]
            return line_of(caller) if caller else lines[line]

        found = re.findall(r"((?:ld|st|atom|red)\.global[\w.:]+).*!dbg (!\d+)", ir)
        return list(dict.fromkeys(Instruction(name, line_of(place)) for name, place in found))

    def faults(self) -> list[str]:
        checks = self.spills, self.rounding, self.scalars, self.atomics, self.wide_arithmetic, self.divisions
        return list(dict.fromkeys(fault for check in checks for fault in check()))

    def spills(self) -> Iterator[str]:
        if spilled := spilled_bytes(self.compiled):
            yield f"spills {spilled} bytes"

    def rounding(self) -> Iterator[str]:
        for name, line in sorted(self.instructions, key=str):
            if INEXACT.search(name) and not MAY_BE_INEXACT.search(self.source.text if line is None else line):
                yield f"inexact arithmetic: {name}"

    def scalars(self) -> Iterator[str]:
        for slot in self._vector_slots():
            name, dtype = self.source.launch.types[slot][0], self.kernel.buffers[slot].dtype
            for op in self.accesses:
                has_vectors = op.name.startswith(("ld", "st")) or re.search(r"add\..*f(16|32)", op.name)
                if has_vectors and op.bytes <= dtype.itemsize and re.search(rf"\({name}\b", op.line or ""):
                    yield f"scalar access to the aligned rows of {name}: {op.name}"

    def atomics(self) -> Iterator[str]:
        for name, _ in self.accesses:
            if name.startswith(("atom", "red")) and ".relaxed" not in name:
                yield f"atomic is not relaxed: {name}"

    def wide_arithmetic(self) -> Iterator[str]:
        """Scalars are exempt: a program computes them once."""
        ir = self.compiled.asm["ttir"]
        if "xf64>" in ir and not any(b.dtype == torch.float64 and not b.on_host for b in self.kernel.buffers):
            yield "float64 arithmetic"
        if self.largest < 2**30 and re.search(r"tt\.addptr .*xi64>", ir):
            yield "64-bit index arithmetic"

    def divisions(self) -> Iterator[str]:
        indices = [index for nest in self.kernel.nests for index in nest.indices()]
        for atom in (atom for index in indices for atom in index.atoms() if isinstance(atom, Divided)):
            splittable = any(
                sympy.denom(sympy.cancel(axis.extent * scale / sympy.sympify(atom.divisor))) == 1
                for axis, scale in atom.index.terms
                if isinstance(axis, Axis) and not axis.ragged and scale == 1
            )
            if splittable and not isinstance(atom.divisor, int):
                yield f"division by {atom.divisor}, which splitting an axis avoids"

    def _vector_slots(self) -> list[int]:
        """The buffers whose every access could move several elements a thread."""
        verdicts: dict[int, bool] = {}
        for schedule, tiling in zip(self._schedule.nests, self.source.launch.tilings, strict=True):
            nest = schedule.nest
            uses = [(value.access, value.args) for value in nest.values if isinstance(value.op, Load)]
            uses += [(store.access, (store.guard,) if store.guard else ()) for store in nest.stores]
            for access, guards in uses:
                fits = self._fills_threads(access, schedule.axes, tiling) and self._has_aligned_rows(access, guards)
                fits &= not self._is_one_a_row(access, [other for other, _ in uses])
                verdicts[access.slot] = verdicts.get(access.slot, True) and fits
        return [slot for slot, fits in verdicts.items() if fits and slot < len(self.kernel.arguments)]

    def _is_one_a_row(self, access: Access, others: list[Access]) -> bool:
        """Such as an index. Vectors of those would take a variant for each remainder of the row count."""
        extents = [axis.extent for axis in access.address.axes if access.address.stride(axis) == 1]
        counts_rows = bool(sizes.symbols_in(extents) - self._widths)
        return counts_rows and any(access.address.axes < other.address.axes for other in others)

    def _fills_threads(self, access: Access, order: Iterable[Axis], tiling: Tiling) -> bool:
        blocks = (d.block for axis, d in zip(order, tiling.dimensions, strict=True) if axis in access.address.axes)
        return math.prod(blocks) >= 2 * WARP * self.compiled.metadata.num_warps

    def _has_aligned_rows(self, access: Access, guards: tuple[Value, ...]) -> bool:
        address, lanes = access.address, ALIGNMENT // self.kernel.buffers[access.slot].dtype.itemsize
        row = next((axis for axis in address.axes if address.stride(axis) == 1 and not axis.ragged), None)
        by_data = [*loaded_in([address]), *(value for value in reachable(guards) if isinstance(value.op, Load))]
        if row is None or any(row in value.axes for value in by_data):
            return False
        steps = [row.extent, address.constant, *(scale for atom, scale in address.terms if atom is not row)]
        return all(self.kernel.hint(step) % lanes == 0 for step in steps)
