"""Choose how a scatter runs. Hints steer the choice, but every strategy is right at any size.

| Strategy | How |
|---|---|
| `store` | no two updates meet, so all are written in parallel |
| `elect` | the last update of each row is found first, and only that one is written |
| `serial` | each thread walks all the edges, for its share of the columns |
| `partials` | shares of the edges go to private copies, which are then combined |
| `segmented` | a plan groups the edges by row, and each row is a reduction |
| `atomic`, `runs` | relaxed atomics; `runs` first combines neighbours that go to the same row |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gk_backend.base.machine import SECTOR, Machine
from gk_backend.ir import dtypes
from gk_backend.ir.folding import fill_value, unbroadcast
from gk_backend.passes.scatter_form import Scatter
from gk_backend.passes.segments import Grouping
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

#: Below this many updates a CPU spends more on a plan or on threads than they save.
FEW_UPDATES = 1 << 14
#: From this width on, planning an edge costs less than updating its row in memory.
WIDE_ROW = 8
#: A GPU spreads the atomics of a result this small over private copies.
FEW_GPU_CELLS = 1 << 10
GPU_COPIES = 32
#: From this many updates a row, a GPU expects equal indices to follow each other.
CROWDED_ROW = 128
#: Sectors that an edge reads out of order once a plan has moved it: its source and its weight, say, and the plan.
SCATTERED_READS = 3
#: Launches that group an index on each call. A sort is several, and so is the check of its range.
GROUPING_LAUNCHES = {"keep": 0, "search": 2, "sort": 16}
#: Launches that splitting its long segments adds to a scatter.
SPLITTING_LAUNCHES = 2
#: A sort on every call must be expected to save this many times what it costs.
SORTING_MARGIN = 2
#: The autotuner's name for segments that are each left to one program, however long.
UNSPLIT = "unsplit segmented"


class Choice(NamedTuple):
    strategy: str
    reason: str
    copies: int = 1


def choose(scatter: Scatter, hint: Callable[[Size], int], machine: Machine, deterministic: bool) -> Choice:
    combiner = scatter.attrs["combiner"]
    if combiner == "replace":
        if scatter.attrs["unique"] or not scatter.meeting_axes:
            return Choice("store", "no two updates go to the same element")
        if not machine.is_gpu:
            return Choice("serial", "indices may repeat, and the last update must win")
        source = unbroadcast(scatter.values)
        if not source.rank or all(source.shape[axis] == 1 for axis in scatter.meeting_axes):
            return Choice("store", "updates that meet write the same value")
        return Choice("elect", "indices may repeat, and the last update must win")
    if machine.is_gpu:
        return _on_gpu(scatter, hint, deterministic)
    return _on_cpu(scatter, hint, machine.workers, machine.cache_bytes)


def on_trial(strategy: str | None, scatter: Scatter, hint: Callable[[Size], int], machine: Machine) -> Choice | None:
    """The strategy that the autotuner wants to time, if the scatter can take it."""
    combiner, meeting = scatter.attrs["combiner"], len(scatter.meeting_axes)
    if strategy is None or combiner == "replace" or not meeting or (machine.is_gpu and combiner == "prod"):
        return None
    copies = GPU_COPIES if machine.is_gpu else machine.workers
    fits = {
        "segmented": True,
        UNSPLIT: machine.is_gpu,
        "partials": copies * hint(scatter.rows) <= hint(scatter.edges),
        "serial": not machine.is_gpu,
        "atomic": machine.is_gpu,
        "runs": machine.is_gpu and meeting == 1,
    }
    choice = Choice(strategy.removeprefix("unsplit "), "it is being timed", copies if strategy == "partials" else 1)
    return choice if fits[strategy] else None


def worth_a_plan(
    scatters: Sequence[Scatter], grouping: Grouping, splits: bool, hint: Callable[[Size], int], machine: Machine
) -> Choice | None:
    """For GPU scatters with one index, which would use atomics: the choice, if segments are estimated faster."""
    if grouping == "sort" and len(scatters) < 2:
        return None
    edges = hint(scatters[0].edges)
    reordering = 0 if grouping == "search" else edges * SCATTERED_READS * SECTOR / machine.bytes_per_second

    def saving(scatter: Scatter) -> float:
        row_bytes = hint(scatter.width) * scatter.base.dtype.itemsize
        atomics = edges * -(-row_bytes // SECTOR) / machine.atomic_sectors_per_second
        # Atomics need their buffer filled, but leave the other rows of a table alone, which segments write again.
        is_filled = fill_value(scatter.base) is not None
        untouched = 0 if is_filled else 2 * row_bytes * max(0, hint(scatter.rows) - edges) / machine.bytes_per_second
        return atomics - reordering - untouched + (is_filled - splits * SPLITTING_LAUNCHES) * machine.launch_seconds

    cost = GROUPING_LAUNCHES[grouping] * machine.launch_seconds
    if grouping == "sort":
        cost = SORTING_MARGIN * (cost + edges / machine.sorted_per_second)
    reasons = {
        "keep": "its index is constant, so the plan is made once",
        "search": "its index is sorted by construction, so no sort is needed",
        "sort": f"{len(scatters)} scatters share one sort of the index",
    }
    return Choice("segmented", reasons[grouping]) if sum(map(saving, scatters)) > cost else None


def needs_segments(scatter: Scatter, deterministic: bool) -> str | None:
    """Why a GPU cannot use atomics, if it cannot."""
    if scatter.attrs["combiner"] == "prod":
        return "there is no atomic product"
    is_ordered = deterministic and scatter.base.dtype in dtypes.FLOATS
    return "the order of atomics varies, and deterministic mode is on" if is_ordered else None


def _on_gpu(scatter: Scatter, hint: Callable[[Size], int], deterministic: bool) -> Choice:
    if reason := needs_segments(scatter, deterministic):
        return Choice("segmented", reason)
    per_row = hint(scatter.edges) // max(1, hint(scatter.rows))
    if per_row >= CROWDED_ROW * GPU_COPIES and hint(scatter.base.numel) <= FEW_GPU_CELLS:
        return Choice("partials", "atomics on so few bins would queue up", GPU_COPIES)
    if per_row >= CROWDED_ROW and len(scatter.meeting_axes) == 1:
        return Choice("runs", f"each row gets about {per_row} updates")
    return Choice("atomic", "atomics need no plan of the index")


def _on_cpu(scatter: Scatter, hint: Callable[[Size], int], threads: int, cache_bytes: int) -> Choice:
    edges, rows, width = hint(scatter.edges), hint(scatter.rows), hint(scatter.width)
    changes = bool(sizes.symbols(scatter.edges))
    if not scatter.meeting_axes or (edges * width < FEW_UPDATES and not changes):
        return Choice("serial", "there are too few updates to pay for a plan")
    if fill_value(scatter.base) is None and 4 * edges < rows:
        return Choice("serial", "most rows get no update")
    if scatter.has_index_per_element:
        return Choice("serial", "each element has its own index, and threads can share out the other axes")
    last = max((axis for axis, extent in enumerate(scatter.base.shape) if extent != 1), default=0)
    if last not in scatter.carried and width >= WIDE_ROW:
        return Choice("serial", "the last axis is indexed, and threads can share out the others")
    in_cache = 2 * rows * width * scatter.base.dtype.itemsize <= cache_bytes
    copies = min(threads, edges // max(1, 2 * rows))
    if width >= WIDE_ROW and not (in_cache and edges >= 16 * threads * rows):
        return Choice("segmented", "rows are wide, so each is best finished in registers")
    if copies > 1:
        return Choice("partials", "the result is small beside the updates", copies)
    return Choice("serial", "a plan would cost more than the updates")
