"""Choose what to fetch ahead of its use, where the processor cannot foresee it. A prefetch never faults."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from gk_backend.ir import ops
from gk_backend.kernel.scalar_ops import Access, InRange, Load
from gk_backend.kernel.sweeps import Task
from gk_backend.kernel.tiles import COUNT
from gk_backend.kernel.values import Kernel, Nest, Store, Value, loaded_in, reachable
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Loaded, points
from gk_backend.targets.cpu.schedule import Fetch, FetchRows, FetchWithinRow, Prefetch, Row, span
from gk_backend.targets.cpu.scheduling.loops import Sweep
from gk_backend.targets.cpu.scheduling.tiling import COSTLY, LONG_RUN, Tiling

#: How many steps ahead a row is fetched, and the most that is fetched at once; a longer one comes line by line.
AHEAD, MOST_FETCHED_BYTES = 12, 256
#: A tensor smaller than this stays in the cache by itself.
CACHED_BYTES = 1 << 19
#: From this size on, even cheap sweeps over its rows repay a prefetch.
DISTANT_BYTES = 1 << 22


class Prefetcher:
    """Is asked about the loops of a nest from the outside in."""

    def __init__(self, nest: Nest, kernel: Kernel, tiling: Tiling, streamed: Container[Store] = ()) -> None:
        self.nest, self.kernel, self.tiling = nest, kernel, tiling
        self._cached_stores = [store.access for store in nest.stores if store not in streamed]
        self._has_swept = False
        self._long_rows: dict[Value, Row] = {}  # by their loads; the start of a later one is at hand

    def for_task(self, tasks: Sequence[Task]) -> tuple[Prefetch, ...]:
        return tuple(self._gathered(self.tiling.outer[-1], tasks)) if self.tiling.outer else ()

    def for_loop(self, sweep: Sweep, lanes: int) -> tuple[Prefetch, ...]:
        if lanes > 1:
            return *self._within_long_rows(sweep), *self._next_row(sweep)
        return tuple(self._gathered(sweep.axis, sweep.tasks)) if sweep.axis.ragged or sweep.axis.extent == COUNT else ()

    def _within_long_rows(self, sweep: Sweep) -> Iterator[FetchWithinRow]:
        for row in filter(None, map(self._long_rows.get, sweep.computed)):
            if row.within().stride(sweep.axis) == 1:
                yield FetchWithinRow(row.access)

    def _next_row(self, sweep: Sweep) -> Iterator[Fetch]:
        """While a sweep works on a row that is in the cache, memory would lie idle."""
        axis, tiling = sweep.axis, self.tiling
        if not tiling.outer or axis not in self.nest.inner or tiling.members:
            return
        in_strip = [each for each in tiling.loops[: tiling.loops.index(axis)] if each.ragged]
        rows = in_strip[-1:] if any(value.axes.intersection(in_strip) for value in sweep.computed) else tiling.outer
        along = [value for value in self.nest.values if axis in value.axes]
        is_first, self._has_swept = not self._has_swept, True
        loads, stores = [(load, 1) for load in self.nest.loads()], [(store, 0) for store in self._cached_stores]
        if any(value.cost >= COSTLY for value in sweep.computed):
            accesses = loads + stores if sweep.results else []
        elif self.kernel.hint(axis.extent) < LONG_RUN or any(v.cost >= COSTLY for v in along):
            accesses = []
        else:  # the first sweep waits for the row's operands, and the last for its results
            accesses = [] if is_first == bool(sweep.stores) else stores if is_first else loads
            accesses = [pair for pair in accesses if self._bytes(pair[0]) >= DISTANT_BYTES]
        for access, rows_on in dict.fromkeys(accesses):
            address, step = access.address, access.address.stride(rows[-1])
            plain = all(atom is axis or atom in rows for atom, _ in address.terms)
            if plain and step and address.stride(axis) == 1 and address.axes.issuperset(rows):
                yield Fetch(replace(access, address=address + sizes.mul(step, rows_on)))

    def _bytes(self, access: Access) -> int:
        return self.kernel.hint(points(access.address.axes)) * self.kernel.buffers[access.slot].dtype.itemsize

    def _gathered(self, axis: Axis, tasks: Sequence[Task]) -> Iterator[FetchRows]:
        """Rows that an index picks lie anywhere. A load that leads to another is fetched earlier than that one."""
        needed = reachable(operand for task in tasks for operand in task.sink.operands)
        accesses: dict[Value | Store, Access] = {v: v.access for v in needed if isinstance(v.op, Load) and not v.args}
        accesses |= {task.sink: task.sink.access for task in tasks if isinstance(task.sink, Store)}
        depths = {
            user: self._depth_of(access, axis)
            for user, access in accesses.items()
            if access.address.stride(axis) is None and self._is_large(access)
        }
        deepest = max(depths.values(), default=0)
        for depth in range(1, deepest + 1):
            rows = []
            for user in (user for user in depths if depths[user] == depth):
                row = self._row(accesses[user])
                if row and row.nbytes is not None:
                    rows.append(row)
                elif row and isinstance(user, Value):
                    rows.append(row)
                    self._long_rows[user] = row
            yield FetchRows(axis, tuple(rows), AHEAD * (deepest + 1 - depth))

    def _is_large(self, access: Access) -> bool:
        reach = [
            sizes.mul(atom.extent, step)
            for atom, step in access.address.terms
            if isinstance(atom, Loaded) and atom.extent
        ]
        return sum(map(self.kernel.hint, reach)) * self.kernel.buffers[access.slot].dtype.itemsize >= CACHED_BYTES

    def _depth_of(self, access: Access, axis: Axis) -> int:
        """How many loads lead to an address; 0 unless they are safe at any step and need no other loop."""
        chain = reachable(loaded_in([access.address]))
        loads = [value for value in chain if isinstance(value.op, Load)]
        fixed = axis.axes.union(self.tiling.outer)
        plain = all(isinstance(value.op, (Load, InRange, ops.Cast)) and value.axes <= fixed for value in chain)
        unguarded = not any(value.args for value in loads)
        trusted = not any(isinstance(operand.op, InRange) for value in loads for operand in value.operands)
        return sum(axis in value.axes for value in loads) if plain and unguarded and trusted else 0

    def _row(self, access: Access) -> Row | None:
        """None unless the address is made of loaded values and plain axes."""
        address, atoms = access.address, dict(access.address.terms)
        axes = tuple(axis for axis in self.tiling.loops if axis in atoms and not axis.ragged)
        if any(not isinstance(atom, Loaded) and atom not in (*axes, *self.tiling.outer) for atom in atoms):
            return None
        reach = sizes.span([span(axis, self.tiling.blocks) for axis in axes], list(map(address.coefficient, axes)))
        nbytes = self.kernel.hint(reach) * self.kernel.buffers[access.slot].dtype.itemsize
        return Row(access, axes, nbytes if nbytes <= MOST_FETCHED_BYTES else None)
