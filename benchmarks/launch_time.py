#!/usr/bin/env python3
"""Time the host's share of one launch: a kernel with four tensors and a symbolic size. It needs no GPU.

Triton launches go to a stand-in driver, so a real driver's own time is not included.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import gk_backend
from gk_backend.base.options import Options
from gk_backend.compat import triton_compiler
from gk_backend.runtime.kernels import KernelRunner
from gk_backend.targets.registry import target_for

sys.path.append(str(Path(__file__).resolve().parent.parent / "tools"))

from stand_in_driver import StandIn

LENGTH = 64


def runner(target: str, device: str) -> KernelRunner:
    operands = [torch.randn(LENGTH) for _ in range(3)]
    report = gk_backend.explain(lambda x, y, z: x * y + z, *operands, options={"target": target}, dynamic=True)
    unit = report.graphs[0].kernels[0].unit
    unit = replace(unit, kernel=replace(unit.kernel, device=torch.device(device)))
    return KernelRunner(unit, target_for(unit.machine), Options(strict=True))


def microseconds(launch: Callable[[], object]) -> float:
    return timeit.timeit(launch, number=2000) * 500


def main() -> None:
    a, b, c, d = (torch.zeros(LENGTH) for _ in range(4))
    native, gpu = runner("auto", "cpu").for_sizes, runner("triton", "cuda:0")
    driver = StandIn()
    driver.install()
    driver.device = a.get_device()  # CPU tensors stand in for CUDA ones
    source, ours = gpu.source(gpu.target.variant(gpu.unit.kernel, (LENGTH,))), gpu.for_sizes
    kernel, constants = triton_compiler.define(source.text, source.launch.name), source.launch.constants
    launches = {
        "graphkernel, C++": lambda: native(LENGTH)(a, b, c, d),
        "graphkernel, Triton": lambda: ours(LENGTH)(a, b, c, d),
        "Triton's kernel[grid](...)": lambda: kernel[1,](a, b, c, d, LENGTH, **constants),
    }
    rounds = [{name: microseconds(launch) for name, launch in launches.items()} for _ in range(101)]
    for name in launches:
        print(f"{name:28}{statistics.median(turn[name] for turn in rounds):5.1f} us")


if __name__ == "__main__":
    main()
