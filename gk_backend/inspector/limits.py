"""The clock, and the two limits that this machine sets any kernel: the speed of a copy, and that of a large product."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

#: Larger copies are not made: they run at the bandwidth of this one.
LARGEST_COPY = 1 << 28
#: Of a product that is large enough to reach the limit.
SIDES = {"cpu": 768, "cuda": 4096}
ROUNDS = 5


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(call: Callable[[], Any]) -> float:
    start = now()
    call()
    return now() - start


class Limits:
    """Each is measured when it is first asked for."""

    def __init__(self) -> None:
        self._copy, self._product = cache(_seconds_a_byte), cache(_seconds_an_operation)

    def copy_seconds(self, nbytes: int, device: torch.device) -> float:
        """By a copy of about that size, so that a tensor which fits in a cache is held to the cache's speed."""
        return nbytes * self._copy(min(1 << max(3, nbytes.bit_length() - 1), LARGEST_COPY), device)

    def arithmetic_seconds(self, operations: int, dtype: torch.dtype, device: torch.device) -> float:
        """A CPU without instructions for a half type multiplies it faster in float32."""
        if not operations:
            return 0
        dtypes = {dtype} if dtype == torch.float64 else {torch.float32, dtype if dtype.is_floating_point else None}
        return operations * min(self._product(each, device) for each in dtypes if each)


def _seconds_a_byte(nbytes: int, device: torch.device) -> float:
    source = torch.ones(nbytes // 8, dtype=torch.float32, device=device)
    target = source.clone()
    return min(seconds_of(lambda: target.copy_(source)) for _ in range(ROUNDS)) / nbytes


def _seconds_an_operation(dtype: torch.dtype, device: torch.device) -> float:
    side = SIDES.get(device.type, SIDES["cpu"]) // (4 if device.type == "cpu" and dtype == torch.float16 else 1)
    factor = torch.linspace(-1, 1, side * side, device=device).view(side, side).to(dtype)
    result = torch.empty_like(factor)
    return min(seconds_of(lambda: torch.mm(factor, factor, out=result)) for _ in range(ROUNDS)) / (2 * side**3)
