"""Collect a report on whatever is compiled in a block."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gk_backend.compat import dynamo_log
from gk_backend.inspector.display import Report
from gk_backend.inspector.flow import Input, Labels, readable_line
from gk_backend.inspector.report import GraphReport
from gk_backend.inspector.why_not import counted, of_event
from gk_backend.pipeline import trace
from gk_backend.program.assemble import node_name


def record() -> AbstractContextManager[Report]:
    """Gives a report that fills with every graph compiled in the block, on any thread."""
    return recording(is_trial=False)


@contextmanager
def recording(is_trial: bool) -> Iterator[Report]:
    report, log = Report(), dynamo_log.DynamoLog(is_trial)
    events: list[dynamo_log.Event] = []
    names: dict[Hashable, dict[str, Input]] = {}

    def catch_up() -> None:
        events.extend(log.news())
        # Dynamo meets one break again in each frame of the stack, and at each recompile.
        breaks = {(event.file, event.line): event for event in events if not event.is_recompile}
        report.graph_breaks = [of_event(event, _line(event)) for event in breaks.values()]
        report.recompiles = counted([of_event(event, _line(event)) for event in events if event.is_recompile])

    def listen(compiled: trace.Trace) -> None:
        catch_up()
        if compiled.program and not compiled.stages:  # it began before the block did
            return
        frame = dynamo_log.current_frame()
        inputs = [node_name(value.name) for value in compiled.program.inputs] if compiled.program else []
        if compiled.kind == "backward":
            gradients = {name: Input(name.replace("tangents_", "gradient ")) for name in inputs if "tangents_" in name}
            known = {name: Input(f"saved {name}", True) for name in inputs} | gradients | names.get(frame, {})
        else:
            given = [Input(*each) for each in dynamo_log.input_names()]
            # AOTAutograd may have merged, split or added inputs.
            known = names[frame] = dict(zip(inputs, given, strict=True)) if len(given) == len(inputs) else {}
        returned = dynamo_log.forward_results() if compiled.kind == "forward" else None
        report.graphs.append(GraphReport(compiled, Labels(known, returned)))

    trace.listeners.append(listen)
    try:
        yield report
    finally:
        trace.listeners.remove(listen)
        catch_up()


def _line(event: dynamo_log.Event) -> str:
    return readable_line(f"{event.place}: {linecache.getline(event.file, event.line).strip()}") if event.file else ""
