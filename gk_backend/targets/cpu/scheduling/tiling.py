"""Cut a nest into tasks, and order the loops within one.

A task is one point of the outer axes and one block of the blocked axes; within it, the other axes are loops in
memory order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gk_backend.ir import primitives
from gk_backend.kernel.axes import memory_order, step_along
from gk_backend.kernel.scalar_ops import After, Load, Reduction
from gk_backend.kernel.tiles import COUNT
from gk_backend.kernel.values import Kernel, Nest, Store, Value, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, points
from gk_backend.targets.cpu.schedule import Blocks

#: Owner elements in one task; their accumulators should stay in the first-level cache.
TASK_ELEMENTS = 4096
#: Tasks that are enough to keep the threads evenly busy.
ENOUGH_TASKS = 16
#: Two cache lines of floats: the narrowest block of a contiguous axis.
NARROWEST_BLOCK = 32
#: Memory is read well in runs of this many elements, so they need no block of neighbours.
LONG_RUN = 128
#: A row this short is too little work for a task.
SHORT_ROW = 8
#: The side of a tile, where both axes are long enough; all the tiles of a nest should fit the second-level cache.
TILE_SIDE = LONG_RUN
#: Shorter sides waste too much of their last vector.
SHORTEST_TILE = 16
#: From this cost on, a value is worth a trip through a table.
COSTLY = 16
#: ... and from this one, if many rows then share it.
DIVISION = primitives.DIV.cost


@dataclass(frozen=True)
class Tiling:
    outer: tuple[Axis, ...]
    blocks: Blocks
    loops: tuple[Axis, ...]  # the axes that a task loops over, outermost first
    #: Values that get a loop of their own, and a table.
    staged: frozenset[Value]
    #: Loads that run across the innermost loop, each with the axis along which it is contiguous.
    transposed: Mapping[Value, Axis]

    @cached_property
    def members(self) -> tuple[Axis, ...]:
        """The axes over the members of a segment, whose lengths vary with the data."""
        return tuple(axis for axis in self.loops if loaded_in(axis.limits))


def choose_tiling(nest: Nest, kernel: Kernel) -> Tiling:
    order = memory_order(nest, kernel)
    if kernel.tiles:
        return _as_a_stage(nest, kernel, kernel.tiles.tile, order)
    if kernel.slabs:  # one task, whose block is the slab
        blocks = {axis: kernel.hint(axis.extent) for axis in nest.owner}
        return Tiling((), blocks, nest.owner, _staged(nest, kernel, list(nest.owner)), {})
    transposed = _transposed_loads(nest, kernel, order)
    if transposed:
        blocks = _tile(list(transposed.values()), order[-1], kernel)
        looped = list(blocks)
    elif _has_short_rows(nest, kernel, order):
        rows, _ = looped = order[-2:]
        blocks = _blocked(rows, kernel.hint(rows.extent), TASK_ELEMENTS // SHORT_ROW, 0, False)
        order = _for_full_vectors(nest, kernel, order)
    else:
        looped, blocks = _loops_of_a_task(nest, kernel, order)
    outer = tuple(axis for axis in order if axis in nest.owner and axis not in looped)
    loops = sorted((axis for axis in order if axis not in outer), key=lambda axis: not axis.ragged)
    return Tiling(outer, blocks, tuple(loops), _staged(nest, kernel, loops), transposed)


def _as_a_stage(nest: Nest, kernel: Kernel, tile: int, order: list[Axis]) -> Tiling:
    """One task, whose block is the tile's rows. What is costly for each row then gets a table, and lanes."""
    lengths = (
        (axis, sizes.substitute(axis.extent, {COUNT: tile})) for axis in order if COUNT in sizes.symbols(axis.extent)
    )
    blocks = {axis: length for axis, length in lengths if isinstance(length, int)}
    order = _for_full_vectors(nest, kernel, order) if _has_short_rows(nest, kernel, order) else order
    return Tiling((), blocks, tuple(order), _staged(nest, kernel, order), {})


def _has_short_rows(nest: Nest, kernel: Kernel, order: list[Axis]) -> bool:
    return not nest.inner and len(order) > 1 and kernel.hint(order[-1].extent) <= SHORT_ROW


def _for_full_vectors(nest: Nest, kernel: Kernel, order: list[Axis]) -> list[Axis]:
    """Across short rows, if their work is worth strided moves."""
    rows, columns = order[-2:]
    cost = sum(value.cost for value in nest.values if value.axes >= {rows, columns})
    pays = cost >= COSTLY and kernel.hint(columns.extent) <= SHORT_ROW // 2 < kernel.hint(rows.extent)
    return [*order[:-2], columns, rows] if pays else order


