"""`mode="reduce-overhead"`: replay a program as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gk_backend.base.context import Decision
from gk_backend.compat import cuda_graphs
from gk_backend.compat.aot import Boxed
from gk_backend.program.steps import Program


def replayed(run: Boxed, program: Program, kind: str) -> Boxed:
    """`run` itself, if the program cannot be captured."""
    refusal = _refusal(program)
    verdict = Decision("replay", kind, "refused" if refusal else "a CUDA graph", refusal or "the mode asks for it")
    program.decisions.append(verdict)
    return run if refusal else _Replayed(run, program, kind)


def _refusal(program: Program) -> str | None:
    values = program.values().values()
    devices = {value.device for value in values if value.dtype is not None}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "its tensors are not all on one GPU"
    for value in values:
        if value.attrs.get("barrier") or value.attrs.get("target") == "aten._local_scalar_dense.default":
            return f"{value.name} is checked or read on the host"
        if value.attrs.get("final") or ("reason" in value.attrs and value.attrs.get("aliases")):
            return f"{value.name} may do work on the host, which a replay would skip"
    plain = all(value.dtype is not None or "size" in value.attrs for value in program.inputs)
    return "verify compares on the host" if program.options.verify else None if plain else "an input is not a tensor"


class _Replayed:
    def __init__(self, run: Boxed, program: Program, kind: str) -> None:
        device = next(value.device for value in program.values().values() if value.dtype is not None)
        written = [position for position, value in enumerate(program.inputs) if value.name in program.writes]
        self.run = run
        self.settings = kind, device.index or 0, () if kind == "backward" else cuda_graphs.static_inputs(), written
        self._replay: Callable[[list[Any]], Any] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._replay is None:
            self._replay = cuda_graphs.replaying(self.run, inputs, *self.settings)
        return self._replay(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replay": None}
