#!/usr/bin/env python3
"""Time the host's share of one launch: a kernel with four tensors and a symbolic size.

    tools/hollow python benchmarks/launch_time.py

Under `hollow` no kernel runs, so a real driver's own time is not included.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from collections.abc import Callable

import torch

import gk_backend
from gk_backend.base.options import Options
from gk_backend.compat import triton_compiler
from gk_backend.runtime.kernels import KernelRunner
from gk_backend.targets.registry import target_for

LENGTH = 64


def runner(device: str) -> KernelRunner:
    operands = [torch.zeros(LENGTH, device=device) for _ in range(3)]
    unit = gk_backend.explain(lambda x, y, z: x * y + z, *operands, dynamic=True).graphs[0].kernels[0].unit
    return KernelRunner(unit, target_for(unit.machine), Options(strict=True))


def microseconds(launch: Callable[[], object]) -> float:
    return timeit.timeit(launch, number=2000) * 500


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; run it under tools/hollow")
    on_host, (a, b, c, d) = torch.zeros(4, LENGTH).unbind(), torch.zeros(4, LENGTH, device="cuda").unbind()
    native, gpu = runner("cpu").for_sizes, runner("cuda")
    source, ours = gpu.source(gpu.target.variant(gpu.unit.kernel, (LENGTH,))), gpu.for_sizes
    kernel, constants = triton_compiler.define(source.text, source.launch.name), source.launch.constants
    launches = {
        "graphkernel, C++": lambda: native(LENGTH)(*on_host),
        "graphkernel, Triton": lambda: ours(LENGTH)(a, b, c, d),
        "Triton's kernel[grid](...)": lambda: kernel[1,](a, b, c, d, LENGTH, **constants),
    }
    rounds = [{name: microseconds(launch) for name, launch in launches.items()} for _ in range(101)]
    for name in launches:
        print(f"{name:28}{statistics.median(turn[name] for turn in rounds):5.1f} us")


if __name__ == "__main__":
    main()
