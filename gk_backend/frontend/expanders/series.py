"""Chebyshev series, fitted while compiling to eager's own float64 functions, and cut off at float32's precision."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gk_backend.frontend.expanders.terms import Term
from gk_backend.frontend.registry import Unsupported

Reference = Callable[[torch.Tensor], torch.Tensor]

_NODES = 48
_NEGLIGIBLE = 2.0**-26


def _series(reference: Reference, t: Term) -> Term:
    """For a function that is smooth on [-1, 1]."""
    if t.dtype != torch.float32:
        raise Unsupported("its series is only as precise as float32")
    orders = torch.arange(_NODES, dtype=torch.float64, device="cpu")
    angles = (orders + 0.5) * (math.pi / _NODES)
    values = reference(angles.cos())
    weights = (values * (orders[:, None] * angles).cos()).mean(1) * 2
    degree = int((weights.abs() > _NEGLIGIBLE * values.abs().max()).nonzero().max())
    constant, *higher, highest = weights[: degree + 1].tolist()
    total, before = t.like(highest), t.like(0)
    for weight in reversed(higher):  # Clenshaw's recurrence
        total, before = (t + t) * total + (weight - before), total
    return t * total - before + constant / 2


def on_interval(reference: Reference, x: Term, low: float, high: float) -> Term:
    middle, radius = (high + low) / 2, (high - low) / 2
    return _series(lambda t: reference(t * radius + middle), (x - middle) * (1 / radius))


def on_half_line(reference: Reference, x: Term, knee: float) -> Term:
    """For x >= 0, and a function that has a limit at infinity. Half of the nodes lie below `knee`."""
    return _series(lambda t: reference(knee * (1 + t) / (1 - t)), 1 - 2 * knee / (x + knee))
