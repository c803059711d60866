"""What a launch asked of the device. These are counts, and predict no time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import astuple, dataclass, field

import numpy as np

from ptx.formats import Array

#: Bytes that global memory moves at least.
SECTOR = 32


@dataclass
class Traffic:
    """Of one opcode in global memory. A request is one warp's execution of it; there is no cache."""

    requests: int = 0
    accesses: int = 0  # by threads
    bytes_used: int = 0  # distinct within each request
    sectors: int = 0  # likewise

    @property
    def share_used(self) -> float:
        return self.bytes_used / (self.sectors * SECTOR)

    def count(self, warps: Array, addresses: Array, size: int) -> None:
        """Each lane's warp, in order, and the address of its `size` bytes."""
        ordered = np.sort(warps << 48 | addresses)
        self.requests += _distinct(warps)
        self.accesses += len(addresses)
        self.bytes_used += size * _distinct(ordered)
        self.sectors += _distinct(ordered // SECTOR)


@dataclass
class Counters:
    """Of one launch."""

    kernel: str
    blocks: int
    threads: int  # of a block
    shared_bytes: int
    instructions: int = 0  # summed over threads, whether or not the guard held
    traffic: defaultdict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))  # by opcode

    def total(self, *prefixes: str) -> Traffic:
        """Of the opcodes that start so, as in `total("atom", "red")`; with no prefix, of all."""
        chosen = (astuple(seen) for opcode, seen in self.traffic.items() if opcode.startswith(prefixes or ""))
        return Traffic(*map(sum, zip(*chosen, strict=True)))

    def __str__(self) -> str:
        shape = f"{self.blocks} x {self.threads} threads, {self.shared_bytes} B shared"
        lines = [
            f"  {self.kernel}: {shape}, {self.instructions / (self.blocks * self.threads):.0f} instructions a thread"
        ]
        for opcode, seen in self.traffic.items():
            sectors = f"{seen.sectors:>9,} sectors, {seen.share_used:4.0%} used"
            lines.append(f"    {opcode:<42} {seen.requests:>8,} requests {seen.accesses:>10,} accesses {sectors}")
        return "\n".join(lines)


def _distinct(ordered: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(ordered)))
