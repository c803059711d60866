"""A report as text tables, with whatever repeats folded into one row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from gk_backend.inspector.report import GraphReport, KernelReport, Report

MOST_ROWS = 20
MOST_REFUSALS = 8
LINE_WIDTH = 64
_REFUSALS = {"kept apart": "kernels kept apart", "refused": "not in place"}


def render(report: Report) -> str:
    if not report.graphs:
        return "graphkernel compiled no graph."
    return "\n\n".join(_graph(number, graph) for number, graph in enumerate(report.graphs))


def _graph(number: int, graph: GraphReport) -> str:
    counts = [(len(graph.kernels), "kernel", "s"), (graph.launches, "launch", "es")]
    counts += [(len(graph.library_calls), "library call", "s")]
    summary = ", ".join(f"{count} {noun}{plural * (count != 1)}" for count, noun, plural in counts)
    kernels = Counter[tuple[str, ...]]()
    for kernel in graph.kernels:
        kernels[kernel.name, _origin(kernel)] += kernel.launches
    calls = Counter((call.op, call.reason) for call in graph.library_calls)
    # A scatter's subject is its op followed by the name of its node, which would keep layers from folding.
    scatters = Counter(
        (d.subject.partition(" (")[0], d.verdict, d.reason) for d in graph.decisions if d.stage == "segment_atomic_add"
    )
    refusals = Counter((_REFUSALS[d.verdict], _unnumbered(d.reason)) for d in graph.decisions if d.verdict in _REFUSALS)
    sections = [
        f"Graph {number} ({graph.kind}): {summary}, peak memory {_bytes(graph.peak_bytes)}",
        graph.failure and f"It could not be compiled: {graph.failure}",
        _table(kernels, ["kernel", "from"]),
        _table(calls, ["library call", "why"]),
        _table(scatters, ["scatter", "strategy", "why"]),
        _table(refusals, ["refusal", "why"], MOST_REFUSALS),
        _times(graph.seconds),
    ]
    return "\n\n".join(filter(None, sections))


def _table(counted: Counter[Any], headers: Sequence[str], most: int = MOST_ROWS) -> str:
    rows = [(count, *row) for row, count in counted.most_common(most)]
    rest = f"\n    and {len(counted) - len(rows)} more" * (len(counted) > len(rows))
    return tabulate(rows, ["n", *headers]) + rest if rows else ""


def _unnumbered(reason: str) -> str:
    """With "t12_store_2" as "store", so that layers fold."""
    return re.sub(r"\bt\d+_|_\d+", "", reason)


def _origin(kernel: KernelReport) -> str:
    """The last of the user's lines, and how many more there are."""
    line = kernel.lines[-1] if kernel.lines else ""
    line = line if len(line) <= LINE_WIDTH else f"{line[: LINE_WIDTH - 3]}..."
    return line + f" (+{len(kernel.lines) - 1})" * (len(kernel.lines) > 1)


def _times(seconds: dict[str, float]) -> str:
    slowest = ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in sorted(seconds, key=lambda p: -seconds[p])[:4])
    return f"Compiled in {sum(seconds.values()):.2f} s; the slowest phases: {slowest}"


def _bytes(count: int) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"
