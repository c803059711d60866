"""Turn down the graph that Dynamo is handing over, and have it trace the function again in another way."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis, SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext

from gk_backend.compat import patches, traced
from gk_backend.compat.eager_strides import as_in_eager
from gk_backend.compat.patch_kinds import Misfit

#: The methods whose answers Dynamo folds. That of `contiguous` is whether it returns the tensor itself.
_READING_STRIDES = frozenset({"stride", "is_contiguous", "dim_order", "storage_offset", "contiguous"})


@dataclass
class WithEagerStrides:
    """An attempt under our corrections."""

    #: The next attempt, if Dynamo refuses the program with these strides.
    if_refused: InEager | None = None
    #: Comes to hold the tensors whose strides the program has read.
    read: list[torch.Tensor] = field(default_factory=list)


@dataclass
class InEager:
    """An attempt with Dynamo's own strides, whose graph is not to be compiled."""

    reason: str | Misfit
    #: Whether the function's own code runs instead of the graph. That holds only for our backend, under its guards.
    runs_python: bool


Attempt = WithEagerStrides | InEager


def current_attempt() -> Attempt | None:
    """None until we have asked for one."""
    restarts = _restarts.get()
    return restarts.attempt if restarts and restarts.is_for_this_frame() else None


def trace_again(attempt: Attempt) -> NoReturn:
    """Dynamo catches the exception, and at once makes the attempt. Needs `patches.RESTART`."""
    restarts = _restarts.get()
    if not (restarts and restarts.is_for_this_frame()):
        restarts = _Restarts()
    raise restarts.signal_for(attempt)


def give_up_on_function(reason: str) -> NoReturn:
    """The last resort, since it holds for every backend and every later call. With `fullgraph` it may be an error."""
    raise SkipFrame(reason)


class _Restarts:
    """Stands around each further attempt at one frame."""

    attempt: Attempt

    def __init__(self) -> None:
        self._compilation, self._installed = weakref.ref(CompileContext.get()), ExitStack()
        self._branches_taken = InstructionTranslator.current_tx().speculation_log
        self._installed.enter_context(patches.TRACE_ATTEMPT.replaced(self._around))
        weakref.finalize(CompileContext.get(), self._installed.close)  # a backend around ours may swallow the signal

    def is_for_this_frame(self) -> bool:
        return CompileContext.try_get() is self._compilation()

    def signal_for(self, attempt: Attempt) -> Exception:
        self.attempt = attempt
        self._branches_taken.clear()  # the program may take others
        return patches.RESTART_SIGNAL.get()(restart_reason="the program depends on strides that are not eager's")

    def _around(self, transform: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        if not self.is_for_this_frame():
            return transform(code, *args, **kwargs)
        outer, is_last = _restarts.set(self), True
        try:
            return self._make_attempt(transform, code, *args, **kwargs)
        except RestartAnalysis:  # as at a graph break
            is_last = False
            raise
        finally:
            _restarts.reset(outer)
            if is_last:
                self._installed.close()

    def _make_attempt(self, transform: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        attempt = self.attempt
        if isinstance(attempt, InEager):
            rewritten, findings = transform(code, *args, **kwargs)
            # A copy, since Dynamo never compiles code that it has given out.
            return code.replace() if attempt.runs_python else rewritten, findings
        try:
            with as_in_eager(), _noting_reads(attempt.read):
                return transform(code, *args, **kwargs)
        except (RestartAnalysis, SkipFrame, BackendCompilerFailed):
            raise
        except Exception:
            if attempt.if_refused is None:
                raise
        raise self.signal_for(attempt.if_refused)


_restarts: ContextVar[_Restarts | None] = ContextVar("the restarts of the frame being traced", default=None)


@contextmanager
def _noting_reads(read: list[torch.Tensor]) -> Iterator[None]:
    def note(call: Callable[..., Any], tensor: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in _READING_STRIDES:
            read.extend(traced.tensors([tensor.as_proxy().node]))
        return call(tensor, tx, name, *args, **kwargs)

    with patches.CALL_METHOD.replaced(note):
        yield
