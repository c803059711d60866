"""The one step that makes every choice for a variant of a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from gk_backend.base.machine import Machine
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.axes import memory_order
from gk_backend.kernel.scalar_ops import Reduction
from gk_backend.kernel.values import SUM_TERMS, Kernel, Nest, Value, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis
from gk_backend.targets.triton import online
from gk_backend.targets.triton.buckets import Bucket
from gk_backend.targets.triton.schedule import Dimension, NestSchedule, Role, Runs, Schedule
from gk_backend.targets.triton.strip_scheduler import in_strips, stage_dimensions, strip_warps
from gk_backend.targets.triton.tiling import evened, run_axis, tiled


def scheduled(kernel: Kernel, bucket: Bucket, machine: Machine) -> Schedule:
    if kernel.tiles:
        return _in_tiles(kernel, bucket, machine)
    kernel = bucket.applied(kernel)
    orders = {nest: memory_order(nest, kernel) for nest in kernel.nests}
    tilings = evened([tiled(nest, orders[nest], kernel, bucket, machine) for nest in kernel.nests], kernel)
    nests = (
        nest_schedule(nest, dict(zip(orders[nest], tiling.dimensions, strict=True)), bucket)
        for nest, tiling in zip(kernel.nests, tilings, strict=True)
    )
    return Schedule(
        kernel,
        tuple(nests),
        warps=max((tiling.warps for tiling in tilings), default=1),
        index_type=torch.int64 if bucket.wide else torch.int32,
        divisors=tuple((width.symbol, width.divisor) for width in bucket.widths if width.divisor > 1),
        multiples=tuple((sizes.substitute(size, bucket.fixed), divisor) for size, divisor in bucket.multiples),
    )


def _in_tiles(kernel: Kernel, bucket: Bucket, machine: Machine) -> Schedule:
    kernel, strips = in_strips(kernel, machine)
    nests = (nest_schedule(nest, stage_dimensions(nest, kernel, strips.tile.row), bucket) for nest in kernel.nests)
    return Schedule(
        kernel,
        tuple(nests),
        warps=strip_warps(kernel, strips.tile),
        index_type=torch.int64 if bucket.wide else torch.int32,
        divisors=tuple((width.symbol, width.divisor) for width in bucket.widths if width.divisor > 1),
        strips=strips,
    )


def nest_schedule(nest: Nest, dimensions: Mapping[Axis, Dimension], bucket: Bucket) -> NestSchedule:
    """The choices that go with these dimensions. A long sum is not taken online, since a running centre drifts."""
    looped = [axis for axis, dimension in dimensions.items() if dimension.role is Role.LOOP]
    long = _long_sums(nest, dimensions, bucket)
    run_axes = (run_axis(store, list(dimensions)) for store in nest.stores)
    return NestSchedule(
        nest,
        tuple(dimensions.values()),
        online=tuple(total.number for total in online.candidates(nest, looped) if total not in long),
        compensated=tuple(total.number for total in long),
        runs=tuple(Runs(position, axis.number) for position, axis in enumerate(run_axes) if axis is not None),
    )


def _long_sums(nest: Nest, dimensions: Mapping[Axis, Dimension], bucket: Bucket) -> list[Value]:
    """The sums of floats of which one lane may take too many terms. Eager adds up a segment one by one too."""

    def most_steps(axis: Axis) -> float:
        if dimensions[axis].role is not Role.LOOP or loaded_in(axis.limits):
            return 1
        length = bucket.ceiling(axis.longest)
        return math.inf if length is None else max(1, length / dimensions[axis].block)

    sums = (
        v
        for v in nest.values
        if isinstance(v.op, Reduction) and v.combiner is Combiner.SUM and v.dtype.is_floating_point
    )
    return [total for total in sums if math.prod(map(most_steps, total.reduced)) > SUM_TERMS]
