"""Report how a call would be compiled, and leave no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from gk_backend.backend import parse_options, plan_only
from gk_backend.compat.dynamo import trial_run
from gk_backend.compat.rollback import rolled_back
from gk_backend.inspector.recording import record
from gk_backend.inspector.report import Report
from gk_backend.inspector.snapshot import preserved


def explain(
    fn: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, dynamic: bool | None = None
) -> Report:
    """Plan the forward and backward graphs of `fn(*args)`, without building or running a generated kernel.

    The call runs once in eager mode, to get past graph breaks, and what it changes is then put back.
    """
    parsed = parse_options(options)

    def plan_then_run_eagerly(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        plan_only(module, inputs, parsed)
        return module.forward

    copies = {id(arg): _without_history(arg) for arg in args}
    args = tuple(copies[id(arg)] for arg in args)
    compiled = torch.compile(fn, backend=plan_then_run_eagerly, dynamic=dynamic)
    with record() as report, preserved(fn, args), trial_run(plan_then_run_eagerly), rolled_back():
        compiled(*args)
    return report


def _without_history(arg: Any) -> Any:
    """A write to the result of a differentiable op, or a backward pass through it, could not be undone."""
    if not isinstance(arg, torch.Tensor) or arg.grad_fn is None:
        return arg
    with torch.enable_grad():
        copy = arg.detach().requires_grad_().clone()
    vars(copy).update(vars(arg))  # holds the axes that are marked dynamic
    return copy
