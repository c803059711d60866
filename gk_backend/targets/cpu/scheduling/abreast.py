"""Let one task reduce several rows abreast, as a matrix times a vector needs to run at the speed of memory.

    y[i] = sum(w[i, k] * x[k]), i < 1000     ->     y[i], y[i + 250], y[i + 500], y[i + 750] = ..., i < 250

The rows share the loads of x, and each has an accumulator of its own. They lie far apart, because a core fetches a few
long streams much faster than one, and neighbouring rows slower. Each sum keeps the order of its terms.
"""

from __future__ import annotations

from collections.abc import Sequence

from gk_backend.base.placement import FEW_VECTORS, LARGE_AREA
from gk_backend.kernel.axes import memory_order
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.scalar_ops import Access, Load
from gk_backend.kernel.values import Kernel, Nest, limits_of, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index, points
from gk_backend.symbolic.sizes import Size

#: Streams that keep a core's memory busy, and accumulators that leave registers for the terms.
STREAMS, MOST_ACCUMULATORS = 4, 8
#: Shorter rows spend their time on the results, and fewer would leave too few tasks.
SHORTEST_ROW, FEWEST_ROWS = 64, 64
#: A term that costs more than this for each stream hides the wait for memory by itself.
CHEAP_TERM = 6
#: The most values that the copies of a nest may have in all.
MOST_VALUES = 400


def abreast(nest: Nest, kernel: Kernel) -> list[Nest]:
    """The nest as it is, or with several rows for each point of its owner axes and then one for the rows left over."""
    matrices = _matrices(nest, kernel)
    if not matrices:
        return [nest]
    varying = frozenset().union(*(matrix.address.axes for matrix in matrices), *(i.axes for i in limits_of(nest.inner)))
    few = (a for a in nest.owner if a not in varying and isinstance(a.extent, int) and 1 < a.extent <= FEW_VECTORS)
    if (vectors := next(few, None)) and len(nest.values) * kernel.hint(vectors.extent) <= MOST_VALUES:
        nest = _copies(nest, vectors, 1, range(kernel.hint(vectors.extent)))
        matrices = _matrices(nest, kernel, kernel.hint(vectors.extent))
    rows = _rows(nest, kernel, matrices)
    accumulators = sum(rows in value.axes for value in nest.values if value.reduced)
    if rows is None or not accumulators:
        return [nest]
    count = min(STREAMS // len(matrices), MOST_ACCUMULATORS // accumulators, MOST_VALUES // len(nest.values))
    if count < 2:
        return [nest]
    share = sizes.floor_div(rows.extent, count)
    covered = sizes.mul(share, count)
    together = _copies(nest, rows, share, [sizes.mul(share, copy) for copy in range(count)])
    left = sizes.sub(rows.extent, covered)
    return [together] if left == 0 else [together, _copies(nest, rows, left, [covered])]


def _matrices(nest: Nest, kernel: Kernel, vectors: int = 1) -> list[Access]:
    """The large operands of a nest that does little but reduce them."""
    is_regular = not nest.may_fail and not loaded_in(nest.indices())
    if not nest.inner or not is_regular or any(store.axes or store.combiner for store in nest.stores):
        return []
    reduced = frozenset(nest.inner)
    terms = [value for value in nest.values if value.axes & reduced and value.axes - reduced]
    counts = {value: kernel.hint(points(value.axes)) for value in terms}
    loads = [value for value in terms if isinstance(value.op, Load)]
    largest = max((counts[value] for value in loads), default=0)
    found = [value.access for value in loads if counts[value] == largest >= LARGE_AREA]
    cost = sum(value.cost for value in terms if counts[value] >= largest)
    return found if cost <= CHEAP_TERM * len(found) * vectors else []


def _rows(nest: Nest, kernel: Kernel, matrices: Sequence[Access]) -> Axis | None:
    """The outermost owner axis with many rows, if the matrices are reduced along their rows."""
    *outer, along = memory_order(nest, kernel)
    if not matrices or along in nest.owner or any(axis.ragged for axis in nest.inner):
        return None
    if kernel.hint(along.extent) < SHORTEST_ROW or any(matrix.address.stride(along) != 1 for matrix in matrices):
        return None
    shared = (axis for axis in outer if axis in nest.owner and all(axis in each.address.axes for each in matrices))
    return next((a for a in shared if isinstance(a.extent, int) and a.extent >= FEWEST_ROWS), None)


def _copies(nest: Nest, axis: Axis, extent: Size, starts: Sequence[Size]) -> Nest:
    """One nest that does the work of a run of an owner axis from each of some starts."""
    dag = Dag()
    plain = (each for each in nest.owner + nest.inner if not each.ragged)
    shared = {each: Index.of(dag.axis(extent if each is axis else each.extent)) for each in plain}
    rewriters = [Rewriter(dag, shared | {axis: shared[axis] + start}) for start in starts]
    return Nest.of(rewriters[0].axes(nest.owner), [store for each in rewriters for store in each.stores(nest)])
