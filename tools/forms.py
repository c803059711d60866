"""Other schedules than the compiler's own, so that small tensors get the forms that only large ones need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch

from gk_backend.kernel.values import Kernel
from gk_backend.targets.triton.buckets import Bucket
from gk_backend.targets.triton.schedule import NestSchedule, Role, Schedule
from gk_backend.targets.triton.scheduler import nest_schedule
from gk_backend.targets.triton.target import TritonTarget

#: Loops take small steps, so that small tensors need several.
LOOP_BLOCK = 8


@dataclass(frozen=True)
class Forms:
    wide: bool = False  # 64-bit index arithmetic
    looped: bool = False  # no inner axis is held whole

    def applied(self, schedule: Schedule, variant: Bucket) -> Schedule:
        if self.wide:
            schedule = replace(schedule, index_type=torch.int64)
        if self.looped and not schedule.strips:
            schedule = replace(schedule, nests=tuple(_looped(nest, variant) for nest in schedule.nests))
        return schedule

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """While this is open, every kernel that is printed gets these forms."""
        usual = TritonTarget.schedule

        def schedule(target: TritonTarget, kernel: Kernel, variant: Bucket) -> Schedule:
            return self.applied(usual(target, kernel, variant), variant)

        with patch.object(TritonTarget, "schedule", schedule):
            yield


def _looped(schedule: NestSchedule, variant: Bucket) -> NestSchedule:
    loops = {
        axis: replace(dimension, role=Role.LOOP, block=min(dimension.block, LOOP_BLOCK))
        for axis, dimension in schedule.axes.items()
        if axis not in schedule.nest.owner
    }
    return nest_schedule(schedule.nest, schedule.axes | loops, variant)
