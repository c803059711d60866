"""Gather what the templates show."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import jinja2
from markupsafe import Markup, escape

from gk_backend.base.decisions import Decision
from gk_backend.compat.collector import collector_paused
from gk_backend.inspector import memory, quantities
from gk_backend.inspector.html import code, lifetimes
from gk_backend.inspector.html.drawing import Drawing
from gk_backend.inspector.overview import Overview
from gk_backend.inspector.report import GraphReport, ReportData
from gk_backend.program.steps import InferShapes, Launch
from gk_backend.symbolic import sizes

#: Neighbours differ well, and none is the red of a failure.
HUES = (215, 150, 32, 280, 180, 330, 85, 250, 52, 200)


@collector_paused()
def report_html(report: ReportData) -> str:
    seconds = Counter[str]()
    for graph in report.graphs:
        seconds.update(graph.seconds)
    overview = Overview(report)
    by_kernel = Counter[tuple[object, str]]()
    for timing in overview.timings:
        by_kernel[timing.graph, timing.name] += timing.seconds  # type: ignore[assignment]
    return (
        _templates()
        .get_template("report.html")
        .render(
            report=report,
            overview=overview,
            by_kernel=by_kernel,
            views=[_GraphView(graph) for graph in report.in_order],
            before=report.total(lambda graph: graph.before),
            after=report.total(lambda graph: graph.after),
            phases=seconds.most_common(),
            hues=HUES,
        )
    )


@dataclass
class _Pass:
    name: str
    change: str
    diff: str
    decisions: Counter[tuple[str, str]]


class _GraphView:
    def __init__(self, graph: GraphReport) -> None:
        self.graph, self.highlight = graph, code.Highlighter()
        if graph.program is None:
            return
        self.program, self.flow = graph.program, graph.flow
        self.drawing = Drawing(graph) if self.flow.blocks else None
        stand_ins = {block.name: first.name for block, first in reversed(graph.folding.stand_in.items())}
        firsts = {first.name for first in graph.folding.stand_in.values()}
        self.kernels = [kernel for kernel in graph.kernels if kernel.name in firsts]
        self.folded_kernels = [kernel for kernel in graph.kernels if kernel.name not in firsts]
        self.hues = {kernel.name: HUES[number % len(HUES)] for number, kernel in enumerate(self.kernels)}
        self.hues |= {kernel.name: self.hues[stand_ins[kernel.name]] for kernel in self.folded_kernels}

    def symbols(self) -> list[tuple[str, str, int]]:
        """Each symbolic size that an input gives, with that input and its value at the first call."""
        given = [(value, self.flow.inputs[value.name].name) for value in self.program.inputs]
        places = [(n, f"{name}.shape[{axis}]") for value, name in given for axis, n in enumerate(value.shape)]
        places += [(value.size, name) for value, name in given if value.size is not None]
        found = {size: place for size, place in reversed(places) if getattr(size, "is_Symbol", False)}
        known = (size for size in sorted(found, key=str) if str(size) not in self.graph.guessed_sizes)
        return [(str(size), found[size], sizes.hint(size, self.program.hints)) for size in known]

    def shape_functions(self, kernel: str) -> str:
        steps = [step for step in self.program.steps if isinstance(step, (InferShapes, Launch))]
        sources = [
            first.function.source
            for first, second in pairwise(steps)
            if isinstance(first, InferShapes) and isinstance(second, Launch) and second.unit.kernel.name == kernel
        ]
        return "\n".join(dict.fromkeys(sources))

    def memory_charts(self) -> list[Markup]:
        programs = {"Without in-place reuse": self.graph.without_reuse, "As compiled": self.program}
        if not self.program.peak_bytes and not self.graph.without_reuse.peak_bytes:
            return []
        full_bytes = max(program.peak_bytes for program in programs.values())
        common = {"view": self, "full_bytes": full_bytes, "size": (lifetimes.WIDTH, lifetimes.HEIGHT)}
        chart = _templates().get_template("lifetimes.svg")
        return [
            Markup(
                chart.render(
                    common, title=title, program=each, bands=lifetimes.bands(memory.lifetimes(each), full_bytes)
                )
            )
            for title, each in programs.items()
        ]

    def passes(self) -> list[_Pass]:
        by_pass: dict[str, list[Decision]] = {}
        for decision in self.graph.decisions:
            by_pass.setdefault(decision.rule.phase, []).append(decision)
        found, before = [], ""
        for name in dict.fromkeys([*self.graph.texts, *by_pass]):
            after = self.graph.texts.get(name, before)
            lines, change = code.diff(before, after)
            verdicts = Counter((d.verdict, d.clause) for d in by_pass.get(name, ()))
            found.append(_Pass(name, change, code.excerpt(lines), verdicts))
            before = after
        return found


def _prose(text: str) -> Markup:
    """Text with its backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=quantities.in_bytes,
        seconds=quantities.in_seconds,
        percent=quantities.in_percent,
        operations=quantities.in_operations,
        of=quantities.in_number,
        prose=_prose,
    )
    return environment
