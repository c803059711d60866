"""Online softmax and Welford's variance, which spare a long row one of its sweeps.

    m = max(x); sum(exp(x - m))   ->   m = max(x); about(exponentials(x), m)

Each lane centres its sum on a running maximum or mean of its own, and `about` moves the centres after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import torch

from gk_backend.ir.centred_sums import CentredSum, Summand, centred_sum
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Elementwise
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.scalar_ops import Reduction, ScalarOp
from gk_backend.kernel.values import Nest, Value
from gk_backend.symbolic.index import Axis, Index


@dataclass(frozen=True)
class State:
    """What each lane keeps."""

    name: str
    step: str  # the function of `device.py` that takes in one more element
    start: tuple[tuple[str, float], ...]  # each part's name and first value


@dataclass(frozen=True)
class Lanes(Reduction):
    """A sum whose result is the state of every lane, which only an `About` reads."""

    state: State


@dataclass(frozen=True)
class About(ScalarOp):
    """Args: `Lanes`, and a centre. The sum, with the part of each lane moved to that centre."""

    name = "about"
    summand: Summand


_SOFTMAX = State("online softmax", "exponentials_step", (("top", -math.inf), ("total", 0.0)))
_WELFORD = State("online variance", "squares_step", (("count", 0.0), ("mean", 0.0), ("total", 0.0)))
_STATES = {Summand.EXPONENTIALS: _SOFTMAX, Summand.OFFSETS: _WELFORD, Summand.SQUARES: _WELFORD}


def candidates(nest: Nest, looped: Container[Axis]) -> dict[Value, CentredSum[Value]]:
    """The sums that can be taken online."""
    if any(axis.ragged for axis in nest.inner):
        return {}
    reductions = (value for value in nest.values if isinstance(value.op, Reduction) and value.dtype == torch.float32)
    swept = (total for total in reductions if any(axis in looped for axis in total.reduced))
    return {total: centred for total in swept if (centred := centred_sum(total, _Values()))}


def rewritten(nest: Nest, sums: Mapping[Value, CentredSum[Value]]) -> tuple[Nest, Mapping[Value, Value]]:
    """The nest on the same axes with these sums taken online, and what became of each value."""
    if not sums:
        return nest, {value: value for value in nest.values}
    rewriter = _Online(nest, sums)
    return rewriter.nest(nest), rewriter.copies


class _Online(Rewriter):
    def __init__(self, nest: Nest, sums: Mapping[Value, CentredSum[Value]]) -> None:
        super().__init__(Dag(), {axis: Index.of(axis) for axis in nest.owner + nest.inner})
        self._sums = sums

    def copy(self, value: Value) -> Value:
        if (centred := self._sums.get(value)) is None:
            return super().copy(value)
        state = Lanes(Combiner.SUM, value.reduced, _STATES[centred.summand])
        lanes = self.dag.value(state, value.dtype, [self.copies[centred.x]])
        return self.dag.value(About(centred.summand), value.dtype, [lanes, self.copies[centred.centre]])


class _Values:
    """The terms of a Kernel, as `centred_sum` reads them."""

    def operands(self, term: Value, op: Elementwise) -> Sequence[Value]:
        return term.args if term.op == op else ()

    def is_zero(self, term: Value) -> bool:
        return term.constant == 0

    def reduced(self, term: Value, combiner: Combiner, like: Value) -> Value | None:
        return term.args[0] if term.op == Reduction(combiner, like.reduced) else None

    def per_result(self, term: Value, total: Value) -> Value | None:
        return term if term.axes.isdisjoint(total.reduced) else None
