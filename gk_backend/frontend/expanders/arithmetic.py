"""Elementwise arithmetic, rounded where eager rounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from gk_backend.frontend.expanders.promotion import checked, formula, is_number, operand, term, working_dtype
from gk_backend.frontend.expanders.terms import Scalar, Term, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir import dtypes, primitives
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import PRIMITIVES, Primitive

#: A power by repeated multiplication may round this often and stay within a few ulp.
_ROUNDINGS_ALLOWED = 7
_LARGEST_UNROLLED_EXPONENT = 64

#: ATen ops that are the primitive of their name.
_SAME_NAME = (
    *("neg", "abs", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("maximum", "minimum", "copysign", "atan2", "hypot", "fmod"),
)
_PRIMITIVE_OF = {
    **{name: PRIMITIVES[name] for name in _SAME_NAME},
    "max.other": primitives.MAXIMUM,
    "min.other": primitives.MINIMUM,
    "pow.Tensor_Tensor": primitives.POW,
    "pow.Scalar": primitives.POW,
    "prims.fma": primitives.FMA,
}


def _primitive(op: Primitive) -> Callable[..., Term]:
    return lambda x, *others: x.map(op, *others)


def _to_whole_number(op: Primitive) -> Callable[[Term], Term]:
    return lambda x: x.map(op) if x.floating else x


for _name, _op in _PRIMITIVE_OF.items():
    formula(_name, promotes=True)(_primitive(_op))
for _op in (primitives.FLOOR, primitives.CEIL, primitives.TRUNC, primitives.ROUND):
    formula(f"{_op.name}.default")(_to_whole_number(_op))


def _on_host(value: Value) -> bool:
    return not isinstance(value, Node) or (not value.rank and value.device.type == "cpu")


def _operands(b: Expansion, x: Value, y: Value, scaling: bool = False) -> tuple[Term, Term]:
    """A scalar next to a half tensor keeps float32's precision: on a GPU always, on a CPU as a factor or divisor."""
    dtype, gpu = b.result_dtype(), b.device.type != "cpu"

    def lifted(value: Value, precise: bool) -> Term:
        return operand(b, value, torch.float32 if precise and dtype in dtypes.HALVES and _on_host(value) else dtype)

    return lifted(x, gpu), lifted(y, gpu or scaling)


def _multiply_add(x: Term, y: Scalar, addend: Term) -> Term:
    """Within one op, eager's compilers contract these."""
    return x.map(primitives.FMA, y, addend) if x.floating else x * y + addend


def _alpha(b: Expansion, alpha: Value) -> Term:
    dtype = b.result_dtype() if b.device.type == "cpu" else working_dtype(b.result_dtype())
    return operand(b, checked(b, alpha, dtype), dtype)


@expander("add.Tensor", "add.Scalar")
def add(b: Expansion, x: Value, y: Value, alpha: Value = 1) -> Node:
    left, right = _operands(b, x, y)
    return (left + right if is_number(alpha, 1) else _multiply_add(right, _alpha(b, alpha), left)).node


@expander("sub.Tensor", "sub.Scalar")
def sub(b: Expansion, x: Value, y: Value, alpha: Value = 1) -> Node:
    left, right = _operands(b, x, y)
    return (left - right if is_number(alpha, 1) else _multiply_add(right, -_alpha(b, alpha), left)).node


@expander("rsub")
def rsub(b: Expansion, x: Value, y: Value, alpha: Value = 1) -> Node:
    return sub(b, y, x, alpha)


@expander("mul.Tensor", "mul.Scalar")
def mul(b: Expansion, x: Value, y: Value) -> Node:
    left, right = _operands(b, x, y, scaling=True)
    return (left * right).node


@expander("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide")
def div(b: Expansion, x: Value, y: Value, rounding_mode: str | None = None) -> Node:
    top, bottom = _operands(b, x, y, scaling=True)
    if not top.floating:
        whole = top.map(primitives.TRUNC_DIV, bottom)
        if rounding_mode == "floor":
            whole = where(_opposes(top - whole * bottom, bottom), whole - 1, whole)
        return whole.node
    if rounding_mode and not _on_host(y):  # here eager rounds a half after every step
        top, bottom = top.to(b.result_dtype()), bottom.to(b.result_dtype())
    if rounding_mode == "floor":
        return _floored_quotient(top, bottom).node
    if b.device.type != "cpu" and _on_host(y):  # a GPU multiplies by the reciprocal of a scalar
        quotient = top * top.like(1 / y if isinstance(y, (int, float)) and y else 1 / term(b, y, torch.float64))
    else:
        quotient = top / bottom
    return (quotient.map(primitives.TRUNC) if rounding_mode else quotient).node


@expander("floor_divide")
def floor_divide(b: Expansion, x: Value, y: Value) -> Node:
    return div(b, x, y, "floor")


