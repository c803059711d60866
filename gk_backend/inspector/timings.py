"""Where the time of a call goes, as data: measured by a profile, or else estimated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from gk_backend.base.words import Word
from gk_backend.inspector.effort import Effort, Efforts, StepEffort, total
from gk_backend.inspector.report import GraphReport, ReportData, about
from gk_backend.inspector.sites import Located, Site
from gk_backend.ir.graph import Node


class Part(Word):
    KERNELS = "kernels"
    LIBRARY = "library calls"
    UNCOMPILED = "uncompiled code"
    OVERHEAD = "overhead"


class Outside(Word):
    """The names of the timings that are no steps of a graph."""

    OPS = "PyTorch's ops, one by one"
    PYTHON = "Python, or another library"
    AUTOGRAD = "autograd, and clearing gradients"
    OPTIMISER = "the optimiser"
    CALLS = "guards, wrappers and allocation"


@dataclass(frozen=True, eq=False)
class Timing(Located):
    """All the launches of one kernel, or all the calls of one op, that the same modules and lines make in one call."""

    name: str
    part: Part
    calls: int
    seconds: float
    shares: Mapping[Site, float] = field(repr=False)  # of its time, the largest first
    is_backward: bool = False
    graph: GraphReport | None = field(default=None, repr=False)
    effort: Effort = field(default=Effort(), repr=False)
    copy_seconds: float = 0  # what plain copies take to move as much, in as many calls
    arithmetic_seconds: float = 0  # what a large product takes for as many operations
    reason: str = field(default="", repr=False)  # why it is a library call
    largest: str = field(default="", repr=False)  # the shape of its largest value
    is_guessed: bool = field(default=False, repr=False)  # its sizes depend on data, and were not measured
    in_compiled_function: bool = field(default=True, repr=False)

    @cached_property
    def sites(self) -> tuple[Site, ...]:  # type: ignore[override]
        return tuple(self.shares)

    @property
    def is_library_call(self) -> bool:
        return self.part is Part.LIBRARY

    @property
    def moved_bytes(self) -> int:
        return self.effort.moved_bytes

    @property
    def operations(self) -> int:
        return self.effort.operations

    @property
    def share_of_bandwidth(self) -> float:
        return self.copy_seconds / self.seconds

    @property
    def share_of_arithmetic(self) -> float:
        return self.arithmetic_seconds / self.seconds


@dataclass
class ProfileData(ReportData):
    """`timings` and `outside` add up to `seconds`, and `eager` to `eager_seconds`."""

    seconds: float = 0  # of a whole compiled call
    eager_seconds: float = 0
    timings: list[Timing] = field(default_factory=list)  # kernels and library calls, the slowest first
    outside: list[Timing] = field(default_factory=list)  # uncompiled code and overhead
    eager: dict[Site, float] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, float]:
        return {str(part): sum(t.seconds for t in (*self.timings, *self.outside) if t.part is part) for part in Part}


def of_step(graph: GraphReport, caller: Site, efforts: Efforts, step: StepEffort, seconds: float) -> Timing:
    """For one launch or call."""
    shares: Counter[Site] = Counter() if step.shares else Counter([caller])
    for op, share in step.shares.items():
        shares[graph.site_of(op, caller)] += share  # type: ignore[assignment]
    part, is_backward = Part.LIBRARY if step.reason else Part.KERNELS, graph.kind == "backward"
    found = Timing(step.name, part, 1, seconds, dict(shares.most_common()), is_backward, graph, step.effort)
    return replace(found, reason=step.reason, largest=_shape(efforts, step.largest))


def _shape(efforts: Efforts, value: Node | None) -> str:
    return " x ".join(f"{size:,}" for size in efforts.shape(value) if size != 1) if value else ""


def estimated(report: ReportData) -> list[Timing]:
    found = []
    for graph in (each for each in report.graphs if each.program):
        for step, (caller, calls) in product(graph.efforts.steps().values(), graph.callers.items()):
            timing = of_step(graph, caller, graph.efforts, step, calls * step.estimate)
            effort = Effort(*(calls * count for count in step.effort))
            found.append(replace(timing, calls=calls, effort=effort, is_guessed=bool(about(step.largest))))
    return merged(found, by_place)


def by_place(timing: Timing) -> Hashable:
    return timing.name, timing.graph, timing.is_backward, frozenset(timing.shares)


def merged(timings: Iterable[Timing], key: Callable[[Timing], Hashable]) -> list[Timing]:
    """The slowest first."""
    groups: dict[Hashable, list[Timing]] = {}
    for timing in (each for each in timings if each.seconds > 0):
        groups.setdefault(key(timing), []).append(timing)
    return sorted(map(summed, groups.values()), key=lambda timing: -timing.seconds)


def summed(group: list[Timing]) -> Timing:
    if len(group) == 1:
        return group[0]
    seconds, shares = sum(each.seconds for each in group), Counter[Site]()
    for each in group:
        shares.update({site: share * each.seconds / seconds for site, share in each.shares.items()})
    return replace(
        max(group, key=lambda each: each.seconds / each.calls),
        calls=sum(each.calls for each in group),
        seconds=seconds,
        shares=dict(shares.most_common()),
        effort=total(*(each.effort for each in group)),
        copy_seconds=sum(each.copy_seconds for each in group),
        arithmetic_seconds=sum(each.arithmetic_seconds for each in group),
        is_guessed=any(each.is_guessed for each in group),
    )
