"""Bring together the launches that one line of the program makes over and over, so that `pack` finds them side by side.

count(a), pool(a), count(b), pool(b)     ->     count(a), count(b), pool(a), pool(b)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gk_backend.program.steps import Alloc, Call, Launch, Reuse, Step, View, is_idle_call, names_used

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
    tasks, task = list[_Task](), _Task()

    def place(launch: Launch) -> int | None:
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

    for step in steps:
        task.add(step)
        if not isinstance(step, (Alloc, Reuse, View)):
            found = place(step) if isinstance(step, Launch) and may_move(step) else None
            tasks.insert(found or len(tasks), task)
            task = _Task()
    return [step for each in (*tasks, task) for step in each.steps]
