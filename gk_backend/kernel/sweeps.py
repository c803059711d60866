"""Derive loops from the DAG: which reductions must finish first, and which work can share a sweep.

A printer names the axes that it loops over, in order, and calls `phases` once in every scope. Each phase starts
some accumulators and runs some tasks; tasks with the same next axis share a loop, whose body is a new scope.
Stores come in the last sweep that reads along their axes, which is what makes writing over an input safe.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from gk_backend.kernel.scalar_ops import Load
from gk_backend.kernel.values import Store, Value
from gk_backend.symbolic.index import Axis
from gk_backend.symbolic.sizes import known_le

#: Results along an axis this short, such as heads, are tabulated, so that what follows them can be vectorised.
SHORT_AXIS = 16


@dataclass(frozen=True)
class Task:
    """A store, a reduction to feed or a value to tabulate, and the loops that are still to open around it."""

    sink: Store | Value
    loops: tuple[Axis, ...]


@dataclass
class Phase:
    started: list[Value] = field(default_factory=list)  # set up before the loops, and complete after them
    tasks: list[Task] = field(default_factory=list)

    def loops(self) -> dict[Axis, list[Task]]:
        """The loops to emit in turn, each with the tasks of its body."""
        found: dict[Axis, list[Task]] = {}
        for task in sorted(self.tasks, key=lambda task: len(task.loops)):
            if task.loops:
                found.setdefault(task.loops[0], []).append(Task(task.sink, task.loops[1:]))
        return found

    def here(self) -> list[Store | Value]:
        """The sinks that need no further loop. Emit their stores after the loops."""
        return [task.sink for task in self.tasks if not task.loops]


@dataclass(frozen=True)
class Sweeps:
    order: Sequence[Axis]  # the looped axes, outermost first; all others are always at hand
    #: Whether a result can be kept for every point of a looped axis. If not, it is computed inside that loop,
    #: where it may loop over an axis that is already open: the printer then forgets what depends on that axis.
    tabulates: bool = False
    #: Values to compute in a loop of their own and tabulate, though they are not reductions.
    staged: Container[Value] = ()

    def stores(self, stores: Iterable[Store], owner: Iterable[Axis]) -> list[Task]:
        return [Task(store, self.ordered({*owner, *store.axes})) for store in stores]

    def ordered(self, axes: Container[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.order if axis in axes)

    def phases(self, tasks: Sequence[Task], known: Container[Value]) -> list[Phase]:
        """The phases of a scope, given the values that enclosing scopes have computed."""
        levels: dict[Value, tuple[int, Task]] = {}

        def level(task: Task) -> int:
            earlier = self._prerequisites(task, known)
            for value, loops in earlier.items():
                if value not in levels:
                    levels[value] = level(Task(value, loops)), Task(value, loops)
            return max((levels[value][0] + 1 for value in earlier), default=0)

        needed = {task: level(task) for task in tasks}
        # What an enclosing scope is tabulating may be needed here too, and is then computed once.
        tasks = [task for task in tasks if task.sink not in levels or levels[task.sink][1] != task]
        last = max(needed.values())
        found = [Phase() for _ in range(last + 1)]
        for value, (number, task) in levels.items():
            found[number].started.append(value)
            found[number].tasks.append(task)
        # Stores that repeat the loops of the sweep before them join it, so that their inputs are read once.
        early = [
            task
            for task in tasks
            if needed[task] < last and task.loops and task.sink not in levels
            if all(task.loops == other.loops for other in found[last - 1].tasks)
        ]
        late = [task for task in tasks if task not in early]
        if not early or self._may_overwrite(early, late, known, levels):
            early, late = [], list(tasks)
        found[last - 1].tasks += early
        found[last].tasks += late
        return found

    def _may_overwrite(
        self, early: Sequence[Task], late: Sequence[Task], known: Container[Value], finished: Container[Value]
    ) -> bool:
        """Whether a late task loads at an address that an early one stores to: the two buffers may be one."""
        written = {task.sink.access.address for task in early if isinstance(task.sink, Store)}
        for task in late:
            walk = _Walk(task, known, self.tabulates)
            for value, unbound in walk:
                if isinstance(value.op, Load) and value.access.address in written:
                    return True
                if value not in finished:
                    walk.descend(value, unbound)
        return False

    def _prerequisites(self, task: Task, known: Container[Value]) -> dict[Value, tuple[Axis, ...]]:
        """The reductions and staged values to finish in this scope before the task, with their loops."""
        found = {}
        walk = _Walk(task, known, self.tabulates)
        for value, unbound in walk:
            reduced = self.ordered(value.reduced) if value.reduced else ()
            if reduced or value in self.staged:
                free = self.ordered(value.axes & unbound)
                loops = self.ordered({*free, *reduced})
                shares_loop = bool(reduced) and loops[0] in free and loops[:1] == task.loops[:1]
                shares_loop &= not (task.loops == free and len(free) == 1 and known_le(free[0].extent, SHORT_AXIS))
                if not free or (self.tabulates and not shares_loop and not any(axis.ragged for axis in free)):
                    found[value] = loops
                    continue
            walk.descend(value, unbound | frozenset(reduced))
        return found

    def invariants(self, axis: Axis, tasks: Sequence[Task], known: Container[Value]) -> list[Value]:
        """The values that the body of a loop needs and that can be computed before it."""
        found = set()
        for task in tasks:
            walk = _Walk(Task(task.sink, (axis, *task.loops)), known, self.tabulates)
            for value, unbound in walk:
                if value.axes & unbound:
                    walk.descend(value, unbound.union(self.ordered(value.reduced)) if value.reduced else unbound)
                else:
                    found.add(value)
        return sorted(found, key=lambda value: value.number)


class _Walk:
    """Visits what a task depends on, each value with the axes whose loops are not yet open around it."""

    def __init__(self, task: Task, known: Container[Value], tabulated: bool) -> None:
        self._known, self._tabulated = known, tabulated
        self._seen: set[tuple[Value, frozenset[Axis]]] = set()
        self._pending: list[tuple[Value, frozenset[Axis]]] = []
        self.descend(task.sink, frozenset(task.loops))

    def descend(self, user: Store | Value, unbound: frozenset[Axis]) -> None:
        for operand in user.operands:
            # What is known along an axis that is about to be opened again is stale, unless it is tabulated.
            at_hand = operand in self._known and (self._tabulated or not operand.axes & unbound)
            if not at_hand and (operand, unbound) not in self._seen:
                self._seen.add((operand, unbound))
                self._pending.append((operand, unbound))

    def __iter__(self) -> _Walk:
        return self

    def __next__(self) -> tuple[Value, frozenset[Axis]]:
        if not self._pending:
            raise StopIteration
        return self._pending.pop()
