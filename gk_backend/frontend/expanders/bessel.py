"""Bessel functions of orders 0 and 1: a series near zero, and an envelope times a series beyond it."""

from __future__ import annotations

import math
from functools import partial

import torch

from gk_backend.frontend.expanders.arithmetic import clamped
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.series import Reference, on_half_line, on_interval
from gk_backend.frontend.expanders.terms import Term, where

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
    if order:
        envelope = envelope * clamped(x, -1e30, 1e30) / (clamped(x.abs(), high=1e30) + 1)
    return envelope * on_half_line(lambda v: _SCALED_I[order](v) * (v + 1).sqrt() * (1 + order / v), x.abs(), 6)


def modified_i(order: int, x: Term) -> Term:
    return x.abs().exp() * scaled_i(order, x)


def modified_k(order: int, scaled: bool, x: Term) -> Term:
    sign = 1 if order else -1
    regular = _even(lambda v: (_K[order](v) - sign * v.log() * _I[order](v)) * v**order, x)
    singular = _even(lambda v: sign * _I[order](v) / v**order, x) * x.log()
    near = where(x.eq(0), math.inf, regular / x + singular * x if order else regular + singular)
    far = on_half_line(lambda v: _SCALED_K[order](v + 1) * (v + 1).sqrt(), x - 1, 3) / x.sqrt()
    return where(x < 1, near * x.exp(), far) if scaled else where(x < 1, near, far * (-x).exp())


for _order in (0, 1):
    formula("special_i1" if _order else "i0", f"special_modified_bessel_i{_order}")(partial(modified_i, _order))
    formula(f"special_i{_order}e")(partial(scaled_i, _order))
    formula(f"special_modified_bessel_k{_order}")(partial(modified_k, _order, False))
    formula(f"special_scaled_modified_bessel_k{_order}")(partial(modified_k, _order, True))


@formula("special_spherical_bessel_j0")
def spherical_j0(x: Term) -> Term:
    return where(x.eq(0), 1, where(x.abs().eq(math.inf), 0, x.map("sin") / x))
