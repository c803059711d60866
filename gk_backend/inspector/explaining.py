"""Report how a call would be compiled, and leave no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from gk_backend.backend import compile_module, plan_only
from gk_backend.base.options import Options
from gk_backend.inspector.display import Report
from gk_backend.inspector.recording import Recorder
from gk_backend.inspector.trials import Trial


def explain(
    fn: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Report:
    """Plan the forward and backward graphs of `fn(*args, **kwargs)`, without building or running a generated kernel.

    The call runs once in eager mode, to get past graph breaks, and what it changes is then put back.
    """
    trial = Trial(fn, args, kwargs, options, dynamic)
    for compiles_fn in trial.ways():
        report = Report(is_partly_compiled=not (compiles_fn or trial.is_compiled))
        recorder = Recorder(report, is_trial=True)
        recorder.sites.add(trial.modules)
        plan = partial(_plan_then_run_eagerly, recorder)
        with recorder.listening(), trial.taken_back(), trial.compiling_with(plan):
            trial.compiled(plan, compiles_fn)()
        if report.graphs or report.graph_breaks or trial.is_compiled:
            break
    return report


def _plan_then_run_eagerly(
    recorder: Recorder, module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    earlier = len(recorder.report.graphs)
    run = compile_module(module, inputs, options, plan_only)
    planned = [graph for graph in recorder.report.graphs[earlier:] if graph.kind != "backward"]

    def counted(*arguments: Any) -> Any:
        for graph in planned:
            graph.note_call(recorder.sites.here())
        return run(*arguments)

    return counted
