"""What a matrix product costs in a library, as plain arithmetic, in tiles and in slabs. Sizes here are hints."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from gk_backend.base.cost import Work, multiply_add_cost, product_work
from gk_backend.base.decisions import Outcome, Verdict
from gk_backend.base.machine import Machine

#: A product with no axis this long takes too little time to be worth a kernel.
LONG_AXIS = 512
#: A sum of this many terms is written out, and so is elementwise.
MOST_UNROLLED = 5
#: The multiply-adds of one matrix of a batch up to which it is tiny.
TINY = 2048
#: A CPU's kernel multiplies a matrix by up to this many vectors in one pass, if its sides and its area are this large.
FEW_VECTORS, LONG_SIDE, LARGE_AREA = 4, 128, 1 << 16
#: A CPU's library takes as long for that as for this many passes.
LIBRARY_PASSES = 2
#: What a multiply-add costs as plain arithmetic, in additions: its operands are loaded each time.
PLAIN_MULTIPLY_ADD = 3
#: What a CPU's library spends on each matrix of a batch, in additions.
PER_MATRIX = 4000
#: The weights that a tile's products read over and over must stay in the cache.
MOST_WEIGHT_BYTES = 1 << 17
#: The elements of a matrix up to which a CPU takes a batch of them in tiles.
SMALL_MATRIX = 4096
#: The rows of a tile that has such matrices, so that it stays in the second-level cache.
SHORT_TILE = 24
#: A CPU's microkernel computes whole vectors of this many columns.
COLUMN_STEP = 8
#: `tl.dot` takes matrices of at least this many rows and columns. With more than the most, a tile fills the registers.
FEWEST_DOT_LANES, MOST_DOT_LANES = 16, 128
#: A GPU's weights pass through shared memory beside a tile, and some cards have only 64 KiB of that.
MOST_SHARED_WEIGHT_BYTES = 1 << 15
#: On a GPU, fewer rows are not worth building a kernel for.
FEWEST_GPU_ROWS = 2048
#: The fewest and the most strips for each multiprocessor, where there are rows enough.
GPU_STRIPS = 4, 12
#: The tiles that a GPU's strip should have, since each strip stores its share of a weight's gradient.
SHORT_STRIP = 4
#: Of a multiprocessor's 65,536 registers, those that a kernel's tiles and running products may fill.
MOST_REGISTER_WORDS = 32_768
#: Fewer multiply-adds than this do not repay the building of a kernel that works in slabs.
FEWEST_IN_SLABS = 1 << 22
#: Threads share out the result and never the depth, so each needs this many of its elements.
SMALLEST_SHARE = 1024
#: Starting and storing a sum takes a slab's microkernel as long as this many of its steps.
STEPS_PER_SUM = 8
#: The time of a product in slabs whose left operand must be transposed, and that of one whose half types are widened
#: as they are packed, beside a library that has no instructions for them.
TURNED_LEFT, WIDENED_HALVES = 1.08, 0.25
#: A kernel must be built, so it has to be expected to take at most this share of the library's time.
MARGIN = 0.85
#: Repeating a product may take this many times as long as storing its result and reading it back.
MEMORY_PREMIUM = 1.3


class Shape(NamedTuple):
    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def multiply_adds(self) -> int:
        return self.batch * self.rows * self.depth * self.columns

    @property
    def is_across(self) -> bool:
        """Whether the long axis is summed over."""
        return self.depth > self.rows


def lanes(extent: int) -> int:
    """What an axis takes in a GPU's registers."""
    return 1 << max(0, extent - 1).bit_length()


def dot_lanes(extent: int) -> int:
    return max(FEWEST_DOT_LANES, lanes(extent))


