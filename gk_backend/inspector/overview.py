"""A report or a profile from the user's side: where the time goes, why, and what to change."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from gk_backend.inspector import trees
from gk_backend.inspector.diagnosis import diagnosis
from gk_backend.inspector.findings import Finding, findings
from gk_backend.inspector.quantities import in_percent, in_seconds
from gk_backend.inspector.report import ReportData
from gk_backend.inspector.sites import Site
from gk_backend.inspector.timings import Part, ProfileData, Timing, estimated, merged
from gk_backend.inspector.trees import NO_LINE, Row

#: A row's steps are explained until they make up this share of it, but no more than these.
EXPLAINED, MOST_EXPLAINED = 0.6, 3
#: A line that has nearly all of the time only calls the model, so the library's lines below it say more.
NEARLY_ALL = 0.8
NEGLIGIBLE = 0.002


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
    def slowest(self) -> Slowest | None:
        """The slowest line. Where PyTorch's own modules are all that there is, the slowest of those."""
        if not self.seconds:
            return None
        line = self.by_line.children[0]
        if line.key is NO_LINE:
            leaves = [row for row in self.by_module if not row.children]
            return Slowest(max(leaves, key=lambda row: row.seconds), None)
        is_only_a_call = line.seconds >= NEARLY_ALL * self.seconds and sum(line.own.values()) < line.seconds / 2
        return Slowest(line.children[0], line) if is_only_a_call else Slowest(line, None)

    def cost(self, row: Row) -> str:
        share = in_percent(row.seconds / self.seconds)
        if not self.is_measured:
            return f"{share} of the estimated work"
        backward = f", {in_percent(row.backward_seconds / row.seconds)} of it in backward" * bool(row.backward_seconds)
        return f"{in_seconds(row.seconds)}, {share} of the call{backward}; {in_seconds(row.eager_seconds)} in eager"

    def why(self, row: Row) -> list[str]:
        found, left = [], EXPLAINED * row.seconds
        for timing, seconds, site in row.steps()[:MOST_EXPLAINED]:
            if left > 0:
                sentences = [diagnosis(timing, self.is_measured)]
                if timing.part is Part.UNCOMPILED:
                    sentences += [each.sentence for each in self.report.graph_breaks if _meet(each.sites, site)][:1]
                elif seconds < EXPLAINED * timing.seconds:
                    sentences.append(f"{in_percent(seconds / timing.seconds).capitalize()} of its work is for this.")
                found.append(f"{in_percent(seconds / row.seconds).capitalize()} of it: {' '.join(sentences)}")
            left -= seconds
        return found


def _meet(sites: tuple[Site, ...], site: Site) -> bool:
    return any(each.lines and each.lines[-1] in site.lines for each in sites)
