"""Collect a report on whatever is compiled in a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gk_backend.inspector.report import GraphReport, Report
from gk_backend.pipeline import trace


@contextmanager
def record() -> Iterator[Report]:
    """Gives a report that fills with every graph compiled in the block, on any thread."""
    report = Report()

    def listen(compiled: trace.Trace) -> None:
        report.graphs.append(GraphReport.of(compiled))

    trace.listeners.append(listen)
    try:
        yield report
    finally:
        trace.listeners.remove(listen)
