"""Backward takes over the plans that its own forward pass made on a CPU, where it would plan an equal index again.

The plans live as long as the autograd node, each with a copy of its index, which may change before backward. After the
first step, forward keeps only those that were taken.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gk_backend.ir.ops import Policy
from gk_backend.runtime.plans import Plan, Planner


class _Kept(NamedTuple):
    number: int  # among the plans of its forward pass
    copy: torch.Tensor  # of the index
    rows: int
    policy: Policy
    plan: Plan

    def serves(self, index: torch.Tensor, count: int, policy: Policy, dtype: torch.dtype) -> bool:
        is_alike = (count, dtype, index.dtype) == (self.rows, self.plan[0].dtype, self.copy.dtype)
        return is_alike and self.policy in (policy, Policy.REJECT) and torch.equal(index, self.copy)


@dataclass
class _Step:
    """One forward pass and its backward."""

    wanted: frozenset[int] | None  # None for all
    made: int = 0
    is_forward: bool = True
    kept: list[_Kept] = field(default_factory=list)
    taken: set[int] = field(default_factory=set)

    def plan(
        self, planner: Planner, index: torch.Tensor, count: int, policy: Policy, label: str, dtype: torch.dtype
    ) -> Plan:
        for kept in () if self.is_forward else self.kept:
            if kept.serves(index, count, policy, dtype):
                self.taken.add(kept.number)
                return kept.plan
        plan = planner(index, count, policy, label, dtype)
        if self.is_forward and (self.wanted is None or self.made in self.wanted):
            self.kept.append(_Kept(self.made, index.clone(), count, policy, plan))
        self.made += 1
        return plan


class _Running(threading.local):
    step: _Step | None = None


_running = _Running()


def handing_over(planner: Planner) -> Planner:
    def plan(index: torch.Tensor, count: int, policy: Policy, label: str, dtype: torch.dtype) -> Plan:
        if _running.step is None or not index.is_cpu:
            return planner(index, count, policy, label, dtype)
        return _running.step.plan(planner, index, count, policy, label, dtype)

    return plan


class Handover:
    """Stands around the two functions of one training graph."""

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self._forward, self._backward = forward, backward
        self._wanted: frozenset[int] | None = None

    def forward(self, ctx: Any, *inputs: Any) -> Any:
        if self._wanted == frozenset():
            return self._forward(ctx, *inputs)
        ctx.plans = _Step(self._wanted)
        return _during(ctx.plans, self._forward, ctx, *inputs)

    def backward(self, ctx: Any, seeds: Any) -> Any:
        if (step := vars(ctx).pop("plans", None)) is None:
            return self._backward(ctx, seeds)
        step.is_forward = False
        gradients = _during(step, self._backward, ctx, seeds)
        self._wanted = frozenset(step.taken).union(self._wanted or ())
        return gradients


def _during(step: _Step, function: Callable[..., Any], *arguments: Any) -> Any:
    outer, _running.step = _running.step, step
    try:
        return function(*arguments)
    finally:
        _running.step = outer
