"""Let the buffers within a tile share memory, so that more of them stay in the first-level cache."""

from __future__ import annotations

from gk_backend.kernel.values import Kernel, Product
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def choose_homes(kernel: Kernel) -> dict[int, int]:
    """For the slot of each, in the order of their first use, that of the first buffer in its memory."""
    if kernel.tiles is None:
        return {}
    stages = [_slots(kernel, stage) for stage in kernel.tiles.stages(len(kernel.nests))]
    last_use = {slot: number for number, slots in enumerate(stages) for slot in slots}
    homes: dict[int, int] = {}
    free: dict[Size, list[int]] = {}

    def free_like(slot: int) -> list[int]:
        buffer = kernel.buffers[slot]
        return free.setdefault(sizes.mul(buffer.within_tile, buffer.dtype.itemsize), [])

    for number, slots in enumerate(stages):
        for slot in (slot for slot in slots if slot not in homes):
            homes[slot] = free_like(slot).pop() if free_like(slot) else slot
        for slot in (slot for slot in slots if last_use[slot] == number):
            free_like(slot).append(homes[slot])
    return homes


def _slots(kernel: Kernel, stage: Product | int) -> list[int]:
    if isinstance(stage, Product):
        slots = {stage.left, stage.right, stage.result}
    else:
        nest = kernel.nests[stage]
        slots = {access.slot for access in (*nest.loads(), *(store.access for store in nest.stores))}
    return [slot for slot in sorted(slots) if kernel.buffers[slot].within_tile is not None]
