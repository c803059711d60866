"""Triton text for types, constants and elementwise ops, each rounding as eager does."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gk_backend.ir import dtypes
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.values import Value

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "bit_and": "&",
    "bit_or": "|",
    "bit_xor": "^",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
}
_ANY_TYPE = {
    "select": "tl.where({0}, {1}, {2})",
    "abs": "tl.abs({0})",
    "maximum": "gk.maximum({0}, {1})",
    "minimum": "gk.minimum({0}, {1})",
}
_INTEGER = _ANY_TYPE | {
    "neg": "-{0}",
    "bit_not": "~{0}",
    "trunc_div": "{0} // gk.nonzero({1})",
    "fmod": "{0} % gk.nonzero({1})",
    "pow": "gk.integer_power({0}, {1})",
    "random_bits": "gk.random_bits({0}, {1}, {2}, {3})",
    "shift_left": "gk.shift_left({0}, {1})",
    "shift_right": "gk.shift_right({0}, {1})",
}
#: Float ops that are not listed have libdevice's name. `tl.exp` and its kin are fast approximations.
_FLOAT64 = _ANY_TYPE | {
    "neg": "{0} * -1.0",  # Triton 3.6 negates by subtracting from 0, which never gives -0.0
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "is_nan": "{0} != {0}",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "libdevice.nearbyint({0})",  # ROCm has no `rint` on Triton 3.6
}
_FLOAT32 = _FLOAT64 | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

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
    source = value.args[-1].dtype
    if value.op == "cast":
        return cast(operands[0], source, value.dtype)
    if value.op == "bitcast":
        return f"{operands[0]}.to({type_name(value.dtype)}, bitcast=True)"
    if value.op == "narrow":
        return cast(cast(operands[0], source, value.attr), value.attr, value.dtype)
    if value.op in (*_INFIX, "select", "maximum", "minimum") and any(arg.op != "const" for arg in value.args[-2:]):
        pairs = zip(value.args, operands, strict=True)
        operands = [beside_tensor(arg.attr, arg.dtype) if arg.op == "const" else text for arg, text in pairs]
    if value.op in _INFIX:
        return f" {_INFIX[value.op]} ".join(operands)
    table = _FLOAT32 if source == torch.float32 else _FLOAT64 if source == torch.float64 else _INTEGER
    return table[value.op].format(*operands) if value.op in table else f"libdevice.{value.op}({', '.join(operands)})"


def combined(combiner: Combiner, a: str, b: str) -> str:
    return _COMBINED[combiner].format(a, b)


def reduced(combiner: Combiner, block: str, dim: int | None) -> str:
    """Along one dimension, which stays; or, with None, to a scalar."""
    if combiner == Combiner.SUM:
        return f"tl.sum({block})" if dim is None else f"tl.sum({block}, {dim}, keep_dims=True)"
    return f"tl.reduce({block}, {dim}, {_REDUCERS[combiner]}{'' if dim is None else ', keep_dims=True'})"


def scanned(combiner: Combiner, block: str, dim: int) -> str:
    if combiner == Combiner.SUM:
        return f"tl.cumsum({block}, {dim})"
    return f"tl.associative_scan({block}, {dim}, {_REDUCERS[combiner]})"


def atomic(combiner: Combiner, dtype: torch.dtype, pointer: str, value: str, mask: str, rank: int) -> str:
    """`rank` is that of the pointers if they are contiguous along some dimension, and otherwise 0."""
    if combiner == Combiner.SUM and dtype == torch.float32:
        return f'tl.atomic_add({pointer}, {value}, {mask}, sem="relaxed")'
    # The others move one element a thread. Triton 3.6 still gives each thread a run of aligned neighbours, so that
    # a warp's request is strided, unless it is told of no alignment.
    unaligned = f"tl.multiple_of({pointer}, {[dtype.itemsize] * rank})" if rank else pointer
    if combiner != Combiner.SUM and dtype in dtypes.FLOATS:
        return f"gk.atomic_float_{combiner}({pointer}, {unaligned}, {value}, {mask})"
    verb = "add" if combiner == Combiner.SUM else combiner
    return f'tl.atomic_{verb}({unaligned}, {value}, {mask}, sem="relaxed")'
