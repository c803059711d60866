"""Arithmetic on floats and integers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from ptx.errors import Unsupported
from ptx.formats import DIRECTED, HALVES, Array, bits_in, dtype_of, flushed, is_float, libm, rounded_to_odd
from ptx.syntax import Instruction, Register
from ptx.warp import Warp, handles

_CARRY = Register("%carry", 1)


def _extreme(a: Array, b: Array, largest: bool, keeps_nan: bool) -> Array:
    """-0.0 is less than 0.0."""
    chosen = ((np.fmin, np.fmax), (np.minimum, np.maximum))[keeps_nan][largest](a, b)
    return np.where(a == b, np.where(np.signbit(a) == largest, b, a), chosen)


def _fused(warp: Warp, op: Instruction, a: Array, b: Array, c: Array) -> Array:
    if op.types[0] == "f64":
        result, lanes = np.zeros(warp.lanes), warp.active()
        result[lanes] = list(map(libm.fma, *(np.broadcast_to(x, warp.lanes)[lanes].tolist() for x in (a, b, c))))
        return result
    product = a.astype(np.float64) * b  # exact
    total = product + c
    if op.flag(DIRECTED):  # rounding twice in one direction is harmless
        return total
    part = total - product
    return rounded_to_odd(total, (product - (total - part)) + (c - part))


_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_UNARY: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _float_result(warp: Warp, op: Instruction, xs: list[Array]) -> Array:
    kind = op.types[0]
    flushes = "ftz" in op.flags and kind == "f32"
    xs = list(map(flushed, xs)) if flushes else xs
    if op.name in _BINARY:
        x = _BINARY[op.name](*xs)
    elif op.name in ("fma", "mad"):
        x = _fused(warp, op, *xs)
    elif op.name in ("min", "max"):
        x = reduce(lambda a, b: _extreme(a, b, op.name == "max", "NaN" in op.flags), xs)
    elif kind == "f64" and {"approx", "ftz"} <= op.flags:  # only the high words count
        high = np.uint64(0xFFFFFFFF << 32)
        x = (_UNARY[op.name]((xs[0].view(np.uint64) & high).view(np.float64)).view(np.uint64) & high).view(np.float64)
    else:
        x = _UNARY[op.name](xs[0].astype(np.float64))
    x = flushed(x.astype(np.float32)) if flushes else x
    return np.fmin(np.fmax(x, 0), 1) if "sat" in op.flags else x


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    low_a, low_b, high_a, high_b = a & 0xFFFFFFFF, b & 0xFFFFFFFF, a >> 32, b >> 32
    middle = high_a * low_b + (low_a * low_b >> 32 & 0xFFFFFFFF)
    return high_a * high_b + (middle >> 32) + (low_a * high_b + (middle & 0xFFFFFFFF) >> 32)


def _integer_result(warp: Warp, op: Instruction, xs: list[Array]) -> Array:
    name, a, b = op.name, xs[0], xs[-1]
    if name in ("mul", "mad", "madc"):
        a = _high_product(a, xs[1]) if "hi" in op.flags else a * xs[1]
        if name == "mul":
            return a
    if name in ("div", "rem"):
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, remainder if name == "rem" else (a - remainder) // b)
    if name in ("abs", "neg"):
        return _UNARY[name](a)
    if name in ("min", "max"):
        return np.maximum(a, b) if name == "max" else np.minimum(a, b)
    if not name.endswith("c") and "cc" not in op.flags:
        return a - b if name == "sub" else a + b
    a, b = a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}")
    carry = warp.bits(_CARRY if name.endswith("c") else 0, 1)
    total = a - b - carry if name.startswith("sub") else a + b + carry
    if "cc" in op.flags:
        warp.set_bits(_CARRY, (total > a if name.startswith("sub") else total < a) | (total == a) & (b != 0))
    return total


@handles(
    "add sub mul div rem fma mad min max addc subc madc " + " ".join(_UNARY),
    "rn rz rm rp ftz sat approx full NaN relu lo hi wide cc",
)
def _arithmetic(warp: Warp, op: Instruction) -> None:
    kind, (target, *operands) = op.types[0], op.operands
    if ("sat" in op.flags and not is_float(kind)) or ("ftz" in op.flags and kind in HALVES):
        raise Unsupported(f"unknown instruction {op.opcode}")
    xs = [warp.get(operand, kind) for operand in operands]
    if "wide" in op.flags:
        kind = f"{kind[0]}{2 * bits_in(kind)}"
        xs = [x.astype(dtype_of(kind)) for x in xs[:2]] + [warp.get(operand, kind) for operand in operands[2:]]
    x = (_float_result if is_float(kind) else _integer_result)(warp, op, xs)
    warp.set(target, np.maximum(x, 0) if "relu" in op.flags else x, kind)


@handles("copysign")
def _copy_sign(warp: Warp, op: Instruction) -> None:
    sign, magnitude = (warp.get(operand, op.types[0]) for operand in op.operands[1:])
    warp.set_bits(op.operands[0], np.copysign(magnitude, sign).view(f"u{sign.itemsize}"))
