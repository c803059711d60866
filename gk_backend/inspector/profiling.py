"""Time a compiled call beside eager, and account for all of its time."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from gk_backend.backend import compile_with
from gk_backend.base.options import Options
from gk_backend.compat.profiler import without_dispatch_modes
from gk_backend.inspector import limits, stopwatch
from gk_backend.inspector.display import Profile
from gk_backend.inspector.line_clock import Activity, LineClock, State, shared_out
from gk_backend.inspector.recording import Recorder
from gk_backend.inspector.timings import Outside, Part, Timing, by_place, merged
from gk_backend.inspector.trials import Trial

WARM_UP_CALLS = 2
#: Following each line slows a call, so it is done no more often than this.
MOST_ROUNDS_BY_LINE = 3
#: What Python takes to call one of PyTorch's ops.
SECONDS_AN_OP = 5e-6
_NAMES = {Activity.OVERHEAD: Outside.CALLS, Activity.AUTOGRAD: Outside.AUTOGRAD, Activity.OPTIMISER: Outside.OPTIMISER}


def profile(
    fn: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    repeats: int = 10,
    **kwargs: Any,
) -> Profile:
    """Compile `fn(*args, **kwargs)` and time it, step by step and as a whole. What the calls change is put back."""
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    trial = Trial(fn, args, kwargs, options, dynamic)
    for compiles_fn in trial.ways():
        found = Profile(is_partly_compiled=not (compiles_fn or trial.is_compiled))
        recorder = Recorder(found, is_trial=True)
        recorder.sites.add(trial.modules)
        with recorder.listening(), trial.taken_back():
            trial.in_eager()  # shows the journal what the call writes
            trial.prepare_for_unseen_writes()
            with without_dispatch_modes(), trial.compiling_with(_without_replay):
                compiled = trial.compiled(_without_replay, compiles_fn)
                for _ in range(WARM_UP_CALLS):
                    compiled()
                recorder.catch_up()
                if found.graphs or found.graph_breaks or compiles_fn or trial.is_compiled:
                    _measure(found, recorder, trial, compiled, repeats)
                    break
    found.graphs = found.in_order
    return found


def _without_replay(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """The steps of a CUDA graph cannot be timed."""
    return compile_with(module, inputs, options.without_replay())


def _measure(found: Profile, recorder: Recorder, trial: Trial, compiled: Callable[[], Any], repeats: int) -> None:
    units = (unit for graph in found.graphs if graph.program for unit in graph.program.units)
    if any(unit.machine.is_gpu and unit.kernel.device.type == "cpu" for unit in units):
        raise ValueError("Triton kernels on CPU tensors are interpreted, so their times would mean nothing")
    watch, recorder.around = stopwatch.Stopwatch(recorder), None
    watch.round(compiled)  # makes its launchers
    # The three take turns, so that a change in the machine's load affects them alike.
    turns = [
        (trial.in_eager(limits.seconds_of), limits.seconds_of(compiled), watch.round(compiled)) for _ in range(repeats)
    ]
    eager_seconds, seconds, rounds = zip(*turns, strict=True)
    found.seconds, found.eager_seconds = statistics.median(seconds), statistics.median(eager_seconds)
    callers = stopwatch.callers(rounds[-1])
    for graph in (each for each in found.graphs if each.compiled):
        graph.counted = callers[graph]

    new_clock = partial(LineClock, recorder.sites, recorder.rewrites.breaks)
    clocks = [(new_clock(), new_clock()) for _ in range(min(repeats, MOST_ROUNDS_BY_LINE))]
    for in_eager, as_compiled in clocks:
        trial.in_eager(in_eager.run)
        as_compiled.run(compiled)
    for state, spent in shared_out(found.eager_seconds, [clock for clock, _ in clocks]).items():
        found.eager[state.site] = found.eager.get(state.site, 0) + spent
    outside = shared_out(statistics.median(each.outside_seconds for each in rounds), [clock for _, clock in clocks])
    (counter := new_clock()).count_ops(compiled)
    _fit(found, *stopwatch.timings(rounds, limits.Limits()), _outside(outside, counter, recorder.break_lines))


def _outside(spent: Mapping[State, float], counter: LineClock, break_lines: Container[tuple[str, int]]) -> list[Timing]:
    """A line's time goes to PyTorch's ops if they and its layers account for half of it."""
    lines: dict[State, float] = defaultdict(float)
    for state, seconds in spent.items():
        activity, line = state.activity, state.site.library or state.site.own
        if activity in (Activity.REWRITTEN, Activity.LAYERS):
            breaks = activity is Activity.REWRITTEN and line and (line.file, line.number) in break_lines
            works = breaks or (state.site, state.is_backward) in counter.ops
            activity = Activity.PROGRAM if works else Activity.OVERHEAD
        lines[state._replace(activity=activity)] += seconds
    found = []
    for state, seconds in lines.items():
        ops = counter.ops.get((state.site, state.is_backward), [])
        in_torch = max(sum(ops) + SECONDS_AN_OP * len(ops), spent.get(state._replace(activity=Activity.LAYERS), 0))
        name = _NAMES.get(state.activity) or (Outside.OPS if ops and in_torch >= seconds / 2 else Outside.PYTHON)
        part = Part.OVERHEAD if name is Outside.CALLS else Part.UNCOMPILED
        calls = len(ops) if name is Outside.OPS else 1
        timing = Timing(str(name), part, calls, seconds, {state.site: 1}, state.is_backward)
        found.append(replace(timing, in_compiled_function=state.in_compiled_function))
    return found


def _fit(found: Profile, steps: list[Timing], between: list[Timing], outside: list[Timing]) -> None:
    """The parts come from other calls than the whole. Timing them adds most to the time between a graph's steps."""
    room = max(0, found.seconds - _sum(steps) - _sum(outside))
    outside = outside + _scaled(between, min(1, room / _sum(between)) if _sum(between) > 0 else 0)
    scale = found.seconds / (_sum(steps) + _sum(outside))
    found.timings, found.outside = _scaled(steps, scale), merged(_scaled(outside, scale), by_place)


def _sum(timings: Iterable[Timing]) -> float:
    return sum(timing.seconds for timing in timings if timing.seconds > 0)


def _scaled(timings: Iterable[Timing], scale: float) -> list[Timing]:
    return [replace(timing, seconds=timing.seconds * scale) for timing in timings]
