"""Logic, shifts and bit fields. NumPy's shifts, like PTX's, accept counts beyond the width."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from ptx.formats import Array, bits_in
from ptx.syntax import Instruction
from ptx.warp import Warp, handles

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@handles("and or xor not")
def _logic(warp: Warp, op: Instruction) -> None:
    xs = [warp.get(operand, op.types[0]) for operand in op.operands[1:]]
    warp.set_bits(op.operands[0], ~xs[0] if op.name == "not" else LOGIC[op.name](*xs))


@handles("lop3")
def _truth_table(warp: Warp, op: Instruction) -> None:
    a, b, c = (warp.bits(operand, 32) for operand in op.operands[1:4])
    rows = [row for row in range(8) if op.operands[4] >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    warp.set_bits(op.operands[0], reduce(operator.or_, terms, warp.bits(0, 32)))


@handles("shl shr")
def _shift(warp: Warp, op: Instruction) -> None:
    a = warp.get(op.operands[1], op.types[0])
    count = np.minimum(warp.bits(op.operands[2], 32), 64).astype(a.dtype)
    warp.set_bits(op.operands[0], a << count if op.name == "shl" else a >> count)


def _paired(warp: Warp, op: Instruction) -> Array:
    return warp.bits(op.operands[2], 32).astype(np.uint64) << 32 | warp.bits(op.operands[1], 32)


@handles("shf", "l r wrap clamp")
def _funnel_shift(warp: Warp, op: Instruction) -> None:
    count = warp.bits(op.operands[3], 32)
    count = count & 31 if "wrap" in op.flags else np.minimum(count, 32)
    warp.set_bits(op.operands[0], _paired(warp, op) >> (32 - count if "l" in op.flags else count))


@handles("prmt")
def _permute_bytes(warp: Warp, op: Instruction) -> None:
    pair, selectors, result = _paired(warp, op), warp.bits(op.operands[3], 32), warp.bits(0, 64)
    for n in range(4):
        selector = selectors >> 4 * n
        byte = pair >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * n
    warp.set_bits(op.operands[0], result)


@handles("bfe bfi")
def _bit_field(warp: Warp, op: Instruction) -> None:
    a, width = warp.get(op.operands[1], op.types[0]), bits_in(op.types[0])
    start, length = (warp.bits(operand, 8).astype(a.dtype) for operand in op.operands[-2:])
    if op.name == "bfi":
        field = ((1 << length) - 1) << start
        warp.set_bits(op.operands[0], warp.get(op.operands[2], op.types[0]) & ~field | a << start & field)
    else:
        above = width - np.minimum(start + length, width)
        warp.set_bits(op.operands[0], np.where(length == 0, 0, a << above >> above + start))


@handles("popc clz")
def _count_bits(warp: Warp, op: Instruction) -> None:
    a = warp.get(op.operands[1], op.types[0])
    if op.name == "clz":
        a = ~reduce(lambda x, step: x | x >> step, (1, 2, 4, 8, 16, 32), a)
    warp.set_bits(op.operands[0], np.bitwise_count(a))
