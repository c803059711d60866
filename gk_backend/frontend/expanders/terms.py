"""Nodes with Python's operators, so that an expander can be written as its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import sympy
import torch

from gk_backend.frontend.registry import Expansion
from gk_backend.ir import dtypes
from gk_backend.ir import primitives as p
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import Combiner, Primitive
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

Scalar: TypeAlias = "Term | dtypes.Number | sympy.Expr"


def _unary(op: Primitive) -> Callable[[Term], Term]:
    return lambda x: x.map(op)


def _binary(op: Primitive, swap: bool = False) -> Callable[[Term, Scalar], Term]:
    return lambda x, y: x.like(y).map(op, x) if swap else x.map(op, y)


@dataclass(frozen=True, eq=False)
class Term:
    """Each operator emits one primitive. Operands broadcast, and a number takes the other operand's dtype."""

    b: Expansion
    node: Node

    __add__, __sub__, __mul__, __truediv__ = map(_binary, (p.ADD, p.SUB, p.MUL, p.DIV))
    __radd__, __rmul__, __rsub__, __rtruediv__ = __add__, __mul__, _binary(p.SUB, True), _binary(p.DIV, True)
    __lt__, __le__, eq, ne = map(_binary, (p.LESS, p.LESS_EQUAL, p.EQUAL, p.NOT_EQUAL))
    __gt__, __ge__ = _binary(p.LESS, True), _binary(p.LESS_EQUAL, True)
    __and__, __or__, __xor__, maximum, minimum = map(_binary, (p.BIT_AND, p.BIT_OR, p.BIT_XOR, p.MAXIMUM, p.MINIMUM))
    __neg__, __invert__, abs, sqrt, floor = map(_unary, (p.NEG, p.BIT_NOT, p.ABS, p.SQRT, p.FLOOR))
    exp, expm1, log, log1p, tanh, erf = map(_unary, (p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH, p.ERF))

    def __bool__(self) -> bool:
        raise TypeError("the value of a term is not known until the graph runs")

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def floating(self) -> bool:
        return self.dtype in dtypes.FLOATS

    def map(self, op: Primitive, *others: Scalar) -> Term:
        return Term(self.b, self.b.map(op, self.node, *map(_value, others)))

    def like(self, value: Scalar) -> Term:
        """A number or a term, in this one's dtype."""
        return value.to(self.dtype) if isinstance(value, Term) else Term(self.b, self.b.constant(value, self.dtype))

    def to(self, dtype: torch.dtype) -> Term:
        return Term(self.b, self.b.cast(self.node, dtype))

    def rounded(self, dtype: torch.dtype) -> Term:
        """The nearest value that `dtype` holds, still in this term's dtype."""
        return self.to(dtype).to(self.dtype)

    def is_nan(self) -> Term:
        return self.map(p.IS_NAN) if self.floating else Term(self.b, self.b.constant(False, torch.bool, self.shape))

    def reshape(self, shape: Sequence[Size]) -> Term:
        return Term(self.b, self.b.reshape(self.node, shape))

    def expand(self, shape: Sequence[Size]) -> Term:
        return Term(self.b, self.b.broadcast_to(self.node, shape))

    def narrow(self, axis: int, start: Size, length: Size, step: Size = 1) -> Term:
        return Term(self.b, self.b.narrow(self.node, axis, start, length, step))

    def along(self, axis: int, rank: int) -> Term:
        return Term(self.b, self.b.along(self.node, axis, rank))

    def reduce(self, combiner: Combiner, axes: Sequence[int]) -> Term:
        """The reduced axes stay, with size 1. No axes means none."""
        return Term(self.b, self.b.reduce(combiner, self.node, axes, keep_dims=True)) if axes else self

    def sum(self, axes: Sequence[int]) -> Term:
        return self.reduce(Combiner.SUM, axes)

    def mean(self, axes: Sequence[int]) -> Term:
        return self.sum(axes) / self.count(axes)

    def count(self, axes: Sequence[int]) -> Size:
        return sizes.product(self.shape[axis] for axis in axes)


def _value(operand: Scalar) -> Value:
    return operand.node if isinstance(operand, Term) else operand


def where(condition: Term, chosen: Scalar, otherwise: Scalar) -> Term:
    return Term(condition.b, condition.b.select(condition.node, _value(chosen), _value(otherwise)))


def positions(b: Expansion, length: Size, axis: int, rank: int) -> Term:
    """0, 1, 2, ... along one axis; int32 where that provably suffices, since it takes half the vector lanes."""
    dtype = torch.int32 if b.proves_le(length, torch.iinfo(torch.int32).max) else torch.int64
    return Term(b, b.iota(length)).along(axis, rank).to(dtype)
