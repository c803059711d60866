"""A kernel with matrix products, as it runs on one tile of its rows."""

from __future__ import annotations

from dataclasses import replace

from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.scalar_ops import Access
from gk_backend.kernel.values import Kernel, Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Index

#: The number of the strip and of the tile, each among all, and how many rows the tile has.
STRIP, TILE, COUNT = map(sizes.symbol, ("strip", "tile", "count"))
#: Elements that fill a vector.
LANES = 8


def row_axis(nest: Nest) -> Axis:
    """Of a stage: the axis that its strip runs along, or else its first owner axis."""
    return next((axis for axis in nest.inner if axis.ragged), None) or nest.owner[0]


def channels_last(shape: sizes.Shape) -> list[int] | None:
    """For rows of many channels with a few components each, an order of the axes that fills a CPU's vectors."""
    inner = [axis for axis, extent in enumerate(shape) if extent != 1][1:]
    if len(inner) < 2 or not sizes.known_le(shape[inner[-1]], LANES - 1):
        return None
    channels = next((axis for axis in inner if sizes.known_le(LANES, shape[axis])), None)
    return None if channels is None else sorted(range(len(shape)), key=lambda axis: axis == channels)


def on_one_tile(kernel: Kernel) -> Kernel:
    """Its nests cover the `COUNT` rows of tile `TILE`. Buffers that are `within_tile` start at the first of those."""
    return with_tile_sizes(replace(kernel, nests=tuple(_OnOneTile(kernel, nest).nest(nest) for nest in kernel.nests)))


def with_tile_sizes(kernel: Kernel) -> Kernel:
    assert kernel.tiles
    return replace(kernel, sizes=(*kernel.sizes, STRIP, TILE, COUNT), hints=(*kernel.hints, 0, 0, kernel.tiles.tile))


class _OnOneTile(Rewriter):
    def __init__(self, kernel: Kernel, nest: Nest) -> None:
        assert kernel.tiles
        dag, axis, tiles = Dag(), row_axis(nest), kernel.tiles
        self.buffers, self.first = kernel.buffers, sizes.mul(TILE, tiles.tile)
        per_row = sizes.exact_div(axis.extent, tiles.rows)
        axes = {axis: Index.of(dag.axis(sizes.mul(COUNT, per_row))) + sizes.mul(self.first, per_row)}
        for number in axis.axes - {axis}:
            axes[number] = ZERO + (TILE if axis.longest == tiles.tile else STRIP)
        super().__init__(dag, axes)

    def access(self, access: Access) -> Access:
        row = self.buffers[access.slot].within_tile or 0
        return Access(access.slot, self.index(access.address) - sizes.mul(self.first, row))
