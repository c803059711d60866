"""Loads, stores and copies."""

from __future__ import annotations

import numpy as np

from ptx.errors import Unsupported
from ptx.formats import bits_in, dtype_of, unsigned
from ptx.memory import SPACES
from ptx.syntax import Instruction, listed
from ptx.warp import Warp, handles

ACCESS_FLAGS = " ".join(SPACES) + " v2 v4 v8 weak volatile relaxed acquire release acq_rel cta gpu sys "


@handles("ld", ACCESS_FLAGS + "param nc ca cg cs cv")
def _load(warp: Warp, op: Instruction) -> None:
    targets, where, bits = listed(op.operands[0]), op.operands[1], bits_in(op.types[0])
    dtype = dtype_of(op.types[0]) if op.types[0][0] == "s" else unsigned(bits)
    if "param" in op.flags:
        values = warp.parameter(where.base)[:, where.offset : where.offset + bits // 8 * len(targets)]
        for target, value in zip(targets, values.copy().view(dtype).T, strict=True):
            warp.set_bits(target, value)
    else:
        memory, index = warp.reach(op, op.flag(SPACES), where, warp.active(), bits, len(targets))
        for target, value in zip(targets, memory[index].view(dtype).T, strict=True):
            warp.set_active(target, value)


@handles("st", ACCESS_FLAGS + "param wb cg cs wt")
def _store(warp: Warp, op: Instruction) -> None:
    where, bits, lanes = op.operands[0], bits_in(op.types[0]), warp.active()
    values = np.stack([warp.each(source, f"b{bits}")[lanes] for source in listed(op.operands[1])], 1)
    if "param" in op.flags:
        warp.parameter(where.base)[lanes, where.offset : where.offset + values[0].nbytes] = values.view(np.uint8)
    else:
        memory, index = warp.reach(op, op.flag(SPACES), where, lanes, bits, values.shape[1])
        memory[index] = values


@handles("cp", "async ca cg shared global commit_group wait_group wait_all")
def _copy(warp: Warp, op: Instruction) -> None:
    if "global" in op.flags:
        (target, source, size), lanes = op.operands[:3], warp.active()
        wanted = warp.each((*op.operands, size)[3], "u32")[lanes]
        if np.any(wanted % size):
            raise Unsupported(f"a partial copy, at: {op.text}")
        values = np.zeros((len(lanes), size), np.uint8)
        if wanted.any():
            memory, index = warp.reach(op, "global", source, lanes[wanted > 0], 8, size)
            values[wanted > 0] = memory[index]
        memory, index = warp.reach(op, "shared", target, lanes, 8, size)
        memory[index] = values
