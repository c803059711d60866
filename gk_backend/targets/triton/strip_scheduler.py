"""The choices for a kernel that works in tiles. Every axis of its stages is held whole."""

from __future__ import annotations

from dataclasses import replace

import torch

from gk_backend.base.machine import Machine
from gk_backend.base.placement import FEWEST_DOT_LANES, MOST_DOT_LANES, dot_lanes, lanes
from gk_backend.kernel.axes import memory_order
from gk_backend.kernel.registers import WholeTile, most_words, product_needs
from gk_backend.kernel.tiles import with_tile_sizes
from gk_backend.kernel.values import Kernel, Nest, Product
from gk_backend.symbolic.index import Axis
from gk_backend.targets.triton.schedule import Dimension, Dot, Role, Strips

#: An H100's fastest matrix instructions take four warps together.
FEWEST_WARPS = 4
#: With more, a thread has fewer registers.
MOST_WARPS = 8
#: Of a thread's 255 registers, those that tiles may fill before the warps are doubled.
WORDS_PER_THREAD = 128


def in_strips(kernel: Kernel, machine: Machine) -> tuple[Kernel, Strips]:
    """The kernel with its nests on one tile."""
    assert kernel.tiles
    tile = WholeTile(kernel.tiles.rows, kernel.tiles.tile)
    dots = tuple(_dot(kernel.buffers[product.left].dtype, machine) for product in kernel.products)
    return replace(kernel, nests=tuple(map(tile.nest, kernel.nests))), Strips(tile, dots)


def _dot(dtype: torch.dtype, machine: Machine) -> Dot:
    """Off the matrix units, a thread loads all that it will multiply first, so a long sum spills."""
    if dtype == torch.float32 and machine.allows_tf32:
        return Dot("tf32")
    return Dot("ieee", terms=FEWEST_DOT_LANES if dtype.itemsize >= 4 else None)


def stage_dimensions(nest: Nest, kernel: Kernel, row: Axis) -> dict[Axis, Dimension]:
    assert kernel.tiles
    columns = [axis for axis in memory_order(nest, with_tile_sizes(kernel)) if axis is not row]
    blocks = {row: kernel.tiles.tile} | {axis: lanes(axis.extent) for axis in columns}
    return {axis: Dimension(axis.number, Role.WHOLE, axis.extent, block) for axis, block in blocks.items()}


def register_words(kernel: Kernel, tile: WholeTile) -> int:
    assert kernel.tiles
    needs = []
    for stage in kernel.tiles.stages(len(kernel.nests)):
        if isinstance(stage, Product):
            slots, dtype = (stage.left, stage.right, stage.result), kernel.buffers[stage.result].dtype
            needs.append(product_needs(slots, stage.depth, stage.width, stage.across, dtype))
        else:
            needs.append(tile.nest_needs(kernel.nests[stage], range(len(kernel.buffers))))
    return most_words(needs, kernel.tiles.tile)


def strip_warps(kernel: Kernel, tile: WholeTile) -> int:
    """With fewer, a thread uses each operand that it loads more often."""
    is_wide = any(dot_lanes(product.width) == MOST_DOT_LANES for product in kernel.products)
    fits = not is_wide and register_words(kernel, tile) <= 32 * FEWEST_WARPS * WORDS_PER_THREAD
    return FEWEST_WARPS if fits else MOST_WARPS
