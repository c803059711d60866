"""Online softmax and Welford's variance, which spare a long row one of its sweeps.

    m = max(x); sum(exp(x - m))   ->   m = max(x); about(exponentials(x), m)

Each lane centres its sum on a running maximum or mean of its own, and `about` moves the centres after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import torch

from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.values import Nest, Reduction, Value
from gk_backend.symbolic.index import Axis, Index

#: For each combiner, what a lane starts with. `device.py` has `gk.COMBINER_step`.
STATES = {"exponentials": {"top": -math.inf, "total": 0.0}, "squares": {"count": 0.0, "mean": 0.0, "total": 0.0}}


class _Centred(NamedTuple):
    combiner: str
    finish: str  # the function of `device.py` that gives a lane's share of the sum
    x: Value
    centre: Value


def with_online_sums(nest: Nest, looped: Container[Axis], long: Container[Value]) -> Nest:
    """The nest on the same axes. A `long` sum is left alone, since a running centre drifts."""
    found = {value: centred for value in nest.values if value not in long and (centred := _centred(value, looped))}
    if not found or any(axis.ragged for axis in nest.inner):
        return nest

    class Online(Rewriter):
        def _value(self, value: Value) -> Value:
            if value not in found:
                return super()._value(value)
            combiner, finish, x, centre = found[value]
            lanes = self.dag.value("reduce", value.dtype, [self._values[x]], Reduction(combiner, value.attr.axes))
            return self.dag.value("about", value.dtype, [lanes, self._values[centre]], finish)

    return Online(Dag(), {axis: Index.of(axis) for axis in nest.owner + nest.inner}).nest(nest)


def _centred(total: Value, looped: Container[Axis]) -> _Centred | None:
    if total.op != "reduce" or total.combiner != "sum" or total.dtype != torch.float32:
        return None
    match total.args[0]:
        case Value(op="exp", args=(Value(op="sub", args=(x, centre)),)):
            # 0 may stand in for an infinite maximum.
            guarded = centre.op == "select" and centre.args[1].op == "const" and centre.args[1].attr == 0
            combiner, statistic, wanted = "exponentials", centre.args[2] if guarded else centre, "max"
        case Value(op="mul", args=(Value(op="sub", args=(x, Value(op="div") as centre)) as left, right)) if (
            left is right
        ):
            combiner, statistic, wanted = "squares", centre.args[0], "sum"
        case Value(op="sub", args=(x, Value(op="div") as centre)):
            combiner, statistic, wanted = "squares", centre.args[0], "sum"
        case _:
            return None
    axes = total.attr.axes
    fits = statistic.attr == Reduction(wanted, axes) and statistic.args == (x,) and centre.axes.isdisjoint(axes)
    finish = "offsets_about" if total.args[0].op == "sub" else f"{combiner}_about"
    return _Centred(combiner, finish, x, centre) if fits and any(axis in looped for axis in axes) else None
