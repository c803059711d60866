"""Moves, selections and conversions."""

from __future__ import annotations

import numpy as np

from ptx.formats import HALVES, bits_in, dtype_of, flushed, is_float, unsigned
from ptx.memory import WINDOWS
from ptx.syntax import Instruction, listed
from ptx.warp import Warp, handles


@handles("mov")
def _move(warp: Warp, op: Instruction) -> None:
    (target, source), bits = op.operands, bits_in(op.types[0])
    parts, targets = listed(source), listed(target)
    value = warp.bits(parts[0], bits // len(parts)).astype(unsigned(bits), copy=False)
    for n, part in enumerate(parts[1:], 1):
        value = value | warp.bits(part, bits // len(parts)).astype(value.dtype) << n * bits // len(parts)
    for n, part in enumerate(targets):
        piece = value >> n * bits // len(targets) if n else value
        warp.set_bits(part, piece.astype(unsigned(bits // len(targets)), copy=False))


@handles("selp")
def _select(warp: Warp, op: Instruction) -> None:
    (target, a, b, condition), bits = op.operands, bits_in(op.types[0])
    warp.set_bits(target, np.where(warp.bits(condition, 1), warp.bits(a, bits), warp.bits(b, bits)))


@handles("cvta", "to global const shared local")
def _convert_address(warp: Warp, op: Instruction) -> None:
    address, base = warp.bits(op.operands[1], 64), WINDOWS.get(op.flag(WINDOWS), 0)
    warp.set_bits(op.operands[0], address - base if "to" in op.flags else address + base)


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles("cvt", "rn rz rm rp rna rni rzi rmi rpi ftz sat")
def _convert(warp: Warp, op: Instruction) -> None:
    (to, source), (target, *operands) = op.types, op.operands
    values = [warp.get(operand, source) for operand in operands]
    x = np.stack(np.broadcast_arrays(*values[::-1]), -1) if to.endswith("x2") else values[0]
    x = flushed(x) if "ftz" in op.flags and source == "f32" else x
    x = _TO_WHOLE[mode](x) if (mode := op.flag(_TO_WHOLE)) else x
    if to == "tf32":
        half = 0x1000 if "rna" in op.flags else 0xFFF + (x.view(np.uint32) >> 13 & 1)
        return warp.set_bits(target, np.where(x != x, 0x7FFFFFFF, x.view(np.uint32) + half) & 0xFFFFE000)
    if is_float(to):
        x = x.astype(np.float64) if to in HALVES else x.astype(dtype_of(to))
        x = flushed(x) if "ftz" in op.flags and to == "f32" else x
        x = np.fmin(np.fmax(x, 0), 1) if "sat" in op.flags else x
    elif is_float(source):
        limits, x = np.iinfo(dtype_of(to)), x.astype(np.float64)
        whole = np.where(x >= float(limits.max), limits.max, np.fmax(x, limits.min).astype(limits.dtype))
        x = np.where(x != x, warp.get(1 << limits.bits - 1 if "64" in to + source else 0, to), whole)
    elif "sat" in op.flags:
        limits, held = np.iinfo(dtype_of(to)), np.iinfo(x.dtype)
        x = np.clip(x, max(limits.min, held.min), min(limits.max, held.max))
    warp.set(target, x, to)
