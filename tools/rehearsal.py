"""Runs a workload's plan for a large size on small tensors, in Triton's interpreter."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import gk_backend
from contender import Contender, tensors
from gk_backend.inspector.report import GraphReport
from gk_backend.ir.graph import LiteGraph
from gk_backend.kernel.values import Kernel
from gk_backend.pipeline import driver
from gk_backend.targets.triton.buckets import Bucket
from gk_backend.targets.triton.target import TritonTarget
from referee import referee
from workloads import Size, Workload

#: At this scale no scaled size equals a fixed one.
SMALL = 0.007


def rehearsed(work: Workload, scale: float) -> list[GraphReport]:
    """Raises unless the results are eager's. The sizes are symbols, and the planner is told their large values."""
    torch.manual_seed(0)
    torch.compiler.reset()
    fn, args = work.build(Size(SMALL))
    with FakeTensorMode(allow_non_fake_inputs=True):
        _, large_args = work.build(Size(scale))
    shapes = zip(tensors(args), tensors(large_args), strict=True)
    pairs = {pair for small, large in shapes for pair in zip(small.shape, large.shape, strict=True)}
    enlarged = dict(pairs)
    assert len(enlarged) == len(pairs), "one small size stands for two large ones"
    plan, variant = driver.run_passes, TritonTarget.variant

    def plan_large(graph: LiteGraph, *rest: Any) -> Any:
        return plan(replace(graph, hints={symbol: enlarged.get(n, n) for symbol, n in graph.hints.items()}), *rest)

    def large_variant(target: TritonTarget, kernel: Kernel, sizes: tuple[int, ...]) -> Bucket:
        return replace(variant(target, kernel, sizes), growth=0, wide=variant(target, kernel, kernel.hints).wide)

    check = referee(fn, args, work.train, torch.float32)
    contender = Contender(fn, args, work.train, "graphkernel", dynamic=True, target="triton")
    with (
        patch.object(driver, "run_passes", plan_large),
        patch.object(TritonTarget, "variant", large_variant),
        gk_backend.record() as report,
    ):
        check(contender.observed() + contender.observed_anew())
    return report.graphs
