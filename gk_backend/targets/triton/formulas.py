"""Triton text for types, constants and elementwise ops, each rounding as eager does."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from triton.language.extra import libdevice

from gk_backend.base.errors import CompileError
from gk_backend.ir import dtypes, ops
from gk_backend.ir import primitives as p
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.scalar_ops import Narrow
from gk_backend.kernel.values import Value

_INFIX: dict[object, str] = {
    p.ADD: "+",
    p.SUB: "-",
    p.MUL: "*",
    p.BIT_AND: "&",
    p.BIT_OR: "|",
    p.BIT_XOR: "^",
    p.EQUAL: "==",
    p.NOT_EQUAL: "!=",
    p.LESS: "<",
    p.LESS_EQUAL: "<=",
}
_ANY_TYPE: dict[object, str] = {
    ops.Select(): "tl.where({0}, {1}, {2})",
    p.ABS: "tl.abs({0})",
    p.MAXIMUM: "gk.maximum({0}, {1})",
    p.MINIMUM: "gk.minimum({0}, {1})",
}
_INTEGER = _ANY_TYPE | {
    p.NEG: "-{0}",
    p.BIT_NOT: "~{0}",
    p.TRUNC_DIV: "{0} // gk.nonzero({1})",
    p.FMOD: "{0} % gk.nonzero({1})",
    p.POW: "gk.integer_power({0}, {1})",
    p.RANDOM_BITS: "gk.random_bits({0}, {1}, {2}, {3})",
    p.SHIFT_LEFT: "gk.shift_left({0}, {1})",
    p.SHIFT_RIGHT: "gk.shift_right({0}, {1})",
}
#: Float ops that are not listed have libdevice's name. `tl.exp` and its kin are fast approximations.
_FLOAT64 = _ANY_TYPE | {
    p.NEG: "{0} * -1.0",  # Triton 3.6 negates by subtracting from 0, which never gives -0.0
    p.DIV: "{0} / {1}",
    p.SQRT: "tl.sqrt({0})",
    p.ONE_PLUS_EXP: "1 + libdevice.exp({0})",
    p.FMA: "tl.fma({0}, {1}, {2})",
    p.IS_NAN: "{0} != {0}",
    p.FLOOR: "tl.floor({0})",
    p.CEIL: "tl.ceil({0})",
    p.ROUND: "libdevice.nearbyint({0})",  # ROCm has no `rint` on Triton 3.6
}
_FLOAT32 = _FLOAT64 | {p.DIV: "tl.div_rn({0}, {1})", p.SQRT: "tl.sqrt_rn({0})"}

_COMBINED = {
    Combiner.SUM: "{} + {}",
    Combiner.PROD: "{} * {}",
    Combiner.MAX: "gk.maximum({}, {})",
    Combiner.MIN: "gk.minimum({}, {})",
}
_REDUCERS = {Combiner.PROD: "gk.multiply", Combiner.MAX: "gk.maximum", Combiner.MIN: "gk.minimum"}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtypes.name(dtype)}"


def signature_type(dtype: torch.dtype) -> str:
    """Outside registers a bool is a byte."""
    kind = "bf" if dtype == torch.bfloat16 else "fp" if dtype in dtypes.FLOATS else "u" if dtype == torch.uint8 else "i"
    return f"{kind}{8 * dtype.itemsize}"


def literal(number: dtypes.Number) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def constant(number: dtypes.Number, dtype: torch.dtype) -> str:
    """A scalar of exactly this type; a bare literal would be float32 or int32."""
    if _is_negative_zero(number):  # Triton turns whatever equals 0 into +0.0
        bits = torch.int32 if dtype == torch.float32 else torch.int64
        return f"{constant(torch.iinfo(bits).min, bits)}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full([], {literal(number)}, {type_name(dtype)})"


def _is_negative_zero(number: dtypes.Number) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def beside_tensor(number: dtypes.Number, dtype: torch.dtype) -> str:
    """A constant that meets a tensor of its type: a bare literal, where that means the same."""
    if dtype == torch.float32:
        plain = abs(number) >= torch.finfo(dtype).tiny or (number == 0 and not _is_negative_zero(number))
    else:
        plain = dtype in dtypes.INTEGERS and abs(number) < 1 << 31
    return literal(number) if plain else constant(number, dtype)


def cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """`text` is a name or a call."""
    if source == target:
        return text
    return f"{text} != 0" if target == torch.bool else f"{text}.to({type_name(target)})"


def elementwise(value: Value, operands: Sequence[str]) -> str:
    """The formula of a value, from its operands' names."""
    op, source = value.op, value.args[-1].dtype
    match op:
        case ops.Cast():
            return cast(operands[0], source, value.dtype)
        case ops.Bitcast():
            return f"{operands[0]}.to({type_name(value.dtype)}, bitcast=True)"
        case Narrow(narrow):
            return cast(cast(operands[0], source, narrow), narrow, value.dtype)
    takes_literals = op in _INFIX or op in (ops.Select(), p.MAXIMUM, p.MINIMUM)
    if takes_literals and any(arg.constant is None for arg in value.args[-2:]):
        pairs = zip(value.args, operands, strict=True)
        operands = [text if arg.constant is None else beside_tensor(arg.constant, arg.dtype) for arg, text in pairs]
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    table = _FLOAT32 if source == torch.float32 else _FLOAT64 if source == torch.float64 else _INTEGER
    if op in table:
        return table[op].format(*operands)
    if not (source.is_floating_point and hasattr(libdevice, op.name)):
        raise CompileError(f"the Triton target has no formula for {op.name} of {dtypes.name(source)}")
    return f"libdevice.{op.name}({', '.join(operands)})"


def combined(combiner: Combiner, a: str, b: str) -> str:
    return _COMBINED[combiner].format(a, b)


def reduced(combiner: Combiner, block: str, dim: int | None) -> str:
    """Along one dimension, which stays; or, with None, to a scalar."""
    if combiner is Combiner.SUM:
        return f"tl.sum({block})" if dim is None else f"tl.sum({block}, {dim}, keep_dims=True)"
    return f"tl.reduce({block}, {dim}, {_REDUCERS[combiner]}{'' if dim is None else ', keep_dims=True'})"


def scanned(combiner: Combiner, block: str, dim: int) -> str:
    if combiner is Combiner.SUM:
        return f"tl.cumsum({block}, {dim})"
    return f"tl.associative_scan({block}, {dim}, {_REDUCERS[combiner]})"


def atomic(combiner: Combiner, dtype: torch.dtype, pointer: str, value: str, mask: str, rank: int) -> str:
    """`rank` is that of the pointers if they are contiguous along some dimension, and otherwise 0."""
    if combiner is Combiner.SUM and dtype == torch.float32:
        return f'tl.atomic_add({pointer}, {value}, {mask}, sem="relaxed")'
    # The others move one element a thread. Triton 3.6 still gives each thread a run of aligned neighbours, so that
    # a warp's request is strided, unless it is told of no alignment.
    unaligned = f"tl.multiple_of({pointer}, {[dtype.itemsize] * rank})" if rank else pointer
    if combiner is not Combiner.SUM and dtype in dtypes.FLOATS:
        return f"gk.atomic_float_{combiner}({pointer}, {unaligned}, {value}, {mask})"
    verb = "add" if combiner is Combiner.SUM else combiner
    return f'tl.atomic_{verb}({unaligned}, {value}, {mask}, sem="relaxed")'
