"""A kernel with large products, as it runs on one slab of their rows and columns."""

from __future__ import annotations

from dataclasses import replace

from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.scalar_ops import Access
from gk_backend.kernel.values import Kernel, Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Index

#: The slab's first row and column, and how many it has of each.
TOP, LEFT, HEIGHT, WIDTH = SLAB_SIZES = tuple(map(sizes.symbol, ("top", "left", "height", "width")))
#: Rows that lie a multiple of this apart compete for a few sets of the cache.
CROWDING_PITCH = 256


def on_one_slab(kernel: Kernel, height: int, width: int, pitch: int) -> Kernel:
    """Its nests cover one slab of at most that size. A buffer `within_tile` holds only that, in rows of `pitch`."""
    assert kernel.slabs
    columns = kernel.hint(kernel.slabs.columns)
    would_crowd = columns > width and columns % CROWDING_PITCH == 0
    homes = {} if would_crowd else _homes(kernel)
    products = tuple(replace(each, result=homes.get(each.result, each.result)) for each in kernel.slabs.products)
    return replace(
        kernel,
        nests=tuple(_OnOneSlab(kernel, nest, pitch, homes).nest(nest) for nest in kernel.nests),
        slabs=replace(kernel.slabs, products=products),
        sizes=(*kernel.sizes, *SLAB_SIZES),
        hints=(*kernel.hints, 0, 0, height, width),
    )


def _homes(kernel: Kernel) -> dict[int, int]:
    """For the slot of a product, that of a result which its last reader can write over it.

    The product then fetches that memory while it computes. A stage would have to wait for it.
    """
    assert kernel.slabs
    homes: dict[int, int] = {}
    for slot in (product.result for product in kernel.slabs.products):
        own, readers = kernel.buffers[slot], [n for n in kernel.nests if any(each.slot == slot for each in n.loads())]
        if own.within_tile is None or not readers:
            continue
        (store,), address = readers[-1].stores, next(each.address for each in readers[-1].loads() if each.slot == slot)
        result = kernel.buffers[store.access.slot]
        is_alike = result.dtype == own.dtype and result.within_tile is None and store.access.address == address
        if is_alike and store.access.slot not in homes.values():
            homes[slot] = store.access.slot
    return homes


class _OnOneSlab(Rewriter):
    def __init__(self, kernel: Kernel, nest: Nest, pitch: int, homes: dict[int, int]) -> None:
        dag = Dag()
        row, column = Index.of(dag.axis(HEIGHT)), Index.of(dag.axis(WIDTH))
        self.buffers, self.within = kernel.buffers, row * pitch + column
        super().__init__(dag, dict(zip(nest.owner, (row + TOP, column + LEFT), strict=True)))
        self.slots = homes

    def access(self, access: Access) -> Access:
        """Fusion has seen to it that each stage touches such a buffer only at its own row and column."""
        moved = super().access(access)
        return moved if self.buffers[moved.slot].within_tile is None else Access(moved.slot, self.within)
