"""What the lanes of a warp do together: shuffles, votes and matrix instructions."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ptx.errors import Unsupported
from ptx.formats import HALVES, Array, is_float
from ptx.instructions.atomics import COMBINERS
from ptx.memory import SPACES
from ptx.syntax import WARP, Instruction, Register, listed
from ptx.warp import Warp, handles


def _require_whole_warp(warp: Warp, op: Instruction) -> None:
    if np.any((warp.get(op.operands[-1], "s32") != -1) & (True if warp.mask is None else warp.mask)):
        raise Unsupported(f"a partial member mask, at: {op.text}")


handles("warp_barrier", "sync")(_require_whole_warp)


@handles("shfl", "sync up down bfly idx")
def _shuffle(warp: Warp, op: Instruction) -> None:
    _require_whole_warp(warp, op)
    b, c = (warp.get(operand, "s32") for operand in op.operands[2:4])
    b, c = (x.reshape(-1, WARP) if len(x) > 1 else x for x in (b & 31, c))
    lane, segment = np.arange(WARP), c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    sources = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}
    source = sources[op.flag(sources)]
    valid = source >= bound if "up" in op.flags else source <= bound
    value = warp.each(op.operands[1], "b32")[warp.all_lanes[::WARP, None] + np.where(valid, source, lane)]
    for target, result in zip(listed(op.operands[0]), (value, valid), strict=False):
        warp.set_bits(target, np.broadcast_to(result, value.shape).ravel())


@handles("redux", "sync " + " ".join(COMBINERS))
def _reduce(warp: Warp, op: Instruction) -> None:
    _require_whole_warp(warp, op)
    if is_float(op.types[0]):
        raise Unsupported(f"unknown instruction {op.opcode}")
    columns = warp.each(op.operands[1], op.types[0]).reshape(-1, WARP).T
    warp.set_bits(op.operands[0], reduce(COMBINERS[op.flag(COMBINERS)], columns).repeat(WARP))


@handles("vote", "sync all any uni ballot")
def _vote(warp: Warp, op: Instruction) -> None:
    _require_whole_warp(warp, op)
    votes = warp.each(op.operands[1], "pred").reshape(-1, WARP)
    every, some = votes.all(1), votes.any(1)
    results = {"all": every, "any": some, "uni": every == some, "ballot": (votes << np.arange(WARP)).sum(1)}
    warp.set_bits(op.operands[0], results[op.flag(results)].repeat(WARP))


@handles("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _move_matrices(warp: Warp, op: Instruction) -> None:
    """Lanes 8n to 8n + 7 address the rows of matrix n, of which each lane holds two neighbours."""
    registers, where = op.operands if op.name == "ldmatrix" else op.operands[::-1]
    registers, lanes = listed(registers), warp.active()
    memory, index = warp.reach(op, op.flag(SPACES), where, lanes[lanes % WARP < 8 * len(registers)], 16, 8)
    index = index.reshape(-1, len(registers), 8, 8)
    for n, register in enumerate(registers):
        own = (index[:, n].swapaxes(1, 2) if "trans" in op.flags else index[:, n]).ravel()
        if op.name == "ldmatrix":
            warp.set_active(register, memory[own].view(np.uint32))
        else:
            memory[own] = warp.each(register, "b32")[lanes].view(np.uint16)


_SUMMED_AS = {"f16": "f32", "bf16": "f32", "tf32": "f32", "f64": "f64"}


@handles("mma", "sync aligned m8n8k4 m16n8k4 m16n8k8 m16n8k16 row col")
def _multiply_matrices(warp: Warp, op: Instruction) -> None:
    """A register holds eight rows of a matrix, each spread over four lanes."""
    result, factor = op.types[:2]
    if result != _SUMMED_AS.get(factor):
        raise Unsupported(f"unknown instruction {op.opcode}")
    kind, warps = f"{factor}x2" if factor in HALVES else factor, warp.lanes // WARP

    def rows(registers: list[Register]) -> Array:
        return np.concatenate([warp.each(each, kind).reshape(warps, 8, -1) for each in registers], 2, dtype=np.float64)

    targets, a, b, c = op.operands
    bands = len(targets) // 2  # of eight rows
    products = [(rows(a[band::bands]) @ rows(b).swapaxes(1, 2)).reshape(warp.lanes, 2) for band in range(bands)]
    sums = [products[n // 2][:, n % 2] + warp.get(addend, result) for n, addend in enumerate(c)]
    for target, total in zip(targets, sums, strict=True):
        warp.set(target, total, result)
