"""Keep a tile's work in the cache: its buffers share memory, and the next tile's rows are fetched ahead."""

from __future__ import annotations

from collections.abc import Iterator

from gk_backend.kernel.tiles import COUNT, TILE
from gk_backend.kernel.values import Kernel, Product, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.schedule import Stream

#: The processor's own prefetcher keeps up with rows of fewer bytes.
NARROW_ROW = 32


def choose_streams(kernel: Kernel) -> tuple[Stream, ...]:
    """In the order of their use."""
    found: dict[int, Stream] = {}
    for stage in kernel.tiles.stages(len(kernel.nests)) if kernel.tiles else ():
        for stream in _streams(kernel, stage):
            buffer = kernel.buffers[stream.slot]
            is_wide = kernel.hint(stream.length) * buffer.dtype.itemsize >= NARROW_ROW * kernel.hint(COUNT)
            if buffer.within_tile is None and is_wide:
                found.setdefault(stream.slot, stream)
    return tuple(found.values())


def _streams(kernel: Kernel, stage: Product | int) -> Iterator[Stream]:
    assert kernel.tiles
    if isinstance(stage, Product):
        rows = [(stage.left, stage.depth), (stage.right if stage.across else stage.result, stage.width)]
        if stage.height is not None:
            rows = [(stage.left, stage.left_steps[0]), (stage.right, stage.right_steps[0])]
        for slot, width in rows:
            length = sizes.mul(kernel.tiles.tile, width)
            yield Stream(slot, sizes.mul(TILE, length), length)
        return
    nest = kernel.nests[stage]
    for access in (*nest.loads(), *(store.access for store in nest.stores)):
        address = access.address
        length = sizes.sub(sizes.substitute(address.constant, {TILE: sizes.add(TILE, 1)}), address.constant)
        is_dense = 2 * kernel.hint(points(address.axes)) >= kernel.hint(length)
        if length != 0 and is_dense and not loaded_in([address]):
            yield Stream(access.slot, address.constant, length)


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
