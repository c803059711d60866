"""Comparisons and classes of numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from ptx.formats import Array, flushed, is_float
from ptx.instructions.bits import LOGIC
from ptx.syntax import Instruction, listed
from ptx.warp import Warp, handles

_ORDERED: dict[str, Callable[[Array, Array], Array]] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
}
_COMPARISONS: dict[str, Callable[..., Array]] = {
    **_ORDERED,
    **{f"{name}u": lambda a, b, test=test: test(a, b) | (a != a) | (b != b) for name, test in _ORDERED.items()},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@handles("setp set", " ".join([*_COMPARISONS, *LOGIC, "ftz"]))
def _compare(warp: Warp, op: Instruction) -> None:
    kind = op.types[-1]
    xs = [warp.get(operand, kind) for operand in op.operands[1:3]]
    holds = _COMPARISONS[op.flag(_COMPARISONS)](*(map(flushed, xs) if "ftz" in op.flags else xs))
    results = list(holds.T) if kind.endswith("x2") else [holds, ~holds]
    if logic := op.flag(LOGIC):
        results = [LOGIC[logic](result, warp.bits(op.operands[3], 1)) for result in results]
    if op.name == "setp":
        for target, result in zip(listed(op.operands[0]), results, strict=False):
            warp.set_bits(target, result)
        return
    to, truth = op.types[0], np.stack(results, -1) if kind.endswith("x2") else results[0]
    if is_float(to):
        warp.set(op.operands[0], truth.astype(np.float64), to)
    else:
        warp.set(op.operands[0], -truth.astype(np.int64), "s16x2" if kind.endswith("x2") else to)


_CLASSES = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}


@handles("testp", " ".join(_CLASSES))
def _classify(warp: Warp, op: Instruction) -> None:
    warp.set_bits(op.operands[0], _CLASSES[op.flag(_CLASSES)](warp.get(op.operands[1], op.types[0])))
