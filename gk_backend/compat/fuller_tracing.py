"""Have Dynamo trace the frames of some compiled functions more fully, and fall back step by step where that fails.

The settings hold only while one of those frames is being compiled, so a call pays nothing for them.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo import exc
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.eval_frame import OptimizeContext, innermost_fn
from torch._dynamo.types import FrameAction
from torch._dynamo.utils import ExactWeakKeyDictionary

from gk_backend.compat import branches, changing_sizes, loops, nested_breaks, patches, traced_gradients, unknown_sizes
from gk_backend.compat.collector import collector_paused
from gk_backend.compat.traced_gradients import GradientRefused

#: Dynamo's own limit is 8, which sizes of 0 and 1 on a few axes use up.
MOST_RECOMPILES = 64
_FINAL = "_graphkernel_is_final"


class Tracing(NamedTuple):
    captures: bool  # sizes that depend on data
    differentiates: bool  # `torch.autograd.grad` stays in the graph
    resumes: bool  # after a break, at any depth of calls and in a loop over layers


FULLEST, PLAIN = Tracing(True, True, True), Tracing(False, False, False)


class Retreat(NamedTuple):
    """A frame was traced again less fully."""

    code: CodeType
    reason: str


#: The latest ones, for reports.
retreats: deque[Retreat] = deque(maxlen=64)
_entries = ExactWeakKeyDictionary()


@contextmanager
def for_new_wrappers() -> Iterator[None]:
    """Holds for what `torch.compile` returns in the block, and for its copies."""

    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        context.__class__, context.callback.__class__ = _Context, _Callback
        return context

    with ExitStack() as undo:
        if patches.FULLER_TRACING.is_available():
            undo.enter_context(patches.MAKE_CONTEXT.replaced(make))
        yield


def make_final(error: Exception) -> None:
    """Have a backend's error reach the caller, with no other attempt."""
    setattr(error, _FINAL, True)


class _Context(OptimizeContext):
    def __call__(self, fn: Any) -> Any:
        if not callable(fn) or isinstance(fn, (torch.nn.Module, type, staticmethod)):
            return super().__call__(fn)  # which comes back here with a function
        names_arguments = getattr(self, "_dynamic_shapes", None) is not None  # those of the outermost frame
        return super().__call__(fn if names_arguments else _entry_to(innermost_fn(fn)))


def _entry_to(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A frame of our own, from which all else is inlined.

    Dynamo notes on a function's code that it has given up on it, for every backend. And it counts recompiles there.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    owner = getattr(fn, "__self__", None)
    is_module = isinstance(owner, torch.nn.Module) and fn == owner.__call__
    target = type(owner) if is_module else fn
    key = getattr(target, "__code__", target if is_module else type(fn))
    if key not in _entries:  # which sizes have changed is remembered under the name
        name = re.sub(r"\W+", "_", getattr(target, "__qualname__", "call"))
        _entries[key] = entry.__code__.replace(co_name=name)
    return update_wrapper(FunctionType(_entries[key], globals(), closure=entry.__closure__), fn)


class _Callback(CatchErrorsWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with patches.COMPILE_OWN_FRAME.replaced(_compile_frame):
            return super().__call__(*args, **kwargs)


def _compile_frame(original: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo holds its lock here. It has run nothing of a frame that fails."""
    tracing, errors = FULLEST, []
    while True:
        try:
            with _settings(tracing), collector_paused():
                return original(converter, frame, *args, **kwargs)
        except Exception as error:
            errors.append(error)
            if tracing == PLAIN or _is_final(error):
                if converter._one_graph and isinstance(error, exc.Unsupported):
                    raise errors[0] from None  # the last one may name what only plain tracing lacks
                raise
            tracing = _next(tracing, error, frame.f_code)


def _is_final(error: Exception) -> bool:
    action = getattr(getattr(error, "frame_exec_strategy", None), "cur_action", None)
    is_at_the_limit = action == FrameAction.RUN_ONLY or isinstance(error, exc.FailOnRecompileLimitHit)
    return is_at_the_limit or hasattr(getattr(error, "inner_exception", error), _FINAL)


def _next(tracing: Tracing, error: Exception, code: CodeType) -> Tracing:
    cause = getattr(error, "inner_exception", error)
    if isinstance(error, exc.Unsupported) and tracing.resumes:  # a break from which Dynamo cannot go on
        return tracing._replace(resumes=False)
    if not isinstance(error, exc.Unsupported):
        retreats.append(Retreat(code, str(cause) if isinstance(cause, GradientRefused) else _summary(cause)))
    return tracing._replace(differentiates=False) if isinstance(cause, GradientRefused) else PLAIN


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextmanager
def _settings(tracing: Tracing) -> Iterator[None]:
    with ExitStack() as undo:
        changes = [patches.OWN_RECOMPILE_LIMIT.set_to(max(MOST_RECOMPILES, patches.OWN_RECOMPILE_LIMIT.get()))]
        if tracing.captures:
            changes += [setting.set_to(True) for setting in patches.CAPTURE_SIZES]
            changes += [changing_sizes.expecting(), branches.following(), unknown_sizes.without_guesses()]
        changes += [traced_gradients.tracing() if tracing.differentiates else patches.TRACE_GRADIENTS.set_to(False)]
        if tracing.resumes:
            changes += [nested_breaks.resuming(), loops.resuming()]
        for change in changes:
            undo.enter_context(change)
        yield
