"""Relatives of the error and gamma functions. Each is its limiting form, times a series for what that leaves."""

from __future__ import annotations

import math

import sympy
import torch

from gk_backend.frontend.expanders.arithmetic import repeated_product
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.series import on_half_line, on_interval
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.frontend.registry import Unsupported
from gk_backend.ir import primitives

_HIGHEST_POLYGAMMA = 6
#: Minus the logarithm of the least float32.
_DEEPEST_TAIL = 104


@formula("special_entr")
def entr(x: Term) -> Term:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * x.log()))


def _positive_erfcx(x: Term) -> Term:
    return on_half_line(lambda v: torch.special.erfcx(v) * (v + 0.5), x, 3) / (x + 0.5)


@formula("special_erfcx")
def erfcx(x: Term) -> Term:
    return where(x < 0, 2 * (x * x).exp() - _positive_erfcx(x.abs()), _positive_erfcx(x.abs()))


@formula("special_log_ndtr")
def log_ndtr(x: Term) -> Term:
    scaled_tail, decay = 0.5 * _positive_erfcx(x.abs() * math.sqrt(0.5)), -0.5 * x * x
    return where(x < 0, scaled_tail.log() + decay, (-scaled_tail * decay.exp()).log1p())


def _quantile(x: Term, tails: Term, scale: float) -> Term:
    """`scale * ndtri((1 + x) / 2)`, given `1 - x * x` without cancellation."""

    def reference(root: torch.Tensor) -> torch.Tensor:
        rest = (4 - root**-2).exp()
        size = (1 - rest).sqrt()
        return -scale * torch.special.ndtri(rest / (2 + 2 * size)) / size * root

    depth = (4 - tails.log()).sqrt()
    return x * where(tails.eq(0), math.inf, depth * on_interval(reference, 1 / depth, (4 + _DEEPEST_TAIL) ** -0.5, 0.5))


@formula("erfinv")
def erfinv(x: Term) -> Term:
    return _quantile(x, (1 - x) * (1 + x), math.sqrt(0.5))


@formula("special_ndtri")
def ndtri(p: Term) -> Term:
    return _quantile(2 * p - 1, 4 * p * (1 - p), 1)


@formula("mvlgamma")
def mvlgamma(x: Term, p: int) -> Term:
    if not isinstance(p, int) or not 1 <= p <= 16:
        raise Unsupported("only 1 to 16 dimensions are unrolled")
    dtype = x.b.result_dtype()
    parts = ((x - i / 2).rounded(dtype).map(primitives.LGAMMA).rounded(dtype) for i in range(p))
    return sum(parts, x.like(p * (p - 1) * math.log(math.pi) / 4))


def _cot_pi(x: Term) -> Term:
    """Both angles are reduced exactly, so the result is accurate at its poles and at its zeros."""
    rest = x - x.map(primitives.ROUND)
    return ((0.5 - rest.abs()) * math.pi).map(primitives.SIN) / (rest * math.pi).map(primitives.SIN)


@formula("digamma")
def digamma(x: Term) -> Term:
    y = where(x < 0, 1 - x, x)
    rest = on_half_line(lambda v: ((v + 1).digamma() - v.log1p()) * (v + 1), y, 2)
    positive = y.log1p() + (rest / (y + 1) - 1 / y)
    return where(x < 0, where(x.eq(x.floor()), math.nan, positive - math.pi * _cot_pi(x)), positive)


@formula("polygamma")
def polygamma(n: int, x: Term) -> Term:
    if not isinstance(n, int) or not 0 <= n <= _HIGHEST_POLYGAMMA:
        raise Unsupported(f"only orders up to {_HIGHEST_POLYGAMMA} are expanded")
    if n == 0:
        return digamma(x)
    y, sign = where(x < 0, 1 - x, x), (-1) ** (n + 1)
    rest = on_half_line(lambda v: torch.special.zeta(n + 1, v + 1) * (v + 1) ** n, y, 2)
    size = (repeated_product(1 / y, n + 1) + rest * repeated_product(1 / (y + 1), n)) * math.factorial(n)
    if n == 1:  # eager does not reduce this angle, so its poles are finite
        return where(x < 0, repeated_product(math.pi / (x * math.pi).map(primitives.SIN), 2) - size, size)
    cot = derivative = sympy.Poly(sympy.Symbol("cot"))
    for _ in range(n):
        derivative = -(1 + cot**2) * derivative.diff()
    poles = x.like(0)
    for coefficient in derivative.all_coeffs():
        poles = poles * _cot_pi(x) + int(coefficient) * math.pi ** (n + 1)
    value = where(x < 0, -size - poles, where(x.eq(math.inf), math.nan, size * sign))
    return where((x <= 0) & x.eq(x.floor()), sign * math.inf, value)
