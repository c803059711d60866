"""The time of the steps that the rewrites trade for each other, with their share of backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gk_backend.base.cost import Work, multiply_add_cost, product_work
from gk_backend.base.machine import SECTOR, Machine
from gk_backend.compat.size_guards import guard

#: The numbers of edges a node at which a guard may flip. They are few, so that the layers of a model agree.
_DEGREES = 1, 2, 4, 8, 16, 32, 64


@dataclass(frozen=True)
class Costs:
    machine: Machine

    def product(self, rows: int, depth: int, columns: int, dtype: torch.dtype, gradients: int, batch: int = 1) -> float:
        """Each operand that needs a gradient takes one more product of the same size."""
        return (1 + gradients) * product_work(rows, depth, columns, dtype, self.machine, batch).seconds(self.machine)

    def narrow_product(self, rows: int, depth: int, columns: int, dtype: torch.dtype, gradients: int) -> float:
        """As arithmetic in the kernel that uses its result."""
        operations = rows * depth * columns * multiply_add_cost(dtype, self.machine)
        return (1 + gradients) * Work(0, rows * depth * dtype.itemsize, operations).seconds(self.machine)

    def moving(self, elements: float, dtype: torch.dtype, launches: int = 0) -> float:
        """One read or one write."""
        return Work(launches, elements * dtype.itemsize).seconds(self.machine)

    def scatter(self, rows: int, width: int, dtype: torch.dtype) -> float:
        if not self.machine.is_gpu:
            return self.moving(2 * rows * width, dtype, launches=1)
        sectors = rows * math.ceil(width * dtype.itemsize / SECTOR)
        return Work(1, atomic_sectors=sectors).seconds(self.machine)

    def gather(self, rows: int, width: int, dtype: torch.dtype, has_gradient: bool) -> float:
        return self.moving(rows * width, dtype) + has_gradient * self.scatter(rows, width, dtype)


def guard_degree(edges: Any, nodes: Any, is_chosen: bool, pays_at: Callable[[int], bool]) -> None:
    """Have the choice made again when the number of edges a node has clearly crossed the one at which it pays.

    The ranges of the two choices overlap, so that batches which vary around that number keep the graph they have.
    """
    if isinstance(edges, int) and isinstance(nodes, int):
        return
    if is_chosen:
        # One node of slack, since a guard that left a size one value would be an error after `mark_dynamic`.
        guard(edges >= max((degree for degree in _DEGREES if not pays_at(degree)), default=1) * (nodes - 1))
    elif (degree := next(filter(pays_at, _DEGREES), None)) is not None:
        guard(edges < 2 * degree * nodes)
