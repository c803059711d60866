"""Let Dynamo trace a call, and then forget that it did."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.symbolic_convert import TensorifyState

#: The reason that Dynamo gives for not using what a trial run compiled.
VOIDED = "made by gk_backend.explain"


@contextmanager
def trial_run(backend: Callable[..., Any]) -> Iterator[None]:
    """In the block, all compiled functions use `backend`, and Dynamo neither uses nor keeps what it has learnt."""
    earlier = {entry.guard_manager for _, entries in _caches() for entry in entries}
    used = max((len(entries) for _, entries in _caches()), default=0)
    try:
        with (
            torch.compiler.set_stance("default", force_backend=backend),
            config.patch(
                recompile_limit=config.recompile_limit + used,
                automatic_dynamic_local_pgo=False,
                automatic_dynamic_remote_pgo=False,
            ),
            patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),  # the sizes seen so far
            patch.object(TensorifyState, "force_specializations", set()),
            patch.object(convert_frame, "FRAME_COMPILE_COUNTER", Counter()),
        ):
            yield
    finally:
        for code, entries in _caches():
            added = [entry for entry in entries if entry.guard_manager not in earlier]
            if len(added) == len(entries):
                eval_frame.reset_code(code)
            else:
                _void(added)


def _caches() -> list[tuple[CodeType, list[Any]]]:
    codes = (reference() for reference in convert_frame.input_codes.seen)
    return [(code, entries) for code in codes if code and (entries := eval_frame._debug_get_cache_entry_list(code))]


def _void(entries: list[Any]) -> None:
    """Single entries cannot be removed. Tied to an object that no frame holds, they use up no `recompile_limit`."""
    for entry in entries:
        void = DeletedGuardManagerWrapper(VOIDED)
        void.id_matched_objs = {"<explain>": weakref.ref(trial_run)}
        guards = entry.guard_manager
        if invalidate := getattr(eval_frame, "_invalidate_cache_entry", None):  # torch 2.16
            invalidate(guards, void)
        elif guards.extra_state is not None:
            guards.extra_state.invalidate(entry, void)
