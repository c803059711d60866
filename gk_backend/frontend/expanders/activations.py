"""Activations and their gradients. Each condition is written so that NaN takes the branch it takes in eager."""

from __future__ import annotations

import math

import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.arithmetic import clamped
from gk_backend.frontend.expanders.promotion import checked, formula
from gk_backend.frontend.expanders.terms import Scalar, Term, where
from gk_backend.frontend.registry import Unsupported
from gk_backend.ir import dtypes, primitives
from gk_backend.symbolic import sizes

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _held(x: Term, bound: Scalar) -> Term:
    """A bound as the op's own dtype holds it."""
    return x.like(checked(x.b, bound, x.b.result_dtype())).rounded(x.b.result_dtype())


@formula("relu")
def relu(x: Term) -> Term:
    return clamped(x, 0)


def _threshold(x: Term, threshold: Scalar) -> Term:
    exact = x.b.device.type == "cpu" and x.b.result_dtype() in dtypes.HALVES
    return x.like(threshold) if exact else _held(x, threshold)


@formula("threshold")
def threshold(x: Term, threshold: Scalar, value: Scalar) -> Term:
    return where(x <= _threshold(x, threshold), _held(x, value), x)


@formula("threshold_backward")
def threshold_backward(grad: Term, x: Term, threshold: Scalar) -> Term:
    return where(x <= _threshold(x, threshold), 0, grad)


@formula("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Term, slope: Scalar = 0.01) -> Term:
    return where(x > 0, x, x * slope)


@formula("leaky_relu_backward")
def leaky_relu_backward(grad: Term, x: Term, slope: Scalar, is_result: bool) -> Term:
    if is_result and not (isinstance(slope, (int, float)) and slope >= 0):
        raise Unsupported("the sign of the input cannot be told from the result")
    return where(x > 0, grad, grad * slope)


@formula("_prelu_kernel_backward")
def prelu_backward(grad: Term, x: Term, slope: Term) -> tuple[Term, Term]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, x * grad)


@formula("hardtanh")
def hardtanh(x: Term, low: Scalar = -1, high: Scalar = 1) -> Term:
    return clamped(x, _held(x, low), _held(x, high))


@formula("hardtanh_backward")
def hardtanh_backward(grad: Term, x: Term, low: Scalar, high: Scalar) -> Term:
    return where((x <= low) | (x >= high), 0, grad)


@formula("hardsigmoid")
def hardsigmoid(x: Term) -> Term:
    return clamped(x + 3, 0, 6) / 6


@formula("hardsigmoid_backward")
def hardsigmoid_backward(grad: Term, x: Term) -> Term:
    return where((x > -3) & (x < 3), grad * (1 / 6), 0)


@formula("hardswish")
def hardswish(x: Term) -> Term:
    return x * clamped(x + 3, 0, 6) / 6


@formula("hardswish_backward")
def hardswish_backward(grad: Term, x: Term) -> Term:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@formula("hardshrink")
def hardshrink(x: Term, width: Scalar = 0.5) -> Term:
    return shrink_backward(x, x, width)


@formula("softshrink")
def softshrink(x: Term, width: Scalar = 0.5) -> Term:
    if not (isinstance(width, (int, float)) and width >= 0):
        raise Unsupported("the width may be negative")
    return where(x.abs() <= _held(x, width), 0, x - _held(x, width).map(primitives.COPYSIGN, x))


