"""Choose the stores that go around the cache. An ordinary store first reads the line that it overwrites."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

from gk_backend.kernel.scalar_ops import Access, Load
from gk_backend.kernel.values import Kernel, Nest, Store, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.schedule import span
from gk_backend.targets.cpu.scheduling.tiling import Tiling

#: A core gathers only a few lines at a time, and one that leaves half written is very slow.
MOST_STREAMS, LINE, LONG_RUN_BYTES = 4, 64, 2048
#: A result with less than this share of a nest's bytes may well be in the cache when the next kernel reads it.
LEAST_SHARE = 1 / 8


def streamed_stores(nest: Nest, kernel: Kernel, tiling: Tiling) -> dict[Store, Size]:
    """Each with the bytes by which the nest overflows the cache, so that its results would leave that unread anyway."""
    room = last_cache_bytes()
    if not room or kernel.staged or not tiling.loops or loaded_in(nest.indices()):
        return {}
    total: Size = 0
    surely_read = (value.access for value in nest.values if isinstance(value.op, Load) and not value.args)
    for access in {*surely_read, *(store.access for store in nest.stores)}:
        total = sizes.add(total, _bytes(access, kernel))
    if kernel.hint(total) < room:
        return {}

    def may_stream(store: Store) -> bool:
        buffer = kernel.buffers[store.access.slot]
        along = next((axis for axis in tiling.loops if store.access.address.stride(axis) == 1), None)
        run = kernel.hint(span(along, tiling.blocks)) * buffer.dtype.itemsize if along else 0
        fills_lines = run >= LONG_RUN_BYTES or (run >= 2 * LINE and _starts_on_lines(store, kernel))
        is_large = kernel.hint(_bytes(store.access, kernel)) >= LEAST_SHARE * kernel.hint(total)
        return is_large and fills_lines and not (buffer.aliased or store.combiner or store.guard)

    chosen = list(filter(may_stream, nest.stores))
    return dict.fromkeys(chosen, sizes.sub(total, room)) if len(chosen) <= MOST_STREAMS else {}


def _bytes(access: Access, kernel: Kernel) -> Size:
    return sizes.mul(points(access.address.axes), kernel.buffers[access.slot].dtype.itemsize)


def _starts_on_lines(store: Store, kernel: Kernel) -> bool:
    address, itemsize = store.access.address, kernel.buffers[store.access.slot].dtype.itemsize
    steps = [address.constant, *(step for _, step in address.terms if step != 1)]
    return all(sizes.exact_div(sizes.mul(step, itemsize), LINE) is not None for step in steps)


@cache
def last_cache_bytes() -> int:
    """Of all the third-level caches that this process may use; 0 if the system does not say."""
    found = {}
    try:
        for cpu in os.sched_getaffinity(0):
            folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3")
            found[(folder / "shared_cpu_list").read_text()] = int((folder / "size").read_text().rstrip("K\n")) << 10
    except (AttributeError, OSError, ValueError):
        return 0
    return sum(found.values())
