"""Compile one graph: plan it, build it, and fall back if that fails."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import fx

from gk_backend.base.causes import Drawback, Motive, Reason
from gk_backend.base.context import Context, Declared
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.base.errors import CompileError, GraphKernelWarning, warn_once
from gk_backend.base.options import Options
from gk_backend.compat.aot import Boxed
from gk_backend.compat.collector import collector_paused
from gk_backend.frontend.importer import import_graph
from gk_backend.ir.graph import LiteGraph
from gk_backend.passes.segment_atomic_add import index_inputs
from gk_backend.pipeline import capture, progress, trace
from gk_backend.pipeline.as_traced import AsTraced
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.pipeline.declared import ByDeclaredIndices
from gk_backend.pipeline.inputs import Inputs
from gk_backend.pipeline.passes import run_passes
from gk_backend.pipeline.pruning import ByParts
from gk_backend.pipeline.replanning import by_sizes
from gk_backend.pipeline.replay import AfterReplay, Replay
from gk_backend.pipeline.tuning import Finish, tuned
from gk_backend.program.steps import Program
from gk_backend.targets.registry import target_for

#: Planning a graph with more ATen ops than this would take many minutes.
MOST_OPS = 50_000
#: Makes the graph to compile. What it expands depends on the options.
GraphSource = Callable[[Context], LiteGraph]


def compile_fx(
    module: fx.GraphModule,
    kind: str,
    options: Options,
    inputs: Inputs | None = None,
    build: bool = True,
    finish: Finish | None = None,
    decided: Sequence[Decision] = (),
    has_parts: bool = False,
) -> Boxed:
    """Without `strict`, an ATen graph that cannot even be turned into library calls runs as it is.

    `decided` is what was decided before the graph was traced. A backward graph that `has_parts` can be pruned.
    """
    inputs, replay = inputs or Inputs(), None
    imported = cache(lambda options: inputs.noted(import_graph(module, kind, Context(options), inputs.hints)))
    try:
        if is_too_large(module):
            raise CompileError(f"It has more than {MOST_OPS} ops. Compile its repeated blocks instead of the whole.")
        static, declared = inputs.of(module, kind)
        context = Context(options, declared=declared, decisions=list(decided))
        compiled = compile_program(lambda context: imported(context.options), kind, context, build)
        replay = Replay(kind, static) if options.replays and _will_replay(compiled.program, kind, inputs) else None
        finish = replay or finish or _as_it_is
        used, inputs.has_fallen_back = compiled.program.options, compiled.is_fallback
        programs = _Programs(imported(used), kind, replace(context, options=used), finish)
        run = programs.for_all_sizes(compiled) if build and not compiled.is_fallback else finish(compiled)
        if has_parts:
            run = ByParts(programs.graph, programs.for_a_part, run)
    except Exception as error:
        failure, run, replay, inputs.has_fallen_back = excuse(error, options), AsTraced(module), None, True
        trace.Trace(kind, keeps_text=False, failure=failure, traced_ops=run.ops).publish(None)
    is_left_out = kind == "backward" and replay is None
    return AfterReplay(run, inputs.replayed_on) if is_left_out and inputs.replayed_on is not None else run


def deferred_backward(module: fx.GraphModule, options: Options, inputs: Inputs, finish: Finish | None) -> Boxed | None:
    """For a graph that is handed over before the whole of it is needed. None if it had better be compiled now."""
    if options.replays or inputs.has_fallen_back or is_too_large(module):
        return None
    context = Context(options, declared=inputs.of(module, "backward")[1])
    try:
        graph = import_graph(module, "backward", Context(options), inputs.hints)
    except Exception:  # `compile_fx` meets it again, and falls back
        return None
    for device in {node.device for node in graph.ops}:
        context.machine(device)  # as it is now, since the key in the cache is of now
    return ByParts(graph, _Programs(graph, "backward", context, finish or _as_it_is).for_a_part)


def _will_replay(program: Program, kind: str, inputs: Inputs) -> bool:
    refusal = capture.refusal(program)
    if kind == "backward" and inputs.replayed_on is None:
        refusal = refusal or Reason(Drawback.FORWARD_NOT_REPLAYED)
    if kind == "forward" and not refusal:
        inputs.replayed_on = capture.gpu_of(program)
    verdict, reason = (Verdict.REFUSED, refusal) if refusal else (Verdict.REPLAYED, Reason(Motive.MODE_ASKS))
    program.decisions.append(Decision(Rule.REPLAY, (kind,), verdict, reason.cause, reason.detail))
    return not refusal


def _as_it_is(compiled: CompiledGraph) -> Boxed:
    return compiled


@dataclass
class _Programs:
    """Compiles an imported graph again for other sizes or other declared indices, perhaps in a later process."""

    graph: LiteGraph
    kind: str
    context: Context
    finish: Finish

    def starting_with(self, compiled: CompiledGraph) -> Boxed:
        """`compiled` is the program for the context as it is."""
        run, positions = self._finished(compiled), index_inputs(self.graph, self.context)
        declared = tuple(each for each in self.context.declared if each[0] in positions)
        return ByDeclaredIndices(positions, (declared, run), self.for_other_indices) if positions else run

    def for_all_sizes(self, compiled: CompiledGraph) -> Boxed:
        return by_sizes(self.graph, self.starting_with(compiled), self.for_other_sizes)

    def for_a_part(self, graph: LiteGraph) -> Boxed | None:
        others = replace(self, graph=graph, context=replace(self.context, decisions=[]))
        return others._again(others.for_all_sizes, "runs without generated kernels")

    def for_other_sizes(self, graph: LiteGraph) -> Boxed | None:
        others = replace(self, graph=graph, context=replace(self.context, decisions=[]))
        return others._again(others.starting_with, "keeps the program that was planned for other sizes")

    def for_other_indices(self, declared: Declared) -> Boxed | None:
        others = replace(self, context=replace(self.context, declared=declared, decisions=[]))
        return others._again(others._finished, "keeps the program that was planned for other indices")

    def _again(self, finish: Finish, otherwise: str) -> Boxed | None:
        try:
            return finish(_compile(self.graph, self.kind, self.context, build=True))
        except Exception as error:
            excuse(error, self.context.options, otherwise)
        return None

    def _finished(self, compiled: CompiledGraph) -> Boxed:
        if self.context.options.tunes:
            return tuned(compiled, self.graph, self.context, self.finish)
        return self.finish(compiled)


def is_too_large(module: fx.GraphModule) -> bool:
    return sum(step.op == "call_function" for step in module.graph.nodes) > MOST_OPS


def compile_program(source: GraphSource, kind: str, context: Context, build: bool = True) -> CompiledGraph:
    """Without `strict`, a failure of ours costs one warning, and the graph runs on library calls alone."""
    options = context.options
    try:
        return _compile(source, kind, context, build)
    except Exception as error:
        if options.opt_level == 0:
            raise
        failure = excuse(error, options)
    return _compile(source, kind, Context(replace(options, opt_level=0)), build, failure)


def excuse(error: Exception, options: Options, outcome: str = "runs without generated kernels") -> str:
    """Warn of a failure and describe it, unless the user has asked for an exception."""
    if options.strict or isinstance(error, GraphKernelWarning):
        raise error
    cause = str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
    warn_once(cause, f"a graph {outcome}. {cause}")
    return cause


def is_raised_on_request(error: Exception) -> bool:
    """Whether it is a failure that `excuse` has not excused."""
    return any(frame.f_code is excuse.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _compile(
    source: GraphSource | LiteGraph, kind: str, context: Context, build: bool, failure: str | None = None
) -> CompiledGraph:
    options = context.options
    keeps_text = bool(trace.listeners) or options.dump_dir is not None
    watch = trace.Trace(kind, keeps_text, failure, source=source if callable(source) else None)
    with progress.showing(f"planning the {kind} graph"), collector_paused():
        graph = source(context) if callable(source) else source
        program: Program = replace(run_passes(graph, context, watch.observe), guarded=kind != "backward")
        for unit in program.units:
            target_for(unit.machine)  # a missing compiler is a failure even if nothing is to be built
        if options.dump_dir is not None:
            watch.write(program)
        compiled = CompiledGraph(program, is_fallback=failure is not None)
        if build:
            compiled.load()
            watch.observe("build")
    watch.publish(compiled)
    return compiled
