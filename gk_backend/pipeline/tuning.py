"""`mode="max-autotune"`: time whole alternative Programs on the first call's inputs, and keep the fastest."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gk_backend.base.context import Context, Decision
from gk_backend.compat.aot import Boxed
from gk_backend.ir.graph import LiteGraph
from gk_backend.passes.scatter_strategy import UNSPLIT
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.pipeline.passes import run_passes
from gk_backend.pipeline.trace import source_of
from gk_backend.program.steps import Program
from gk_backend.runtime import cache

STRATEGIES = ("segmented", UNSPLIT, "partials", "serial", "atomic", "runs")
#: Without one of these passes, the same work gets another schedule.
SCHEDULING_PASSES = ("split_reductions", "merge")
ROUNDS = 5
#: An alternative must take at most this share of the default's time, so that noise does not decide.
MARGIN = 0.95

#: Makes a compiled program into what is called, such as its replay.
Finish = Callable[[CompiledGraph], Boxed]


def tuned(default: CompiledGraph, graph: LiteGraph, context: Context, finish: Finish) -> Boxed:
    """`default` was planned from `graph` under `context`. Only the winner is finished."""
    program = default.program
    # Timing runs a graph many times, and makes the order of sums depend on chance.
    unrepeatable = any(v.attrs.get("effect") and v.attrs.get("aliases") for v in program.values().values())
    if unrepeatable or context.deterministic:
        return finish(default)
    options = program.options
    scatters = any(node.op == "scatter" for node in graph.ordered_nodes())
    contexts = {f"{name} scatters": replace(context, strategy=name) for name in STRATEGIES if scatters}
    for name in SCHEDULING_PASSES:
        contexts[f"no {name}"] = replace(
            context, options=replace(options, disable_passes=(*options.disable_passes, name))
        )
    distinct = {_fingerprint(program): ("the default", default)}
    for name, trial in contexts.items():
        other = replace(run_passes(graph, replace(trial, decisions=[])), guarded=program.guarded)
        distinct.setdefault(_fingerprint(other), (name, CompiledGraph(other)))
    return (
        TunedGraph(dict(distinct.values()), cache.digest(*distinct), finish) if len(distinct) > 1 else finish(default)
    )


def _fingerprint(program: Program) -> str:
    kernels = [f"{unit.machine} {unit.kernel.hints} {source_of(unit)}" for unit in program.units]
    return cache.digest(program.dump(), *kernels)


class TunedGraph:
    def __init__(self, candidates: dict[str, CompiledGraph], key: str, finish: Finish) -> None:
        """The default comes first."""
        self.candidates, self.key, self.finish = candidates, key, finish
        self.winner: Boxed | None = None

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return (self.winner or self._choose(inputs))(inputs)

    def _choose(self, inputs: list[Any]) -> Boxed:
        stored = cache.read(self.key)
        name, reason = (stored.decode(), "it won an earlier timing") if stored else self._race(inputs)
        if not stored:
            cache.write(self.key, name.encode())
        default, *_ = self.candidates.values()
        default.program.decisions.append(Decision("autotune", default.program.name, name, reason))
        self.winner = self.finish(self.candidates[name])
        return self.winner

    def _race(self, inputs: list[Any]) -> tuple[str, str]:
        gpus = list({value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda})
        with torch.random.fork_rng(gpus), torch.no_grad():
            rounds = [{n: _seconds(graph, inputs, gpus) for n, graph in self.candidates.items()} for _ in range(ROUNDS)]
        best = {name: min(times[name] for times in rounds) for name in self.candidates}
        default, fastest = next(iter(best)), min(best, key=best.__getitem__)
        reason = ", ".join(f"{name} took {seconds * 1e3:.3g} ms" for name, seconds in best.items())
        return fastest if best[fastest] < MARGIN * best[default] else default, reason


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

    start = now()
    graph(scratch)
    return now() - start
