"""The state spaces. Host addresses serve as global addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from ptx.formats import Array

SPACES = ("global", "const", "shared", "local")
#: Where shared and local memory appear among generic addresses: above all of the host's.
WINDOWS = {"shared": 1 << 60, "local": 1 << 61}
SHARED_START = 1024


def padded(size: int) -> int:
    return -(-size // 16) * 16


class GlobalMemory:
    name = "global"

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        starts, ends = np.array(sorted(span for span in spans if span[0] < span[1]) or [(16, 16)], np.int64).T
        self.starts, self.reach = starts, np.concatenate(([0], np.maximum.accumulate(ends)))
        # One view from the first span to the last. What lies between them is never touched.
        self.origin = int(starts[0]) // 16 * 16
        whole = ctypes.c_uint8 * padded(int(self.reach[-1]) - self.origin)
        self.data = np.frombuffer(memoryview(whole.from_address(self.origin)), np.uint8)

    def locate(self, address: Array, lanes: Array, size: int) -> tuple[Array, Array]:
        """Offsets in `data`, and whether each is allowed."""
        return address - self.origin, address <= self.reach[np.searchsorted(self.starts, address, "right")] - size


class PrivateMemory:
    """A part for each owner, which is a run of lanes."""

    def __init__(self, name: str, owners: int, lanes_each: int, start: int, size: int) -> None:
        self.name, self.lanes_each, self.start, self.size = name, lanes_each, start, size
        self.data = np.full(owners * padded(size), 0xFF, np.uint8)

    def locate(self, address: Array, lanes: Array, size: int) -> tuple[Array, Array]:
        within = address - self.start
        return lanes // self.lanes_each * padded(self.size) + within, (within >= 0) & (within <= self.size - size)
