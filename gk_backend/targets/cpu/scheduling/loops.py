"""Choose the form of one loop: its lanes, copies and unrolling, and the runs of its sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.scalar_ops import After, Load, Narrow, Negative, Reduction, Running
from gk_backend.kernel.sweeps import Task
from gk_backend.kernel.values import SUM_TERMS, Kernel, Store, Value
from gk_backend.symbolic.index import Axis, points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.schedule import counts_in_int32, span
from gk_backend.targets.cpu.scheduling.tiling import COSTLY, Tiling

#: The most copies that unrolling makes of a statement: in one loop, and in all the loops around it.
MOST_UNROLLED, MOST_UNROLLED_IN_ALL = 8, 64
#: A loop without lanes is unrolled up to this many steps, and one with lanes up to this many values in its body.
FEW_STEPS, FEW_VALUES = 5, 8
#: Copies of a loop body take time to build, so only bodies of these costs get them, on at least this many elements.
COPIED_COSTS, LONG_RUNNING = range(COSTLY, 97), 1 << 18
NARROWING_COST = 5


@dataclass(frozen=True)
class Sweep:
    """What a loop has to do."""

    axis: Axis
    tasks: Sequence[Task]
    computed: Sequence[Value]  # in its body, down to the results of other sweeps
    is_innermost: bool

    @property
    def stores(self) -> list[Store]:
        return [task.sink for task in self.tasks if isinstance(task.sink, Store)]

    @property
    def results(self) -> list[Value]:
        return [task.sink for task in self.tasks if isinstance(task.sink, Value)]

    @property
    def sums(self) -> list[Value]:
        """The sums of floats along its axis."""
        reductions = (
            value for value in self.results if isinstance(value.op, Reduction) and self.axis not in value.axes
        )
        return [value for value in reductions if value.combiner is Combiner.SUM and value.dtype.is_floating_point]


def choose_lanes(sweep: Sweep, tiling: Tiling, vector_bytes: int) -> tuple[int, int]:
    """The lanes that pay, and the most that the loop can have."""
    axis, stores, results = sweep.axis, sweep.stores, sweep.results
    if not sweep.is_innermost or (axis.ragged and any(isinstance(value.op, Running) for value in sweep.computed)):
        return 1, 1
    users = [*(value for value in sweep.computed if not isinstance(value.op, Reduction)), *results]
    addresses = [value.access.address for value in users if isinstance(value.op, Load)] + [
        s.access.address for s in stores
    ]
    indirect = any(address.stride(axis) is None for address in addresses)
    meets = any(not store.access.address.stride(axis) for store in stores)

    on_lanes = [*results, *(store.value for store in stores)]
    computed = (v for v in users if axis in v.axes and not counts_in_int32(v, axis))
    on_lanes += [a for v in computed for a in v.args if axis in a.axes or not isinstance(v.op, After)]
    wide = indirect or meets or any(value.dtype.itemsize == 8 for value in on_lanes)
    wide |= any(isinstance(value.op, Negative) and axis in value.axes for value in users)
    most = fitted(vector_bytes // (8 if wide else 4), span(axis, tiling.blocks))

    # Lanes also keep a long sum accurate.
    reduces = any(axis not in value.axes for value in results) and axis not in tiling.members
    is_strided = any(address.stride(axis) not in (0, 1, None) for address in addresses)
    short = isinstance(axis.extent, int) and axis.extent < (8 if is_strided else 4)
    awkward = short or meets or (indirect and not reduces)
    return 1 if awkward and all(value.cost < COSTLY for value in users) else most, most


def choose_copies(sweep: Sweep, lanes: int, tiling: Tiling, kernel: Kernel, vector_bytes: int) -> int:
    """How many vectors to work on side by side. One long chain of operations leaves most of a core waiting."""
    if lanes == 1 or any(store.access.address.stride(sweep.axis) != 1 for store in sweep.stores):
        return 1
    cost = sum(
        NARROWING_COST if isinstance(value.op, Narrow) else value.cost
        for value in sweep.computed
        if not isinstance(value.op, Load)
    )
    if cost not in COPIED_COSTS:
        return 1
    elements = kernel.hint(points(frozenset([sweep.axis]).union(*(value.axes for value in sweep.computed))))
    copies = 4 if vector_bytes == 64 else 2  # AVX-512 has twice the registers
    has_room = kernel.hint(span(sweep.axis, tiling.blocks)) >= 2 * copies * lanes
    return copies if has_room and (kernel.staged or elements >= LONG_RUNNING) else 1


def choose_run(sweep: Sweep, lanes: int, copies: int, tiling: Tiling, kernel: Kernel) -> int:
    """The steps of a loop after which its sums are set aside; 0 if it never gets that far."""
    sums = sweep.sums
    if not sums or (sweep.axis in tiling.members and lanes == 1):  # eager adds up a segment one by one too
        return 0
    within = frozenset(a for t in sweep.tasks if t.sink in sums for a in t.loops[:-1] if a not in t.sink.axes)
    length, longest = max(1, SUM_TERMS * lanes // max(1, kernel.hint(points(within)))), sweep.axis.longest
    longest = tiling.blocks.get(sweep.axis, longest)
    return 0 if isinstance(longest, int) and longest <= length else math.ceil(length / (lanes * copies))


def choose_unroll(sweep: Sweep, step: int, run: int, unrolled_inside: int, tiling: Tiling) -> int:
    """For a loop that covers `step` points at a time. The loops inside it gain more, and the counts multiply."""
    axis = sweep.axis
    if axis.ragged or axis in tiling.blocks or not isinstance(axis.extent, int):
        return 1
    if step == 1:
        return wholly_unrolled(axis.extent, min(FEW_STEPS, MOST_UNROLLED_IN_ALL // unrolled_inside))
    return wholly_unrolled(axis.extent // step, MOST_UNROLLED) if not run and len(sweep.computed) <= FEW_VALUES else 1


def wholly_unrolled(steps: Size | None, most: int) -> int:
    """A loop is unrolled whole, or not at all."""
    return steps if isinstance(steps, int) and 1 < steps <= most else 1


def fitted(lanes: int, extent: Size) -> int:
    """The narrowest vector that holds a short row."""
    return min(lanes, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else lanes
