"""Timing: cheap ranges in `torch.profiler`, and ways to watch a program that Dynamo and its ops take no notice of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

#: name -> a context manager that shows as an op.
named_range = torch._C._profiler._RecordFunctionFast
without_dispatch_modes = _disable_current_modes


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def hide_from_dynamo(*functions: Any) -> None:
    """With all that they call. Unlike `torch.compiler.disable`, this adds no frame."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


#: Takes an op, its arguments and its keywords, and runs it.
Around = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


class AroundOps(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, around: Around) -> None:
        super().__init__()
        self._around = around

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would trace nothing under this mode."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self._around(op, args, kwargs or {})
