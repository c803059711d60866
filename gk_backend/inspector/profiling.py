"""Time each kernel and library call of a compiled call, beside eager and a plain copy."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from gk_backend.backend import Backend, compile_module, parse_options
from gk_backend.base.options import Options
from gk_backend.compat import aot
from gk_backend.compat.dynamo import eager_run, trial_run
from gk_backend.compat.profiler import without_dispatch_modes
from gk_backend.compat.rollback import rolled_back
from gk_backend.inspector import memory
from gk_backend.inspector.display import Profile
from gk_backend.inspector.flow import call_of
from gk_backend.inspector.snapshot import preserved, trial_arguments
from gk_backend.inspector.timings import Timing
from gk_backend.pipeline.compiled import CompiledGraph, native_name
from gk_backend.program.steps import Launch, Program
from gk_backend.whole import compile_like

WARM_UP_CALLS = 2
#: Larger copies are not made: they run at the bandwidth of this one.
LARGEST_COPY = 1 << 28


def profile(
    fn: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    repeats: int = 10,
) -> Profile:
    """Compile `fn(*args)` and time it, step by step and as a whole. What the calls change is put back."""
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    stopwatch, args = _Stopwatch(replace(parse_options(options), mode="default")), trial_arguments(fn, args)
    run, backend = compile_like(fn, stopwatch.backend, dynamic)
    eager, compiled = partial(_eagerly, fn, args), partial(run, *args)
    with preserved(fn, args), rolled_back():
        eager()  # shows the journal what the call writes
        with without_dispatch_modes(), trial_run(backend):
            for _ in range(WARM_UP_CALLS):
                compiled()
            if stopwatch.interprets:
                raise ValueError("Triton kernels on CPU tensors are interpreted, so their times would mean nothing")
            # The three take turns, so that a change in the machine's load affects them alike.
            rounds = [(_seconds(eager), _seconds(compiled), stopwatch.laps(compiled)) for _ in range(repeats)]
    eager_seconds, seconds, laps = zip(*rounds, strict=True)
    return Profile(stopwatch.timings(laps), statistics.median(seconds), statistics.median(eager_seconds))


def _eagerly(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    with eager_run():  # `fn` may be compiled already
        fn(*args)


#: For the number of a graph and of one of its steps, the time of each run.
_Laps = dict[tuple[int, int], list[float]]


class _Stopwatch:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._programs: list[Program] = []
        self._laps: _Laps | None = None

    @property
    def interprets(self) -> bool:
        units = (unit for program in self._programs for unit in program.units)
        return any(unit.machine.is_gpu and unit.kernel.device.type == "cpu" for unit in units)

    def backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_module(module, inputs, self._options, self._traced)

    def _traced(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
        return Backend(module, inputs, options, finish=self._timed).trace(inputs)

    def _timed(self, graph: CompiledGraph) -> aot.Boxed:
        watched = graph.watched(partial(self._span, len(self._programs)))
        self._programs.append(graph.program)
        return lambda inputs: (graph if self._laps is None else watched)(inputs)

    @contextmanager
    def _span(self, graph: int, step: int) -> Iterator[None]:
        assert self._laps is not None
        start = _now()
        yield
        seconds = _now() - start
        self._laps[graph, step].append(seconds)

    def laps(self, call: Callable[[], Any]) -> _Laps:
        laps: _Laps = defaultdict(list)
        self._laps = laps
        call()
        self._laps = None
        return laps

    def timings(self, rounds: Sequence[_Laps]) -> list[Timing]:
        copy_seconds = cache(_copy_seconds)
        rows: dict[tuple[str, bool], list[tuple[int, float, int, float]]] = defaultdict(list)
        kinds = [program.name for program in self._programs]
        for number, program in enumerate(self._programs):
            label = program.name if kinds.count(program.name) == 1 else f"graph {number}"
            device = max((value.device for value in program.values().values()), key=lambda each: each.type == "cuda")
            for position, nbytes in memory.traffic(program).items():
                step, calls = program.steps[position], len(rounds[-1].get((number, position), ()))
                call = call_of(step, program)
                own = step.unit.kernel.name if isinstance(step, Launch) else native_name(step, program)
                name = call[0] if call else str(own)
                name += "" if call or len(kinds) == 1 else f" ({label})"
                seconds = statistics.median(sum(laps.get((number, position), ())) for laps in rounds)
                rows[name, bool(call)].append((calls, seconds, calls * nbytes, calls * copy_seconds(nbytes, device)))
        timings = [Timing(*key, *map(sum, zip(*steps, strict=True))) for key, steps in rows.items()]
        return sorted((each for each in timings if each.calls and each.seconds), key=lambda each: -each.seconds)


def _copy_seconds(nbytes: int, device: torch.device) -> float:
    """Of the same size, so that a tensor which fits in a cache is held to the cache's speed."""
    source = torch.ones(min(nbytes, LARGEST_COPY) // 8, dtype=torch.float32, device=device)
    target = source.clone()
    return statistics.median(_seconds(lambda: target.copy_(source)) for _ in range(5)) * max(1, nbytes / LARGEST_COPY)


def _seconds(call: Callable[[], Any]) -> float:
    start = _now()
    call()
    return _now() - start


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
