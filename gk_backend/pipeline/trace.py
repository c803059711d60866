"""Lets reports and `dump_dir` watch the compiler. With nobody watching, nothing is kept."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.errors import CompileError
from gk_backend.compat import traced
from gk_backend.compat.operators import operator_name
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline.compiled import CompiledGraph
from gk_backend.program.steps import Program, Unit
from gk_backend.runtime.launcher import Launcher
from gk_backend.targets.registry import target_for

#: Each is called with the trace of every graph that is compiled, on whichever thread compiles it.
listeners: list[Callable[[Trace], None]] = []
_graph_numbers = itertools.count()


@dataclass
class Trace:
    kind: str
    keeps_text: bool
    failure: str | None = None  # why the graph runs without generated kernels
    compiled: CompiledGraph | None = None  # None if the graph runs as it was traced
    replaces: Program | None = None  # one that was published, and has lost a timing to this one
    traced_ops: list[str] = field(default_factory=list)  # what such a graph calls
    source: Callable[[Context], LiteGraph] | None = None  # makes the graph again, under other options
    stages: dict[str, LiteGraph | Program] = field(default_factory=dict)  # the result of each pass
    texts: dict[str, str] = field(default_factory=dict)  # and its text
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    _clock: float = field(default_factory=time.perf_counter)

    @property
    def program(self) -> Program | None:
        return self.compiled.program if self.compiled else None

    def observe(self, phase: str, result: LiteGraph | Program | None = None) -> None:
        self.seconds[phase] = time.perf_counter() - self._clock
        if result is not None and self.keeps_text:
            self.stages[phase], self.texts[phase] = result, result.dump()
        self._clock = time.perf_counter()

    def publish(self, compiled: CompiledGraph | None) -> None:
        self.compiled = compiled
        for listener in list(listeners):
            listener(self)

    def write(self, program: Program) -> None:
        """Fill a new folder under `dump_dir`."""
        assert program.options.dump_dir is not None
        folders = (Path(program.options.dump_dir, f"{number}_{self.kind}") for number in _graph_numbers)
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir(parents=True, exist_ok=True)
        files = {f"{number:02}_{phase}.txt": text for number, (phase, text) in enumerate(self.texts.items())}
        files["launcher.py"] = Launcher(program).source
        for unit in program.units:
            files[unit.kernel.name + target_for(unit.machine).suffix] = source_of(unit)
            files[f"{unit.kernel.name}.schedule"] = schedule_of(unit)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")


def publish_uncompiled(module: fx.GraphModule, failure: str) -> None:
    """For a Dynamo graph that runs in eager."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call") and traced.tensors([node]))
    ops = [operator_name(node.target) or getattr(node.target, "__name__", str(node.target)) for node in calls]
    kind = "forward" if any(map(traced.has_gradient, traced.results(module.graph))) else "inference"
    Trace(kind, keeps_text=False, failure=failure, traced_ops=ops).publish(None)


def schedule_of(unit: Unit) -> str:
    """The text of the schedule that `source_of` prints."""
    target = target_for(unit.machine)
    try:
        return target.schedule(unit.kernel, target.variant(unit.kernel, unit.kernel.hints)).dump()
    except CompileError:
        return ""


def source_of(unit: Unit) -> str:
    """A kernel's source for the hinted sizes; empty if it cannot be printed, and so runs as ordinary ops."""
    target = target_for(unit.machine)
    try:
        return target.generate(unit.kernel, target.variant(unit.kernel, unit.kernel.hints)).text
    except CompileError:
        return ""
