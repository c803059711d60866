"""Print a scheduled kernel as C++: a function for each nest, and an entry with a C ABI that shares out their tasks."""

from __future__ import annotations

from dataclasses import dataclass

import sympy

from gk_backend.kernel.scalar_ops import Check
from gk_backend.kernel.slabs import SLAB_SIZES
from gk_backend.kernel.tiles import COUNT, STRIP, TILE
from gk_backend.kernel.values import Kernel
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.printing.nests import NestPrinter
from gk_backend.targets.cpu.printing.slabs import SlabPrinter
from gk_backend.targets.cpu.printing.tiles import TilePrinter
from gk_backend.targets.cpu.schedule import NestSchedule, Schedule

_CONTEXT = ("char* scratch", "Failure* failure")


@dataclass(frozen=True)
class Entry:
    """The function takes a pointer for each buffer, the sizes, the thread count, scratch memory and a Failure."""

    kernel: Kernel
    sizes: tuple[sympy.Symbol, ...]
    thread_scratch: Size  # bytes for each thread
    hub_scratch: Size
    checks: tuple[Check, ...]


def print_kernel(schedule: Schedule) -> tuple[str, Entry]:
    kernel, functions, entry = schedule.kernel, _Functions(schedule.kernel), Code()
    headers, symbols = ["maths", "memory", "parallel"], kernel.sizes
    if kernel.staged:
        calls = [functions.define(f"{kernel.name}_nest{n}", nest, False) for n, nest in enumerate(schedule.nests)]
        scratch = (TilePrinter if kernel.tiles else SlabPrinter)(entry, schedule).print(calls), 0
        headers += ["tiles"] if kernel.tiles else ["depthwise", "filter_gradients", "planes"]
        symbols = tuple(each for each in symbols if each not in (STRIP, TILE, COUNT, *SLAB_SIZES))
    else:
        scratch = _print_nests(schedule, functions, entry)
    includes = [f'#include "{header}.h"' for header in headers]
    preamble = "\n".join([*(f"// {line}" for line in kernel.sources), *includes, "using namespace gk;"])
    names = [*(buffer.name for buffer in kernel.arguments), *(symbol.name for symbol in symbols), "threads"]
    parameters = [*(f"{functions.types[name]} {name}" for name in names), *_CONTEXT]
    last = "\n".join([f'extern "C" void {kernel.name}({", ".join(parameters)}) {{', *entry.lines, "}\n"])
    return "\n\n".join([preamble, *functions.texts, last]), Entry(kernel, symbols, *scratch, tuple(functions.checks))


def _print_nests(schedule: Schedule, functions: _Functions, entry: Code) -> tuple[Size, Size]:
    """Threads share each nest by itself. Gives the scratch memory of a thread, and that for hubs."""
    kernel = schedule.kernel
    thread_scratch: Size = 0
    hub_scratch: Size = 0
    if any(nest.hubs for nest in schedule.nests):
        entry.line("bool has_hubs[1] = {};")
    for number, nest in enumerate(schedule.nests):
        name, tasks = f"{kernel.name}_nest{number}", entry.size(sizes.product(nest.task_digits()))
        call, scratch = functions.define(name, nest, for_hubs=False)
        thread_scratch = sizes.add(thread_scratch, scratch)
        chunks, work = nest.chunks, f"({entry.size(nest.work)}) / 2"
        grain = f"most(1, least({chunks.most_tasks}, {tasks} / ({chunks.per_thread} * threads)))" if chunks else "0"
        with entry.braces(f"parallel({tasks}, {grain}, {work}, threads, [&](i64 begin, i64 end, i64 thread)", "});"):
            entry.line(f"{call}scratch + thread * {entry.size(scratch)}, failure, begin, end);")
        if nest.hubs:
            call, scratch = functions.define(f"{name}_hubs", nest, for_hubs=True)
            hub_scratch = sizes.add(hub_scratch, sizes.mul(scratch, nest.hubs.pieces + 1))
            entry.line(f"if (*has_hubs) {call}scratch, failure, 0, {tasks}, {entry.size(scratch)});")
    return thread_scratch, hub_scratch


class _Functions:
    """Those of one kernel. Nests that differ only in their operands, as an optimiser's do, share one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.types = {b.name: f"{'' if b.written else 'const '}{STORAGE[b.dtype]}*" for b in kernel.buffers}
        self.types |= dict.fromkeys([*(symbol.name for symbol in kernel.sizes), "threads"], "i64")
        self.types["has_hubs"] = "bool*"
        self.checks: list[Check] = []
        self.texts: list[str] = []
        self._names: dict[str, str] = {}  # by their anonymous text

    def define(self, name: str, nest: NestSchedule, for_hubs: bool) -> tuple[str, Size]:
        """The start of a call, and the bytes of scratch memory that it needs."""
        may_share = len(self.kernel.nests) > 1
        code, text = self._print(nest, for_hubs, anonymous=may_share)
        if text not in self._names:
            self._names[text] = name
            self.texts.append(f"static void {name}{self._print(nest, for_hubs, False)[1] if may_share else text}")
        arguments = "".join(f"{argument}, " for argument in self.types if argument in code.parameters)
        return f"{self._names[text]}({arguments}", code.scratch_bytes

    def _print(self, nest: NestSchedule, for_hubs: bool, anonymous: bool) -> tuple[Code, str]:
        """The text is all of a function that follows its name."""
        code = Code(anonymous)
        NestPrinter(code, nest, self.kernel.buffers, self.checks, for_hubs).print()
        used = [f"{kind} {code.parameters[name]}" for name, kind in self.types.items() if name in code.parameters]
        parameters = [*used, *_CONTEXT, "i64 begin", "i64 end", *(["i64 pitch"] if for_hubs else [])]
        return code, "\n".join([f"({', '.join(parameters)}) {{", *code.lines, "}"])
