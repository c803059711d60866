"""Eager's rules for dtypes: operands meet in a common one, and narrow types compute in a wider one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import sympy
import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.terms import Term
from gk_backend.frontend.registry import Expansion, Function, Unsupported, expander
from gk_backend.ir import dtypes
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes

#: The dtypes that do not reach every size, and how far they do.
_NARROW = {
    torch.float16: (-65504, 65504),
    **{
        each: (torch.iinfo(each).min, torch.iinfo(each).max)
        for each in (torch.uint8, torch.int8, torch.int16, torch.int32)
    },
}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic on bools is done on 0 and 1, so that the cast back makes a sum an OR and a product an AND."""
    return torch.int32 if dtype == torch.bool else dtypes.wide(dtype)


def term(b: Expansion, value: Value, dtype: torch.dtype) -> Term:
    return Term(b, b.cast(value, dtype) if isinstance(value, Node) else b.constant(_real(value), dtype))


def operand(b: Expansion, value: Value, dtype: torch.dtype) -> Term:
    """A value rounded to an op's common dtype, ready to be computed on."""
    return term(b, value, dtype).to(working_dtype(dtype))


def checked(b: Expansion, value: Any, dtype: torch.dtype) -> Any:
    """A `Scalar` argument. Eager refuses most that overflow the dtype, so those are left to it."""
    if isinstance(_real(value), (int, float)) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype in dtypes.FLOATS else torch.iinfo(dtype)
        if not (limits.min <= value <= limits.max or (dtype in dtypes.FLOATS and not math.isfinite(value))):
            raise Unsupported(f"{value} does not fit in {dtypes.name(dtype)}")
    elif isinstance(value, sympy.Expr) and dtype in _NARROW:
        low, high = _NARROW[dtype]
        if b.proves_le(low, value) and b.proves_le(value, high):
            return value
        if dtype != torch.int32:
            raise Unsupported(Library.RUN_TIME_ARGUMENT, f"a number that must fit in {dtypes.name(dtype)}")
        # Sizes often bound int32 indices, and almost always fit, so those ops stay fused.
        room = sizes.minimum(sizes.sub(high + 1, value), sizes.sub(value, low - 1))
        b.require_nonzero(sizes.maximum(room, 0), "a value cannot be converted to int32 without overflow")
    return value


def _real(value: Any) -> Any:
    if isinstance(value, complex):
        raise Unsupported("an argument is a complex number")
    return value


def is_number(value: object, *candidates: float) -> bool:
    """Whether the value is known now, and is one of the candidates if there are any."""
    return isinstance(value, (int, float)) and (not candidates or value in candidates)


def common_dtype(*values: Value) -> torch.dtype:
    """Tensors outrank 0-d tensors, which outrank numbers; a lower rank counts only if it is of a higher kind."""
    tiers = (
        [value.dtype for value in values if isinstance(value, Node) and value.rank],
        [value.dtype for value in values if isinstance(value, Node) and not value.rank],
        [_number_dtype(value) for value in values if not isinstance(value, Node)],
    )
    common, *lower = (reduce(torch.promote_types, tier) for tier in tiers if tier)
    for dtype in lower:
        if _kind(dtype) > _kind(common):
            common = dtype
    return common


def _number_dtype(value: dtypes.Number | sympy.Expr) -> torch.dtype:
    if isinstance(_real(value), float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(value, bool) else torch.int64


def _kind(dtype: torch.dtype) -> int:
    return (dtype != torch.bool) + dtype.is_floating_point


def results(b: Expansion, computed: Any) -> Any:
    """Terms as an expander's results: absent ones are dropped, and so are reduced axes that eager does not keep."""

    def fitted(result: Term, position: int) -> Node | None:
        if b.expected[position] is None:
            return None
        shape = b.result_shape(position)
        return result.node if result.rank == len(shape) else result.reshape(shape).node

    if isinstance(computed, Term):
        return fitted(computed, 0)
    return tuple(None if result is None else fitted(result, position) for position, result in enumerate(computed))


def formula(*names: str, promotes: bool = False) -> Callable[[Function], Function]:
    """Register a function of terms. Every tensor argument arrives in the working dtype of the op's first result.

    With `promotes`, the positional arguments, numbers too, are operands and are first rounded to that result's dtype.
    """

    def register(function: Function) -> Function:
        @expander(*names)
        @wraps(function)
        def expand(b: Expansion, *args: Any, **kwargs: Any) -> Any:
            dtype = next((result[1] for result in b.expected if result), torch.float32)

            def lifted(value: Any) -> Any:
                return term(b, value, working_dtype(dtype)) if isinstance(value, Node) else _real(value)

            operands = [operand(b, value, dtype) if promotes and value is not None else lifted(value) for value in args]
            return results(b, function(*operands, **{key: lifted(value) for key, value in kwargs.items()}))

        return function

    return register
