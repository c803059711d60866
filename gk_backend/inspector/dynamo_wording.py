"""Dynamo's reasons in the user's terms, with what to try. It gives only text, so they are told apart by pattern."""

from __future__ import annotations

import re

from gk_backend.base.causes import Library

#: For a pattern of a reason, what to say instead.
_PLAINER = {
    r"Data-dependent branching": "the code branches on a tensor's value",
    r"^tensor '(.*)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)": (
        r"axis \2 of `\1` changed from \3 to \4"
    ),
    r"^GLOBAL_STATE changed: (.*?)\s*$": r"PyTorch's `\1` changed",
}

#: For a pattern of a reason, what the user could change.
_ADVICE = {
    r"result.* depends on data|aten\.nonzero": Library.DATA_DEPENDENT.advice,
    r"Data-dependent branching": "Use `torch.where` or `torch.cond`.",
    r"size mismatch at index": "`torch.compile(..., dynamic=True)` compiles once for all sizes above 1.",
}


def plainer(reason: str) -> str | None:
    matches = ((re.search(pattern, reason), wording) for pattern, wording in _PLAINER.items())
    return next((found.expand(wording) for found, wording in matches if found), None)


def advice_on(reason: str) -> str | None:
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), None)
