"""`mode="max-autotune"`: time whole alternative Programs on the first call's inputs, and keep the fastest."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import BEFORE_TRACING, Decision, Estimates, Rule, Trial
from gk_backend.base.strategy import Strategy
from gk_backend.compat.aot import Boxed
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline import trace
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.pipeline.passes import run_passes
from gk_backend.program.steps import Program
from gk_backend.runtime import cache

STRATEGIES = Strategy.SEGMENTED, Strategy.UNSPLIT, Strategy.PARTIALS, Strategy.SERIAL, Strategy.ATOMIC, Strategy.RUNS
#: Without one of these passes, the same work gets another schedule.
SCHEDULING_RULES = Rule.SPLIT_REDUCTIONS, Rule.MERGE
ROUNDS = 5
#: An alternative must take at most this share of the default's time, so that noise does not decide.
MARGIN = 0.95

#: Makes a compiled program into what is called, such as its replay.
Finish = Callable[[CompiledGraph], Boxed]


def tuned(default: CompiledGraph, graph: LiteGraph, context: Context, finish: Finish) -> Boxed:
    """`default` was planned from `graph` under `context`. Only the winner is finished."""
    program = default.program
    # Timing runs a graph many times, and makes the order of sums depend on chance.
    unrepeatable = any(v.is_effect and v.aliases for v in program.values().values())
    if unrepeatable or context.deterministic:
        return finish(default)
    options = program.options
    scatters = any(isinstance(node.op, ops.Scatter) for node in graph.ordered_nodes())
    trials = [Trial(strategy) for strategy in STRATEGIES if scatters] + [Trial(without=r) for r in SCHEDULING_RULES]
    distinct = {_fingerprint(program): (Trial(), default)}
    traces: dict[Trial, trace.Trace] = {}
    for trial in trials:
        disabled = (*options.disable_passes, trial.without.value) if trial.without else options.disable_passes
        changed = replace(
            context, options=replace(options, disable_passes=disabled), strategy=trial.strategy, decisions=[]
        )
        traces[trial] = trace.Trace(program.name, keeps_text=bool(trace.listeners), replaces=program)
        other = replace(run_passes(graph, changed, traces[trial].observe), guarded=program.guarded)
        distinct.setdefault(_fingerprint(other), (trial, CompiledGraph(other)))
    if len(distinct) == 1:
        return finish(default)
    return TunedGraph(dict(distinct.values()), cache.digest(*distinct), finish, traces if trace.listeners else {})


def _fingerprint(program: Program) -> str:
    kernels = [f"{unit.machine} {unit.kernel.hints} {trace.source_of(unit)}" for unit in program.units]
    return cache.digest(program.dump(), *kernels)


class TunedGraph:
    def __init__(
        self, candidates: dict[Trial, CompiledGraph], key: str, finish: Finish, traces: dict[Trial, trace.Trace]
    ) -> None:
        """The default comes first. `traces` are those of the others, if someone watches the compiler."""
        self.candidates, self.key, self.finish, self.traces = candidates, key, finish, traces
        self.winner: Boxed | None = None

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return (self.winner or self._choose(inputs))(inputs)

    def _choose(self, inputs: list[Any]) -> Boxed:
        trials, stored = list(self.candidates), cache.read(self.key)
        if stored:
            best: Estimates = {}
            winner, motive = trials[int(stored)], Motive.TIMED_EARLIER
        else:
            best, motive = self._race(inputs), Motive.TIMED
            fastest = min(trials, key=best.__getitem__)
            winner = fastest if best[fastest] < MARGIN * best[trials[0]] else trials[0]
            cache.write(self.key, b"%d" % trials.index(winner))
        default = self.candidates[trials[0]].program
        default.decisions.append(Decision(Rule.AUTOTUNE, (default.name,), winner, motive, estimates=best))
        if winner in self.traces:
            shared = (each for each in default.decisions if each.rule in (*BEFORE_TRACING, Rule.AUTOTUNE))
            self.candidates[winner].program.decisions += shared
            self.traces[winner].publish(self.candidates[winner])
        self.traces = {}
        self.winner = self.finish(self.candidates[winner])
        return self.winner

    def _race(self, inputs: list[Any]) -> Estimates:
        gpus = list({value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda})
        with torch.random.fork_rng(gpus), torch.no_grad():
            rounds = [{n: _seconds(graph, inputs, gpus) for n, graph in self.candidates.items()} for _ in range(ROUNDS)]
        return {trial: min(times[trial] for times in rounds) for trial in self.candidates}


def _seconds(graph: CompiledGraph, inputs: list[Any], gpus: list[torch.device]) -> float:
    """One call, on scratch copies of the inputs that it writes."""
    scratch = [
        given.new_empty_strided(given.shape, given.stride()).copy_(given)
        if value.name in graph.program.writes
        else given
        for value, given in zip(graph.program.inputs, inputs, strict=True)
    ]

    def now() -> float:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    run, start = graph.unwatched(), now()
    run(scratch)
    return now() - start
