"""Find the ops that eager has no kernel for, given their dtypes. As library calls they raise eager's own error."""

from __future__ import annotations

import re

from torch import fx

from gk_backend.base.causes import Library
from gk_backend.compat import miniature, operators
from gk_backend.frontend.externs import leave_to_library
from gk_backend.frontend.registry import expander_for

#: These take any dtype, or trust that their operands fit each other.
_NEVER_TRIED = r"graphkernel|aten\.(new_|_to_copy|\w+_(like|static)|\w+_backward\.)"


def leave_refused_to_library(graph: fx.Graph) -> None:
    for step in graph.nodes:
        name = operators.operator_name(step.target)
        if name and expander_for(name) and not (re.match(_NEVER_TRIED, name) or operators.is_view(step.target)):
            args, kwargs = fx.map_arg((step.args, step.kwargs), lambda operand: operand.meta.get("val"))
            if miniature.refuses_dtypes(step.target, args, kwargs):
                leave_to_library(step, Library.REFUSED_DTYPES)
