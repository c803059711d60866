"""Report how a call would be compiled, and leave no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from gk_backend.backend import compile_module, parse_options, plan_only
from gk_backend.compat.dynamo import trial_run
from gk_backend.compat.rollback import rolled_back
from gk_backend.inspector.display import Report
from gk_backend.inspector.recording import recording
from gk_backend.inspector.snapshot import preserved, trial_arguments
from gk_backend.whole import compile_like


def explain(
    fn: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, dynamic: bool | None = None
) -> Report:
    """Plan the forward and backward graphs of `fn(*args)`, without building or running a generated kernel.

    The call runs once in eager mode, to get past graph breaks, and what it changes is then put back.
    """
    parsed, args = parse_options(options), trial_arguments(fn, args)

    def plan_then_run_eagerly(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_module(module, inputs, parsed, plan_only)

    compiled, backend = compile_like(fn, plan_then_run_eagerly, dynamic)
    with recording(is_trial=True) as report, preserved(fn, args), trial_run(backend), rolled_back():
        compiled(*args)
    return report
