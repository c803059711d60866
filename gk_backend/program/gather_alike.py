"""Bring together the launches that one line of the program makes over and over, so that `pack` finds them side by side.

count(a), pool(a), count(b), pool(b)     ->     count(a), count(b), pool(a), pool(b)
step(a), update(a), step(b), update(b)   ->     step(a), step(b), update(a), update(b)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from gk_backend.program.steps import Alloc, Call, Launch, Reuse, Step, Unit, View, is_idle_call, names_used

#: Whether either of two lists of values has memory that the other has.
Overlap = Callable[[Sequence[str], Sequence[str]], bool]


@dataclass
class _Task:
    """A step, with the allocations and views that come just before it."""

    steps: list[Step] = field(default_factory=list)
    defines: set[str] = field(default_factory=set)
    uses: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.uses += names_used(step)
        self.defines.update([step.value.name] if isinstance(step, (Alloc, Reuse, View, Call)) else [])
        self.writes += step.writes if isinstance(step, Launch) else [step.base] if isinstance(step, Reuse) else []


def are_alike(a: Launch, b: Launch) -> bool:
    """Whether they have the same ops, from the same line."""
    first, second = a.unit.kernel, b.unit.kernel
    return first.sources == second.sources and first.name.rpartition("_")[0] == second.name.rpartition("_")[0]


def gather_alike(steps: Sequence[Step], may_move: Callable[[Launch], bool], overlap: Overlap) -> list[Step]:
    """A launch that may move goes up to the last one like it, past others of its line that may move too."""
    tasks: list[_Task] = []

    def place(task: _Task, launch: Launch) -> int | None:
        for position in reversed(range(len(tasks))):
            earlier, last = tasks[position], tasks[position].steps[-1]
            if isinstance(last, Launch):
                if are_alike(last, launch):
                    return position + 1
                if not may_move(last) or last.unit.kernel.sources[-1:] != launch.unit.kernel.sources[-1:]:
                    break
            elif not is_idle_call(last):
                break
            is_needed = not earlier.defines.isdisjoint(task.uses)
            if is_needed or overlap(earlier.writes, task.uses) or overlap(task.writes, earlier.uses):
                break
        return None

    for task in _tasks(steps):
        last = task.steps[-1]
        found = place(task, last) if isinstance(last, Launch) and may_move(last) else None
        tasks.insert(found or len(tasks), task)
    return [step for task in tasks for step in task.steps]


def gather_updates(
    steps: Sequence[Step], is_update: Callable[[Launch], bool], storage: Mapping[str, str]
) -> list[Step]:
    """Sort each run of updates, such as an optimiser's, into rounds that are independent, and those by their kernels.

    Equal kernels then share a launch, and are built once for it.
    """

    def updates(task: _Task) -> bool:
        return isinstance(task.steps[-1], Launch) and is_update(task.steps[-1])

    runs = (_in_rounds(list(run), storage) if is_run else run for is_run, run in groupby(_tasks(steps), updates))
    return [step for run in runs for task in run for step in task.steps]


def _in_rounds(tasks: list[_Task], storage: Mapping[str, str]) -> list[_Task]:
    written: dict[str, int] = {}  # for each piece of memory, the last round that does so
    used: dict[str, int] = {}
    kernels: dict[Unit, int] = {}
    keys = []
    for task in tasks:
        uses, writes = ({storage.get(n, n) for n in names} for names in (task.uses, [*task.writes, *task.defines]))
        turn = 1 + max([written.get(name, 0) for name in uses] + [used.get(name, 0) for name in writes])
        written |= dict.fromkeys(writes, turn)
        used |= {name: max(turn, used.get(name, 0)) for name in uses | writes}
        launch = task.steps[-1]
        assert isinstance(launch, Launch)
        keys.append((turn, kernels.setdefault(launch.unit, len(kernels))))
    return [tasks[position] for position in sorted(range(len(tasks)), key=keys.__getitem__)]


def _tasks(steps: Sequence[Step]) -> list[_Task]:
    tasks = [_Task()]
    for step in steps:
        tasks[-1].add(step)
        if not isinstance(step, (Alloc, Reuse, View)):
            tasks.append(_Task())
    return [task for task in tasks if task.steps]
