"""A report or a profile from the user's side: where the time goes, why, and what to change."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from gk_backend.base.advice import Advice
from gk_backend.compat.running import is_installed, within_package
from gk_backend.inspector import trees
from gk_backend.inspector.diagnosis import diagnosis
from gk_backend.inspector.findings import Finding, findings
from gk_backend.inspector.quantities import in_number, in_percent, in_seconds
from gk_backend.inspector.report import ReportData
from gk_backend.inspector.sites import Line, Site
from gk_backend.inspector.timings import Outside, Part, ProfileData, Timing, estimated, merged
from gk_backend.inspector.trees import NO_LINE, Row

#: A row's steps are explained until they make up this share of it, but no more than these.
EXPLAINED, MOST_EXPLAINED = 0.6, 3
#: Further lines are shown with the slowest if they take this share of its time, and of the call's.
NEARLY_AS_SLOW, NOTABLE, MOST_LINES = 0.5, 0.15, 3
#: A part outside graphs is pointed out if it takes this share.
MUCH = 0.25
NEGLIGIBLE = 0.002
_GIVEN_UP = "Dynamo has given up on its function before. After `torch.compiler.reset()`, a profile says why."


class Slowest(NamedTuple):
    row: Row
    called_from: Row | None  # the user's own line, if the row's is a library's


class Overview:
    """Without a profile the times are the planner's estimates, of which only the shares are shown."""

    def __init__(self, report: ReportData) -> None:
        self.report, self.is_measured = report, isinstance(report, ProfileData)
        self.timings = [*report.timings, *report.outside] if isinstance(report, ProfileData) else estimated(report)
        self.seconds = sum(timing.seconds for timing in self.timings)
        self._eager = report.eager if isinstance(report, ProfileData) else {}

    @cached_property
    def by_module(self) -> Row:
        """In the model's own order."""
        root = trees.by_module(self.timings, self._eager)
        order = {path: position for position, path in enumerate(self.report.classes)}
        for row in root:
            row.children.sort(key=lambda child: order.get(child.name, len(order)))
        return root

    @cached_property
    def steps(self) -> list[Timing]:
        """The layers that run the same lines are one."""
        in_graphs = (timing for timing in self.timings if timing.graph)
        return merged(in_graphs, lambda t: (t.name, t.graph, frozenset(site.lines or site for site in t.sites)))

    def notable(self, rows: list[Row]) -> list[Row]:
        def is_notable(row: Row) -> bool:
            is_long = max(row.seconds, row.eager_seconds) >= NEGLIGIBLE * self.seconds
            return is_long or any(timing.graph for timing, _ in row.spent)

        return list(filter(is_notable, rows))

    @cached_property
    def by_line(self) -> Row:
        return trees.by_line(self.timings, self._eager)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings(self.report, self.timings)

    @cached_property
    def slowest(self) -> list[Slowest]:
        """The slowest line, and any that are nearly as slow. PyTorch's own modules stand in for their lines."""
        found = [each for line in self.by_line.children if line.seconds for each in self._within(line)]
        found.sort(key=lambda each: -each.row.seconds)
        least = max(NEARLY_AS_SLOW * found[0].row.seconds, NOTABLE * self.seconds) if found else 0
        return found[:1] + [each for each in found[1:MOST_LINES] if self.is_measured and each.row.seconds >= least]

    def _within(self, line: Row) -> list[Slowest]:
        """A line that calls the whole model says less than the lines or the modules below it."""
        models = {site.module.partition(".")[0] for site in line.sites} - {""}
        calls_the_model = line.seconds > self.seconds / 2 and (len(models) > 1 or not models)
        if calls_the_model and line.children and sum(line.own.values()) < line.seconds / 2:
            return [Slowest(row, line) for row in line.children if row.seconds]
        if line.key is NO_LINE or (calls_the_model and models):
            rows = trees.by_module(self.timings, self._eager, only=lambda site: trees.lines_of(site)[0] == line.key)
            return [Slowest(row.by_itself(), None if line.key is NO_LINE else line) for row in rows if row.own]
        return [Slowest(line, None)]

    @property
    def spread(self) -> list[str]:
        """For time outside graphs that is much in all, but that the slowest lines do not account for."""
        found = []
        for part in (Part.UNCOMPILED, Part.OVERHEAD):
            timings = [timing for timing in self.timings if timing.part is part]
            seconds = sum(timing.seconds for timing in timings)
            if seconds > MUCH * self.seconds and sum(row.parts[part] for row, _ in self.slowest) < seconds / 2:
                lines = in_number(len({site.lines for timing in timings for site in timing.sites}), "line")
                (most, *_) = merged(timings, lambda timing: timing.name)
                spread = f"{in_percent(seconds / self.seconds)} of the call is {part}, spread over {lines}."
                found.append(f"{spread} {diagnosis(most, True)}")
        return found

    @property
    def scope(self) -> str:
        """Where a report leaves something out that a profile would show."""
        is_partial = self.report.is_partly_compiled and not self.is_measured
        return "This has only the compiled parts. For the whole, pass `gk_backend.compile(fn)`." * is_partial

    def name(self, row: Row) -> str:
        """A module's has its class."""
        return f"{row.name} {self.report.classes.get(row.name, '')}".strip() or "the call itself"

    def modules(self, row: Row) -> tuple[str, ...]:
        """Those in which a line runs."""
        return row.modules if isinstance(row.key, Line) else ()

    def source(self, row: Row) -> str:
        """For a library's line, its function and its package."""
        if isinstance(line := row.key, Line) and is_installed(line.file):
            return f"{line.function}, in {within_package(line.file)}"
        return ""

    def cost(self, row: Row) -> str:
        share = in_percent(row.seconds / self.seconds)
        if not self.is_measured:
            return f"{share} of the estimated work"
        part = row.backward_seconds
        backward = f", {in_percent(part / row.seconds)} of it in backward" if part else ""
        return f"{in_seconds(row.seconds)}, {share} of the call{backward}; {in_seconds(row.eager_seconds)} in eager"

    def why(self, row: Row) -> list[str]:
        found, left = [], EXPLAINED * row.seconds
        for timing, seconds, site in row.steps()[:MOST_EXPLAINED]:
            if left > 0:
                sentences = [diagnosis(timing, self.is_measured)]
                if timing.part is Part.UNCOMPILED:
                    sentences += self._why_uncompiled(timing, site)
                elif timing.graph and seconds < EXPLAINED * timing.seconds:
                    sentences.append("Much of its time counts for other lines or modules.")
                found.append(f"{in_percent(seconds / row.seconds).capitalize()} of it: {' '.join(sentences)}")
            left -= seconds
        return found

    def _why_uncompiled(self, timing: Timing, site: Site) -> list[str]:
        breaks = self.report.graph_breaks
        here = [each for each in breaks if any(s.lines and s.lines[-1] in site.lines for s in each.sites)]
        if not here and timing.in_compiled_function and timing.name == str(Outside.OPS):
            here = [each for each in breaks if each.remedy is Advice.ISOLATE]
            if not breaks:
                return [_GIVEN_UP]
        return [each.sentence for each in here[:1]]
