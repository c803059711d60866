"""Reports and profiles as text, with whatever repeats folded into one row."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tabulate import tabulate

from gk_backend.base.decisions import Rule, Verdict
from gk_backend.inspector.findings import Finding
from gk_backend.inspector.overview import Overview
from gk_backend.inspector.quantities import clipped, in_bytes, in_number, in_percent, in_seconds
from gk_backend.inspector.report import GraphReport, KernelReport, ReportData
from gk_backend.inspector.timings import ProfileData
from gk_backend.inspector.trees import Row
from gk_backend.inspector.why_not import WhyNot

MOST_ROWS = 20
#: Sentences of one kind.
MOST_SENTENCES = 8
PAGE_WIDTH, LINE_WIDTH, NAME_WIDTH = 110, 64, 40
_wrapped = partial(textwrap.wrap, width=PAGE_WIDTH, break_on_hyphens=False, break_long_words=False)
_OF_REWRITES = Verdict.REWRITTEN, Verdict.AS_WRITTEN


def report_text(report: ReportData) -> str:
    overview = Overview(report)
    if isinstance(report, ProfileData):
        sections = _profile(report, overview)
    else:
        graphs = [_graph(report.graphs.index(graph), graph, report.shows_ptx) for graph in report.in_order]
        sections = [
            overview.scope,
            _slowest(overview),
            _findings(overview),
            *(graphs or ["graphkernel compiled no graph."]),
        ]
    sections += [_sentences("Graph breaks", report.graph_breaks, "report.graph_breaks")]
    sections += [_sentences("Recompiles", report.recompiles, "report.recompiles")]
    return "\n\n".join(filter(None, sections))


def _profile(profile: ProfileData, overview: Overview) -> list[str]:
    times = f"One call takes {in_seconds(profile.seconds)} compiled, and {in_seconds(profile.eager_seconds)} in eager."
    parts = ", ".join(f"{part} {in_seconds(seconds)}" for part, seconds in profile.parts.items())
    modules = [row for row in overview.by_module if row.key and not row.children]
    steps = [
        (
            *(in_seconds(t.seconds), t.calls, clipped(t.name, NAME_WIDTH), t.graph and t.graph.title),
            *(in_percent(t.share_of_bandwidth), in_percent(t.share_of_arithmetic) if t.operations else ""),
            *(_first(t.modules), t.sites[0].lines[-1].place if t.sites[0].lines else ""),
        )
        for t in overview.steps
    ]
    return [
        f"{times}\nOf that, {parts}.",
        _slowest(overview),
        _findings(overview),
        _rows("module", sorted(modules, key=lambda row: -row.seconds)),
        _rows("line", sorted((row for row in overview.by_line if row.key), key=lambda row: -row.seconds)),
        _table(steps, ["time", "n", "step", "in", "of a copy", "of a product", "module", "line"]),
    ]


def _slowest(overview: Overview) -> str:
    lines = []
    for number, (row, caller) in enumerate(overview.slowest):
        title = "Next" if number else "Slowest" if overview.is_measured else "Most work"
        places = [overview.name(row), overview.source(row), caller and f"called from {caller.name}"]
        places += [f"in {_first(row.modules)}"] * bool(overview.modules(row))
        reasons = [line for each in overview.why(row) for line in _wrapped(each, subsequent_indent="  ")]
        lines += [f"{title}: {overview.cost(row)}", *(f"  {line}" for line in (*places, *reasons) if line)]
    return "\n".join([*lines, *(line for each in overview.spread for line in _wrapped(each))])


def _findings(overview: Overview) -> str:
    def with_share(finding: Finding) -> Finding:
        whole = "the time" if overview.is_measured else "the estimated work"
        share = "" if finding.share is None else f"{in_percent(finding.share)} of {whole}: "
        return replace(finding, sentence=share + finding.sentence)

    return _sentences("What to change", list(map(with_share, overview.findings)), "report.findings")


def _rows(title: str, rows: Sequence[Row]) -> str:
    cells = [(in_seconds(row.seconds), in_seconds(row.eager_seconds), clipped(row.name, PAGE_WIDTH)) for row in rows]
    return _table(cells, ["time", "eager", title], MOST_ROWS // 2)


def _graph(position: int, graph: GraphReport, shows_ptx: bool) -> str:
    counts = [(len(graph.kernels), "kernel"), (graph.launches, "launch"), (len(graph.library_calls), "library call")]
    before, after = graph.before, graph.after
    summary = graph.title + f": {graph.name}" * bool(graph.name) + f"; runs {graph.calls} times" * (graph.calls != 1)
    summary += f"\n{in_number(before.steps, 'op')} -> {', '.join(in_number(*count) for count in counts)}"
    if graph.program:
        about = "about " * bool(graph.guessed_sizes)
        summary += f"\nBytes moved {about}{in_bytes(before.moved_bytes)} -> {in_bytes(after.moved_bytes)}, "
        summary += f"peak memory {about}{in_bytes(before.peak_bytes)} -> {in_bytes(after.peak_bytes)}"
    if graph.guessed_sizes:
        guesses = ", ".join(f"{name} = {size:,}" for name, size in graph.guessed_sizes.items())
        summary += f"\nSizes that depend on data are guessed: {clipped(guesses, LINE_WIDTH)}"
    kernels = sorted(graph.kernels, key=lambda kernel: -kernel.launches)
    scatters = Counter((d.label, d.verdict, d.clause) for d in graph.decisions if d.rule is Rule.STRATEGY)
    rewrites = Counter((d.stage, d.verdict, d.clause) for d in graph.decisions if d.outcome in _OF_REWRITES)
    on_gpu = [kernel for kernel in kernels if shows_ptx and kernel.unit.machine.is_gpu and kernel.source]
    sections = [
        summary,
        graph.failure and f"It could not be compiled: {graph.failure}",
        _table(list(map(_kernel, kernels)), ["n", "kernel", "from", "in"][: 3 + any(k.modules for k in kernels)]),
        _table(
            list(map(_resources, on_gpu)), ["kernel", "registers", "stack", "shared", "widest load", "widest store"]
        ),
        _table([(count, *row) for row, count in rewrites.most_common()], ["n", "rewrite", "verdict", "why"]),
        _table([(count, *row) for row, count in scatters.most_common()], ["n", "scatter", "strategy", "why"]),
        _sentences("Why not", graph.why_not, f"report.graphs[{position}].why_not"),
        graph.seconds and _times(graph.seconds),
    ]
    return "\n\n".join(section for section in sections if section)


def _table(rows: Sequence[Sequence[Any]], headers: Sequence[str], most: int = MOST_ROWS) -> str:
    rest = f"\n    and {len(rows) - most} more" * (len(rows) > most)
    return tabulate([row[: len(headers)] for row in rows[:most]], headers) + rest if rows else ""


def _sentences(title: str, items: Sequence[WhyNot], whole: str) -> str:
    lines, kinds = [f"{title}:"], Counter[str]()
    for item in items:
        kinds[item.kind] += 1
        if kinds[item.kind] <= MOST_SENTENCES:
            first, *rest = _wrapped(str(item))
            lines += [f"{item.count:3}  {first}", *(f"     {line}" for line in rest)]
            lines += [f"       {clipped(line, PAGE_WIDTH)}" for line in item.lines[:2]]
            lines += [f"       and {in_number(len(item.lines) - 2, 'more line')}"] * (len(item.lines) > 2)
    hidden = sum(max(0, count - MOST_SENTENCES) for count in kinds.values())
    return "\n".join(lines + [f"     and {hidden} more, in {whole}"] * bool(hidden)) if items else ""


def _kernel(kernel: KernelReport) -> tuple[Any, ...]:
    """With the last of the user's lines, and how many more there are."""
    lines = [str(site.lines[0]) for site in reversed(kernel.sites) if site.lines]
    return kernel.launches, kernel.name, _first(list(dict.fromkeys(lines))), _first(kernel.modules)


def _first(names: Sequence[str]) -> str:
    return clipped(names[0], LINE_WIDTH) + f" (+{len(names) - 1})" * (len(names) > 1) if names else ""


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
