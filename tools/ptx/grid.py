"""Runs the blocks of a launch in batches, with their warps as far out of step as barriers allow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ptx.counters import Counters
from ptx.errors import Fault
from ptx.memory import SHARED_START, GlobalMemory, PrivateMemory
from ptx.syntax import WARP, Module
from ptx.warp import Warp

BATCH_THREADS = 32_768


def launch(
    module: Module,
    grid: Sequence[int],
    threads: int,
    shared_bytes: int,
    arguments: Sequence[bytes],
    spans: Sequence[tuple[int, int]],
    reverse: bool = False,
    counters: Counters | None = None,
) -> None:
    """`arguments` are the parameters' bytes, and `spans` the ranges [start, end) of addresses that may be used."""
    if threads % WARP or module.required_threads not in (None, threads):
        raise Fault(f"{module.kernel.name} needs {module.required_threads} threads, and was launched with {threads}")
    if [8 * len(each) for each in arguments] != [each.bits for each in module.kernel.parameters]:
        raise Fault(f"the arguments do not fit the parameters of {module.kernel.name}")
    own = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in module.variables]
    memory, shape, blocks = GlobalMemory([*spans, *own]), (*grid, 1, 1)[:3], math.prod(grid)
    step, order = max(1, min(BATCH_THREADS // threads, -(-blocks // 2))), -1 if reverse else 1
    for first in range(0, blocks, step)[::order]:
        ids = np.arange(first, min(blocks, first + step))
        shared = PrivateMemory("shared", len(ids), WARP, SHARED_START, shared_bytes)
        warps = [Warp(module, len(ids) * WARP, memory, shared, counters) for _ in range(threads // WARP)]
        for number, warp in enumerate(warps):
            warp.start(number, threads, ids, shape, arguments)
        running = [warp.run(module.kernel, np.ones(warp.lanes, bool)) for warp in warps[::order]]
        with np.errstate(all="ignore"):
            while running:
                running = [each for each in running if next(each, False)]
