"""The reasons that passes and Dynamo give, in the user's terms, with what to try. Any other is shown as it is."""

from __future__ import annotations

import re

#: For a pattern of a reason, what to say instead.
_PLAINER = {
    r"complete only when all": "a scatter's result is complete only after its last update",
    r"before the scatter into it": "the buffer must be filled before the scatter updates it",
    r"is read through an index": "the second reads the first's result through an index, so all of it must be ready",
    r"do not walk the same": "they walk the tensor differently, so one thread would need the results of others",
    r"hold too much of": "one thread or program would have to hold too many results of a reduction",
    r"segments of .* shared out": "the rows of the scatter could then not be shared among threads",
    r"another step must run": "other steps must run between them",
    r"use the machine less well": "one kernel is estimated to be slower, with less parallel work or strided reads",
    r"one kernel would be too large": "one kernel would have too many ops or operands",
    r"a copy that may not be needed": "one is a copy for a scatter, which is dropped if its source is dead by then",
    r"and are far apart": "they run far apart, and moving one would keep buffers alive",
    r"read again by the caller": "that is returned too, or saved for backward",
    r"is read again by": "a later step still reads that",
    r"not read at the very address": "the kernel reads that in another order than it writes",
    r"another output is written": "another result already goes there",
    r"another sweep of the kernel": "the kernel reads that again in another loop",
    r"no expansion yet": "graphkernel has no formula for it",
    r"Data-dependent branching": "the code branches on a tensor's value",
    r"^tensor '(.*)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)": (
        r"axis \2 of `\1` changed from \3 to \4"
    ),
    r"^GLOBAL_STATE changed: (.*?)\s*$": r"PyTorch's `\1` changed",
}

#: For a pattern of a reason, what the user could change.
_ADVICE = {
    r"complete only when all": (
        'A "segmented" sum or extreme fuses with what follows it; `mode="max-autotune-no-cudagraphs"` tries that.'
    ),
    r"is read through an index": "If the first works on each row by itself, gather first and compute afterwards.",
    r"do not walk the same": "Ops fuse when they reduce over the same axes, with no slice or shift between them.",
    r"use the machine less well": "More rows, or reductions over the last axis, change that estimate.",
    r"different devices": "Move the tensors to one device before the call.",
    r"read again by the caller": "Return only what you need, and use `torch.no_grad()` if you need no gradients.",
    r"listed in disable_ops": "Take it out of `disable_ops`.",
    r"listed in disable_passes": "Take the pass out of `disable_passes`.",
    r"^opt_level": "Use the default `opt_level`.",
    r"index grouped by row": "If the index never changes, `gk_backend.constant_index(index)` groups it only once.",
    r"result.* depends on data|under a boolean mask|aten\.nonzero": (
        "To keep sizes fixed, mask with `torch.where` instead of selecting elements."
    ),
    r"no expansion yet": "Written with simpler ops, it could fuse.",
    r"not one of PyTorch's own": "Written with PyTorch's own ops, it could fuse.",
    r"only for dropout": "Draw the numbers before the call and pass them in.",
    r"do not compute on the dtype": "Use dense tensors of real numbers on a CPU or a CUDA device.",
    r"known only at run time": "Pass that argument as a constant.",
    r"could not be compiled": 'With `options={"strict": True}`, the failure raises with its traceback.',
    r"Data-dependent branching": "Use `torch.where` or `torch.cond`.",
    r"size mismatch at index": "`torch.compile(..., dynamic=True)` compiles once for all sizes above 1.",
}


def plainer(reason: str) -> str | None:
    matches = ((re.search(pattern, reason), wording) for pattern, wording in _PLAINER.items())
    return next((found.expand(wording) for found, wording in matches if found), None)


def advice_on(reason: str) -> str | None:
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), None)
