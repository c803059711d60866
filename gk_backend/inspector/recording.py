"""Collect a report on whatever is compiled in a block, and note where each graph runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.autograd.function import BackwardCFunction

from gk_backend.compat import dynamo_log, places, running
from gk_backend.inspector.breaks import graph_breaks, recompiles
from gk_backend.inspector.display import Report
from gk_backend.inspector.flow import Input, Labels
from gk_backend.inspector.report import GraphReport, ReportData
from gk_backend.inspector.sites import Site, Sites
from gk_backend.pipeline import trace
from gk_backend.pipeline.compiled import Run
from gk_backend.program.assemble import node_name
from gk_backend.runtime.plans import is_declared

#: Runs a graph on its inputs.
Around = Callable[[GraphReport, Run, list[Any]], list[Any]]


@contextmanager
def record() -> Iterator[Report]:
    """Gives a report that fills with every graph compiled in the block, on any thread."""
    report = Report()
    with Recorder(report, is_trial=False).listening():
        yield report


class Recorder:
    def __init__(self, report: ReportData, is_trial: bool) -> None:
        self.report, self.sites = report, Sites()
        self.around: Around | None = self._counting
        self._is_trial, self._log = is_trial, dynamo_log.DynamoLog(is_trial)
        self._events: list[dynamo_log.Event] = []
        self._inputs: dict[Hashable, dict[str, Input]] = {}
        self._calls: WeakKeyDictionary[Any, tuple[GraphReport, Site]] = WeakKeyDictionary()  # by autograd's nodes
        self._undo, self.rewrites = ExitStack(), dynamo_log.Rewrites()
        report.classes = self.sites.classes

    @contextmanager
    def listening(self) -> Iterator[None]:
        trace.listeners.append(self._listen)
        try:
            with self._undo, self.rewrites.watching() if self._is_trial else nullcontext():
                yield
        finally:
            trace.listeners.remove(self._listen)
            self.catch_up()

    @property
    def break_lines(self) -> set[tuple[str, int]]:
        """With those of the calls that lead to a break."""
        return {frame[:2] for event in self._events if not event.is_recompile for frame in event.frames}

    def site_of_call(self, graph: GraphReport) -> Site:
        """For a graph that is about to run. A backward graph runs where its forward did."""
        earlier = self._call_before()
        site = self.sites.here() if graph.kind != "backward" else earlier[1] if earlier else graph.site
        if graph.kind != "inference" and (node := running.applied_node()) is not None:
            self._calls[node] = graph, site
        return site

    def _call_before(self) -> tuple[GraphReport, Site] | None:
        """The one whose derivative autograd is taking."""
        node = running.running_node()
        return self._calls.get(node) if isinstance(node, BackwardCFunction) else None

    def _counting(self, graph: GraphReport, run: Run, inputs: list[Any]) -> list[Any]:
        graph.note_call(self.site_of_call(graph))
        return run(inputs)

    def _watch(self, graph: GraphReport, run: Run) -> Run:
        return partial(self.around, graph, run) if self.around else run

    def catch_up(self) -> None:
        """With the breaks and the recompiles that led to no graph."""
        if news := list(self._log.news()):
            self._events += news
            self.report.graph_breaks = graph_breaks(self._events, self.sites)
            self.report.recompiles = recompiles(self._events, self.sites, self._is_trial)

    def _listen(self, compiled: trace.Trace) -> None:
        site = self.sites.here()
        self.sites.add(places.traced_modules())
        self.catch_up()
        if self._is_trial:
            self.rewrites.note_modules()
        if compiled.program and not compiled.stages:  # it began before the block did
            return
        graphs = self.report.graphs
        if compiled.replaces:
            if (loser := next((each for each in graphs if each.program is compiled.replaces), None)) is None:
                return
            graph = graphs[graphs.index(loser)] = loser.replaced_by(compiled)
            for other in (each for each in graphs if each.forward is loser):
                other.forward = graph
        else:
            graph = GraphReport(compiled, self._labels(compiled), self.sites, site)
            self._number(graph)
            graphs.append(graph)
        if compiled.compiled:
            if not (self._is_trial or compiled.compiled.program.options.replays):  # a replay does not call it
                graph.counted = Counter()
            compiled.compiled.watchers.append(watcher := partial(self._watch, graph))
            self._undo.callback(compiled.compiled.watchers.remove, watcher)

    def _number(self, graph: GraphReport) -> None:
        """Derivatives share the number of their forward, so the order in which they are compiled does not matter."""
        graphs = self.report.graphs
        graph.number = max((each.number + 1 for each in graphs), default=0)
        if graph.kind != "backward":
            return
        is_ahead = bool(graphs) and graphs[-1].kind == "forward" and running.running_node() is None
        if before := (graphs[-1], graphs[-1].site) if is_ahead else self._call_before():
            earlier, graph.site = before
            graph.forward, graph.number, graph.order = earlier.forward or earlier, earlier.number, earlier.order + 1

    def _labels(self, compiled: trace.Trace) -> Labels:
        frame = dynamo_log.current_frame()
        inputs = [node_name(value.name) for value in compiled.program.inputs] if compiled.program else []
        if compiled.kind == "backward":
            gradients = {name: Input(name.replace("tangents_", "gradient ")) for name in inputs if "tangents_" in name}
            saved = {name: Input(f"saved {name}", True) for name in inputs}
            return Labels(saved | gradients | self._inputs.get(frame, {}), None)
        given = [Input(name, is_state, is_declared(value)) for name, is_state, value in dynamo_log.inputs()]
        # AOTAutograd may have merged, split or added inputs.
        self._inputs[frame] = dict(zip(inputs, given, strict=True)) if len(given) == len(inputs) else {}
        return Labels(self._inputs[frame], dynamo_log.forward_results() if compiled.kind == "forward" else None)
