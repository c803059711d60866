"""Compile one graph: plan it, build it, and fall back if that fails."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.errors import CompileError, GraphKernelWarning, warn_once
from gk_backend.base.options import Options
from gk_backend.compat.aot import Boxed
from gk_backend.frontend.importer import import_graph
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline import progress, trace
from gk_backend.pipeline.as_traced import AsTraced
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.pipeline.passes import plan
from gk_backend.pipeline.replay import replayed
from gk_backend.pipeline.tuning import tuned
from gk_backend.program.steps import Program
from gk_backend.targets.registry import target_for

#: Planning a graph with more ATen ops than this would take many minutes.
MOST_OPS = 50_000
#: Makes the graph to compile. What it expands depends on the options.
GraphSource = Callable[[Context], LiteGraph]


def compile_fx(module: fx.GraphModule, kind: str, options: Options, build: bool = True) -> Boxed:
    """Without `strict`, an ATen graph that cannot even be turned into library calls runs as it is."""
    source = partial(import_graph, module, kind)
    try:
        if is_too_large(module):
            raise CompileError(f"It has more than {MOST_OPS} ops. Compile its repeated blocks instead of the whole.")
        compiled = compile_program(source, kind, options, build)
        run = tuned(compiled, source) if build and options.mode.startswith("max-autotune") else compiled
        return replayed(run, compiled.program, kind) if options.mode in ("reduce-overhead", "max-autotune") else run
    except Exception as error:
        failure = _excuse(error, options)
    fallback = AsTraced(module)
    trace.Trace(kind, keeps_text=False, failure=failure, traced_ops=fallback.ops).publish(None)
    return fallback


def is_too_large(module: fx.GraphModule) -> bool:
    return sum(step.op == "call_function" for step in module.graph.nodes) > MOST_OPS


def compile_program(source: GraphSource, kind: str, options: Options, build: bool = True) -> CompiledGraph:
    """Without `strict`, a failure of ours costs one warning, and the graph runs on library calls alone."""
    try:
        return _compile(source, kind, options, build)
    except Exception as error:
        if options.opt_level == 0:
            raise
        failure = _excuse(error, options)
    return _compile(source, kind, replace(options, opt_level=0), build, failure)


def _excuse(error: Exception, options: Options) -> str:
    """Warn of a failure and describe it, unless the user has asked for an exception."""
    if options.strict or isinstance(error, GraphKernelWarning):
        raise error
    cause = str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
    warn_once(cause, f"a graph runs without generated kernels. {cause}")
    return cause


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many objects and few cycles, so collections would be a third of its time and free little."""
    with ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield


def _compile(
    source: GraphSource, kind: str, options: Options, build: bool, failure: str | None = None
) -> CompiledGraph:
    keeps_text = bool(trace.listeners) or options.dump_dir is not None
    watch = trace.Trace(kind, keeps_text, failure, source=source)
    context = Context(options)
    with progress.showing(f"planning the {kind} graph"), _collector_paused():
        program: Program = replace(plan(source(context), context, watch.observe), guarded=kind != "backward")
        for unit in program.units:
            target_for(unit.machine)  # a missing compiler is a failure even if nothing is to be built
        if options.dump_dir is not None:
            watch.write(program)
        compiled = CompiledGraph(program, is_fallback=failure is not None)
        if build:
            compiled.load()
            watch.observe("build")
    watch.publish(program)
    return compiled
