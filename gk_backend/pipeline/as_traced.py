"""The last fallback: an FX graph that could not even be imported runs as it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import fx

from gk_backend.compat.operators import operator_name
from gk_backend.frontend.externs import is_idle


class AsTraced:
    """Called like a CompiledGraph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.forward = module.forward
        calls = (step for step in module.graph.nodes if step.op == "call_function" and not is_idle(step))
        self.ops = [operator_name(step.target) or step.name for step in calls]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        arguments = inputs.copy()
        inputs.clear()
        return self.forward(*arguments)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a fallback is not pickled, so that the next process tries again")
