"""Give each kernel with symbolic sizes a function from the sizes that are known to those that it needs.

                                    x0, x1 = shapes_of_pad(s0, s1)
y: [s0 + 2, s1] = alloc      ->     y: [x0, x1] = alloc
launch pad(x, y)                    launch pad(x, y)
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count

import sympy

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.program.steps import Alloc, Free, InferShapes, Launch, Program, Reuse, Step, View
from gk_backend.symbolic import sizes
from gk_backend.symbolic.shape_function import ShapeFunction
from gk_backend.symbolic.sizes import Size


def set_infer_shape(program: Program, context: Context) -> Program:
    steps: list[Step] = []
    pending: list[Step] = []  # the steps that prepare the next launch
    functions: dict[tuple[Size, ...], ShapeFunction] = {}
    numbers = count()
    hints = dict(program.hints)
    for step in program.steps:
        pending.append(step)
        if isinstance(step, (Alloc, Reuse, View, Free)):
            continue
        needed = _symbolic_sizes(pending) if isinstance(step, Launch) else ()
        if needed and isinstance(step, Launch):
            name = f"shapes_{len(functions)}_{step.unit.kernel.name}"
            function = functions.setdefault(needed, ShapeFunction.of(name, needed))
            results = {size: sizes.symbol(f"_{next(numbers)}", signed=True) for size in needed}
            hints.update({symbol: sizes.hint(size, program.hints) for size, symbol in results.items()})
            pending = [InferShapes(function, tuple(results.values())), *(_named(each, results) for each in pending)]
            names, listed = (step.unit.kernel.name,), f"{', '.join(map(str, needed))} from {function.name}"
            context.record(Decision(Rule.INFER_SHAPE, names, Verdict.SHAPE_FUNCTION, Motive.SYMBOLIC_SIZES, listed))
        steps += pending
        pending = []
    return replace(program, steps=steps + pending, hints=hints)


def _symbolic_sizes(steps: list[Step]) -> tuple[Size, ...]:
    found: list[Size] = []
    for step in steps:
        if isinstance(step, Alloc):
            found += [*step.value.shape, *(step.value.strides or ())]
        elif isinstance(step, Launch):
            found += step.sizes
    return tuple(dict.fromkeys(size for size in found if not isinstance(size, int)))


def _named(step: Step, results: dict[Size, sympy.Symbol]) -> Step:
    if isinstance(step, Alloc):
        shape, strides = sizes.map_sizes((step.value.shape, step.value.strides), results.__getitem__)
        return Alloc(replace(step.value, shape=shape, strides=strides))
    return replace(step, sizes=sizes.map_sizes(step.sizes, results.__getitem__)) if isinstance(step, Launch) else step
