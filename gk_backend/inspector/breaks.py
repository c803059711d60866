"""Graph breaks and recompiles in the user's terms. Dynamo gives only text, so they are told apart by pattern.

Its own explanations and hints are left out: they are about its settings and its objects.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gk_backend.base.advice import Advice
from gk_backend.compat.dynamo_log import RETREAT, Event
from gk_backend.compat.places import Frame, Place
from gk_backend.compat.running import is_program
from gk_backend.inspector.quantities import clipped
from gk_backend.inspector.sites import Site, Sites
from gk_backend.inspector.why_not import WhyNot, counted, sentence

_TRAINING = "it calls `backward`, `step` or `zero_grad`. That is expected, and each piece is compiled"
#: For a pattern of "title: explanation", what to say instead, and what helps.
_BREAKS: dict[str, tuple[str, Advice | None]] = {
    rf"^{RETREAT}: (.*)": (r"`gk_backend.compile` had to trace it less fully: \1", None),
    r"^Data-dependent branching": ("the code branches on a tensor's value", Advice.SELECT),
    r"^Dynamic shape operator: .*`aten\.nonzero": ("a mask selects, so a size depends on data", Advice.FULL_GRAPH),
    r"^Dynamic shape operator: .*`aten\._?(\D\w+?)\d?\.": (
        r"the size of `\1`'s result depends on data",
        Advice.FULL_GRAPH,
    ),
    r"^Unsupported Tensor\.item|^Data dependent operator: .*_local_scalar_dense": (
        "a tensor's value becomes a Python number",
        Advice.FULL_GRAPH,
    ),
    r"^Tensor\.tolist\(\)": ("a tensor becomes a Python list", None),
    r"^using `torch\.autograd\.grad` with .*trace_autograd_ops": ("it calls `torch.autograd.grad`", Advice.WHOLE),
    r"Tensor\.backward\(\)|Optimizer\.zero_grad": (_TRAINING, None),
    r"builtin operator `print`": ("it prints", Advice.MOVE_OUT),
    r"^logging\.Logger method": ("it logs", Advice.MOVE_OUT),
    r"^Skip \w+ `torch\.compiler\.disable": ("it calls a function under `torch.compiler.disable`", None),
    r"^Call to `torch\._dynamo\.graph_break": ("it calls `graph_break()`", Advice.ALLOW),
    r"^Attempted to wrap RNN": ("Dynamo does not trace `nn.RNN`, `nn.GRU` or `nn.LSTM`", Advice.ISOLATE),
    r"(?:marked that the function|trace the builtin|trace builtin operator) `([\w.]*\w)\.?`": (
        r"Dynamo does not trace `\1`",
        None,
    ),
    r"no traceable __call__|of class `ufunc`": ("it calls compiled code of another library", Advice.USE_TORCH),
    r"trace method `(\w+)` of class `(\w+)`": (r"Dynamo does not trace `\2.\1`", None),
    r"recompile.limit|RecompileLimit": ("it was compiled too often", None),
    r"^step_unsupported": ("Dynamo cannot trace this line", Advice.ISOLATE),
}
_RECOMPILES = {
    r"^tensor '(.*)' (size|stride) mismatch at index (\d+)\. expected (\d+), actual (\d+)": (
        r"the \2 of axis \3 of `\1` changed from \4 to \5"
    ),
    r"^tensor '(.*)' (rank|dtype) mismatch\. expected (\w+), actual (\w+)": r"the \2 of `\1` changed from \3 to \4",
    r"^tensor '(.*)' requires_grad mismatch": r"`\1` changed in whether it needs a gradient",
    r"^tensor '(.*)' dispatch key set mismatch": r"`\1` is on another device, or under another mode",
    r"^___check_(?:type|obj)_id\((.*?), \d+\)": r"`\1` is another object, or of another type",
    r"^expected type of '(.*)' to be a tensor": r"`\1` is no longer a tensor",
    r"^GLOBAL_STATE changed: (.*?)\s*$": r"PyTorch's `\1` changed",
}
#: `dynamic=True` leaves sizes of 0 and 1, and those of parameters, as they are.
_RESIZED = re.compile(r"^(?!.*\._parameters).* size mismatch at index \d+\. expected (?![01],)\d+, actual (?![01]\b)")
_FULLER = Advice.FULL_GRAPH, Advice.WHOLE
_INTERNALS = re.compile(r"\w+(Variable|Tracker|Source)\b|0x[0-9a-f]{6,}")


def graph_breaks(events: Sequence[Event], sites: Sites) -> list[WhyNot]:
    """Dynamo meets one break again in each frame of the stack, and at each recompile."""
    by_line: dict[tuple[str, int] | None, list[Event]] = {}
    for event in (each for each in events if not each.is_recompile):
        by_line.setdefault(event.frames[-1][:2] if event.frames else None, []).append(event)
    found = [_graph_break(group, sites) for group in by_line.values()]
    expected = [each for each in found if _TRAINING in each.sentence]
    found = [each for each in found if each not in expected] + counted(expected)
    if any(event.reason == RETREAT for event in events):  # it is traced as fully as it can be
        return [replace(each, remedy=None) if each.remedy in _FULLER else each for each in found]
    if all(each.remedy is Advice.FULL_GRAPH for each in found):
        return found
    return [replace(each, remedy=Advice.WHOLE) if each.remedy in _FULLER else each for each in found]


def _graph_break(group: Sequence[Event], sites: Sites) -> WhyNot:
    event = max(group, key=lambda each: (bool(each.explanation), len(each.frames)))
    places = [sites.of(Place(each.frames), Site()) for each in group]
    clause, remedy = _plainer(event)
    # What PyTorch does inside, the user's line cannot change.
    if event.frames and not is_program(event.frames[-1].file):
        is_optimiser = event.frames[-1].file.endswith("optimizer.py")
        clause, remedy = _TRAINING if is_optimiser else clause, None if remedy and remedy.edits_the_line else remedy
    if any(each.gives_up for each in group):
        clause = f"{clause.rstrip('.')}. The rest of the function then runs in eager"
    elif remedy is Advice.ISOLATE:
        remedy = None
    fact = f"The graph breaks in `{_function(event.frames)}`"
    return sentence("graph break", fact, clause, remedy, [site for site in places if site.own] or places)


def _plainer(event: Event) -> tuple[str, Advice | None]:
    for pattern, (wording, remedy) in _BREAKS.items():
        if found := re.search(pattern, f"{event.reason}: {event.explanation}"):
            return found.expand(wording), remedy
    title = "" if _INTERNALS.search(event.reason) else f" ({clipped(event.reason.rstrip('.'), 120)})"
    return f"Dynamo cannot trace this line{title}", None


def recompiles(events: Sequence[Event], sites: Sites, is_one_call: bool) -> list[WhyNot]:
    """Within one call, a function is compiled again for layers of other widths. Fixed sizes serve those better."""
    found = []
    for event in (each for each in events if each.is_recompile):
        matches = ((re.search(pattern, event.reason), wording) for pattern, wording in _RECOMPILES.items())
        otherwise = f"this no longer holds: `{clipped(event.reason, 160)}`"
        clause = next((match.expand(wording) for match, wording in matches if match), otherwise)
        remedy = Advice.DYNAMIC if _RESIZED.search(event.explanation) and not is_one_call else None
        fact, site = f"`{_function(event.frames)}` was compiled again", sites.of(Place(event.frames), Site())
        found.append(sentence("recompile", fact, clause.replace("the size of axis", "axis"), remedy, [site]))
    return counted(found)


def _function(frames: Sequence[Frame]) -> str:
    own = [frame for frame in frames if is_program(frame.file)] or frames
    return own[-1].function if own else "a function"
