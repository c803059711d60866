"""Time and peak memory of one call, on a CPU or a GPU."""

from __future__ import annotations

import ctypes
import os
import platform
import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet


def keep_freed_memory() -> None:
    """Stop glibc from handing memory back: the page faults swing a CPU timing threefold."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def seconds(run: Callable[[], object], device: str, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """The most memory that one call holds through PyTorch's allocator."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copy_seconds(traffic: int, device: str) -> float:
    """The time of a plain copy that reads and writes `traffic` bytes in all."""
    source = torch.ones(traffic // 8 + 1, device=device)
    target = source.clone()
    return statistics.median(seconds(lambda: target.copy_(source), device, 3) for _ in range(9))
