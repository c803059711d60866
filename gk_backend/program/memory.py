"""Free each value at its last use, and work out the peak of what is held."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from gk_backend.base.context import Context
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.program.steps import Alloc, Call, Free, Program, Reuse, Step, View, is_library_call, names_used
from gk_backend.symbolic import sizes


def free_values(program: Program, context: Context) -> Program:
    last_use = {value.name: -1 for value in program.inputs}
    for number, step in enumerate(program.steps):
        defined = [step.value.name] if isinstance(step, (Alloc, Reuse, View, Call)) else []
        last_use.update(dict.fromkeys([*names_used(step), *defined], number))
    lasting = {*program.outputs, *(value.name for value in program.constants)}
    dying: dict[int, list[str]] = defaultdict(list)
    for name, number in last_use.items():
        if name not in lasting:
            dying[number].append(name)
    steps: list[Step] = []
    for number in range(-1, len(program.steps)):
        steps += program.steps[number : number + 1] if number >= 0 else []
        steps += [Free(tuple(dying[number]))] if dying[number] else []
    planned = replace(program, steps=steps)
    return replace(planned, peak_bytes=max(held_bytes(planned), default=0))


def held_bytes(program: Program) -> list[int]:
    """After each step, the bytes that the program has allocated and not yet freed, at the hinted sizes."""
    storage: dict[str, str] = {}
    references: Counter[str] = Counter()
    nbytes: dict[str, int] = {}
    held, history = 0, []
    for step in with_views(program).steps:
        match step:
            case Alloc(value) | Call(value) if not value.aliases or is_library_call(value):
                storage[value.name], references[value.name] = value.name, 1
                nbytes[value.name] = _size_in_bytes(value, program)
                held += nbytes[value.name]
            case Reuse(value, base) | View(value, base) if base in storage:
                storage[value.name] = storage[base]
                references[storage[base]] += 1
            case Free(names):
                for freed in (storage[name] for name in names if name in storage):
                    references[freed] -= 1
                    held -= 0 if references[freed] else nbytes[freed]
        history.append(held)
    return history


def with_views(program: Program) -> Program:
    """With each library call that only takes a view as a View, which keeps its base alive."""
    steps: list[Step] = []
    views: set[str] = set()
    for step in program.steps:
        if isinstance(step, Call) and step.operands and not is_library_call(step.value):
            is_item = isinstance(step.value.op, ops.TupleGetItem)
            if step.operands[0] in views if is_item else step.value.aliases:
                views.add(step.value.name)
                step = View(step.value, step.operands[0], 0)
        steps.append(step)
    return replace(program, steps=steps)


def _size_in_bytes(value: Node, program: Program) -> int:
    if value.dtype is None:
        return 0
    count = value.numel if value.strides is None else sizes.span(value.shape, value.strides)
    return max(0, sizes.hint(count, program.hints)) * value.dtype.itemsize
