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


def on_one_slab(kernel: Kernel, height: int, width: int, pitch: int) -> Kernel:
    """Its nests cover one slab of at most that size. A buffer `within_tile` holds only that, in rows of `pitch`."""
    nests = tuple(_OnOneSlab(kernel, nest, pitch).nest(nest) for nest in kernel.nests)
    return replace(kernel, nests=nests, sizes=(*kernel.sizes, *SLAB_SIZES), hints=(*kernel.hints, 0, 0, height, width))


class _OnOneSlab(Rewriter):
    def __init__(self, kernel: Kernel, nest: Nest, pitch: int) -> None:
        dag = Dag()
        row, column = Index.of(dag.axis(HEIGHT)), Index.of(dag.axis(WIDTH))
        self.buffers, self.within = kernel.buffers, row * pitch + column
        super().__init__(dag, dict(zip(nest.owner, (row + TOP, column + LEFT), strict=True)))

    def access(self, access: Access) -> Access:
        """Fusion has seen to it that each stage touches such a buffer only at its own row and column."""
        is_within = self.buffers[access.slot].within_tile is not None
        return Access(access.slot, self.within if is_within else self.index(access.address))
