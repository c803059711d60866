"""What Dynamo knows and a backend is not told: graph breaks, recompiles, and the names of a graph's inputs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from torch._dynamo import utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from gk_backend.compat.dynamo import VOIDED
from gk_backend.compat.fuller_tracing import retreats


class Event(NamedTuple):
    is_recompile: bool  # or else a graph break
    function: str
    file: str
    line: int
    reason: str
    hint: str = ""

    @property
    def place(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


class DynamoLog:
    """Reads Dynamo's own records. They hold the last 64 frames, so `news` should be asked after every graph."""

    def __init__(self, is_trial: bool) -> None:
        """To a trial run, a function is new even if it has been compiled before."""
        self._is_trial = is_trial
        self._seen: dict[int, Any] = {}  # keeps the records alive, so that their ids stay theirs
        self._functions: set[Hashable] = set()
        self._unseen([*utils.graph_break_reasons, *utils.get_compilation_metrics(), *retreats])

    def news(self) -> Iterator[Event]:
        for cause in self._unseen(utils.graph_break_reasons):
            frame = cause.user_stack[-1] if cause.user_stack else None
            place: tuple[str, str, int] = (
                (_function(frame.name), frame.filename, frame.lineno or 0) if frame else ("", "", 0)
            )
            yield Event(False, *place, *_explained(cause.reason))
        for frame in self._unseen(utils.get_compilation_metrics()):
            place = _function(frame.co_name or ""), frame.co_filename or "", frame.co_firstlineno or 0
            is_known = not self._is_trial or (frame.co_name, place) in self._functions
            self._functions.add((frame.co_name, place))
            if is_known and frame.recompile_reason and VOIDED not in frame.recompile_reason:
                yield Event(True, *place, _path(re.sub(r"^\S+: |\s+#.*", "", frame.recompile_reason.splitlines()[0])))
            if frame.fail_type and frame.fail_reason and re.search("Unsupported|Limit", frame.fail_type):
                place = place[0], frame.fail_user_frame_filename or place[1], frame.fail_user_frame_lineno or place[2]
                yield Event(False, *place, *_explained(frame.fail_reason))
        for code, reason in self._unseen(list(retreats)):
            why = f"`gk_backend.compile` had to trace it less fully: {reason}"
            yield Event(False, _function(code.co_name), code.co_filename, code.co_firstlineno, why)

    def _unseen(self, records: list[Any]) -> list[Any]:
        new = [record for record in records if id(record) not in self._seen]
        self._seen.update({id(record): record for record in new})
        return new


def current_frame() -> Hashable:
    """The same for a forward graph and its backward graph; None outside `torch.compile`."""
    return CompileContext.current_compile_id()


def input_names() -> list[tuple[str, bool]]:
    """For each input of the graph being compiled, its name in the program, and whether a module holds it."""
    try:
        arguments = InstructionTranslator.current_tx().output.graphargs
    except AttributeError:  # Dynamo is not tracing
        return []
    sources = [getattr(argument.source, "name", "") for argument in arguments]
    names = [source() if callable(source) else source for source in sources]  # a method in older versions
    return [(_path(name), bool(re.search(r"\._(parameters|buffers)\[", name))) for name in names]


def forward_results() -> int | None:
    """How many outputs of the forward graph being compiled come before those that it saves for backward."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return None if metadata is None else metadata.num_forward


def _path(text: str) -> str:
    """With "L['self']._modules['norm']._parameters['bias']" as "norm.bias"."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", text)
    text = re.sub(r"\b[LG]\['(.*?)'\]", r"\1", text)
    return re.sub(r"___stack\d+", "temporary", re.sub(r"^(self|fn)\.", "", text))


def _function(name: str) -> str:
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", name)


def _explained(reason: str) -> tuple[str, str]:
    """The cause and the first hint, out of a message of many lines."""
    if reason.startswith("generic_jump"):
        return "Data-dependent branching", ""
    explanation, hint = (re.search(rf"^\s*{part}: (.*)", reason, re.MULTILINE) for part in ("Explanation", "Hint"))
    return explanation[1] if explanation else reason.partition("\n")[0], hint[1] if hint else ""
