"""Run a generated kernel on CPU tensors, in Triton's interpreter."""

from __future__ import annotations

from dataclasses import replace

import torch

from gk_backend.base.options import self_checks
from gk_backend.compat import triton_compiler
from gk_backend.compat.triton_interpreter import DeviceAssertionError, StrayAccessError, interpret
from gk_backend.runtime.target import Run, Source
from gk_backend.targets.triton.assertions import OUT_OF_RANGE
from gk_backend.targets.triton.printer import Launch
from gk_backend.targets.triton.races import LARGEST_WATCHED, RaceError, RaceWatcher
from gk_backend.targets.triton.tiling import coarsened, divided


class InterpretedVariant:
    def __init__(self, source: Source) -> None:
        self._launch: Launch = source.launch
        self._function = triton_compiler.define(source.text, self._launch.name)

    def __call__(self, sizes: tuple[int, ...]) -> Run:
        known = dict(zip(self._launch.sizes, sizes, strict=True))
        coarse = replace(self._launch, tilings=tuple(coarsened(tiling, known) for tiling in self._launch.tilings))
        fine = replace(coarse, tilings=tuple(divided(tiling, known) for tiling in coarse.tilings))
        names, types = zip(*coarse.types, strict=True)
        by_value = coarse.by_value

        def run(*tensors: torch.Tensor) -> None:
            operands = [tensor.item() if passed else tensor for tensor, passed in zip(tensors, by_value, strict=True)]
            watched = self_checks() and all(t.untyped_storage().nbytes() <= LARGEST_WATCHED for t in tensors)
            watcher = RaceWatcher(list(zip(names, coarse.uses, tensors, strict=False))) if watched else None
            launch = fine if watched else coarse
            try:
                interpret(self._function, launch.programs(sizes), [*operands, *sizes], types, launch.constants, watcher)
                if watcher is not None:
                    watcher.check()
            except DeviceAssertionError as failure:
                raise _as_eager_error(failure) from None
            except (StrayAccessError, RaceError) as failure:
                raise type(failure)(f"graphkernel: in kernel {launch.name}, {failure}") from failure

        return run


def _as_eager_error(failure: DeviceAssertionError) -> Exception:
    message = str(failure)
    if not message.endswith(OUT_OF_RANGE):
        return RuntimeError(message)
    index, size = failure.seen["index"], failure.seen["size"]
    return IndexError(f"{message.removesuffix(OUT_OF_RANGE)}: index {index} is out of range for size {size}")
