"""Print a kernel as one C++ function with a C ABI."""

from __future__ import annotations

from dataclasses import dataclass

from gk_backend.kernel.values import Check, Kernel, Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.expressions import STORAGE
from gk_backend.targets.cpu.loops import LoopPrinter, size_text
from gk_backend.targets.cpu.schedule import schedule

#: Segments that a thread takes at a time.
SEGMENT_GRAIN = 64


@dataclass(frozen=True)
class Entry:
    """The function takes a pointer for each buffer, the sizes, the thread count, scratch memory and a Failure."""

    kernel: Kernel
    scratch_bytes: Size  # for each thread
    checks: tuple[Check, ...]


def print_kernel(kernel: Kernel, vector_bytes: int) -> tuple[str, Entry]:
    declared = [f"{'' if b.written else 'const '}{STORAGE[b.dtype]}* {b.name}" for b in kernel.buffers]
    declared += [f"i64 {symbol}" for symbol in kernel.sizes]
    passed = "".join(f"{name}, " for name in (*(buffer.name for buffer in kernel.buffers), *kernel.sizes))
    checks: list[Check] = []
    functions, calls = [], []
    scratch: Size = 0
    for number, nest in enumerate(kernel.nests):
        plan = schedule(nest, kernel)
        printer = LoopPrinter(nest, kernel, plan, vector_bytes, checks)
        with printer.block("for (i64 task = begin; task < end; ++task)"):
            printer.task()
        name, tasks = f"{kernel.name}_nest{number}", size_text(sizes.product(plan.counts()))
        head = f"static void {name}({', '.join(declared)}, char* scratch, Failure* failure, i64 begin, i64 end) {{"
        functions.append("\n".join([head, *printer.lines, "}"]))
        scratch = sizes.add(scratch, printer.scratch_bytes)
        grain = f"most(1, least({SEGMENT_GRAIN}, {tasks} / (16 * threads)))" if plan.members else "0"
        own = f"scratch + thread * {size_text(printer.scratch_bytes)}"
        calls += [
            f"    parallel({tasks}, {grain}, {_work(nest)}, threads, [&](i64 begin, i64 end, i64 thread) {{",
            f"        {name}({passed}{own}, failure, begin, end);",
            "    });",
        ]
    head = f'extern "C" void {kernel.name}({", ".join(declared)}, i64 threads, char* scratch, Failure* failure) {{'
    includes = [f'#include "{header}.h"' for header in ("maths", "memory", "parallel")]
    preamble = "\n".join([*(f"// {line}" for line in kernel.sources), *includes, "using namespace gk;"])
    text = "\n\n".join([preamble, *functions, "\n".join([head, *calls, "}\n"])])
    return text, Entry(kernel, scratch, tuple(checks))


def _work(nest: Nest) -> str:
    """Roughly the simple operations that a nest performs, to decide on threads at run time."""
    total: Size = 0
    for axes, cost in [(v.axes, v.cost) for v in nest.values] + [(s.access.address.axes, 2) for s in nest.stores]:
        covered = axes.difference(*(axis.axes - {axis} for axis in axes))
        total = sizes.add(total, sizes.mul(cost, sizes.product(axis.extent for axis in covered)))
    return f"({sizes.code(total)}) / 2"
