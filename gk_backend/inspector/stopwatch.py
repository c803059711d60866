"""Time each step of each graph that a call runs."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from gk_backend.compat import running
from gk_backend.inspector import limits
from gk_backend.inspector.effort import Efforts, StepEffort
from gk_backend.inspector.recording import Recorder
from gk_backend.inspector.report import GraphReport
from gk_backend.inspector.sites import Site
from gk_backend.inspector.timings import Outside, Part, Timing, by_place, merged, of_step
from gk_backend.pipeline.compiled import Run


@dataclass
class _GraphCall:
    graph: GraphReport
    caller: Site
    is_backward: bool  # as is a checkpoint's forward, when it is repeated
    seconds: float = 0
    steps: dict[int, float] = field(default_factory=dict)
    sizes: dict[Any, int] = field(default_factory=dict)


@dataclass
class Round:
    calls: list[_GraphCall] = field(default_factory=list)
    outside_seconds: float = 0


class _Span:
    """Cheaper than a generator, whose time would count as the graph's overhead."""

    __slots__ = ("start", "step", "steps")

    def __init__(self, steps: dict[int, float], step: int) -> None:
        self.steps, self.step = steps, step

    def __enter__(self) -> None:
        self.start = limits.now()

    def __exit__(self, *_: object) -> None:
        self.steps[self.step] = limits.now() - self.start


class Stopwatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._round = recorder, Round()
        self._running: list[_GraphCall] = []  # a step may call compiled code
        self._launchers = cache(self._launcher)

    def round(self, call: Callable[[], Any]) -> Round:
        self._round = found = Round()
        around, self._recorder.around = self._recorder.around, self._timed
        try:
            with torch.autograd.set_multithreading_enabled(False):
                seconds = limits.seconds_of(call)
        finally:
            self._recorder.around = around
        found.outside_seconds += seconds
        return found

    def _launcher(self, graph: GraphReport) -> Run:
        assert graph.compiled
        calls = self._running
        return graph.compiled.in_spans(lambda n: _Span(calls[-1].steps, n), lambda s: calls[-1].sizes.update(s))

    def _timed(self, graph: GraphReport, run: Run, inputs: list[Any]) -> list[Any]:
        if self._running:  # its time is that of the step that calls it
            return run(inputs)
        arrival, run = limits.now(), self._launchers(graph)
        call = _GraphCall(graph, self._recorder.site_of_call(graph), running.running_node() is not None)
        self._running.append(call)
        start = limits.now()
        try:
            return run(inputs)
        finally:
            end = limits.now()
            call.seconds = end - start
            self._round.calls.append(self._running.pop())
            self._round.outside_seconds -= end - arrival


def callers(last: Round) -> dict[GraphReport, Counter[Site]]:
    found: dict[GraphReport, Counter[Site]] = defaultdict(Counter)
    for call in last.calls:
        found[call.graph][call.caller] += 1
    return found


def timings(rounds: Sequence[Round], machine: limits.Limits) -> tuple[list[Timing], list[Timing]]:
    """Those of the steps, and those of the graphs' time between their steps. Each is the median of its rounds."""
    laps: dict[tuple[GraphReport, Site, int], list[_GraphCall]] = defaultdict(list)
    for each in rounds:
        turns: Counter[tuple[GraphReport, Site]] = Counter()
        for call in each.calls:
            turns[call.graph, call.caller] += 1
            laps[call.graph, call.caller, turns[call.graph, call.caller]].append(call)
    counts = cache(_counts)
    steps: list[Timing] = []
    between: list[Timing] = []
    for (graph, caller, _), calls in laps.items():
        share = len(calls) / len(rounds)  # a layer may be dropped at random
        efforts, works = counts(graph, frozenset(calls[-1].sizes.items()))
        steps += _of_steps(calls, efforts, works, share, machine)
        rest = statistics.median(call.seconds - sum(call.steps.get(step, 0) for step in works) for call in calls)
        between.append(Timing(str(Outside.CALLS), Part.OVERHEAD, 1, share * rest, {caller: 1}, calls[0].is_backward))
    return merged(steps, by_place), between


def _counts(graph: GraphReport, sizes: frozenset[tuple[Any, int]]) -> tuple[Efforts, dict[int, StepEffort]]:
    assert graph.program
    efforts = Efforts(graph.program, graph.flow, dict(sizes))
    return efforts, efforts.steps()


def _of_steps(
    calls: list[_GraphCall], efforts: Efforts, works: dict[int, StepEffort], share: float, machine: limits.Limits
) -> Iterator[Timing]:
    for number, work in works.items():
        seconds = share * statistics.median(call.steps.get(number, 0) for call in calls)
        yield replace(
            of_step(calls[0].graph, calls[0].caller, efforts, work, seconds),
            is_backward=calls[0].is_backward,
            copy_seconds=share * machine.copy_seconds(work.effort.moved_bytes, efforts.device),
            arithmetic_seconds=share * machine.arithmetic_seconds(work.effort.operations, work.dtype, efforts.device),
        )