@formula("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Term, x: Term, width: Scalar) -> Term:
    return where(x.abs() <= _held(x, width), 0, grad)


@formula("sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / (-x).map(primitives.ONE_PLUS_EXP)


@formula("sigmoid_backward")
def sigmoid_backward(grad: Term, y: Term) -> Term:
    return grad * (1 - y) * y


@formula("tanh_backward")
def tanh_backward(grad: Term, y: Term) -> Term:
    return grad * (-y).map(primitives.FMA, y, 1)


@formula("silu")
def silu(x: Term) -> Term:
    return x / (-x).map(primitives.ONE_PLUS_EXP)


@formula("silu_backward")
def silu_backward(grad: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


#: A minimax fit in the form of Abramowitz and Stegun's 26.2.17. The chance that it gives is within 2.1e-8.
_TAIL_SCALE, _TAIL_SERIES = 25 / 64, (0.5, -0.52129394, 0.0958925, 0.119200036, 0.011935881, -0.053965542)


def _gelu_gate(x: Term, approximate: str) -> Term:
    """The normal distribution function, stretched to run from -1 to 1."""
    if approximate == "tanh":
        return (x * (_GELU_SLOPE + (_GELU_SLOPE * _GELU_CUBIC) * (x * x))).tanh()
    return (x * math.sqrt(0.5)).erf()


def _goes_by_tail(x: Term, approximate: str) -> bool:
    """On a CPU, erf is one long chain of steps that holds an exponential of its own."""
    return approximate == "none" and x.dtype == torch.float32 and x.b.runs_native_code


def _normal_tail(x: Term) -> tuple[Term, Term]:
    """exp(-x * x / 2), and the factor that makes it the chance of a normal variable being above |x|."""
    t = 1 / x.abs().map(primitives.FMA, _TAIL_SCALE, 1)
    series = x.like(_TAIL_SERIES[-1])
    for weight in reversed(_TAIL_SERIES[:-1]):
        series = series.map(primitives.FMA, 1 - t, weight)
    return (-0.5 * (x * x)).exp(), t * series


@formula("gelu")
def gelu(x: Term, *, approximate: str = "none") -> Term:
    if _goes_by_tail(x, approximate):
        bell, factor = _normal_tail(x)
        return x * where(x > 0, 1 - bell * factor, bell * factor)
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@formula("gelu_backward")
def gelu_backward(grad: Term, x: Term, *, approximate: str = "none") -> Term:
    if _goes_by_tail(x, approximate):
        bell, factor = _normal_tail(x)
        below_zero = bell * x.abs().map(primitives.FMA, -1 / math.sqrt(2 * math.pi), factor)
        return grad * where(x > 0, 1 - below_zero, below_zero)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = (1 - gate * gate) * (0.5 * _GELU_SLOPE + (1.5 * _GELU_SLOPE * _GELU_CUBIC) * (x * x))
    else:
        density = (-0.5 * (x * x)).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + gate) + x * density)


@formula("elu")
def elu(x: Term, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Term:
    return where(x < 0, (x * input_scale).expm1() * (x.like(alpha) * scale), x * scale)


@formula("celu")
def celu(x: Term, alpha: Scalar = 1) -> Term:
    if not isinstance(alpha, (int, float)) or not alpha:
        raise Unsupported("alpha may be zero")
    return elu(x, alpha, 1, 1 / alpha)


@formula("elu_backward")
def elu_backward(grad: Term, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Term) -> Term:
    if is_result and not (isinstance(alpha, (int, float)) and alpha >= 0):
        raise Unsupported("the sign of the input cannot be told from the result")
    depth = x.like(alpha) * scale
    slope = x + depth if is_result else (x * input_scale).exp() * depth
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@formula("softplus")
def softplus(x: Term, beta: Scalar = 1, threshold: Scalar = 20) -> Term:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@formula("softplus_backward")
def softplus_backward(grad: Term, x: Term, beta: Scalar, threshold: Scalar) -> Term:
    growth = (x * beta).exp()
    return where(x * beta > threshold, grad, grad * growth / (growth + 1))


@formula("mish")
def mish(x: Term) -> Term:
    return x * x.exp().log1p().tanh()


@formula("mish_backward")
def mish_backward(grad: Term, x: Term) -> Term:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def log_sigmoid(x: Term) -> Term:
    return clamped(x, high=0) - (-x.abs()).exp().log1p()


@formula("log_sigmoid_forward")
def log_sigmoid_forward(x: Term) -> tuple[Term, Term]:
    """The second result is for the library's backward; on a GPU it is empty."""
    buffer = x.b.result_shape(1)
    return log_sigmoid(x), x.like(0).expand(buffer) if 0 in buffer else (-x.abs()).exp()


@formula("log_sigmoid_backward")
def log_sigmoid_backward(grad: Term, x: Term, buffer: Term) -> Term:
    decay = (-x.abs()).exp()
    return grad * (where(x < 0, 1, decay) / (1 + decay))


@formula("logit")
def logit(x: Term, eps: Scalar | None = None) -> Term:
    if eps is not None:
        margin = _held(x, eps)
        x = where(margin < 0, x, where(x < margin, margin, clamped(x, high=_held(x, 1 - margin))))
    return (x / (1 - x)).log()


@formula("logit_backward")
def logit_backward(grad: Term, x: Term, eps: Scalar | None = None) -> Term:
    if not (eps is None or isinstance(eps, (int, float))):
        raise Unsupported(Library.RUN_TIME_ARGUMENT, "eps")
    margin, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x < margin) | (x > 1 - x.like(margin)), outside, grad / (x * (1 - x)))


def _halves(x: Term, dim: int) -> tuple[Term, Term]:
    length = sizes.floor_div(x.shape[dim], 2)
    return x.narrow(dim % x.rank, 0, length), x.narrow(dim % x.rank, length, length)


@formula("glu")
def glu(x: Term, dim: int = -1) -> Term:
    value, gate = _halves(x, dim)
    return value * sigmoid(gate)


@formula("glu_backward")
def glu_backward(grad: Term, x: Term, dim: int) -> Term:
    value, gate = _halves(x, dim)
    parts = grad * sigmoid(gate), sigmoid_backward(grad * value, sigmoid(gate))
    return Term(x.b, x.b.concat([part.node for part in parts], dim))


@formula("native_dropout_backward")
def dropout_backward(grad: Term, mask: Term, scale: Scalar) -> Term:
    return grad * mask * scale
