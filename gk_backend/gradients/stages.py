"""Compile the backward passes that AOTAutograd has not, each when it is first asked for.

A stage is one such pass. It reads what forward saved and what the stages before it kept, never forward's other inputs.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from gk_backend.compat import retrace
from gk_backend.compat.ambient import allows_tf32
from gk_backend.compat.aot import Boxed
from gk_backend.compat.store import MOST_ENTRIES
from gk_backend.gradients.extract import extract
from gk_backend.gradients.names import Names
from gk_backend.gradients.tape import Source, Step, record
from gk_backend.pipeline import progress
from gk_backend.runtime import cache


@dataclass(frozen=True)
class Compiler:
    compile_graph: Callable[[fx.GraphModule], Boxed]
    #: Covers the program and the settings as they are now. None if nothing may be cached.
    cache_key: Callable[[], str | None]


@dataclass(frozen=True)
class Compiled:
    """What the cache holds of a stage."""

    guard: str
    run: Boxed
    reads: tuple[int, ...]
    differentiable: tuple[bool | None, ...]
    kept: tuple[Names, ...]


class Stage:
    def __init__(self, compiled: Compiled, step: Step, before: Stages) -> None:
        self.compiled, self.holds = compiled, retrace.guard_function(compiled.guard)
        self.after = Stages(before.source, before.compiler, (*before.steps, step), (*before.saved, *compiled.kept))

    def arguments(self, variables: Sequence[float], saved: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        return [*variables, *(saved[position] for position in self.compiled.reads), *seeds]

    def __call__(self, arguments: list[Any]) -> tuple[list[torch.Tensor | None], list[torch.Tensor]]:
        """The gradients of the wanted inputs, and the kept values. Empties `arguments`."""
        with retrace.without_autocast():
            outputs = iter(self.compiled.run(arguments))
        return [None if flag is None else next(outputs) for flag in self.compiled.differentiable], list(outputs)


@dataclass
class Stages:
    """The stages that can follow `steps`."""

    source: Source
    compiler: Compiler
    steps: tuple[Step, ...]
    saved: tuple[Names, ...]  # the names of the values at hand
    _found: dict[tuple[Step, bool, bool], list[Stage]] = field(default_factory=dict)

    def get(self, step: Step, variables: Sequence[float]) -> Stage:
        stages = self._found.setdefault((step, torch.are_deterministic_algorithms_enabled(), allows_tf32()), [])
        for stage in stages:
            if stage.holds(variables):
                return stage
        with retrace.compile_lock, progress.showing("tracing a derivative"), retrace.without_modes():
            stages.append(Stage(self._from_cache(step, variables), step, self))
        return stages[-1]

    def _from_cache(self, step: Step, variables: Sequence[float]) -> Compiled:
        if (program := self.compiler.cache_key()) is None:
            return self._compile(step, variables)
        key = cache.digest(program, repr((self.source.signature, self.steps, step, self.saved, allows_tf32())))
        entries: list[tuple[str, bytes]] = pickle.loads(content) if (content := cache.read(key)) else []
        for guard, pickled in entries:
            if retrace.guard_function(guard)(variables):
                return pickle.loads(pickled)
        compiled = self._compile(step, variables)
        with suppress(TypeError, AttributeError, pickle.PicklingError):  # a fallback, or a graph with a subgraph
            cache.write(key, pickle.dumps([(compiled.guard, pickle.dumps(compiled)), *entries][:MOST_ENTRIES]))
        return compiled

    def _compile(self, step: Step, variables: Sequence[float]) -> Compiled:
        tape = record(self.source, (*self.steps, step), variables)
        with retrace.without_autocast():
            module, reads, kept = extract(tape, self.saved, keeps=any(tape.differentiable))
            run = self.compiler.compile_graph(module)
        return Compiled(tape.symbols.guard(), run, reads, tuple(tape.differentiable), kept)
