"""Choose how much of each axis a program holds at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gk_backend.base.machine import SECTOR, Machine
from gk_backend.kernel.scalar_ops import Reduction
from gk_backend.kernel.values import Kernel, Nest, Store, Value, limits_of, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis
from gk_backend.symbolic.sizes import Hints, Size
from gk_backend.targets.triton.buckets import LARGEST_BOUNDED, Bucket, power_of_two_above
from gk_backend.targets.triton.schedule import Dimension, Role
from gk_backend.targets.triton.statements import spanned

#: Of a multiprocessor's 65,536 registers, those that the values of a persistent tile may fill.
REGISTER_BUDGET = 40_960
#: Elements in a tile. Segments differ in length and a program waits for its longest, so their tiles are small.
SMALLEST_TILE, SEGMENT_TILE, PLAIN_TILE, LOOPED_TILE = 256, 512, 1024, 2048
#: A contiguous axis gets at least this many lanes: a cache line of float32.
COALESCED = 32


@dataclass(frozen=True)
class Tiling:
    """The dimensions of a nest, with what it takes to weigh other block sizes."""

    dimensions: tuple[Dimension, ...]
    shapes: tuple[frozenset[int], ...]  # the sets of dimensions that a value spans
    walks_segments: bool = False

    @staticmethod
    def of(nest: Nest, dimensions: Mapping[Axis, Dimension]) -> Tiling:
        order = list(dimensions)
        shapes = tuple(frozenset(map(order.index, shape)) for shape in _shapes(nest))
        return Tiling(tuple(dimensions.values()), shapes, walks_segments=bool(loaded_in(limits_of(order))))

    def elements(self, spanning: int | None = None) -> int:
        """The size of the largest tile, or of the largest that spans a given dimension."""
        shapes = [shape for shape in self.shapes if spanning is None or spanning in shape]
        return max((math.prod(self.dimensions[dim].block for dim in shape) for shape in shapes), default=1)

    def programs(self, known: Hints) -> int:
        return math.prod(dimension.steps(known) for dimension in self.dimensions if dimension.role is Role.GRID)

    @property
    def warps(self) -> int:
        """Eight elements a thread, or four in a small tile. A lone warp finishes a segment with no barrier."""
        if self.walks_segments and self.elements() <= SEGMENT_TILE:
            return 1
        return min(16, max(1, min(4, self.elements() // 128), self.elements() // 256))

    def having(self, dim: int, block: int, role: Role | None = None) -> Tiling:
        old = self.dimensions[dim]
        new = Dimension(old.axis, role or old.role, old.length, block)  # in this search, `replace` is too slow
        return Tiling((*self.dimensions[:dim], new, *self.dimensions[dim + 1 :]), self.shapes, self.walks_segments)

    def doubled(self, dim: int) -> Tiling:
        return self.having(dim, 2 * self.dimensions[dim].block)


def tiled(nest: Nest, order: Sequence[Axis], kernel: Kernel, bucket: Bucket, machine: Machine) -> Tiling:
    """The tiling for a GPU, with a dimension for each axis of `order`, outermost first."""
    hints = dict(zip(kernel.sizes, kernel.hints, strict=True))
    roles = {axis: Role.GRID if axis in nest.owner else Role.LOOP for axis in order}
    tiling = Tiling.of(nest, {axis: Dimension(axis.number, role, _length(axis), 1) for axis, role in roles.items()})
    inside_out = list(enumerate(order))[::-1]
    useful = [power_of_two_above(kernel.hint(dimension.length)) for dimension in tiling.dimensions]

    lane_axes = _lane_axes(nest, order, kernel)
    for axis in lane_axes:
        tiling = tiling.having(order.index(axis), min(COALESCED, useful[order.index(axis)]))
    for axis in (axis for axis in lane_axes if axis in nest.owner and nest.inner):
        tiling = _narrowed(tiling, order.index(axis), _sector_lanes(nest, axis, kernel), hints, machine)

    room = min(LARGEST_BOUNDED, REGISTER_BUDGET // _live_words(nest))
    for dim, axis in inside_out:
        ceiling = None if axis.ragged or axis in nest.owner else bucket.ceiling(axis.extent)
        if ceiling is not None:
            whole = tiling.having(dim, power_of_two_above(ceiling), Role.WHOLE)
            tiling = whole if whole.elements(dim) <= room else tiling

    def grow(tiling: Tiling, dim: int, tile: int, fewest_programs: int) -> Tiling:
        while tiling.dimensions[dim].role is not Role.WHOLE and tiling.dimensions[dim].block < useful[dim]:
            larger = tiling.doubled(dim)
            if larger.elements(dim) > tile or larger.programs(hints) < min(fewest_programs, tiling.programs(hints)):
                break
            tiling = larger
        return tiling

    looped = any(dimension.role is Role.LOOP for dimension in tiling.dimensions)
    tile = SEGMENT_TILE if tiling.walks_segments else LOOPED_TILE if looped else PLAIN_TILE
    for dim, _ in inside_out:
        tiling = grow(tiling, dim, tile, 2 * machine.workers)
    for dim, axis in inside_out:  # filling the device does not justify idle lanes
        tiling = grow(tiling, dim, SMALLEST_TILE, 0)
        block = tiling.dimensions[dim].block
        if axis in nest.owner and isinstance(axis.extent, int) and 0 < axis.extent <= block:
            tiling = tiling.having(dim, block, Role.WHOLE)
    return tiling


def _narrowed(tiling: Tiling, dim: int, fewest_lanes: int, known: Hints, machine: Machine) -> Tiling:
    """With narrower blocks of a grid axis, until every multiprocessor has a program or each has little to do."""
    depth = math.prod(sizes.evaluate(each.length, known) for each in tiling.dimensions if each.role is not Role.GRID)
    while tiling.programs(known) < machine.workers:
        block = tiling.dimensions[dim].block // 2
        if block < fewest_lanes or block * depth < PLAIN_TILE:
            break
        tiling = tiling.having(dim, block)
    return tiling


def _sector_lanes(nest: Nest, axis: Axis, kernel: Kernel) -> int:
    """The lanes along an axis with which the loads of a reduction fill their sectors."""
    loads = [load for load in nest.loads() if axis in load.address.axes and not load.address.axes <= set(nest.owner)]
    return max((SECTOR // kernel.buffers[load.slot].dtype.itemsize for load in loads), default=COALESCED)


def evened(tilings: Sequence[Tiling], kernel: Kernel) -> list[Tiling]:
    """The nests of a launch share a number of warps, so small tiles grow until each thread has four elements."""
    hints = dict(zip(kernel.sizes, kernel.hints, strict=True))
    wanted = 128 * max((tiling.warps for tiling in tilings), default=1)

    def grown(tiling: Tiling) -> Tiling:
        for dim in reversed(range(len(tiling.dimensions))):
            while tiling.elements() < wanted and tiling.dimensions[dim].steps(hints) > 1:
                tiling = tiling.doubled(dim)
        return tiling

    return list(map(grown, tilings)) if len(tilings) > 1 else list(tilings)


def run_axis(store: Store, order: Sequence[Axis]) -> Axis | None:
    """The axis along which a store combines updates to one address before its atomics."""
    varying = {axis for value in loaded_in([store.access.address]) for axis in value.axes} if store.runs else ()
    return next((axis for axis in reversed(order) if axis in varying), None)


def _length(axis: Axis) -> Size:
    parents = sizes.product(parent.extent for parent in axis.axes if not parent.ragged and parent is not axis)
    return axis.typical or (axis.extent if parents == 0 else sizes.floor_div(axis.extent, parents))


def _shapes(nest: Nest) -> list[frozenset[Axis]]:
    sinks: list[Store | Value] = [*nest.stores, *(value for value in nest.values if isinstance(value.op, Reduction))]
    return list(dict.fromkeys(spanned(sink, nest) for sink in sinks))


def _lane_axes(nest: Nest, order: Sequence[Axis], kernel: Kernel) -> list[Axis]:
    """The axes that need several lanes whatever else does: those along which the largest accesses are contiguous."""

    lengths = {axis: max(1, kernel.hint(_length(axis))) for axis in order}

    def points(axes: Iterable[Axis]) -> int:
        return math.prod(lengths[axis] for axis in axes)

    addresses = [access.address for access in (*nest.loads(), *(store.access for store in nest.stores))]
    most = max(points(address.axes) for address in addresses)
    large = [address for address in addresses if 2 * points(address.axes) > most]
    wanted: set[Axis | None] = {axis for axis in order for address in large if address.stride(axis) in (1, -1)}
    wanted |= {run_axis(store, order) for store in nest.stores}
    return [axis for axis in order if axis in wanted][-2:]


def _live_words(nest: Nest) -> int:
    """The most registers that one point of the inner axes needs at once."""
    inner = {axis for axis in nest.inner if not axis.ragged}
    live = {operand for store in nest.stores for operand in store.operands}
    most = 1
    for value in reversed(nest.values):
        most = max(most, sum(max(1, other.dtype.itemsize // 4) for other in live if other.axes & inner))
        live = (live - {value}) | set(value.operands)
    return most
