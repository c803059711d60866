"""What the compiler did, as plain data. Printing is in `text.py`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gk_backend.base.context import Decision
from gk_backend.pipeline.compiled import is_native_plan
from gk_backend.pipeline.trace import Trace, source_of
from gk_backend.program.steps import Call, Copy, Program, Unit

_FELL_BACK = "the graph could not be compiled"


@dataclass(frozen=True)
class KernelReport:
    name: str
    source: str = field(repr=False)
    launches: int  # in one call of the graph
    lines: tuple[str, ...]  # of the user's program
    unit: Unit = field(repr=False)


@dataclass(frozen=True)
class LibraryCall:
    op: str
    reason: str


@dataclass(frozen=True)
class GraphReport:
    kind: str  # "inference", "forward" or "backward"
    launches: int
    peak_bytes: int
    kernels: list[KernelReport]
    library_calls: list[LibraryCall]
    decisions: list[Decision] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)  # by phase
    texts: dict[str, str] = field(repr=False)  # the IR after each pass
    program: Program | None = field(repr=False)
    failure: str | None = None  # why the graph fell back to library calls

    @staticmethod
    def of(trace: Trace) -> GraphReport:
        program = trace.program
        if program is None:
            calls = [LibraryCall(op, _FELL_BACK) for op in trace.traced_ops]
            return GraphReport(trace.kind, 0, 0, [], calls, [], trace.seconds, {}, None, trace.failure)
        uses = Counter(launch.unit for launch in program.launches)
        return GraphReport(
            trace.kind,
            launches=uses.total() + sum(is_native_plan(step, program) for step in program.steps),
            peak_bytes=program.peak_bytes,
            kernels=[
                KernelReport(unit.kernel.name, source_of(unit), count, tuple(unit.kernel.sources), unit)
                for unit, count in uses.items()
            ],
            library_calls=[replace(c, reason=_FELL_BACK) if trace.failure else c for c in _library_calls(program)],
            decisions=program.decisions,
            seconds=trace.seconds,
            texts=trace.texts,
            program=program,
            failure=trace.failure,
        )


@dataclass
class Report:
    graphs: list[GraphReport] = field(default_factory=list)

    def __repr__(self) -> str:
        from gk_backend.inspector.text import render

        return render(self)


def _library_calls(program: Program) -> Iterator[LibraryCall]:
    for step in program.steps:
        if isinstance(step, Copy):
            yield LibraryCall("aten.copy_.default", "an input's new value could not be written in place")
        elif isinstance(step, Call) and step.value.op == "plan" and not is_native_plan(step, program):
            yield LibraryCall("aten.sort.stable", "a scatter needs its index grouped by row")
        elif isinstance(step, Call) and "reason" in step.value.attrs:
            target = step.value.attrs["target"]
            yield LibraryCall(getattr(target, "__name__", str(target)), step.value.attrs["reason"])
