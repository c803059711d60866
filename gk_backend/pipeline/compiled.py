"""A Program that can be called."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from gk_backend.compat.operators import CPU_ATTENTION_BACKWARD
from gk_backend.compat.profiler import is_profiling, named_range
from gk_backend.ir import ops
from gk_backend.pipeline import progress
from gk_backend.program.steps import Call, Launch, Program, Step, lists_positions
from gk_backend.runtime import kernels, plans
from gk_backend.runtime.handover import handing_over
from gk_backend.runtime.kernels import KernelRunner
from gk_backend.runtime.launcher import Launcher
from gk_backend.symbolic import sizes
from gk_backend.targets.cpu import attention, positions
from gk_backend.targets.cpu.planner import NativePlanner
from gk_backend.targets.registry import target_for
from gk_backend.targets.unchanged import assert_unchanged
from gk_backend.verification.launches import verified

Run = Callable[[list[Any]], list[Any]]
#: Takes the number of a step, which runs in what it gives.
Span = Callable[[int], AbstractContextManager[Any]]


class CompiledGraph:
    """Takes its inputs as one list, which it empties. Pickles as its Program, and loads again when next called."""

    def __init__(self, program: Program, is_fallback: bool = False) -> None:
        self.program, self.is_fallback = program, is_fallback
        self.runners: list[KernelRunner] = []
        #: Each is given what would run a call, and gives what is to run it.
        self.watchers: list[Callable[[Run], Run]] = []
        self._run: Run | None = None
        self._profiled: Run | None = None

    def __call__(self, inputs: list[Any]) -> list[Any]:
        run = self._run or self.load()
        if is_profiling():
            run = self._profiled = self._profiled or self.in_spans(self._profiler_range)
        if self.watchers:
            for watcher in tuple(self.watchers):
                run = watcher(run)
        return run(inputs)

    def unwatched(self) -> Run:
        return self._run or self.load()

    def __getstate__(self) -> dict[str, Any]:
        if self.is_fallback:
            raise TypeError("a fallback is not pickled, so that the next process tries again")
        return {**vars(self), "runners": [], "watchers": [], "_run": None, "_profiled": None}

    def load(self) -> Run:
        """Build the variants for the hinted sizes, all at once."""
        program, launcher = self.program, Launcher(self.program)
        self.runners = [KernelRunner(unit, target_for(unit.machine), program.options) for unit in program.units]
        with progress.showing(f"building {len(self.runners)} kernels"), ThreadPoolExecutor(1) as beside:
            for dtypes in self._native_plan_dtypes():
                beside.submit(NativePlanner.prebuild, *dtypes)
            for dtype in self._listed_dtypes():
                beside.submit(positions.prebuild, dtype)
            for routine in self._attention_routines():
                beside.submit(attention.prebuild, *routine)
            kernels.build([(r, r.target.variant(r.unit.kernel, r.unit.kernel.hints)) for r in self.runners])
        self._run = launcher.load(self._callables())
        return self._run

    def in_spans(self, span: Span, note_sizes: Callable[[sizes.Hints], object] = lambda _: None) -> Run:
        """A second launcher for the same kernels, so that the first pays nothing for being open to profiling."""
        return Launcher(self.program, watched=True).load({**self._callables(), "span": span, "note_sizes": note_sizes})

    def launcher_of(self, part: Program) -> Run:
        """Runs a program that is made of this one's steps, on the same kernels."""
        if self._run is None:
            self.load()
        return Launcher(part).load(self._callables())

    def _profiler_range(self, number: int) -> AbstractContextManager[Any]:
        """Library calls show in the profiler by themselves."""
        step = self.program.steps[number]
        if isinstance(step, Launch):
            return named_range(f"graphkernel::{step.unit.kernel.name}")
        name = "attention" if _is_own_attention(step) else native_name(step, self.program)
        return named_range(f"graphkernel::{name}") if name else nullcontext()

    def _callables(self) -> dict[str, Callable[..., Any]]:
        verifies = self.program.options.verify
        callables = {r.unit.kernel.name: partial(verified, r) if verifies else r.for_sizes for r in self.runners}
        return callables | {
            "plan": plans.keeping(handing_over(self._planner())),
            "kept_plan": partial(plans.kept_plan, assert_unchanged),
            "positions": partial(positions.positions, self.program.options.strict),
            "attention": partial(attention.attention, self.program.options.strict),
            "attention_backward": partial(attention.attention_backward, self.program.options.strict),
        }

    def _attention_routines(self) -> set[tuple[Any, bool]]:
        """The dtype of each, and whether it is a backward."""
        values, calls = self.program.values(), (step for step in self.program.steps if isinstance(step, Call))
        return {
            (values[call.operands[0]].dtype, call.value.op_as(ops.Extern).target == CPU_ATTENTION_BACKWARD)
            for call in calls
            if _is_own_attention(call)
        }

    def _listed_dtypes(self) -> set[torch.dtype]:
        values, calls = self.program.values(), (step for step in self.program.steps if isinstance(step, Call))
        return {values[call.operands[0]].dtype for call in calls if lists_positions(call)}

    def _native_plan_dtypes(self) -> set[tuple[Any, torch.dtype]]:
        """Of the index and of the plan."""
        values, calls = self.program.values(), (step for step in self.program.steps if isinstance(step, Call))
        return {
            (values[c.operands[0]].dtype, c.value.op_as(ops.Plan).dtype)
            for c in calls
            if is_native_plan(c, self.program)
        }

    def _planner(self) -> plans.Planner:
        if not self._native_plan_dtypes():
            return plans.plan_by_sorting
        native = NativePlanner(self.program.options.strict)

        def plan(index: torch.Tensor, *settings: Any) -> plans.Plan:
            return (native if index.is_cpu else plans.plan_by_sorting)(index, *settings)

        return plan


def _is_own_attention(step: Step) -> bool:
    return isinstance(step, Call) and isinstance(step.value.op, ops.Extern) and step.value.op.is_own_attention


def native_name(step: Step, program: Program) -> str | None:
    """What to call a step that runs the CPU target's own code, and is no kernel."""
    return "plan" if is_native_plan(step, program) else "positions" if lists_positions(step) else None


def is_native_plan(step: Step, program: Program) -> bool:
    """Whether a step plans an index with the CPU target's own code, and not with a library sort."""
    is_plan = isinstance(step, Call) and isinstance(step.value.op, ops.Plan) and step.value.device.type == "cpu"
    return is_plan and program.options.target == "auto"
