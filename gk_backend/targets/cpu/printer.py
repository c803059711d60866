"""Print a kernel as one C++ function with a C ABI."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gk_backend.kernel.values import Check, Kernel, Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.expressions import STORAGE
from gk_backend.targets.cpu.loops import LoopPrinter, size_text
from gk_backend.targets.cpu.schedule import schedule
from gk_backend.targets.cpu.segments import HUB_PIECES, HubPrinter, SegmentPrinter

#: Segments that a thread takes at a time.
SEGMENT_GRAIN = 64
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Entry:
    """The function takes a pointer for each buffer, the sizes, the thread count, scratch memory and a Failure."""

    kernel: Kernel
    thread_scratch: Size  # bytes for each thread
    hub_scratch: Size
    checks: tuple[Check, ...]


def print_kernel(kernel: Kernel, vector_bytes: int) -> tuple[str, Entry]:
    declared = {b.name: f"{'' if b.written else 'const '}{STORAGE[b.dtype]}* {b.name}" for b in kernel.buffers}
    declared |= {name: f"i64 {name}" for name in (*map(str, kernel.sizes), "threads")}
    context = ["char* scratch", "Failure* failure"]
    checks: list[Check] = []
    functions: dict[str, tuple[str, str]] = {}  # a name and a text, by the text with its parameters numbered
    calls: list[str] = []

    def defined(name: str, printer: LoopPrinter, *more: str) -> str:
        """The start of a call. Nests that differ only in their operands, as an optimiser's do, share a function."""
        with printer.block("for (i64 task = begin; task < end; ++task)"):
            printer.task()
        body = "\n".join(printer.lines)
        words = set(_WORD.findall(body))
        used = {word: f"${number}" for number, word in enumerate(word for word in declared if word in words)}
        rest = (
            f"({', '.join([*map(declared.__getitem__, used), *context, 'i64 begin', 'i64 end', *more])}) {{\n{body}\n}}"
        )
        key = _WORD.sub(lambda word: used.get(word[0], word[0]), rest)
        name, _ = functions.setdefault(key, (name, f"static void {name}{rest}"))
        return f"{name}({''.join(f'{word}, ' for word in used)}"

    thread_scratch: Size = 0
    hub_scratch: Size = 0
    for number, nest in enumerate(kernel.nests):
        plan = schedule(nest, kernel)
        name, tasks = f"{kernel.name}_nest{number}", size_text(sizes.product(plan.counts()))
        printer = SegmentPrinter(nest, kernel, plan, vector_bytes, checks)
        call = defined(name, printer)
        thread_scratch = sizes.add(thread_scratch, printer.scratch_bytes)
        grain = f"most(1, least({SEGMENT_GRAIN}, {tasks} / (16 * threads)))" if plan.members else "0"
        calls += [
            f"    parallel({tasks}, {grain}, {_work(nest)}, threads, [&](i64 begin, i64 end, i64 thread) {{",
            f"        {call}scratch + thread * {size_text(printer.scratch_bytes)}, failure, begin, end);",
            "    });",
        ]
        if printer.may_have_hubs():
            hubs = HubPrinter(nest, kernel, plan, vector_bytes, checks)
            call = defined(f"{name}_hubs", hubs, "i64 pitch")
            hub_scratch = sizes.add(hub_scratch, sizes.mul(hubs.scratch_bytes, HUB_PIECES + 1))
            calls.append(f"    {call}scratch, failure, 0, {tasks}, {size_text(hubs.scratch_bytes)});")
    includes = [f'#include "{header}.h"' for header in ("maths", "memory", "parallel")]
    preamble = "\n".join([*(f"// {line}" for line in kernel.sources), *includes, "using namespace gk;"])
    entry = "\n".join([f'extern "C" void {kernel.name}({", ".join([*declared.values(), *context])}) {{', *calls, "}\n"])
    text = "\n\n".join([preamble, *(text for _, text in functions.values()), entry])
    return text, Entry(kernel, thread_scratch, hub_scratch, tuple(checks))


def _work(nest: Nest) -> str:
    """Roughly the simple operations that a nest performs, to decide on threads at run time."""
    total: Size = 0
    for axes, cost in [(v.axes, v.cost) for v in nest.values] + [(s.access.address.axes, 2) for s in nest.stores]:
        total = sizes.add(total, sizes.mul(cost, points(axes)))
    return f"({sizes.code(total)}) / 2"
