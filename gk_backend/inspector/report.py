"""What the compiler did, as data. `text.py` and `html/` render it, and `display.py` picks between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gk_backend.base.causes import Library, Reason
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision
from gk_backend.compat.symbols import depends_on_data
from gk_backend.inspector import choices, memory
from gk_backend.inspector.effort import Efforts
from gk_backend.inspector.flow import Block, Flow, Labels, Op, call_of
from gk_backend.inspector.folding import Folding
from gk_backend.inspector.machine_code import MachineCode
from gk_backend.inspector.sites import Located, Site, Sites
from gk_backend.inspector.why_not import Reasons, WhyNot, counted, of_call
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.pipeline.compiled import native_name
from gk_backend.pipeline.trace import Trace, source_of
from gk_backend.program.assemble import assemble
from gk_backend.program.memory import free_values
from gk_backend.program.pack import pack
from gk_backend.program.steps import Program, Unit
from gk_backend.symbolic import sizes

_FELL_BACK = Reason(Library.FELL_BACK)


@dataclass(frozen=True)
class KernelReport(Located):
    name: str
    launches: int  # in one call of the graph
    sites: tuple[Site, ...] = field(repr=False)
    unit: Unit = field(repr=False)

    @cached_property
    def source(self) -> str:
        return source_of(self.unit)

    @cached_property
    def machine_code(self) -> MachineCode:
        return MachineCode.of(self.unit)


@dataclass(frozen=True)
class LibraryCall(Located):
    op: str
    reason: str
    sites: tuple[Site, ...] = field(default=(), repr=False, compare=False)


class Cost(NamedTuple):
    """Of one call of a graph, at the sizes of the first."""

    steps: int  # launches and library calls
    moved_bytes: int
    peak_bytes: int

    @staticmethod
    def of(program: Program) -> Cost:
        traffic = memory.traffic(program)
        return Cost(len(traffic), sum(traffic.values()), program.peak_bytes)


def about(value: Node | None) -> str:
    """What stands before a figure that rests on this value's size."""
    return "about " * any(map(depends_on_data, sizes.symbols_in(value.shape if value else ())))


