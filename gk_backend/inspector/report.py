"""What the compiler did, as data. `text.py` and `html/` render it, and `display.py` picks between them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gk_backend.base.causes import Library, Reason
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision
from gk_backend.inspector import memory
from gk_backend.inspector.flow import Flow, Labels, call_of
from gk_backend.inspector.folding import Folding
from gk_backend.inspector.machine_code import MachineCode
from gk_backend.inspector.why_not import Reasons, WhyNot, counted, of_call
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline.compiled import native_name
from gk_backend.pipeline.trace import Trace, source_of
from gk_backend.program.assemble import assemble
from gk_backend.program.memory import free_values
from gk_backend.program.pack import pack
from gk_backend.program.steps import Program, Unit

_FELL_BACK = Reason(Library.FELL_BACK)


@dataclass(frozen=True)
class KernelReport:
    name: str
    launches: int  # in one call of the graph
    lines: tuple[str, ...]  # of the user's program
    unit: Unit = field(repr=False)

    @cached_property
    def source(self) -> str:
        return source_of(self.unit)

    @cached_property
    def machine_code(self) -> MachineCode:
        return MachineCode.of(self.unit)


@dataclass(frozen=True)
class LibraryCall:
    op: str
    reason: str


class Cost(NamedTuple):
    """Of one call of a graph, at the sizes of the first."""

    steps: int  # launches and library calls
    moved_bytes: int
    peak_bytes: int

    @staticmethod
    def of(program: Program) -> Cost:
        traffic = memory.traffic(program)
        return Cost(len(traffic), sum(traffic.values()), program.peak_bytes)


class GraphReport:
    """Whatever takes time to work out waits until it is asked for."""

    def __init__(self, trace: Trace, labels: Labels) -> None:
        self.kind = trace.kind  # "inference", "forward" or "backward"
        self.failure = trace.failure  # why the graph fell back to library calls
        self.program = program = trace.program  # None if the graph runs as it was traced
        self.seconds, self.texts = trace.seconds, trace.texts  # by phase
        self.decisions: list[Decision] = program.decisions if program else []
        self.peak_bytes = program.peak_bytes if program else 0
        self.launches = 0
        self.library_calls = [LibraryCall(op, str(_FELL_BACK)) for op in trace.traced_ops]
        if program:
            self.launches = len(program.launches) + sum(bool(native_name(step, program)) for step in program.steps)
            calls = filter(None, (call_of(step, program) for step in program.steps))
            self.library_calls = [LibraryCall(op, str(_FELL_BACK if self.failure else reason)) for op, reason in calls]
        self._trace, self._labels = trace, labels

    def __repr__(self) -> str:
        return f"<{self.kind} graph: {self.launches} launches, {len(self.library_calls)} library calls>"

    @cached_property
    def kernels(self) -> list[KernelReport]:
        if self.program is None:
            return []
        lines: dict[str, list[str]] = {}
        for block in self.flow.blocks:
            lines.setdefault(block.name, []).extend(block.lines)
        return [
            KernelReport(unit.kernel.name, count, tuple(dict.fromkeys(lines[unit.kernel.name])), unit)
            for unit, count in Counter(launch.unit for launch in self.program.launches).items()
        ]

    @cached_property
    def why_not(self) -> list[WhyNot]:
        return self.reasons.all if self.program else counted([of_call(c.op, _FELL_BACK) for c in self.library_calls])

    @cached_property
    def before(self) -> Cost:
        """The same graph run op by op, as at `opt_level` 0."""
        if self.program is None or self._trace.source is None or self.program.options.opt_level == 0:
            return self.after
        context = Context(replace(self.program.options, opt_level=0))
        graph = self._trace.source(context)
        program = assemble(graph, list(graph.ordered_nodes()), context)
        return Cost.of(free_values(program, context))

    @cached_property
    def after(self) -> Cost:
        return Cost.of(self.program) if self.program else Cost(len(self.library_calls), 0, 0)

    @cached_property
    def flow(self) -> Flow:
        assert self.program
        *_, graph = (stage for stage in self._trace.stages.values() if isinstance(stage, LiteGraph))
        return Flow(graph, self._partitioned, self.program, self._labels)

    @cached_property
    def folding(self) -> Folding:
        return Folding(self.flow.blocks)

    @cached_property
    def reasons(self) -> Reasons:
        assert self.program
        return Reasons(self.flow, self.folding, self.program, self.failure is not None)

    @cached_property
    def without_reuse(self) -> Program:
        """The Program as it would be without `tensor_inplace`."""
        program = self._partitioned
        context = Context(program.options)
        return free_values(pack(program, context) if program.options.runs("pack") else program, context)

    @property
    def _partitioned(self) -> Program:
        program = self._trace.stages["partition"]
        assert isinstance(program, Program)
        return program


@dataclass
class ReportData:
    graphs: list[GraphReport] = field(default_factory=list)
    graph_breaks: list[WhyNot] = field(default_factory=list)
    recompiles: list[WhyNot] = field(default_factory=list)
    shows_ptx: bool = False
