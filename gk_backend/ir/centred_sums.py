"""Recognise the sums of a softmax and of a variance: those taken about the maximum or the mean of their own terms.

Any part of such a sum can be taken about a centre of its own and moved later, so one pass finds both centre and sum.
`split_reductions` does that with strips of a LiteGraph, and the Triton target with the lanes of a Kernel. A mark on
the op could not serve the second: only lowering sees through views, and shows whether a centre is in its sum's kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from gk_backend.base.words import Word
from gk_backend.ir import ops
from gk_backend.ir.primitives import DIV, EXP, MUL, SUB, Combiner
from gk_backend.ir.spec import Elementwise

T = TypeVar("T")


class Summand(Word):
    EXPONENTIALS = "exponentials"  # exp(x - max(x))
    OFFSETS = "offsets"  # x - mean(x)
    SQUARES = "squares"  # (x - mean(x))**2


@dataclass(frozen=True)
class CentredSum(Generic[T]):
    summand: Summand
    x: T
    centre: T


class Terms(Protocol[T]):
    """How to read the terms of an IR."""

    def operands(self, term: T, op: Elementwise) -> Sequence[T]:
        """None at all if the term is another op."""

    def is_zero(self, term: T) -> bool: ...

    def reduced(self, term: T, combiner: Combiner, like: T) -> T | None:
        """What the term reduces, if it does so with this combiner and along the axes of the reduction `like`."""

    def per_result(self, term: T, total: T) -> T | None:
        """The term with one value for each result of a reduction; None if it varies along the reduced axes."""


def centred_sum(total: T, terms: Terms[T]) -> CentredSum[T] | None:
    term = terms.reduced(total, Combiner.SUM, like=total)
    if term is None:
        return None
    summand, offset = _summand(term, terms)
    match terms.operands(offset, SUB):
        case [x, subtrahend] if (centre := terms.per_result(subtrahend, total)) is not None:
            is_centre = _is_maximum if summand is Summand.EXPONENTIALS else _is_mean
            return CentredSum(summand, x, centre) if is_centre(centre, x, total, terms) else None
    return None


def _summand(term: T, terms: Terms[T]) -> tuple[Summand, T]:
    """The kind of a term, and what would be its offset from the centre."""
    if exponents := terms.operands(term, EXP):
        return Summand.EXPONENTIALS, exponents[0]
    factors = terms.operands(term, MUL)
    if factors and factors[0] is factors[1]:
        return Summand.SQUARES, factors[0]
    return Summand.OFFSETS, term


def _is_maximum(centre: T, x: T, total: T, terms: Terms[T]) -> bool:
    match terms.operands(centre, ops.Select()):
        case [_, stand_in, maximum] if terms.is_zero(stand_in):  # 0 may stand in for an infinite maximum
            centre = maximum
    return terms.reduced(centre, Combiner.MAX, like=total) is x


def _is_mean(centre: T, x: T, total: T, terms: Terms[T]) -> bool:
    """Any divisor will do, since the parts are moved to whatever the centre is."""
    quotient = terms.operands(centre, DIV)
    return bool(quotient) and terms.reduced(quotient[0], Combiner.SUM, like=total) is x
