"""Branches, barriers and calls."""

from __future__ import annotations

import ctypes
from itertools import chain

import numpy as np

from ptx.errors import DeviceAssertion, Fault, Unsupported
from ptx.syntax import Instruction
from ptx.warp import Warp, handles


@handles("bra brx ret exit bar barrier fence membar", "idx uni sync aligned cta gl gpu sys sc acq_rel")
def _nothing(warp: Warp, op: Instruction) -> None:
    """What there is to do, `Warp.run` does."""


@handles("trap")
def _trap(warp: Warp, op: Instruction) -> None:
    raise Fault(f"trap in {warp.describe(warp.active()[0])}")


@handles("call", "uni")
def _call(warp: Warp, op: Instruction) -> None:
    position, name = next(each for each in enumerate(op.operands) if isinstance(each[1], str))
    results, arguments = list(chain(*op.operands[:position])), list(chain(*op.operands[position + 1 :]))
    if name == "__assertfail":
        lane = warp.active()[0]
        message = ctypes.string_at(int(warp.parameter(arguments[0])[lane].view(np.uint64)[0])).decode()
        raise DeviceAssertion(f"{message} ({warp.describe(lane)})")
    callee = warp.module.functions[name]
    if not callee.code:
        raise Unsupported(f"a call of the external function {name}")
    for formal, actual in zip(callee.results + callee.parameters, results + arguments, strict=True):
        warp.registers[formal.key] = warp.parameter(actual)
    if next(warp.run(callee, np.ones(warp.lanes, bool) if warp.mask is None else warp.mask), False):
        raise Unsupported(f"a barrier in the function {name}")
