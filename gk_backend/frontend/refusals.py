"""Find the ops that eager has no kernel for, given their dtypes. As library calls they raise eager's own error."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from gk_backend.compat import miniature, operators
from gk_backend.frontend.externs import leave_to_library
from gk_backend.frontend.registry import expander_for

#: Other errors come from the miniature's shapes, or from an op that is deterministic only when it is generated.
_ABOUT_DTYPES = r"(?is)(?!.*deterministic).*(type|not implemented|support|bool|float|double|half|integ|\blong)"
#: These take any dtype, or trust that their operands fit each other.
_NEVER_TRIED = r"graphkernel|aten\.(new_|_to_copy|\w+_(like|backward|unpool|static))"


def leave_refused_to_library(graph: fx.Graph) -> None:
    for step in graph.nodes:
        name = operators.operator_name(step.target)
        if name and expander_for(name) and not (re.match(_NEVER_TRIED, name) or operators.is_view(step.target)):
            args, kwargs = fx.map_arg((step.args, step.kwargs), lambda operand: operand.meta.get("val"))
            if _is_refused(step.target, args, kwargs):
                leave_to_library(step, "eager refuses its dtypes")


def _is_refused(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    def refuses(on_cpu: bool) -> bool:
        found = miniature.outcome(op, args, kwargs, on_cpu)
        return isinstance(found, str) and bool(re.match(_ABOUT_DTYPES, found))

    # A GPU would load a kernel for each trial. In these common cases it takes whatever a CPU takes.
    dtypes = {each.dtype for each in miniature.tensors_in(args, kwargs)} - {torch.int64}
    is_usual = operators.is_pointwise(str(op)) or (len(dtypes) == 1 and dtypes.pop().is_floating_point)
    return (not is_usual or refuses(on_cpu=True)) and refuses(on_cpu=False)
