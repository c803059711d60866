"""`mode="reduce-overhead"`: replay a program as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from gk_backend.compat import cuda_graphs
from gk_backend.compat.aot import Boxed
from gk_backend.compat.cuda_graphs import ALIGNMENT
from gk_backend.ir import dtypes, ops
from gk_backend.pipeline import capture
from gk_backend.pipeline.compiled import CompiledGraph, Run
from gk_backend.program.steps import Call, Free, Program, Step, View, is_kept_plan
from gk_backend.runtime import plans
from gk_backend.symbolic import sizes

#: A graph is recorded for this many sets of sizes. Recordings are never freed, so further sets run as usual.
MOST_RECORDINGS = 128


@dataclass(frozen=True)
class Replay:
    """Wraps each program that is planned for one graph."""

    kind: str
    static: tuple[int, ...]  # the inputs whose address never changes, and which are therefore not copied

    def __call__(self, graph: CompiledGraph) -> Boxed:
        return graph if capture.refusal(graph.program) else _Replayed(graph, self)


class _Replayed:
    def __init__(self, graph: CompiledGraph, settings: Replay) -> None:
        program = graph.program
        self.graph, self.settings, self.gpu = graph, settings, capture.gpu_of(program) or 0
        self.written = [position for position, value in enumerate(program.inputs) if value.name in program.writes]
        # The trees tell recordings apart by integer inputs alone, and backward is not given every size as one.
        given = {value.size for value in program.inputs}
        layouts = enumerate((value.shape, value.strides) for value in program.inputs)
        self.resizable = [position for position, layout in layouts if not sizes.symbols_in(layout) <= given]
        self.integers = [position for position, value in enumerate(program.inputs) if value.size is not None]
        self.borrowed = _borrowed_indices(program) if settings.kind == "forward" else {}
        self._launchers: tuple[Run | None, Run, Run] | None = None
        self._replays: dict[Hashable, Callable[[list[Any]], Any]] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        layouts = [(inputs[at].shape, inputs[at].stride()) for at in self.resizable] if self.resizable else ()
        key = (*map(inputs.__getitem__, self.integers), *layouts)
        is_one_too_many = len(self._replays) >= MOST_RECORDINGS and key not in self._replays
        if is_one_too_many or (self.written and any(inputs[at].data_ptr() % ALIGNMENT for at in self.written)):
            if self.settings.kind == "backward":
                cuda_graphs.note_backward(self.gpu)
            return self.graph(inputs)
        with_plans, run, borrow = self._launchers or self._load()
        # A replay works on a copy of an index, which backward would not know to be constant.
        own = borrow(inputs.copy()) if plans.declared_among(inputs, self.borrowed.values()) else None
        inputs = with_plans(inputs) if with_plans else inputs
        if key not in self._replays:
            self._replays[key] = self._replaying(run, inputs)
        outputs = self._replays[key](inputs)
        if own is None:
            return outputs
        views = dict(zip(self.borrowed, own, strict=True))
        return [views.get(position, output) for position, output in enumerate(outputs)]

    def _load(self) -> tuple[Run | None, Run, Run]:
        program, launcher_of = self.graph.program, self.graph.launcher_of
        planning, rest = _without_kept_plans(program)
        names = [program.outputs[position] for position in self.borrowed]
        views: list[Step] = [step for name in names for step in _views_behind(name, program)[::-1]]
        borrowing = replace(program, steps=views, outputs=names)
        self._launchers = launcher_of(planning) if planning.steps else None, launcher_of(rest), launcher_of(borrowing)
        return self._launchers

    def _replaying(self, run: Run, inputs: list[Any]) -> Callable[[list[Any]], Any]:
        program, kind, static = self.graph.program, self.settings.kind, self.settings.static
        values = program.values()
        constants = [value.op.value for value in program.constants if isinstance(value.op, ops.Tensor)]
        sources = [values[name].origin.source for name in program.outputs]
        return cuda_graphs.replaying(run, inputs, kind, self.gpu, static, self.written, constants, sources)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_launchers": None, "_replays": {}}


def _borrowed_indices(program: Program) -> dict[int, int]:
    """For each output that is an index input or a view of one, the position of that input."""
    inputs = enumerate(program.inputs)
    indices = {
        value.name: at for at, value in inputs if value.dtype in dtypes.INDICES and value.name not in program.writes
    }
    for view in (step for step in program.steps if isinstance(step, View) and step.base in indices):
        indices[view.value.name] = indices[view.base]
    return {position: indices[name] for position, name in enumerate(program.outputs) if name in indices}


def _views_behind(name: str, program: Program) -> list[View]:
    chain = []
    for step in reversed(program.steps):
        if isinstance(step, View) and step.value.name == name:
            chain.append(step)
            name = step.base
    return chain


def _without_kept_plans(program: Program) -> tuple[Program, Program]:
    """A program that adds the kept plans to the inputs, and one that takes them so.

    A replay would not notice that a plan was made anew, and one that is made during capture would not outlive it.
    """
    kept = [step for step in program.steps if isinstance(step, Call) and is_kept_plan(step.value)]
    names = {plan.value.name for plan in kept}
    items = [step for step in program.steps if isinstance(step, Call) and names.intersection(step.operands)]
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Free):
            freed = tuple(name for name in step.names if name not in names)
            steps += [Free(freed)] if freed else []
        elif not any(step is moved for moved in (*kept, *items)):
            steps.append(step)
    inputs = [*program.inputs, *(item.value for item in items)]
    planning = replace(program, steps=[*kept, *items], outputs=[value.name for value in inputs])
    return planning, replace(program, inputs=inputs, steps=steps)


@dataclass
class AfterReplay:
    """A backward that runs as usual, though its forward is replayed."""

    run: Boxed
    gpu: int

    def __call__(self, inputs: list[Any]) -> Any:
        cuda_graphs.note_backward(self.gpu)
        return self.run(inputs)