def _opposes(rest: Term, divisor: Term) -> Term:
    """Whether a truncating division went the other way from a flooring one."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _floored_quotient(top: Term, bottom: Term) -> Term:
    """Python's `//`. The floor of the quotient is wrong where that quotient rounds up to a whole number."""
    rest = top.map(primitives.FMOD, bottom)
    near = (top - rest) / bottom
    near = where(_opposes(rest, bottom), near - 1, near)
    whole = where(near - near.floor() > 0.5, near.floor() + 1, near.floor())
    return where(
        bottom.eq(0), top / bottom, where(near.eq(0), top.like(0).map(primitives.COPYSIGN, top / bottom), whole)
    )


@formula("remainder", promotes=True)
def remainder(x: Term, y: Term) -> Term:
    rest = x.map(primitives.FMOD, y)
    return where(_opposes(rest, y), rest + y, rest)


@expander("pow.Tensor_Scalar")
def power(b: Expansion, x: Node, exponent: Any) -> Node:
    dtype = b.result_dtype()
    base = operand(b, x, dtype)
    if not base.floating and not b.proves_le(0, exponent):
        raise Unsupported("an integer is raised to a power that may be negative")
    if is_number(exponent, 0):
        return b.constant(1, dtype, x.shape)
    if dtype != torch.float16 or b.device.type != "cpu":  # which has no special exponents
        if isinstance(exponent, Node):  # a float that is known only at run time
            given, general = Term(b, exponent), base.map(primitives.POW, operand(b, exponent, dtype))
            return where(given.eq(0.5), base.sqrt(), where(given.eq(-0.5), rsqrt(base), general)).node
        if is_number(exponent, 0.5, -0.5):
            return (base.sqrt() if exponent > 0 else rsqrt(base)).node
        if is_number(exponent, 3, -2):
            square = (base * base).rounded(dtype)
            return (square * base if exponent > 0 else 1 / square).node
    if is_number(exponent) and abs(exponent) <= _LARGEST_UNROLLED_EXPONENT and exponent == int(exponent):
        count = int(abs(exponent))
        roundings = count - 1 if exponent > 0 else 2 * count - 1
        short = not base.floating or roundings <= _ROUNDINGS_ALLOWED
        if short or dtype != torch.float64:
            factor = base if short else base.to(torch.float64)
            # Inverting first keeps every partial product between 1 and the result, so none overflows early.
            return repeated_product(factor if exponent > 0 else 1 / factor, count).to(base.dtype).node
    return base.map(primitives.POW, operand(b, checked(b, exponent, dtype), dtype)).node


def repeated_product(x: Term, count: int) -> Term:
    if count == 1:
        return x
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


@formula("reciprocal")
def reciprocal(x: Term) -> Term:
    return 1 / x


@formula("rsqrt")
def rsqrt(x: Term) -> Term:
    return 1 / x.sqrt()


@formula("lerp.Scalar")
@formula("lerp.Tensor", promotes=True)
def lerp(start: Term, end: Term, weight: Scalar) -> Term:
    """Measured from the nearer end, so that both ends are exact."""
    weight = start.like(weight)
    near_start = weight.abs() < 0.5
    return _multiply_add(end - start, where(near_start, weight, weight - 1), where(near_start, start, end))


@formula("addcmul", promotes=True)
def addcmul(x: Term, y: Term, z: Term, *, value: Scalar = 1) -> Term:
    if x.b.device.type == "cpu" or is_number(value, 1):
        return _multiply_add(y * value, z, x)
    return _multiply_add(y * z, value, x)


@formula("addcdiv", promotes=True)
def addcdiv(x: Term, y: Term, z: Term, *, value: Scalar = 1) -> Term:
    return x + y * value / z if x.b.device.type == "cpu" else _multiply_add(y / z, value, x)


