"""Decides whether a result is right enough to be timed."""

from __future__ import annotations

import torch

from contender import Contender, floats, with_noise


class WrongValues(AssertionError):
    pass


def layouts(found: list[torch.Tensor]) -> list[tuple]:
    """Each tensor's shape, dtype, and the strides that address anything."""
    return [
        (t.shape, t.dtype, [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1 and t.numel()])
        for t in found
    ]


def describe(failure: Exception, width: int = 160) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:width]}"


def errors(got: list[torch.Tensor], exact: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor's relative error, overall and at its worst element."""
    pairs = ((g.double() - e.double(), e.double()) for g, e in zip(got, exact, strict=True))
    return torch.stack([d.norm(p) / e.norm(p).clamp(min=1e-30) for d, e in pairs for p in (2, torch.inf)])


def referee(fn, args, train: bool, dtype: torch.dtype):
    """A function that raises unless `observed() + observed_anew()` is about as right as eager's."""

    def reference(exact: bool, nudge: float = 0) -> list[torch.Tensor]:
        contender = Contender(fn, args, train, exact=exact)
        for t, noise in with_noise(floats(contender.inputs), seed=2) if nudge else ():
            t.data.mul_(1 + nudge * noise.to(t))
        return contender.observed() + contender.observed_anew()

    exact, eager, eps = reference(True), reference(False), torch.finfo(dtype).eps
    layout, allowed = layouts(eager), 3 * errors(eager, exact) + (32 * eps if dtype == torch.float32 else eps)
    # A reordered sum can cross a ReLU's kink and change a gradient outright: allow what a few ulp on the inputs do.
    for nudge in (4 * eps, -4 * eps) if train and dtype == torch.float32 else ():
        allowed = allowed.maximum(3 * errors(reference(True, nudge), exact))

    def check(got: list[torch.Tensor]) -> None:
        if layouts(got) != layout:
            raise AssertionError("the results differ in count, shape, dtype or strides")
        for i, (error, limit) in enumerate(zip(errors(got, exact), allowed, strict=True)):
            if not error <= limit:
                raise WrongValues(f"wrong result in call {1 + i // len(got)}: error {error:.1e}, allowed {limit:.1e}")

    return check
