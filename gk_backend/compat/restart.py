"""Turn down the graph that Dynamo is handing over, because it has folded strides that are not eager's."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NoReturn

from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext

from gk_backend.compat import patches
from gk_backend.compat.eager_strides import as_in_eager

#: Whether Dynamo has traced the graph at hand with eager's strides.
has_eager_strides = ContextVar("Dynamo has eager's strides", default=False)


def trace_again_with_eager_strides() -> NoReturn:
    """Dynamo catches the exception, and at once makes another attempt at the frame. Needs `patches.RESTART`."""
    compilation, pending = weakref.ref(CompileContext.get()), ExitStack()

    def attempt(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if CompileContext.try_get() is not compilation():
            return original(*args, **kwargs)
        outer, is_last = has_eager_strides.set(True), True
        try:
            with as_in_eager():
                return original(*args, **kwargs)
        except RestartAnalysis:  # as at a graph break
            is_last = False
            raise
        finally:
            has_eager_strides.reset(outer)
            if is_last:
                pending.close()

    InstructionTranslator.current_tx().speculation_log.clear()  # the program may take other branches
    pending.enter_context(patches.TRACE_ATTEMPT.replaced(attempt))
    weakref.finalize(CompileContext.get(), pending.close)  # in case a backend around ours swallows the exception
    raise patches.RESTART_SIGNAL.get()(restart_reason="the program reads strides that are not eager's")


def leave_to_python(reason: str) -> NoReturn:
    """Dynamo runs the function as it was written, from now on. With `fullgraph`, it may raise an error instead."""
    raise SkipFrame(reason)