def _tile(across: list[Axis], along: Axis, kernel: Kernel) -> dict[Axis, int]:
    """If one side is short, the other grows until the task is full."""
    side = max(NARROWEST_BLOCK, TILE_SIDE >> (len(across) - 1).bit_length() // 2)
    width, length = (1 << (max(2, kernel.hint(axis.extent)) - 1).bit_length() for axis in (across[0], along))
    return {
        across[0]: min(width, max(side, TASK_ELEMENTS // length)),
        along: min(length, max(side, TASK_ELEMENTS // width)),
    }


def _loops_of_a_task(nest: Nest, kernel: Kernel, order: list[Axis]) -> tuple[list[Axis], dict[Axis, int]]:
    """The owner axes that a task loops over, from the innermost until it is full, and the block of the last."""
    bounding = {axis for ragged in nest.inner for axis in ragged.axes if axis is not ragged}
    first_loop = next((i for i, axis in enumerate(order) if axis not in nest.owner), len(order) - 1)
    inside = [axis for axis in order[first_loop:] if axis in nest.owner and axis not in bounding]
    inside = [axis for axis in inside if _run_within(axis, order, nest, kernel) < LONG_RUN]
    looped, room = [], TASK_ELEMENTS
    for axis in reversed(inside):
        looped.append(axis)
        extent = max(1, kernel.hint(axis.extent))
        if extent > room or axis is inside[0]:
            others = kernel.hint(sizes.product(a.extent for a in nest.owner if a not in looped))
            return looped, _blocked(axis, extent, room, others, bool(nest.inner))
        room //= extent
    return looped, {}


def _run_within(axis: Axis, order: list[Axis], nest: Nest, kernel: Kernel) -> int:
    """The points of the inner axes that lie within one step of an owner axis, such as a channel's pixels."""
    within = order[order.index(axis) + 1 :]
    return kernel.hint(sizes.product(a.extent for a in within if a not in nest.owner and not a.ragged))


def _blocked(axis: Axis, extent: int, room: int, other_tasks: int, reduces: bool) -> dict[Axis, int]:
    block = 1 << room.bit_length() - 1
    if reduces and other_tasks < ENOUGH_TASKS:
        narrowest = max(1, NARROWEST_BLOCK * room // TASK_ELEMENTS)
        block = min(block, max(1 << (extent * other_tasks // ENOUGH_TASKS).bit_length(), narrowest))
    return {} if isinstance(axis.extent, int) and axis.extent <= block else {axis: block}


def is_copy(nest: Nest, along: Axis) -> bool:
    """Whether a nest only moves elements, to a place that is contiguous along an axis."""
    if len(nest.values) != 1 or len(nest.stores) != 1 or nest.stores[0].combiner or nest.stores[0].guard:
        return False
    address = nest.stores[0].access.address
    return address.stride(along) == 1 and all(address.stride(axis) is not None for axis in nest.owner)


def _transposed_loads(nest: Nest, kernel: Kernel, order: list[Axis]) -> dict[Value, Axis]:
    """In an elementwise nest, the loads to pass through a tile; all are contiguous along the same other axis."""
    if nest.inner or len(order) < 2:
        return {}
    along, copies = order[-1], is_copy(nest, order[-1])

    def pays(across: Axis) -> bool:
        length, width = kernel.hint(along.extent), kernel.hint(across.extent)
        if copies:
            return min(length, width) >= 2 and max(length, width) >= SHORTEST_TILE
        return min(length, width) >= SHORTEST_TILE or (length >= LONG_RUN and width >= 3)

    found: dict[Value, Axis] = {}
    for value in nest.values:
        if isinstance(value.op, Load) and not value.operands and value.access.address.stride(along):
            address = value.access.address
            across = next((a for a in order[:-1] if address.stride(a) == 1 and pays(a)), None)
            is_apart = across and step_along(address, along, kernel) >= min(SHORTEST_TILE, kernel.hint(across.extent))
            if across and is_apart and set(found.values()) <= {across}:
                found[value] = across
    return found


def _staged(nest: Nest, kernel: Kernel, loops: list[Axis]) -> frozenset[Value]:
    """Values that a loop would compute over and over, or without lanes."""
    regular = frozenset(axis for axis in loops if not loaded_in(axis.limits))
    costs: dict[Value, int] = {}
    staged = set()
    for value in nest.values:
        along = value.axes & regular
        same = [operand for operand in value.operands if operand.axes & regular == along]
        costs[value] = (
            0 if isinstance(value.op, Reduction) else value.cost + max(map(costs.__getitem__, same), default=0)
        )
        for operand in value.args:
            own = operand.axes & regular
            if own and own < along and operand.dtype.is_floating_point and not any(axis.ragged for axis in own):
                around = [axis.extent for axis in loops[: max(map(loops.index, own))] if axis in along - own]
                worth = costs[operand] >= (DIVISION if kernel.hint(sizes.product(around)) >= COSTLY else COSTLY)
                if worth and kernel.hint(sizes.product(axis.extent for axis in own)) <= TASK_ELEMENTS:
                    staged.add(operand)
    for store in nest.stores:  # a spread writes one row many times
        repeats = {axis for axis in store.axes if loaded_in(axis.limits)} - store.value.axes
        own = store.value.axes & regular
        if repeats and own and costs[store.value] >= COSTLY:
            staged.add(store.value)
        update = store.value.args[0] if isinstance(store.value.op, After) else store.value
        if _scatters_a_row(store, update.axes & regular, loops, kernel) and costs[update] >= COSTLY:
            staged.add(update)
    return frozenset(staged)


def _scatters_a_row(store: Store, row: frozenset[Axis], loops: list[Axis], kernel: Kernel) -> bool:
    """Its lanes take turns, and beside an index of 64 bits it has only half as many."""
    is_plain = not any(axis.ragged for axis in loops) and LONG_RUN <= kernel.hint(points(row)) <= TASK_ELEMENTS
    return is_plain and loops[-1] in row and store.access.address.stride(loops[-1]) is None