class GraphReport:
    """Whatever takes time to work out waits until it is asked for."""

    def __init__(self, trace: Trace, labels: Labels, sites: Sites, site: Site) -> None:
        self.kind = trace.kind  # "inference", "forward" or "backward"
        self.failure = trace.failure  # why the graph fell back to library calls
        self.program = program = trace.program  # None if the graph runs as it was traced
        self.compiled = trace.compiled
        self.seconds, self.texts = trace.seconds, trace.texts  # by phase
        self.decisions: list[Decision] = program.decisions if program else []
        self.peak_bytes = program.peak_bytes if program else 0
        natives = sum(bool(native_name(step, program)) for step in program.steps) if program else 0
        self.launches = len(program.launches) + natives if program else 0
        self.site = site  # where it was compiled
        self.number = 0  # which it shares with its derivatives
        self.forward: GraphReport | None = None  # of a backward
        self.order = int(self.kind == "backward")  # of the derivative
        self.counted: Counter[Site] | None = None
        self._kernels: tuple[list[Site] | None, list[KernelReport]] = None, []
        self._trace, self._labels, self._sites = trace, labels, sites

    def __repr__(self) -> str:
        return f"<{self.kind} graph: {self.launches} launches, {len(self.library_calls)} library calls>"

    def replaced_by(self, trace: Trace) -> GraphReport:
        """For another plan of the same graph."""
        other = GraphReport(replace(trace, source=self._trace.source), self._labels, self._sites, self.site)
        other.number, other.forward, other.order = self.number, self.forward, self.order
        return other

    def note_call(self, site: Site) -> None:
        self.counted = self.counted or Counter()
        self.counted[site] += 1

    @property
    def callers(self) -> Counter[Site]:
        """How often it runs from each place. A backward that was only planned runs as often as its forward."""
        if self.counted is not None:
            return self.counted
        return self.forward.callers if self.forward else Counter([self.site])

    @property
    def calls(self) -> int:
        return self.callers.total()

    @property
    def title(self) -> str:
        return f"Graph {self.number}, {self.kind if self.order < 2 else f'derivative {self.order}'}"

    @cached_property
    def name(self) -> str:
        """The innermost function that holds all of it."""
        if self.forward:
            return self.forward.name
        origins = [op.origin for block in self.flow.blocks for op in block.ops] if self.program else []
        return self._sites.name_of([origin.place for origin in origins if origin.place], self.site)

    def site_of(self, op: Op, caller: Site | None = None) -> Site:
        return self._sites.of_op(op.origin, self.site if caller is None else caller)

    def _sites_of(self, blocks: Iterable[Block]) -> tuple[Site, ...]:
        origins = [op for block in blocks for op in block.ops]
        return tuple(dict.fromkeys(self.site_of(op, caller) for caller in self.callers or [None] for op in origins))

    @property
    def kernels(self) -> list[KernelReport]:
        if self._kernels[0] != [*self.callers]:  # it may still run from new places
            self._kernels = [*self.callers], self._all_kernels()
        return self._kernels[1]

    def _all_kernels(self) -> list[KernelReport]:
        if self.program is None:
            return []
        blocks: dict[str, list[Block]] = {}
        for block in self.flow.blocks:
            blocks.setdefault(block.name, []).append(block)
        return [
            KernelReport(unit.kernel.name, count, self._sites_of(blocks[unit.kernel.name]), unit)
            for unit, count in Counter(launch.unit for launch in self.program.launches).items()
        ]

    @property
    def library_calls(self) -> list[LibraryCall]:
        if self.program is None:
            return [LibraryCall(op, str(_FELL_BACK), (self.site,)) for op in self._trace.traced_ops]
        blocks = {block.step: [block] for block in self.flow.blocks}
        calls = ((step, call_of(step, self.program)) for step in self.program.steps)
        return [
            LibraryCall(call[0], str(_FELL_BACK if self.failure else call[1]), self._sites_of(blocks.get(step, ())))
            for step, call in calls
            if call
        ]

    @cached_property
    def guessed_sizes(self) -> dict[str, int]:
        """Those that depend on data, with what the planner took them for."""
        values = self.program.values().values() if self.program else ()
        found = filter(depends_on_data, sizes.symbols_in([value.shape for value in values]))
        return {str(symbol): sizes.hint(symbol, self.efforts.program.hints) for symbol in sorted(found, key=str)}

    @cached_property
    def efforts(self) -> Efforts:
        assert self.program
        return Efforts(self.program, self.flow)

    @cached_property
    def products(self) -> list[WhyNot]:
        return choices.products(self.decisions, lambda decision: self._sites.of(decision.place, self.site))

    @cached_property
    def for_backward(self) -> list[WhyNot]:
        """What a forward saves, or what a backward repeats."""
        if self.program is None or self.kind == "inference":
            return []
        return (choices.repeated if self.kind == "backward" else choices.saved)(self.efforts, self.site_of, about)

    @cached_property
    def why_not(self) -> list[WhyNot]:
        return self.reasons.all if self.program else counted(of_call(c.op, _FELL_BACK) for c in self.library_calls)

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
        return Reasons(self.flow, self.folding, self.program, self.site_of, self.failure is not None)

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
    is_partly_compiled: bool = False  # the function that was inspected only calls compiled ones
    classes: dict[str, str] = field(default_factory=dict)  # of the modules, by their paths

    @property
    def in_order(self) -> list[GraphReport]:
        """Each forward with its derivatives after it."""
        return sorted(self.graphs, key=lambda graph: (graph.number, graph.order))

    @property
    def launches(self) -> int:
        return sum(graph.calls * graph.launches for graph in self.graphs)

    def total(self, cost: Callable[[GraphReport], Cost]) -> Cost:
        """Over all calls of the graphs. The peak is that of the largest."""
        costs = [(graph.calls, cost(graph)) for graph in self.graphs if graph.calls]
        steps, moved = sum(n * each.steps for n, each in costs), sum(n * each.moved_bytes for n, each in costs)
        return Cost(steps, moved, max((each.peak_bytes for _, each in costs), default=0))
