"""The cost model. Inlining, merging, packing and a scatter's strategy count their work, and this gives its time."""

from __future__ import annotations

from typing import NamedTuple

from gk_backend.base.machine import Machine


class Work(NamedTuple):
    launches: float = 0
    traffic: float = 0  # bytes to and from memory
    operations: float = 0  # in additions
    atomic_sectors: float = 0
    sorted_entries: float = 0
    occupancy: float = 1  # the share of the machine that it can keep busy

    def seconds(self, machine: Machine) -> float:
        """Arithmetic overlaps with traffic, and all else adds up."""
        busy = max(self.traffic / machine.bytes_per_second, self.operations / machine.ops_per_second)
        total = self.launches * machine.launch_seconds + busy / min(1, self.occupancy)
        if self.atomic_sectors:
            total += self.atomic_sectors / machine.atomic_sectors_per_second
        if self.sorted_entries:
            total += self.sorted_entries / machine.sorted_per_second
        return total