def clamped(x: Term, low: Scalar | None = None, high: Scalar | None = None) -> Term:
    """For bounds that are not NaN. A NaN passes, and a zero keeps its sign."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


@expander("clamp", "clamp_min")
def clamp(b: Expansion, x: Node, low: Any = None, high: Any = None) -> Node:
    dtype = b.result_dtype()
    result = operand(b, x, dtype)
    for bound, side, op in ((low, "low", primitives.MAXIMUM), (high, "high", primitives.MINIMUM)):
        if bound is not None:
            limit = operand(b, checked(b, bound, dtype), dtype)
            if is_number(bound) and math.isnan(bound):
                raise Unsupported("PyTorch's releases differ on a bound that is NaN")
            result = clamped(result, **{side: limit}) if is_number(bound) else result.map(op, limit)
    return result.node


@expander("clamp_max")
def clamp_max(b: Expansion, x: Node, high: Value) -> Node:
    return clamp(b, x, None, high)


@formula("fmax", promotes=True)
def fmax(x: Term, y: Term) -> Term:
    return where((y > x) | x.is_nan(), y, x)


@formula("fmin", promotes=True)
def fmin(x: Term, y: Term) -> Term:
    return where((y < x) | x.is_nan(), y, x)


@formula("sign", "sgn")
def sign(x: Term) -> Term:
    return x.like(x > 0) - x.like(x < 0)


@formula("frac")
def frac(x: Term) -> Term:
    return x - x.map(primitives.TRUNC)


@formula("round.decimals")
def round_to_decimals(x: Term, *, decimals: int) -> Term:
    if not x.floating or abs(decimals) > 300:
        raise Unsupported("only floats are rounded to decimals, and only within their range")
    scale = 10.0 ** abs(decimals)
    return (x * scale).map(primitives.ROUND) / scale if decimals >= 0 else (x / scale).map(primitives.ROUND) * scale


@formula("nan_to_num")
def nan_to_num(x: Term, nan: Scalar | None = None, high: Scalar | None = None, low: Scalar | None = None) -> Term:
    if not x.floating:
        return x
    limits = torch.finfo(x.b.result_dtype())
    finite = where(x.eq(math.inf), limits.max if high is None else high, x)
    finite = where(x.eq(-math.inf), limits.min if low is None else low, finite)
    return where(x.is_nan(), 0 if nan is None else nan, finite)


@formula("deg2rad")
def deg2rad(x: Term) -> Term:
    return x * (math.pi / 180)


@formula("rad2deg")
def rad2deg(x: Term) -> Term:
    return x * (180 / math.pi)


@formula("xlogy", promotes=True)
def xlogy(x: Term, y: Term) -> Term:
    return where(x.eq(0) & ~y.is_nan(), 0, x * y.log())


@formula("special_xlog1py", promotes=True)
def xlog1py(x: Term, y: Term) -> Term:
    return where(x.eq(0) & ~y.is_nan(), 0, x * y.log1p())


@formula("logaddexp", promotes=True)
def logaddexp(x: Term, y: Term) -> Term:
    return where(x.eq(y) & x.abs().eq(math.inf), x, x.maximum(y) + (-(x - y).abs()).exp().log1p())


@formula("logaddexp2", promotes=True)
def logaddexp2(x: Term, y: Term) -> Term:
    excess = (-(x - y).abs()).map(primitives.EXP2).log1p() * (1 / math.log(2))
    return where(x.eq(y) & x.abs().eq(math.inf), x, x.maximum(y) + excess)


@formula("heaviside", promotes=True)
def heaviside(x: Term, at_zero: Term) -> Term:
    return where(x.eq(0), at_zero, x.like(x > 0))


@formula("sinc")
def sinc(x: Term) -> Term:
    return where(x.eq(0), 1, (x * math.pi).map(primitives.SIN) / (x * math.pi))


@formula("angle")
def angle(x: Term) -> Term:
    # PyTorch's releases differ on whether -0.0 counts as negative.
    signed_zero = x.floating and bool(torch.tensor(-0.0, device="cpu").angle())
    sign = x.like(1).map(primitives.COPYSIGN, x) if signed_zero else x
    return where(x.is_nan(), x, where(sign < 0, x.like(math.pi), 0))


@formula("nextafter", promotes=True)
def nextafter(x: Term, toward: Term) -> Term:
    if x.dtype != x.b.result_dtype() or not x.floating:
        raise Unsupported("kernels step only through float32 and float64")
    return x.map(primitives.NEXTAFTER, toward)


@expander("ldexp.Tensor")
def ldexp(b: Expansion, x: Node, exponent: Node) -> Node:
    if x.dtype not in dtypes.FLOATS or exponent.dtype != x.dtype:
        raise Unsupported("eager's rounding of the power depends on the two dtypes")
    return mul(b, x, b.cast(b.map(primitives.EXP2, b.widen(exponent)), x.dtype))


@formula("frexp.Tensor")
def frexp(x: Term) -> tuple[Term, Term]:
    limits, whole = torch.finfo(x.dtype), torch.int32 if x.dtype == torch.float32 else torch.int64
    digits, bias = round(-math.log2(limits.eps)), round(-math.log2(limits.tiny))
    subnormal = x.abs() < limits.tiny
    bits = Term(x.b, x.b.bitcast(where(subnormal, x / limits.eps, x).abs().node, whole))
    fraction = Term(x.b, x.b.bitcast((bits & (1 << digits) - 1 | bias << digits).node, x.dtype))
    exponent = bits.map(primitives.SHIFT_RIGHT, digits) - where(subnormal, bits.like(bias + digits), bias)
    ordinary = x.ne(0) & (x.abs() < math.inf)
    return where(ordinary, fraction.map(primitives.COPYSIGN, x), x), where(ordinary, exponent, 0)
