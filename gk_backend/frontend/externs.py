"""What the compiler may assume about a library call, and why it is one."""

from __future__ import annotations

import re
from dataclasses import replace

import torch
from torch import fx

from gk_backend.base.causes import Library
from gk_backend.compat import operators
from gk_backend.ir import ops

#: In the `meta` of a step that must not be expanded: the cause.
LEFT_TO_LIBRARY = "graphkernel_library_reason"
_CAUSES = (
    (r"aten\._?(\w*mm|addmv|mv|dot|vdot|linear\w*)\.", Library.MATRIX_PRODUCT),
    (r"aten\.\w*conv(olution|\dd)", Library.CONVOLUTION),
    (r"aten\.\w*attention", Library.ATTENTION),
    (r"aten\.(sort|topk|searchsorted|kthvalue|_?unique\w*)\.", Library.SORT),
    (r"aten\.(nonzero|masked_select|_local_scalar_dense)\.", Library.DATA_DEPENDENT),
    (r"graphkernel\.unpadded", Library.PADDING),
    (r"aten\.(rand\w*|bernoulli|normal|uniform)", Library.RANDOM),
    (r"higher_order\.flex_attention", Library.FLEX_ATTENTION),
    (r"higher_order\.", Library.SUBGRAPH),
    (r"(?!aten\.|prims\.)", Library.FOREIGN),
)
_IDLE = r"aten\.(sym_|(new_)?empty|_assert_scalar|_assert_tensor|_sparse_coo_tensor_with_dims_and_tensors)"
_SEES_STORAGE = (
    r"aten\.(as_strided|view(_copy)?\.dtype|view_as_complex|sym_storage_offset|set_?\.|_sparse_\w*tensor)"
    r"|graphkernel\.unpadded"
    r"|(?!aten\.|prims\.|graphkernel\.)"
)


def leave_to_library(step: fx.Node, cause: Library) -> None:
    step.meta[LEFT_TO_LIBRARY] = cause


def library_cause(name: str) -> Library:
    return next((cause for pattern, cause in _CAUSES if re.match(pattern, name)), Library.NO_FORMULA)


def sees_storage(step: fx.Node) -> bool:
    """Whether an op may depend on where in its storage an operand starts, or may keep that storage."""
    return bool(re.match(_SEES_STORAGE, operators.operator_name(step.target) or "aten."))


def is_idle(step: fx.Node) -> bool:
    """Whether a step is a view, an allocation or arithmetic on Python numbers, which do no work."""
    name = operators.operator_name(step.target) or ""
    return _is_python(step) or operators.is_view(step.target) or bool(re.match(_IDLE, name))


def _is_python(step: fx.Node) -> bool:
    is_builtin = getattr(step.target, "__module__", "") in ("_operator", "math", "torch", "builtins")
    return is_builtin and operators.operator_name(step.target) is None


def with_traits(call: ops.Extern, step: fx.Node) -> ops.Extern:
    """The call, with all that the step's op tells of it."""
    if _is_python(step):
        return replace(call, idle=True, aliases=True)
    name = operators.operator_name(step.target) or ""
    asserts = bool(re.match(r"aten\.(_assert|_functional_assert|sym_constrain|_linalg_check)", name))
    writes = bool(operators.written_arguments(step.target))
    foreign = not name.startswith(operators.BUILT_IN)
    result = step.meta.get("val")
    # A sparse tensor keeps the tensors that it is built from, though no schema says so.
    wraps = isinstance(result, torch.Tensor) and result.layout != torch.strided
    return replace(
        call,
        idle=is_idle(step),
        effect=asserts or writes or foreign or not step.users or operators.is_random(step.target),
        barrier=asserts and "tensor_metadata" not in name,
        final=writes,
        aliases=wraps or not (asserts or operators.returns_new_tensors(step.target)),
    )