def whole_vectors(columns: int) -> int:
    return -(-columns // COLUMN_STEP) * COLUMN_STEP


def tile_rows(machine: Machine) -> int:
    """On a CPU, a multiple of the rows and the lanes of every microkernel."""
    return 64 if machine.is_gpu else 96


def strip_count(rows: int, machine: Machine) -> int:
    tile = tile_rows(machine)
    if not machine.is_gpu:
        return max(1, min(machine.workers, rows // tile))
    fewest, most = (machine.workers * count for count in GPU_STRIPS)
    wanted = max(fewest, min(most, rows // (tile * SHORT_STRIP)))
    strip = (rows // (wanted * tile) + 1) * tile
    return rows // strip + 1  # so that none is empty


def fits_tiles(shape: Shape, dtype: torch.dtype, machine: Machine) -> bool:
    rows, width = max(shape.rows, shape.depth), min(shape.rows, shape.depth)
    if machine.is_gpu:
        sides = dot_lanes(width), dot_lanes(shape.columns)
        is_small = max(sides) <= MOST_DOT_LANES and math.prod(sides) * dtype.itemsize <= MOST_SHARED_WEIGHT_BYTES
        return shape.batch == 1 and rows >= FEWEST_GPU_ROWS and is_small
    is_tall = shape.batch == 1 and rows >= max(LONG_AXIS, 2 * machine.workers * tile_rows(machine), 4 * shape.columns)
    return is_tall and width * shape.columns * max(4, dtype.itemsize) <= MOST_WEIGHT_BYTES


def is_batch_for_tiles(shape: Shape, machine: Machine) -> bool:
    """Many small matrices, which a CPU's microkernel takes one by one."""
    batch, rows, depth, columns = shape
    is_long = batch >= max(LONG_AXIS, 2 * machine.workers * tile_rows(machine))
    is_small = max(rows * depth, depth * columns, rows * columns) <= SMALL_MATRIX
    return not machine.is_gpu and is_long and is_small and max(rows, columns) >= COLUMN_STEP


def is_tiny(shape: Shape) -> bool:
    """Whether each element is used so few times that registers gain little."""
    is_vector = min(shape.rows, shape.depth, shape.columns) == 1 or shape.depth <= MOST_UNROLLED
    return max(shape) >= LONG_AXIS and (is_vector or (shape.batch > 1 and shape.multiply_adds <= TINY * shape.batch))


def has_few_vectors(shape: Shape, machine: Machine) -> bool:
    """One large matrix and a few vectors, as in decoding, so that a CPU only waits for the matrix."""
    count, width = sorted((shape.rows, shape.columns))
    is_large = min(width, shape.depth) >= LONG_SIDE and width * shape.depth >= LARGE_AREA
    most = FEW_VECTORS if count == shape.rows else 1  # many rows and a few columns are better off in tiles
    return not machine.is_gpu and is_large and shape.batch == 1 and count <= most


def estimates(
    shape: Shape, dtype: torch.dtype, machine: Machine, fusable: int, feeds_a_kernel: bool, is_turned: bool
) -> dict[Outcome, float]:
    """For the places that a product can go to. `fusable` elements of its tensors come from kernels or go to them.

    If it `is_turned`, the rows of its left operand are not contiguous.
    """
    call = product_work(shape.rows, shape.depth, shape.columns, dtype, machine, shape.batch)
    call = call._replace(operations=call.operations + (not machine.is_gpu) * shape.batch * PER_MATRIX)
    passed = Work(bool(fusable), fusable * dtype.itemsize)
    found: dict[Outcome, float] = {Verdict.LIBRARY: call.seconds(machine) + passed.seconds(machine)}
    traffic = call.traffic - passed.traffic
    if not machine.has_fma:
        return found
    if has_few_vectors(shape, machine):
        found[Verdict.LIBRARY] += Work(traffic=(LIBRARY_PASSES - 1) * call.traffic).seconds(machine)
    if is_tiny(shape) or has_few_vectors(shape, machine):
        found[Verdict.ARITHMETIC] = Work(1, traffic, shape.multiply_adds * PLAIN_MULTIPLY_ADD).seconds(machine)
    elif fits_tiles(shape, dtype, machine) or is_batch_for_tiles(shape, machine):
        found[Verdict.IN_TILES] = Work(1, traffic, _operations_in_tiles(shape, dtype, machine)).seconds(machine)
    elif suits_slabs(shape, dtype, machine):
        saved = Work(traffic=2 * feeds_a_kernel * shape.rows * shape.columns * dtype.itemsize).seconds(machine)
        found[Verdict.IN_SLABS] = found[Verdict.LIBRARY] * _cost_in_slabs(shape, dtype, machine, is_turned) - saved
    return found


def suits_slabs(shape: Shape, dtype: torch.dtype, machine: Machine) -> bool:
    is_large = shape.batch == 1 and shape.multiply_adds >= FEWEST_IN_SLABS
    return is_large and not machine.is_gpu and dtype not in machine.native_halves


def _cost_in_slabs(shape: Shape, dtype: torch.dtype, machine: Machine, is_turned: bool) -> float:
    """As a share of the library's time."""
    if dtype.itemsize < 4:
        return WIDENED_HALVES
    idling = max(1, machine.workers * SMALLEST_SHARE / (shape.rows * shape.columns))
    return machine.slab_cost * (1 + STEPS_PER_SUM / shape.depth) * (TURNED_LEFT if is_turned else 1) * idling


def _operations_in_tiles(shape: Shape, dtype: torch.dtype, machine: Machine) -> float:
    if machine.is_gpu:
        width, rows = sorted((shape.rows, shape.depth))
        padded = Shape(1, rows, dot_lanes(width), dot_lanes(shape.columns))
    else:
        padded = shape._replace(columns=whole_vectors(shape.columns))
    return padded.multiply_adds * multiply_add_cost(dtype, machine)


def best_place(found: dict[Outcome, float]) -> Outcome:
    return min(found, key=lambda place: found[place] * (MARGIN if place in (Verdict.LIBRARY, Verdict.IN_SLABS) else 1))


def is_worth_repeating(shape: Shape, dtype: torch.dtype, machine: Machine) -> bool:
    """Whether backward had better compute a product again than read it."""
    if not is_tiny(shape) and (shape.is_across or not fits_tiles(shape, dtype, machine)):
        return False
    cost = PLAIN_MULTIPLY_ADD if is_tiny(shape) else multiply_add_cost(dtype, machine)
    storing = Work(traffic=2 * shape.batch * shape.rows * shape.columns * dtype.itemsize)
    return Work(operations=shape.multiply_adds * cost).seconds(machine) <= MEMORY_PREMIUM * storing.seconds(machine)
