"""Let Dynamo trace a call, and then forget that it did."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame

from gk_backend.compat import patches
from gk_backend.compat.fuller_tracing import tracing_like

#: The reason that Dynamo gives for not using what a trial run compiled.
VOIDED = "made by gk_backend.explain"


@contextmanager
def trial_run(backend: Callable[..., Any]) -> Iterator[None]:
    """All compiled functions that this thread calls use `backend`. Dynamo neither uses nor keeps what it has learnt."""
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
    wrapped, as_callback = patches.WRAP_BACKEND.get(), patches.BACKEND_AS_CALLBACK.get()

    def choose_backend(_: Any, callback: Any) -> Any:
        return callback if callback in (False, None) else tracing_like(callback, as_callback(wrapped(backend)))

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
