"""Go on after a graph break inside a call, but only where Dynamo does that rightly. Elsewhere the call is the break."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.misc import SuperVariable

from gk_backend.compat import patches
from gk_backend.compat.running import TORCH_FOLDER

#: Earlier releases resume a nested frame with the globals of another.
RESUMES_IN_CALLS = torch.__version__ >= "2.14"
#: The rest of PyTorch is not written to be compiled from the middle. Backward hooks, for one, cannot be set up.
_RESUMABLE = tuple(TORCH_FOLDER + part for part in ("nn/modules", "utils/_contextlib.py", "amp/autocast_mode.py"))


@contextmanager
def resuming() -> Iterator[None]:
    calls: list[tuple[Any, Any]] = []  # each caller and its callee, from the outermost inwards

    def call(call_function: Any, tx: Any, callee: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append((tx, callee))
        try:
            return call_function(tx, callee, *args, **kwargs)
        finally:
            calls.pop()

    def may_break(original: Any, tx: Any) -> bool:
        callees = [callee for caller, callee in calls if caller is tx.parent]
        return bool(callees) and original(tx) and all(map(_only_calls, callees)) and _is_resumable(tx.f_code)

    with (
        patches.NESTED_BREAKS.set_to(RESUMES_IN_CALLS),
        patches.TRACE_CALL.replaced(call),
        patches.MAY_BREAK_IN_A_CALL.replaced(may_break),
    ):
        yield


def _only_calls(callee: Any) -> bool:
    """Dynamo takes a resumed frame's result for that of its caller's instruction, even if that was `list(map(...))`."""
    callee = callee.realize()
    if isinstance(callee, variables.FunctoolsPartialVariable):
        return _only_calls(callee.func)
    if isinstance(callee, variables.GetAttrVariable):
        return isinstance(callee.obj, SuperVariable)
    return isinstance(
        callee, (BaseUserFunctionVariable, variables.NNModuleVariable, variables.UserDefinedObjectVariable)
    )


def _is_resumable(code: CodeType) -> bool:
    if not code.co_filename.startswith(TORCH_FOLDER):
        return True
    runs_hooks = code.co_name == "inner"
    return code.co_filename.startswith(_RESUMABLE) and not runs_hooks
