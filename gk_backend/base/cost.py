"""The cost model. Inlining, merging, packing and a scatter's strategy count their work, and this gives its time."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gk_backend.base.machine import Machine

#: What one multiply-add of a matrix product costs, in additions, by the bytes of its type.
MULTIPLY_ADD = {4: 1.5, 8: 3.0}
#: The same on the matrix units of a GPU, which take the half types.
ON_MATRIX_UNITS = 0.1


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


def multiply_add_cost(dtype: torch.dtype, machine: Machine) -> float:
    """In additions. A CPU multiplies the half types in float32."""
    if machine.allows_tf32 and dtype == torch.float32:
        return 2 * ON_MATRIX_UNITS
    return ON_MATRIX_UNITS if machine.is_gpu and dtype.itemsize < 4 else MULTIPLY_ADD[max(4, dtype.itemsize)]


def product_work(rows: int, depth: int, columns: int, dtype: torch.dtype, machine: Machine, batch: int = 1) -> Work:
    """Of a library's matrix product, whose operands and result are in memory."""
    elements = batch * (rows * depth + depth * columns + rows * columns)
    return Work(1, elements * dtype.itemsize, batch * rows * depth * columns * multiply_add_cost(dtype, machine))
