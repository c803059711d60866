"""Calls that Dynamo puts in its graph without looking into them."""

from __future__ import annotations

from types import FunctionType

import torch
from torch import fx

from gk_backend.compat import traced
from gk_backend.compat.operators import is_foreign


def is_opaque(call: fx.Node) -> bool:
    """A library's op, a Triton kernel, or what was given to `allow_in_graph`."""
    if not isinstance(call.target, FunctionType):
        return is_foreign(call.target)
    package = (call.target.__module__ or "").partition(".")[0]
    return package not in ("torch", "gk_backend") or call.target.__name__ == "trampoline_autograd_apply"


def hides_a_backward(call: fx.Node) -> bool:
    """Whether an opaque call left a node in autograd's graph that is not one of ATen's formulas."""
    if not is_opaque(call):
        return False
    pending = [result.grad_fn for result in traced.tensors([call])]
    seen = {operand.grad_fn for operand in traced.tensors(call.all_input_nodes)} - {*pending}  # it may write one
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if getattr(torch._C._functions, type(node).__name__, None) is not type(node):
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False
