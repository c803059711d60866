"""Comparisons, logical and bitwise ops, selection and casts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from gk_backend.frontend.expanders.promotion import checked, common_dtype, operand, term
from gk_backend.frontend.expanders.terms import Term, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir import primitives
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import PRIMITIVES, Primitive

_COMPARISONS: dict[str, Callable[..., Term]] = {
    "eq": Term.eq,
    "ne": Term.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": Term.is_nan,
    "isinf": lambda x: _equals_infinity(x.abs(), math.inf),
    "isposinf": lambda x: _equals_infinity(x, math.inf),
    "isneginf": lambda x: _equals_infinity(x, -math.inf),
    "signbit": lambda x: (x.like(1).map(primitives.COPYSIGN, x) if x.floating else x) < 0,
}

#: Their operands have the result's dtype, which for the logical ops is bool.
_BIT_OPS = {
    **{
        f"{family}_{op}": PRIMITIVES[f"bit_{op}"]
        for family in ("bitwise", "logical")
        for op in ("and", "or", "xor", "not")
    },
    "bitwise_left_shift": primitives.SHIFT_LEFT,
    "bitwise_right_shift": primitives.SHIFT_RIGHT,
    "__lshift__": primitives.SHIFT_LEFT,
    "__rshift__": primitives.SHIFT_RIGHT,
}


def _equals_infinity(x: Term, infinity: float) -> Term:
    return x.eq(infinity) if x.floating else x.is_nan()


def _comparison(compare: Callable[..., Term]) -> Callable[..., Node]:
    def expand(b: Expansion, *values: Value) -> Node:
        dtype = common_dtype(*values)
        return compare(*(operand(b, value, dtype) for value in values)).node

    return expand


def _bit_op(op: Primitive) -> Callable[..., Node]:
    def expand(b: Expansion, *values: Value) -> Node:
        if b.result_dtype() not in op.dtypes:
            raise Unsupported("the operands are not integers")
        return b.map(op, *(term(b, value, b.result_dtype()).node for value in values))

    return expand


for _name, _compare in _COMPARISONS.items():
    expander(_name)(_comparison(_compare))
for _name, _op in _BIT_OPS.items():
    expander(_name)(_bit_op(_op))


@expander("where.self")
def select(b: Expansion, condition: Node, x: Value, y: Value) -> Node:
    return where(term(b, condition, torch.bool), term(b, x, b.result_dtype()), term(b, y, b.result_dtype())).node


@expander("masked_fill")
def masked_fill(b: Expansion, x: Node, mask: Node, value: Value) -> Node:
    return select(b, mask, checked(b, value, x.dtype), x)


@expander("_to_copy", "prims.convert_element_type")
def convert(b: Expansion, x: Node, dtype: torch.dtype | None = None, **options: Any) -> Node:
    if b.device != x.device:
        raise Unsupported("it copies between devices")
    if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
        raise Unsupported("its result is pinned or not strided")
    return b.cast(x, b.result_dtype())
