"""The Triton target: one source for each variant of a kernel, launched on a GPU or interpreted on a CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gk_backend.base.errors import CompileError
from gk_backend.base.machine import Machine
from gk_backend.base.options import self_checks
from gk_backend.compat.patch_kinds import Misfit
from gk_backend.compat.patches import INTERPRETER
from gk_backend.compat.triton_compiler import SM_90
from gk_backend.kernel.values import Kernel
from gk_backend.runtime.target import Fit, Source, Variant
from gk_backend.targets.triton.buckets import Bucket, bucket_of, classifier_of
from gk_backend.targets.triton.compiled import CompiledVariant, machine_code, ready_to_load
from gk_backend.targets.triton.printer import printed
from gk_backend.targets.triton.schedule import Schedule
from gk_backend.targets.triton.scheduler import scheduled

MOST_COMPILE_THREADS = 8


class TritonTarget:
    suffix = ".py"

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def variant(self, kernel: Kernel, sizes: tuple[int, ...], fit: Fit = Fit.CLOSE) -> Bucket:
        return bucket_of(kernel, sizes, fit)

    def classifier(self, kernel: Kernel) -> Callable[..., Hashable]:
        return classifier_of(kernel)

    def schedule(self, kernel: Kernel, variant: Bucket) -> Schedule:
        return scheduled(kernel, variant, self.machine)

    def generate(self, kernel: Kernel, variant: Bucket) -> Source:
        return printed(self.schedule(kernel, variant))

    def build(self, sources: Sequence[Source]) -> list[Variant | CompileError]:
        with ThreadPoolExecutor(min(MOST_COMPILE_THREADS, os.cpu_count() or 1)) as pool:
            jobs = [_start_compiling(source, pool) for source in sources]
        return [_built(source, job) for source, job in zip(sources, jobs, strict=True)]


def _start_compiling(source: Source, pool: ThreadPoolExecutor) -> Future[Any] | None:
    if source.launch.device.type != "cpu":
        return pool.submit(ready_to_load, source)
    # The interpreter accepts programs that the compiler rejects.
    return pool.submit(machine_code, source, SM_90) if self_checks() else None


def _built(source: Source, job: Future[Any] | None) -> Variant | CompileError:
    try:
        compiled = job and job.result()
        is_interpreted = source.launch.device.type == "cpu"
        return _interpreted(source) if is_interpreted else CompiledVariant(source, compiled).for_sizes
    except CompileError as error:
        return error


def _interpreted(source: Source) -> Variant:
    """A GPU needs nothing of the interpreter, so a release of Triton that it does not fit costs only this."""
    try:
        INTERPRETER.require()
    except Misfit as misfit:
        raise CompileError(str(misfit)) from None
    from gk_backend.targets.triton.interpreted import InterpretedVariant

    return InterpretedVariant(source)
