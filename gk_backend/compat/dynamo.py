"""Let Dynamo trace a call, and then forget that it did."""

from __future__ import annotations

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import OptimizeContext

from gk_backend.compat import patches
from gk_backend.compat.running import is_module

#: The reason that Dynamo gives for not using what a trial run compiled.
VOIDED = "made by gk_backend.explain"


class Given(NamedTuple):
    """What `torch.compile` was given."""

    backend: Any
    keywords: Mapping[str, Any]  # for the backend: its `options` and its `mode`


def given_to(compiled: Any) -> Given | None:
    """None for anything but a module or a function that `torch.compile` has returned."""
    function = getattr(compiled, "forward", None) if is_module(compiled) else compiled
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    held = inspect.getclosurevars(function).nonlocals.values()
    return next((_given(_innermost(each.callback)) for each in held if isinstance(each, OptimizeContext)), None)


def _innermost(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _given(backend: Any) -> Given:
    return Given(getattr(backend, "compiler_fn", backend), getattr(backend, "kwargs", {}))


@contextmanager
def trial_run(backend_for: Callable[[Given], Callable[..., Any]], dynamic: bool | None = None) -> Iterator[None]:
    """All compiled functions that this thread calls use other backends, but keep their other settings.

    Dynamo neither uses nor keeps what it has learnt. Unless it is None, `dynamic` overrules each function's own.
    """
    if not patches.TRIAL_RUNS.is_available():
        yield
        return
    earlier = {entry.guard_manager for _, entries in _caches() for entry in entries}
    used = max((len(entries) for _, entries in _caches()), default=0)
    compiled: set[CodeType] = set()
    afresh: list[tuple[Any, Any]] = [
        (patches.RECOMPILE_LIMIT, patches.RECOMPILE_LIMIT.get() + used),
        *((setting, False) for setting in patches.SHARE_SIZES),
        (patches.SIZES_SEEN, defaultdict(patches.SIZES_OF_A_FUNCTION.get())),
        (patches.FIXED_FLOATS, set()),
        (patches.COMPILE_COUNTS, Counter()),
    ]
    if dynamic is not None:
        afresh += [(patches.STATIC_AT_FIRST, not dynamic), (patches.DYNAMIC_LATER, dynamic)]
    backends: list[tuple[Any, Any]] = []  # functions with equal backends share their graphs

    @cache
    def choose_backend(_: Any, callback: Any) -> Any:
        if callback in (False, None):
            return callback
        own = _innermost(callback)
        if (backend := next((other for each, other in backends if each == own), None)) is None:
            backends.append((own, backend := patches.WRAP_BACKEND.get()(backend_for(_given(own)))))
        changed = copy(callback)
        changed._torchdynamo_orig_backend = callback._torchdynamo_orig_backend._clone_with_backend(backend)
        return changed

    def compile_frame(original: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo holds its lock here, so no other thread's compilation sees these values."""
        compiled.add(frame.f_code)
        with ExitStack() as undo:
            for patch, value in afresh:
                undo.enter_context(patch.set_to(value))
            return original(converter, frame, *args, **kwargs)

    try:
        with patches.CHOOSE_BACKEND.replaced(choose_backend), patches.COMPILE_FRAME.replaced(compile_frame):
            yield
    finally:
        for code, entries in (each for each in _caches() if each[0] in compiled):
            added = [entry for entry in entries if entry.guard_manager not in earlier]
            if len(added) == len(entries):
                eval_frame.reset_code(code)
            else:
                _void(added)
        usual = patches.USUAL_ACTION.get()
        for code in compiled:  # Dynamo may have given up on it. It had not before, or it would not have compiled it
            patches.SET_STRATEGY.get()(code, patches.STRATEGY.get()(usual, usual))


@contextmanager
def eager_run() -> Iterator[None]:
    """All compiled functions that this thread calls run as they were written."""
    if not patches.TRIAL_RUNS.is_available():
        with torch.compiler.set_stance("force_eager"):  # which holds for other threads too
            yield
        return
    # With `fullgraph`, a call in which no compiled frame ran is an error.
    with patches.CHOOSE_BACKEND.replaced(lambda *_: None), patches.COUNT_FRAMES.replaced(lambda *_: 1):
        yield


def _caches() -> list[tuple[CodeType, list[Any]]]:
    codes = (reference() for reference in convert_frame.input_codes.seen)
    return [(code, entries) for code in codes if code and (entries := eval_frame._debug_get_cache_entry_list(code))]


def _void(entries: list[Any]) -> None:
    """Single entries cannot be removed. Tied to an object that no frame holds, they use up no `recompile_limit`."""
    for entry in entries:
        void = patches.FAILING_GUARD.get()(VOIDED)
        void.id_matched_objs = {"<explain>": weakref.ref(trial_run)}
        guards = entry.guard_manager
        if invalidate := getattr(eval_frame, "_invalidate_cache_entry", None):  # torch 2.16
            invalidate(guards, void)
        elif guards.extra_state is not None:
            guards.extra_state.invalidate(entry, void)
