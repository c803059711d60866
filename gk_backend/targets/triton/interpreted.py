"""Run a generated kernel on CPU tensors, in Triton's interpreter."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from gk_backend.base.options import self_checks
from gk_backend.compat import triton_compiler
from gk_backend.compat.triton_interpreter import DeviceAssertionError, StrayAccessError, interpret
from gk_backend.runtime.target import Run, Source
from gk_backend.symbolic.sizes import Hints
from gk_backend.targets.triton.assertions import OUT_OF_RANGE
from gk_backend.targets.triton.entry_point import EntryPoint
from gk_backend.targets.triton.races import LARGEST_WATCHED, RaceError, RaceWatcher
from gk_backend.targets.triton.schedule import Role
from gk_backend.targets.triton.tiling import Tiling

#: The interpreter's time goes by steps, not elements, up to about this tile.
INTERPRETED_STEPS, INTERPRETED_TILE = 8, 1 << 17


class InterpretedVariant:
    def __init__(self, source: Source) -> None:
        self._entry: EntryPoint = source.launch
        self._function = triton_compiler.define(source.text, self._entry.name)

    def __call__(self, sizes: tuple[int, ...]) -> Run:
        known = dict(zip(self._entry.sizes, sizes, strict=True))
        coarse = replace(self._entry, tilings=tuple(coarsened(tiling, known) for tiling in self._entry.tilings))
        fine = replace(coarse, tilings=tuple(divided(tiling, known) for tiling in coarse.tilings))
        names, types = zip(*coarse.types, strict=True)
        by_value = coarse.by_value

        def run(*tensors: torch.Tensor) -> None:
            operands = [tensor.item() if passed else tensor for tensor, passed in zip(tensors, by_value, strict=True)]
            watched = self_checks() and all(t.untyped_storage().nbytes() <= LARGEST_WATCHED for t in tensors)
            watcher = RaceWatcher(list(zip(names, coarse.uses, tensors, strict=False))) if watched else None
            entry = fine if watched else coarse
            try:
                interpret(self._function, entry.programs(sizes), [*operands, *sizes], types, entry.constants, watcher)
                if watcher is not None:
                    watcher.check()
            except DeviceAssertionError as failure:
                raise _as_eager_error(failure) from None
            except (StrayAccessError, RaceError) as failure:
                raise type(failure)(f"graphkernel: in kernel {entry.name}, {failure}") from failure

        return run


def coarsened(tiling: Tiling, known: Hints) -> Tiling:
    """The tiling for the interpreter: the same, unless that takes many steps."""
    while True:
        steps = [max(1, dimension.steps(known)) for dimension in tiling.dimensions]
        growable = [dim for dim, count in enumerate(steps) if count > 1 and tiling.elements(dim) < INTERPRETED_TILE]
        if math.prod(steps) <= INTERPRETED_STEPS or not growable:
            return tiling
        tiling = tiling.doubled(max(growable, key=steps.__getitem__))


def divided(tiling: Tiling, known: Hints) -> Tiling:
    """The tiling for the race check, which a lone program would always pass."""
    for dim, dimension in enumerate(tiling.dimensions):
        while dimension.role is Role.GRID and tiling.programs(known) == 1 and tiling.dimensions[dim].block > 1:
            tiling = tiling.having(dim, tiling.dimensions[dim].block // 2)
    return tiling


def _as_eager_error(failure: DeviceAssertionError) -> Exception:
    message = str(failure)
    if not message.endswith(OUT_OF_RANGE):
        return RuntimeError(message)
    index, size = failure.seen["index"], failure.seen["size"]
    return IndexError(f"{message.removesuffix(OUT_OF_RANGE)}: index {index} is out of range for size {size}")
