"""Fetch memory ahead of its use, where the processor cannot foresee it. A prefetch never faults."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gk_backend.kernel.sweeps import Task
from gk_backend.kernel.values import Access, Store, Value, loaded_in, reachable
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index, Loaded
from gk_backend.targets.cpu.expressions import STORAGE
from gk_backend.targets.cpu.loops import LoopPrinter
from gk_backend.targets.cpu.schedule import COSTLY

#: How many steps ahead a row is fetched, and the most that is fetched at once; a longer one comes line by line.
AHEAD, MOST_FETCHED_BYTES = 12, 256
CACHE_LINE = 64
#: A table smaller than this stays in the cache by itself.
CACHED_BYTES = 1 << 19


class FetchingPrinter(LoopPrinter):
    @cached_property
    def _rows_ahead(self) -> dict[Value | Store, tuple[str, Index]]:
        """For each load of a long row, the start of a later one, and the part of its address within the row."""
        return {}

    def look_ahead(self, axis: Axis, tasks: Sequence[Task]) -> None:
        if self.lanes:
            for row, within in filter(None, map(self._rows_ahead.get, self.computed(tasks))):
                if within.stride(axis) == 1:
                    self.line(f"__builtin_prefetch({row} + {self.index(within)}, 0, 2);")
            self._fetch_next_row(axis, tasks)
        elif axis.ragged or axis in self.schedule.outer:
            self._fetch_gathered(axis, tasks)

    def _fetch_next_row(self, axis: Axis, tasks: Sequence[Task]) -> None:
        """While a sweep computes on a row that is in the cache, memory would lie idle."""
        if not self.schedule.outer or axis not in self.nest.inner or self.schedule.members:
            return
        if not any(isinstance(task.sink, Value) for task in tasks) or all(
            v.cost < COSTLY for v in self.computed(tasks)
        ):
            return
        rows = self.schedule.outer[-1]
        accesses = [(load, 1) for load in self.nest.loads()] + [(store.access, 0) for store in self.nest.stores]
        for access, rows_on in dict.fromkeys(accesses):
            address, step = access.address, access.address.stride(rows)
            plain = all(atom is axis or atom in self.schedule.outer for atom, _ in address.terms)
            if plain and step and address.stride(axis) == 1 and address.axes.issuperset(self.schedule.outer):
                start = f"{self.buffers[access.slot].name} + {self.index(address + sizes.mul(step, rows_on))}"
                self.line(f"__builtin_prefetch({start}, 0, 2);")

    def _fetch_gathered(self, axis: Axis, tasks: Sequence[Task]) -> None:
        """Rows that an index picks lie anywhere. A load that leads to another is fetched earlier than that one."""
        needed = reachable(operand for task in tasks for operand in task.sink.operands)
        accesses: dict[Value | Store, Access] = {v: v.attr for v in needed if v.op == "load" and not v.args}
        accesses |= {task.sink: task.sink.access for task in tasks if isinstance(task.sink, Store)}
        depths = {
            user: self._depth_of(access, axis)
            for user, access in accesses.items()
            if access.address.stride(axis) is None and self._is_large(access)
        }
        deepest = max(depths.values(), default=0)
        for depth in range(1, deepest + 1):
            ahead = self.let(f"least({axis} + {AHEAD * (deepest + 1 - depth)}, {sizes.code(axis.extent)} - 1)")
            for user in (user for user in depths if depths[user] == depth):
                self._fetch(user, accesses[user], axis, ahead)

    def _is_large(self, access: Access) -> bool:
        reach = [
            sizes.mul(atom.extent, step)
            for atom, step in access.address.terms
            if isinstance(atom, Loaded) and atom.extent
        ]
        return sum(map(self.kernel.hint, reach)) * self.buffers[access.slot].dtype.itemsize >= CACHED_BYTES

    def _depth_of(self, access: Access, axis: Axis) -> int:
        """How many loads lead to an address; 0 unless they are safe at any step and need no other loop."""
        chain = reachable(loaded_in([access.address]))
        loads = [value for value in chain if value.op == "load"]
        fixed = axis.axes.union(self.schedule.outer)
        plain = all(value.op in ("load", "checked", "cast") and value.axes <= fixed for value in chain)
        unguarded = not any(value.args for value in loads)
        trusted = not any(operand.op == "checked" for value in loads for operand in value.operands)
        return sum(axis in value.axes for value in loads) if plain and unguarded and trusted else 0

    def _fetch(self, user: Value | Store, access: Access, stepping: Axis, ahead: str) -> None:
        buffer, address = self.buffers[access.slot], access.address
        free = address.axes.difference(self.schedule.outer)
        across = [axis for axis in self.sweeps.ordered(free) if axis in dict(address.terms) and not axis.ragged]
        steps = [address.coefficient(axis) for axis in across]
        if any(
            not isinstance(atom, Loaded) and atom not in (*across, *self.schedule.outer) for atom, _ in address.terms
        ):
            return
        extents = [self.schedule.blocks.get(axis, axis.extent) for axis in across]
        nbytes = self.kernel.hint(sizes.span(extents, steps)) * buffer.dtype.itemsize
        is_long, row = nbytes > MOST_FETCHED_BYTES, self.fresh("row")
        if is_long and isinstance(user, Store):
            return
        self.line(f"const {STORAGE[buffer.dtype]}* {row};")
        with self.block():
            self.line(f"i64 {stepping} = {ahead};")
            for value in reachable(loaded_in([address])):
                if value.op == "checked" and value not in self.known:
                    self.known[value] = self.let(f"i64({self.name(value.args[0])})")
            for axis in across:
                self.line(f"i64 {axis} = {0 if is_long else self.limits(axis)[0]};")
            self.line(f"{row} = {buffer.name} + {self.index(address)};")
        if is_long:
            self._rows_ahead[user] = row, Index(tuple(zip(across, steps, strict=True)))
        else:
            self.line(" ".join(f"__builtin_prefetch((char*){row} + {at});" for at in range(0, nbytes, CACHE_LINE)))
