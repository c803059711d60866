"""The few things that cost most and that the user can change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gk_backend.base.advice import Advice
from gk_backend.inspector.effort import Effort
from gk_backend.inspector.quantities import in_bytes, in_number
from gk_backend.inspector.report import ReportData
from gk_backend.inspector.sites import Located, Site
from gk_backend.inspector.timings import Outside, Part, ProfileData, Timing, summed
from gk_backend.inspector.why_not import WhyNot

MOST_FINDINGS = 5
#: What concerns less of the time than this is no finding.
LEAST_SHARE = 0.02
#: A line of Python that takes less than this computes nothing that PyTorch could.
LEAST_PYTHON_SECONDS = 2e-4
#: Calls are too small if overhead takes this share.
MUCH_OVERHEAD = 0.3
_LEFT_IN_EAGER = str(Outside.AUTOGRAD), str(Outside.OPTIMISER)
_TABLE_GRADIENTS = "aten.embedding_dense_backward.default", "aten._embedding_bag_backward.default"
#: A table's gradient is better sparse if it has this many times the bytes of the rows that were looked up.
MOSTLY_ZEROS = 8
_IN_GRAPHS = Part.KERNELS, Part.LIBRARY


@dataclass(frozen=True)
class Finding(WhyNot):
    share: float | None = None  # of the time, that it concerns. Only a profile knows that of a break


def findings(report: ReportData, timings: Sequence[Timing]) -> list[Finding]:
    """One for each piece of advice, the costliest first."""
    finder = _Finder(report, timings)
    found = [*finder.of_tracing(), *finder.of_graphs(), *finder.of_tables()]
    if isinstance(report, ProfileData):
        found += [*finder.of_uncompiled_code(found), *finder.of_calls(found)]
    worth_it = (each for each in found if each.share is None or each.share >= LEAST_SHARE)
    return sorted(worth_it, key=lambda each: -2 if each.share is None else -each.share)[:MOST_FINDINGS]


class _Finder:
    def __init__(self, report: ReportData, timings: Sequence[Timing]) -> None:
        self.report, self.timings = report, timings
        self.seconds = sum(timing.seconds for timing in timings) or 1

    def share(self, is_meant: Callable[[Timing, Site], bool]) -> float:
        spent = (t.seconds * part for t in self.timings for site, part in t.shares.items() if is_meant(t, site))
        return sum(spent) / self.seconds

    def of_tracing(self) -> Iterator[Finding]:
        breaks = self.report.graph_breaks
        for group in _by_remedy([*breaks, *self.report.recompiles]):
            is_timed = isinstance(self.report, ProfileData)
            yield _finding(group, self._of_breaks(group, breaks) if is_timed else None)

    def _of_breaks(self, group: Sequence[WhyNot], breaks: Sequence[WhyNot]) -> float:
        """Their own lines, and their part of what the calls of many graphs cost."""
        own, all_lines = _innermost(group), _innermost(breaks)
        hides_code = group[0].remedy is Advice.ISOLATE

        def is_theirs(timing: Timing, site: Site) -> bool:
            is_hidden = hides_code and timing.in_compiled_function and _key(site) not in all_lines
            return timing.part is Part.UNCOMPILED and (_key(site) in own or is_hidden)

        return self.share(is_theirs) + self.share(lambda t, _: t.part is Part.OVERHEAD) * len(group) / (len(breaks) + 1)

    def of_graphs(self) -> Iterator[Finding]:
        graphs = [graph for graph in self.report.in_order if graph.calls]
        # After a break, the index is no longer the tensor that the user passed.
        items = [
            item
            for graph in graphs
            for item in (*graph.why_not, *graph.products)
            if item.remedy is not Advice.CONSTANT_INDEX or graph.number == 0 or not self.report.graph_breaks
        ]
        for group in _by_remedy(items):
            yield _finding(group, self._of_steps(group))

    def _of_steps(self, group: Sequence[WhyNot]) -> float:
        lines, names = _innermost(group), {item.step for item in group}
        return self.share(lambda t, site: t.part in _IN_GRAPHS and _key(site) in lines and bool(names & {"", t.name}))

    def of_tables(self) -> Iterator[Finding]:
        tables: dict[Site, list[Effort]] = {}
        for graph in (each for each in self.report.graphs if each.program and each.kind == "backward" and each.calls):
            for op in (op for block in graph.flow.blocks for op in block.ops if op.origin.op in _TABLE_GRADIENTS):
                tables.setdefault(graph.site_of(op), []).append(graph.efforts.of(op))
        sparse = [
            site
            for site, efforts in tables.items()
            if max(each.moved_bytes for each in efforts) > MOSTLY_ZEROS * max(e.indexed_bytes for e in efforts) > 0
        ]
        if sparse:
            fact = "Backward fills a gradient for a whole embedding table, of which few rows were looked up."
            share = self.share(lambda timing, site: timing.is_backward and site in sparse)
            yield Finding("call", fact, Advice.SPARSE_GRADIENT, tuple(sparse), share=share)

    def of_uncompiled_code(self, found: Sequence[Finding]) -> Iterator[Finding]:
        # A backward pass would only break the graph. An optimiser would be compiled again whenever a rate changes.
        explained = _innermost([*found, *(t for t in self.timings if t.name in _LEFT_IN_EAGER)])
        own = [t for t in self.timings if t.sites[0].can_be_edited and _key(t.sites[0]) not in explained]
        if ops := [t for t in own if t.name == str(Outside.OPS) and not t.in_compiled_function]:
            fact = "PyTorch's ops run one by one here, outside the compiled function."
            yield self._of_timings(fact, Advice.COMPILE_MORE, ops)
        least = max(LEAST_SHARE * self.seconds, LEAST_PYTHON_SECONDS)
        if python := [t for t in own if t.name == str(Outside.PYTHON) and t.seconds >= least]:
            fact = "Time goes to Python or to another library, which no graph holds."
            yield self._of_timings(fact, Advice.USE_TORCH, python)

    def _of_timings(self, fact: str, remedy: Advice, timings: list[Timing]) -> Finding:
        whole = summed(timings)
        return Finding("uncompiled", fact, remedy, whole.sites, share=whole.seconds / self.seconds)

    def of_calls(self, found: Sequence[Finding]) -> Iterator[Finding]:
        graphs = [graph for graph in self.report.graphs if graph.calls and graph.program]
        forwards = [graph for graph in graphs if graph.kind == "forward"]
        saved = [(g, g.calls * sum(map(g.efforts.bytes_of, g.flow.saved.values()))) for g in forwards]
        if not any(timing.is_backward for timing in self.timings) and (nbytes := sum(size for _, size in saved)):
            about = "about " * any(graph.guessed_sizes for graph in forwards)
            fact = f"Forward saves {about}{in_bytes(nbytes)} for a backward pass that this call does not run."
            seconds = sum(graph.efforts.seconds(Effort(size)) for graph, size in saved)
            yield Finding("call", fact, Advice.NO_GRAD, share=min(1, seconds / self.seconds))
        overhead, calls = self.share(lambda t, _: t.part is Part.OVERHEAD), sum(graph.calls for graph in graphs)
        if overhead >= MUCH_OVERHEAD and calls and not any(each.kind == "graph break" for each in found):
            fact = f"With {in_number(calls, 'call')} of a graph, there is too little work to outweigh the overhead."
            yield Finding("call", fact, Advice.LARGER_CALLS, share=overhead)


def _by_remedy(items: Iterable[WhyNot]) -> list[list[WhyNot]]:
    groups: dict[Advice, list[WhyNot]] = {}
    for item in items:
        if item.remedy:
            groups.setdefault(item.remedy, []).append(item)
    return list(groups.values())


def _finding(group: Sequence[WhyNot], share: float | None) -> Finding:
    first, others = group[0], sum(item.count for item in group) - 1
    sites = tuple(dict.fromkeys(site for item in group for site in item.sites))
    more = f" There {'is' if others == 1 else 'are'} {others} more like it." * bool(others)
    return Finding(first.kind, first.sentence + more, first.remedy, sites, share=share)


def _key(site: Site) -> object:
    """What stays the same wherever its graph is called from."""
    return site.lines[-1] if site.lines else site.module


def _innermost(items: Iterable[Located]) -> set[object]:
    return {_key(site) for item in items for site in item.sites}
