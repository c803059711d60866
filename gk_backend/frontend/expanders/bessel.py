"""Bessel functions of orders 0 and 1: a series near zero, and an envelope times a series beyond it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from gk_backend.frontend.expanders.arithmetic import clamped
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.series import Reference, on_half_line, on_interval
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.ir import primitives

_I = torch.special.i0, torch.special.i1
_SCALED_I = torch.special.i0e, torch.special.i1e
_K = torch.special.modified_bessel_k0, torch.special.modified_bessel_k1
_SCALED_K = torch.special.scaled_modified_bessel_k0, torch.special.scaled_modified_bessel_k1


def _even(reference: Reference, x: Term) -> Term:
    """An even function, for x up to 1."""
    return on_interval(lambda square: reference(square.sqrt()), x * x, 0, 1)


def scaled_i(order: int, x: Term) -> Term:
    """I(x) / exp(|x|)"""
    envelope = 1 / (x.abs() + 1).sqrt()
    if order:  # adding 0 makes -0.0 positive, as in eager
        envelope = envelope * (clamped(x, -1e30, 1e30) + 0) / (clamped(x.abs(), high=1e30) + 1)
    return envelope * on_half_line(lambda v: _SCALED_I[order](v) * (v + 1).sqrt() * (1 + order / v), x.abs(), 6)


def modified_i(order: int, x: Term) -> Term:
    return x.abs().exp() * scaled_i(order, x)


def _shifted(reference: Reference) -> Reference:
    return lambda v: reference(v + 1)


def _near_pole(order: int, reference: Reference, partner: Reference, share: float, pole: float, x: Term) -> Term:
    """For x up to 1, a function whose logarithmic part is `share * log(x) * partner(x)`."""
    regular = _even(lambda v: (reference(v) - share * v.log() * partner(v)) * v**order, x)
    singular = _even(lambda v: share * partner(v) / v**order, x) * x.log()
    return where(x.eq(0), pole, regular / x + singular * x if order else regular + singular)


def modified_k(order: int, scaled: bool, x: Term) -> Term:
    near = _near_pole(order, _K[order], _I[order], 1 if order else -1, math.inf, x)
    far = on_half_line(_shifted(lambda v: _SCALED_K[order](v) * v.sqrt()), x - 1, 3) / x.sqrt()
    return where(x < 1, near * x.exp(), far) if scaled else where(x < 1, near, far * (-x).exp())


def _exact(function: Callable[..., Any], order: int) -> Reference:
    """Eager's J and Y are no more accurate in float64 than in float32."""
    return lambda v: v.new_tensor([float(function(order, point)) for point in v.tolist()])


def oscillating(order: int, second_kind: bool, x: Term) -> Term:
    """J or Y. Far out, both are a cosine and a sine, with the same two slowly changing amplitudes."""
    j, y, size = _exact(sympy.besselj, order), _exact(sympy.bessely, order), x.abs()
    p = on_half_line(_shifted(lambda v: (j(v) * v.cos() + y(v) * v.sin()) * v.sqrt()), size - 1, 3)
    q = on_half_line(_shifted(lambda v: (j(v) * v.sin() - y(v) * v.cos()) * v.sqrt()), size - 1, 3)
    cos, sin = size.map(primitives.COS) / size.sqrt(), size.map(primitives.SIN) / size.sqrt()
    if second_kind:
        return where(x < 1, _near_pole(order, y, j, 2 / math.pi, -math.inf, x), p * sin - q * cos)
    near, far = _even(lambda v: j(v) / v**order, x), p * cos + q * sin
    return where(size < 1, near * x, where(x < 0, -far, far)) if order else where(size < 1, near, far)


for _order in (0, 1):
    formula(f"special_bessel_j{_order}")(partial(oscillating, _order, False))
    formula(f"special_bessel_y{_order}")(partial(oscillating, _order, True))
    formula("special_i1" if _order else "i0", f"special_modified_bessel_i{_order}")(partial(modified_i, _order))
    formula(f"special_i{_order}e")(partial(scaled_i, _order))
    formula(f"special_modified_bessel_k{_order}")(partial(modified_k, _order, False))
    formula(f"special_scaled_modified_bessel_k{_order}")(partial(modified_k, _order, True))


@formula("special_spherical_bessel_j0")
def spherical_j0(x: Term) -> Term:
    return where(x.eq(0), 1, where(x.abs().eq(math.inf), 0, x.map(primitives.SIN) / x))
