"""Finds the races of an interpreted launch, which running its programs in turn, and each without warps, would hide."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.values import Kernel

#: How a kernel uses a buffer: it only reads it, writes all of it, scatters into it, or updates it in another way.
Use = Literal["input", "output", "replaced", "updated"]

#: Bytes in the largest storage of a launch that is still watched.
LARGEST_WATCHED = 1 << 20

_CONFLICTS = ("writes", "writes"), ("reads", "writes"), ("updates", "writes"), ("reads", "updates")
#: These read their target first, and are right however stale that is.
_PEEKING = "atomic_float_max", "atomic_float_min"


class RaceError(RuntimeError):
    """On a GPU, the result of a launch would depend on timing."""


def uses_of(kernel: Kernel) -> tuple[Use, ...]:
    loaded = {load.slot for nest in kernel.nests for load in nest.loads()}
    stores = [store for nest in kernel.nests for store in nest.stores]

    def use(slot: int) -> Use:
        if any(slot == product.result for product in kernel.products):
            return "output"
        combiners = {store.combiner for store in stores if store.access.slot == slot}
        if combiners == {None} and (slot not in loaded or kernel.tiles):
            return "output"
        return "replaced" if Combiner.REPLACE in combiners else "updated" if combiners else "input"

    return tuple(map(use, range(len(kernel.arguments))))


class _Shadow:
    """For each cell of a storage, the lowest and highest program that touched it in each way, and when.

    Time counts programs and barriers. Two accesses at the same time may be made by different warps, in either order.
    """

    def __init__(self, sharers: Sequence[tuple[str, Use, torch.Tensor]]) -> None:
        names, uses, tensors = zip(*sharers, strict=True)
        self.name, self.may_repeat = "/".join(names), "replaced" in uses
        self.cell = min(tensor.element_size() for tensor in tensors)
        storage = tensors[0].untyped_storage()
        self.addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        cells = storage.nbytes() // self.cell
        self.lowest = {
            verb: np.full(cells, np.iinfo(np.int32).max, np.int32) for verb in ("reads", "writes", "updates")
        }
        self.highest = {verb: np.full(cells, -1, np.int32) for verb in self.lowest}
        self.latest = {verb: np.full(cells, -1, np.int32) for verb in self.lowest}
        self.bits = np.zeros(cells, np.uint64)

    def touch(
        self, program: int, now: int, verb: str, addresses: np.ndarray, width: int, values: np.ndarray | None
    ) -> None:
        cells = (addresses.astype(np.int64) - self.addresses.start) // self.cell
        if values is not None:
            self._write(program, now, cells, values.view(f"u{values.itemsize}"))
        cells = cells[:, None] + np.arange(max(1, width // self.cell))
        for earlier in (other for other in self.latest if other != verb):
            for cell in cells[self.latest[earlier][cells] == now][:1]:
                raise RaceError(f"program {program} {earlier} and {verb} element {cell} of {self.name} with no barrier")
        self.latest[verb][cells] = now
        self.lowest[verb][cells] = np.minimum(self.lowest[verb][cells], program)
        self.highest[verb][cells] = np.maximum(self.highest[verb][cells], program)

    def _write(self, program: int, now: int, cells: np.ndarray, bits: np.ndarray) -> None:
        writers = self.highest["writes"][cells]
        unordered = ((writers >= 0) & (writers != program)) | (self.latest["writes"][cells] == now)
        clashes = unordered & (self.bits[cells] != bits)
        self.bits[cells] = bits
        clashes |= self.bits[cells] != bits  # among the lanes of this store
        if clashes.any():
            raise RaceError(f"element {cells[clashes][0]} of {self.name} is given two different values")

    def check(self) -> None:
        for first, second in _CONFLICTS[self.may_repeat :]:
            for one, other in ((self.lowest, self.highest), (self.highest, self.lowest)):
                both = (self.highest[first] >= 0) & (self.highest[second] >= 0)
                for cell in np.flatnonzero(both & (one[first] != other[second]))[:1]:
                    raise RaceError(
                        f"program {one[first][cell]} {first} element {cell} of {self.name}, "
                        f"which program {other[second][cell]} {second}"
                    )


class RaceWatcher:
    """Watches one launch. Making one poisons the outputs, so that an element which no program writes shows."""

    def __init__(self, buffers: Sequence[tuple[str, Use, torch.Tensor]]) -> None:
        self._now = 0
        storages: dict[int, list[tuple[str, Use, torch.Tensor]]] = {}
        for name, use, tensor in buffers:
            storages.setdefault(tensor.untyped_storage().data_ptr(), []).append((name, use, tensor))
        self._shadows = [_Shadow(group) for group in storages.values() if any(use != "input" for _, use, _ in group)]
        for group in storages.values():
            if all(use == "output" for _, use, _ in group):
                for _, _, tensor in group:
                    tensor.data.fill_(math.nan if tensor.is_floating_point() else 0x55)

    def order(self, programs: int) -> list[int]:
        """The same on every run, and never ascending."""
        order = random.Random(programs).sample(range(programs), programs)
        return order[::-1] if order == sorted(order) else order

    def barrier(self) -> None:
        self._now += 1

    def touch(
        self, program: int, function: str, verb: str, addresses: np.ndarray, width: int, values: np.ndarray | None
    ) -> None:
        shadow = next((shadow for shadow in self._shadows if int(addresses[0]) in shadow.addresses), None)
        if shadow is not None:
            shadow.touch(program, self._now, "updates" if function in _PEEKING else verb, addresses, width, values)
        elif verb != "reads":
            raise RaceError(f"program {program} {verb} an input")

    def check(self) -> None:
        for shadow in self._shadows:
            shadow.check()
