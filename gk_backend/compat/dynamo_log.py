"""What Dynamo knows and a backend is not told: graph breaks, recompiles, and the names of a graph's inputs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import utils
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from gk_backend.compat.dynamo import VOIDED
from gk_backend.compat.fuller_tracing import retreats
from gk_backend.compat.places import Frame, Place, frames_of, function_name, place_of_break, source_name

#: The reason of an event for a frame that `gk_backend.compile` has traced again.
RETREAT = "traced less fully"


class Event(NamedTuple):
    is_recompile: bool  # or else a graph break
    frames: tuple[Frame, ...]  # from the outermost inwards
    #: A break's is the title of its kind, which holds no name. Its explanation may have Dynamo's own objects in it.
    reason: str
    explanation: str = ""
    gives_up: bool = False  # on the rest of the function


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
            frames = (_frame(each.filename, each.lineno, each.name) for each in cause.user_stack)
            yield Event(False, tuple(frames), *_explained(cause.reason), cause.reason == "step_unsupported")
        for each in self._unseen(utils.get_compilation_metrics()):
            frame = _frame(each.co_filename, each.co_firstlineno, each.co_name)
            is_known = not self._is_trial or (each.co_name, frame) in self._functions
            self._functions.add((each.co_name, frame))
            if is_known and each.recompile_reason and VOIDED not in each.recompile_reason:
                check = re.sub(r"^\S+: |\s+#.*", "", each.recompile_reason.splitlines()[0])
                yield Event(True, (frame,), _path(check), check)
            if each.fail_type and each.fail_reason and re.search("Unsupported|Limit", each.fail_type):
                if each.fail_user_frame_filename:
                    frame = _frame(each.fail_user_frame_filename, each.fail_user_frame_lineno, each.co_name)
                yield Event(False, (frame,), *_explained(each.fail_reason), gives_up=True)
        for code, reason in self._unseen(list(retreats)):
            yield Event(False, (_frame(code.co_filename, code.co_firstlineno, code.co_name),), RETREAT, reason)

    def _unseen(self, records: list[Any]) -> list[Any]:
        new = [record for record in records if id(record) not in self._seen]
        self._seen.update({id(record): record for record in new})
        return new


class Rewrites:
    """Where the code that Dynamo makes of each function breaks. If that is inside a call, its own lines do not say."""

    def __init__(self) -> None:
        self.breaks: dict[int, Place] = {}  # by the id of the code
        self._kept: list[CodeType] = []
        self._latest: Any = utils.graph_break_reasons[-1:]
        self._noted: dict[Hashable, Place] = {}

    def watching(self) -> AbstractContextManager[Any]:
        return register_bytecode_hook(self._on_rewrite)

    def note_modules(self) -> None:
        """While a backend is called. By the time that the code is made, Dynamo has forgotten them."""
        if place := place_of_break():
            self._noted[current_frame()] = place

    def _on_rewrite(self, code: CodeType, new_code: CodeType) -> None:
        earlier, self._latest = self._latest, utils.graph_break_reasons[-1:]
        noted = self._noted.pop(current_frame(), Place(()))
        if self._latest and not (earlier and earlier[0] is self._latest[0]):
            frames = frames_of(self._latest[0].user_stack)
            if len(frames) > 1 and frames[0].file == code.co_filename:
                self.breaks[id(new_code)] = noted._replace(frames=frames)
                self._kept.append(new_code)


def current_frame() -> Hashable:
    """The same for a forward graph and its backward graph; None outside `torch.compile`."""
    return CompileContext.current_compile_id()


def inputs() -> list[tuple[str, bool, Any]]:
    """For each input of the graph being compiled, its name in the program, whether a module holds it, and its value."""
    try:
        arguments = InstructionTranslator.current_tx().output.graphargs
    except AttributeError:  # Dynamo is not tracing
        return []
    named = ((source_name(argument.source), argument.example) for argument in arguments)
    return [(_path(name), bool(re.search(r"\._(parameters|buffers)\[", name)), value) for name, value in named]


def forward_results() -> int | None:
    """How many outputs of the forward graph being compiled come before those that it saves for backward."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return None if metadata is None else metadata.num_forward


def _path(text: str) -> str:
    """With "L['self']._modules['norm']._parameters['bias']" as "norm.bias"."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", text)
    text = re.sub(r"\b[LG]\['(.*?)'\]", r"\1", text)
    return re.sub(r"___stack\d+", "temporary", re.sub(r"^(self|fn)\.", "", text))


def _frame(file: str | None, line: int | None, function: str | None) -> Frame:
    return Frame(file or "", line or 0, function_name(function or ""))


def _explained(reason: str) -> tuple[str, str]:
    """The title and the explanation, out of a message of many lines."""
    if reason.startswith("generic_jump"):
        return "Data-dependent branching", ""
    explanation = re.search(r"^\s*Explanation: (.*)", reason, re.MULTILINE)
    return reason.strip().partition("\n")[0], explanation[1] if explanation else ""
