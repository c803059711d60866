"""Choose how a scatter runs. Hints steer the choice, but every strategy is right at any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gk_backend.base.causes import Motive
from gk_backend.base.cost import Work
from gk_backend.base.decisions import Estimates
from gk_backend.base.machine import SECTOR, Machine
from gk_backend.base.strategy import Strategy
from gk_backend.ir import dtypes, ops
from gk_backend.ir.folding import fill_value, unbroadcast
from gk_backend.ir.primitives import Combiner
from gk_backend.passes.scatter_form import ScatterForm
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
#: A row this wide is updated by so many atomics that sorting its edge costs far less.
MATRIX_ROW = 256
#: Sectors that an edge reads out of order once a plan has moved it: its source and its weight, say, and the plan.
SCATTERED_READS = 3
#: Launches that group an index on each call. A sort is several, and so is the check of its range.
GROUPING_LAUNCHES = {Grouping.KEEP: 0, Grouping.SEARCH: 2, Grouping.SORT: 16}
#: Launches that splitting its long segments adds to a scatter.
SPLITTING_LAUNCHES = 2
#: A sort on every call must be expected to save this many times what it costs.
SORTING_MARGIN = 2


class Choice(NamedTuple):
    strategy: Strategy
    motive: Motive
    detail: str = ""
    copies: int = 1


def choose(scatter: ScatterForm, hint: Callable[[Size], int], machine: Machine, deterministic: bool) -> Choice:
    combiner = scatter.op.combiner
    if combiner is Combiner.REPLACE:
        if scatter.op.unique or not scatter.meeting_axes:
            return Choice(Strategy.STORE, Motive.NO_MEETING)
        if not machine.is_gpu:
            return Choice(Strategy.SERIAL, Motive.LAST_MUST_WIN)
        source = unbroadcast(scatter.values)
        if not source.rank or all(source.shape[axis] == 1 for axis in scatter.meeting_axes):
            return Choice(Strategy.STORE, Motive.SAME_VALUE)
        return Choice(Strategy.ELECT, Motive.LAST_MUST_WIN)
    if machine.is_gpu:
        return _on_gpu(scatter, hint, deterministic)
    return _on_cpu(scatter, hint, machine.workers, machine.cache_bytes)


def in_tiles(scatter: ScatterForm, cut: ops.Cut | None, hint: Callable[[Size], int], machine: Machine) -> Choice | None:
    """On a CPU, updates that come tile by tile go to a copy for each strip, if that costs less than storing them."""
    is_plain = scatter.op.combiner is not Combiner.REPLACE and len(scatter.meeting_axes) == 1
    if cut is None or machine.is_gpu or not is_plain or scatter.values.shape[scatter.meeting_axes[0]] != cut.rows:
        return None
    # A copy is filled, updated and read; stored updates are written and read.
    pays = 3 * cut.strips * hint(scatter.base.numel) <= 2 * hint(scatter.values.numel)
    return Choice(Strategy.PARTIALS, Motive.FED_BY_TILES, copies=cut.strips) if pays else None


def on_trial(
    strategy: Strategy | None, scatter: ScatterForm, hint: Callable[[Size], int], machine: Machine
) -> Choice | None:
    """The strategy that the autotuner wants to time, if the scatter can take it."""
    combiner, meeting = scatter.op.combiner, len(scatter.meeting_axes)
    has_no_choice = combiner is Combiner.REPLACE or (machine.is_gpu and combiner is Combiner.PROD)
    if strategy is None or has_no_choice or not meeting:
        return None
    copies = GPU_COPIES if machine.is_gpu else machine.workers
    fits = {
        Strategy.SEGMENTED: True,
        Strategy.UNSPLIT: machine.is_gpu,
        Strategy.PARTIALS: copies * hint(scatter.rows) <= hint(scatter.edges),
        Strategy.SERIAL: not machine.is_gpu,
        Strategy.ATOMIC: machine.is_gpu,
        Strategy.RUNS: machine.is_gpu and meeting == 1,
    }
    taken = Strategy.SEGMENTED if strategy is Strategy.UNSPLIT else strategy
    choice = Choice(taken, Motive.ON_TRIAL, copies=copies if strategy is Strategy.PARTIALS else 1)
    return choice if fits[strategy] else None


def plan_or_atomics(
    scatters: Sequence[ScatterForm], grouping: Grouping, splits: bool, hint: Callable[[Size], int], machine: Machine
) -> Estimates:
    """For GPU scatters with one index, which would use atomics: what those and segments each add to the common work."""
    edges = hint(scatters[0].edges)
    reordering = 0 if grouping is Grouping.SEARCH else edges * SCATTERED_READS * SECTOR
    is_sorted = grouping is Grouping.SORT
    planning = Work(GROUPING_LAUNCHES[grouping], sorted_entries=edges * is_sorted).seconds(machine)
    atomics, segments = 0.0, planning * (SORTING_MARGIN if is_sorted else 1)
    for scatter in scatters:
        row_bytes = hint(scatter.width) * scatter.base.dtype.itemsize
        # Atomics need their buffer filled, but leave the other rows of a table alone, which segments write again.
        is_filled = fill_value(scatter.base) is not None
        untouched = 0 if is_filled else 2 * row_bytes * max(0, hint(scatter.rows) - edges)
        atomics += Work(is_filled, atomic_sectors=edges * -(-row_bytes // SECTOR)).seconds(machine)
        segments += Work(splits * SPLITTING_LAUNCHES, reordering + untouched).seconds(machine)
    return {Strategy.ATOMIC: atomics, Strategy.SEGMENTED: segments}


def may_repay_a_sort(scatters: Sequence[ScatterForm], hint: Callable[[Size], int]) -> bool:
    """Several may; or one that adds whole matrices into a few rows, as the gradient of a matrix for each type does."""
    edges, rows, width = (hint(size) for size in (scatters[0].edges, scatters[0].rows, scatters[0].width))
    return len(scatters) > 1 or (edges >= CROWDED_ROW * rows and width >= MATRIX_ROW)


def for_the_gain(grouping: Grouping, scatters: int) -> Choice:
    """Segments, where `plan_or_atomics` finds them faster."""
    if grouping is Grouping.SORT and scatters == 1:
        return Choice(Strategy.SEGMENTED, Motive.CROWDED_WIDE_ROWS)
    if grouping is Grouping.SORT:
        return Choice(Strategy.SEGMENTED, Motive.SHARED_SORT, str(scatters))
    return Choice(Strategy.SEGMENTED, Motive.CONSTANT_INDEX if grouping is Grouping.KEEP else Motive.SORTED_INDEX)


def needs_segments(scatter: ScatterForm, deterministic: bool) -> Motive | None:
    """Why a GPU cannot use atomics, if it cannot."""
    if scatter.op.combiner is Combiner.PROD:
        return Motive.NO_ATOMIC_PRODUCT
    is_ordered = deterministic and scatter.base.dtype in dtypes.FLOATS
    return Motive.DETERMINISTIC if is_ordered else None


def _on_gpu(scatter: ScatterForm, hint: Callable[[Size], int], deterministic: bool) -> Choice:
    if motive := needs_segments(scatter, deterministic):
        return Choice(Strategy.SEGMENTED, motive)
    per_row = hint(scatter.edges) // max(1, hint(scatter.rows))
    if per_row >= CROWDED_ROW * GPU_COPIES and hint(scatter.base.numel) <= FEW_GPU_CELLS:
        return Choice(Strategy.PARTIALS, Motive.FEW_BINS, copies=GPU_COPIES)
    if per_row >= CROWDED_ROW and len(scatter.meeting_axes) == 1:
        return Choice(Strategy.RUNS, Motive.CROWDED_ROWS, str(per_row))
    return Choice(Strategy.ATOMIC, Motive.NO_PLAN)


def _on_cpu(scatter: ScatterForm, hint: Callable[[Size], int], threads: int, cache_bytes: int) -> Choice:
    edges, rows, width = hint(scatter.edges), hint(scatter.rows), hint(scatter.width)
    changes = bool(sizes.symbols(scatter.edges))
    if not scatter.meeting_axes or (edges * width < FEW_UPDATES and not changes):
        return Choice(Strategy.SERIAL, Motive.TOO_FEW_UPDATES)
    if fill_value(scatter.base) is None and 4 * edges < rows:
        return Choice(Strategy.SERIAL, Motive.MOSTLY_UNTOUCHED)
    if scatter.has_index_per_element:
        return Choice(Strategy.SERIAL, Motive.INDEX_PER_ELEMENT)
    last = max((axis for axis, extent in enumerate(scatter.base.shape) if extent != 1), default=0)
    if last not in scatter.carried and width >= WIDE_ROW:
        return Choice(Strategy.SERIAL, Motive.LAST_AXIS_INDEXED)
    in_cache = 2 * rows * width * scatter.base.dtype.itemsize <= cache_bytes
    copies = min(threads, edges // max(1, 2 * rows))
    if width >= WIDE_ROW and not (in_cache and edges >= 16 * threads * rows):
        return Choice(Strategy.SEGMENTED, Motive.WIDE_ROWS)
    if copies > 1:
        return Choice(Strategy.PARTIALS, Motive.SMALL_RESULT, copies=copies)
    return Choice(Strategy.SERIAL, Motive.COSTLY_PLAN)
