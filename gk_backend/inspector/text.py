"""Reports and profiles as text, with whatever repeats folded into one row."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from gk_backend.base.decisions import Rule, Verdict
from gk_backend.inspector.quantities import clipped, in_bandwidth, in_bytes, in_number, in_seconds
from gk_backend.inspector.report import GraphReport, KernelReport, ReportData
from gk_backend.inspector.timings import ProfileData
from gk_backend.inspector.why_not import WhyNot

MOST_ROWS = 20
#: Sentences of one kind.
MOST_SENTENCES = 8
PAGE_WIDTH, LINE_WIDTH = 110, 64
_OF_REWRITES = Verdict.REWRITTEN, Verdict.AS_WRITTEN


def report_text(report: ReportData) -> str:
    sections = [_graph(number, graph, report.shows_ptx) for number, graph in enumerate(report.graphs)]
    sections = sections or ["graphkernel compiled no graph."]
    sections += [_sentences("Graph breaks", report.graph_breaks, "report.graph_breaks")]
    sections += [_sentences("Recompiles", report.recompiles, "report.recompiles")]
    return "\n\n".join(filter(None, sections))


def profile_text(profile: ProfileData) -> str:
    rows = [
        (
            t.calls,
            t.name,
            in_seconds(t.seconds),
            in_bytes(t.moved_bytes),
            *map(in_bandwidth, (t.bytes_per_second, t.copy_bytes_per_second)),
        )
        for t in profile.timings
    ]
    headline = (
        f"One call takes {in_seconds(profile.seconds)} compiled, and {in_seconds(profile.eager_seconds)} in eager."
    )
    return f"{headline}\n\n{_table(rows, ['n', 'step', 'time', 'moves', 'bandwidth', 'a copy gets'])}".strip()


def _graph(number: int, graph: GraphReport, shows_ptx: bool) -> str:
    counts = [(len(graph.kernels), "kernel"), (graph.launches, "launch"), (len(graph.library_calls), "library call")]
    before, after = graph.before, graph.after
    summary = f"Graph {number} ({graph.kind}): {in_number(before.steps, 'op')} -> "
    summary += ", ".join(in_number(*count) for count in counts)
    if graph.program:
        summary += f"\nBytes moved {in_bytes(before.moved_bytes)} -> {in_bytes(after.moved_bytes)}, "
        summary += f"peak memory {in_bytes(before.peak_bytes)} -> {in_bytes(after.peak_bytes)}"
    kernels = sorted(graph.kernels, key=lambda kernel: -kernel.launches)
    scatters = Counter((d.label, d.verdict, d.clause) for d in graph.decisions if d.rule is Rule.STRATEGY)
    rewrites = Counter((d.stage, d.verdict, d.clause) for d in graph.decisions if d.outcome in _OF_REWRITES)
    on_gpu = [kernel for kernel in kernels if shows_ptx and kernel.unit.machine.is_gpu and kernel.source]
    sections = [
        summary,
        graph.failure and f"It could not be compiled: {graph.failure}",
        _table([(kernel.launches, kernel.name, _origin(kernel)) for kernel in kernels], ["n", "kernel", "from"]),
        _table(
            list(map(_resources, on_gpu)), ["kernel", "registers", "stack", "shared", "widest load", "widest store"]
        ),
        _table([(count, *row) for row, count in rewrites.most_common()], ["n", "rewrite", "verdict", "why"]),
        _table([(count, *row) for row, count in scatters.most_common()], ["n", "scatter", "strategy", "why"]),
        _sentences("Why not", graph.why_not, f"report.graphs[{number}].why_not"),
        graph.seconds and _times(graph.seconds),
    ]
    return "\n\n".join(section for section in sections if section)


def _table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> str:
    rest = f"\n    and {len(rows) - MOST_ROWS} more" * (len(rows) > MOST_ROWS)
    return tabulate(rows[:MOST_ROWS], headers) + rest if rows else ""


def _sentences(title: str, items: Sequence[WhyNot], whole: str) -> str:
    lines, kinds = [f"{title}:"], Counter[str]()
    for item in items:
        kinds[item.kind] += 1
        if kinds[item.kind] <= MOST_SENTENCES:
            first, *rest = textwrap.wrap(str(item), PAGE_WIDTH, break_on_hyphens=False, break_long_words=False)
            lines += [f"{item.count:3}  {first}", *(f"     {line}" for line in rest)]
            lines += [f"       {clipped(line, PAGE_WIDTH)}" for line in item.lines[:2]]
            lines += [f"       and {in_number(len(item.lines) - 2, 'more line')}"] * (len(item.lines) > 2)
    hidden = sum(max(0, count - MOST_SENTENCES) for count in kinds.values())
    return "\n".join(lines + [f"     and {hidden} more, in {whole}"] * bool(hidden)) if items else ""


def _origin(kernel: KernelReport) -> str:
    """The last of the user's lines, and how many more there are."""
    line = clipped(kernel.lines[-1], LINE_WIDTH) if kernel.lines else ""
    return line + f" (+{len(kernel.lines) - 1})" * (len(kernel.lines) > 1)


def _resources(kernel: KernelReport) -> tuple[Any, ...]:
    code = kernel.machine_code
    return (
        kernel.name,
        code.registers,
        None if code.stack_bytes is None else in_bytes(code.stack_bytes),
        *map(in_bytes, (code.shared_bytes, code.load_bytes, code.store_bytes)),
    )


def _times(seconds: dict[str, float]) -> str:
    slowest = ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in sorted(seconds, key=lambda p: -seconds[p])[:4])
    done = "Compiled" if "build" in seconds else "Planned"
    return f"{done} in {sum(seconds.values()):.2f} s; the slowest phases: {slowest}"
