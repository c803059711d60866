"""What the traced Python asks of tensors. Dynamo folds such answers, so its graph does not show the questions."""

from __future__ import annotations

import dis
from collections.abc import Set
from itertools import pairwise
from types import CodeType

from torch._guards import TracingContext

from gk_backend.compat.running import TORCH_FOLDER


def may_ask_a_result(names: Set[str]) -> bool:
    """Whether the program's own code names one of these, except on `self` or the compiled function's arguments."""
    codes = enumerate(TracingContext.get_traced_code() or ())
    named = (
        (at, code) for at, code in codes if names & {*code.co_names} and not code.co_filename.startswith(TORCH_FOLDER)
    )
    return any(_asks(code, names, (set() if at else _unchanged_arguments(code)) | {"self"}) for at, code in named)


def _unchanged_arguments(code: CodeType) -> set[str]:
    stored = " ".join(each.argrepr for each in dis.get_instructions(code) if "STORE" in each.opname)
    return {*code.co_varnames[: code.co_argcount]} - {*stored.replace(",", " ").split()}


def _asks(code: CodeType, names: Set[str], harmless: Set[str]) -> bool:
    return any(
        step.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"))
        and step.argval in names
        and (step.opname == "LOAD_GLOBAL" or step.is_jump_target or not _loads(before, harmless))
        for before, step in pairwise(dis.get_instructions(code))
    )


def _loads(step: dis.Instruction, variables: Set[str]) -> bool:
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval in variables
