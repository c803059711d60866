"""Compile one graph: plan it, build it, and fall back if that fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.base.errors import CompileError, warn_once
from gk_backend.base.options import Options
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline import trace
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.pipeline.passes import plan
from gk_backend.program.steps import Program

#: Makes the graph to compile. What it expands depends on the options.
GraphSource = Callable[[Context], LiteGraph]


def compile_program(source: GraphSource, kind: str, options: Options, build: bool = True) -> CompiledGraph:
    """Without `strict`, a failure of ours costs one warning, and the graph runs on library calls alone."""
    try:
        return _compile(source, kind, options, build)
    except Exception as error:
        if options.strict or options.opt_level == 0:
            raise
        cause = str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
        warn_once(cause, f"a graph runs without generated kernels. {cause}")
        return _compile(source, kind, replace(options, opt_level=0), build)


def _compile(source: GraphSource, kind: str, options: Options, build: bool) -> CompiledGraph:
    watch = trace.Trace(kind, keeps_text=bool(trace.listeners or options.dump_dir))
    context = Context(options)
    program: Program = replace(plan(source(context), context, watch.observe), guarded=kind != "backward")
    if options.dump_dir is not None:
        watch.write(program)
    compiled = CompiledGraph(program)
    if build:
        compiled.load()
        watch.observe("build")
    watch.publish(program)
    return compiled
