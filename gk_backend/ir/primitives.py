"""The elementwise primitives. Each target prints every one; everything else is composed from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from gk_backend.base.words import Word
from gk_backend.ir import dtypes
from gk_backend.ir.dtypes import BOOLEANS, COMPUTABLE, FLOATS, INTEGERS, NUMBERS
from gk_backend.ir.spec import Elementwise, Equate, Type, require, same_shape

#: By name, which is also what generated code calls them.
PRIMITIVES: dict[str, Primitive] = {}


class Accuracy(Enum):
    EXACT = auto()  # the result always fits the operands' dtype, however narrow
    ROUNDED = auto()  # to the same bits as in eager
    FEW_ULP = auto()  # a kernel may differ a little from the reference


class Course(Enum):
    """How a result moves while an operand crosses a short range. `verify` carries rounding errors through by this."""

    MONOTONE = auto()  # its extremes are at the ends
    VALLEY = auto()  # at the ends or at 0
    WAVY = auto()  # it is smooth, but may turn
    ERRATIC = auto()  # it may jump or turn anywhere. This is never wrong, but checks the least


MONOTONE, VALLEY, WAVY, ERRATIC = Course


@dataclass(frozen=True, eq=False)
class Primitive(Elementwise):
    name: str
    course: Course
    arity: int
    dtypes: frozenset[torch.dtype]  # of its operands, which all agree
    function: Callable[..., torch.Tensor]  # its reference
    cost: int = 1  # in additions
    accuracy: Accuracy = Accuracy.ROUNDED
    boolean: bool = False  # whether the result is bool instead of the operands' dtype
    jumps_with: int | None = None  # the operand at whose 0 it leaves its course

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def infer(self, equate: Equate, first: Type, *others: Type) -> Type:
        require(len(others) + 1 == self.arity, f"it takes {self.arity} operands")
        require(first.dtype in self.dtypes, f"it does not take {dtypes.name(first.dtype)}")
        for other in others:
            require(other.dtype == first.dtype, "the dtypes differ")
            same_shape(equate, first.shape, other.shape)
        return Type(first.shape, torch.bool if self.boolean else first.dtype)

    def reference(self, device: torch.device, *operands: torch.Tensor) -> torch.Tensor:
        return self.function(*(x.to(device) for x in operands))

    # Each exists once and is compared by identity, so nothing may copy it.
    def resized(self, change: Any) -> Primitive:
        return self

    def key(self) -> Hashable:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def shown(self) -> dict[str, Any]:
        return {}


def _named(name: str) -> Primitive:
    return PRIMITIVES[name]


def _fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


def _threefry(key0: torch.Tensor, key1: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    """The first word of Threefry-2x32 with 20 rounds (Salmon et al., SC 2011)."""
    keys = key0, key1, key0 ^ key1 ^ 0x1BD11BDA
    a, b = row + key0, column + key1
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << turn | (b >> 32 - turn) & (1 << turn) - 1)
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a


#: The cost of a function that a kernel spells out, and of one for which it calls the maths library.
INLINE, LIBRARY = 16, 100


def _maths(name: str, course: Course, cost: int, arity: int = 1, jumps_with: int | None = None) -> Primitive:
    return Primitive(name, course, arity, FLOATS, getattr(torch, name), cost, Accuracy.FEW_ULP, jumps_with=jumps_with)


ADD = Primitive("add", MONOTONE, 2, NUMBERS, torch.add)
SUB = Primitive("sub", MONOTONE, 2, NUMBERS, torch.sub)
MUL = Primitive("mul", MONOTONE, 2, NUMBERS, torch.mul)
DIV = Primitive("div", MONOTONE, 2, FLOATS, torch.div, 4, jumps_with=1)
FMA = Primitive("fma", MONOTONE, 3, FLOATS, _fma, accuracy=Accuracy.FEW_ULP)
TRUNC_DIV = Primitive("trunc_div", MONOTONE, 2, INTEGERS, partial(torch.div, rounding_mode="trunc"), 30, jumps_with=1)
FMOD = Primitive("fmod", ERRATIC, 2, NUMBERS, torch.fmod, LIBRARY)
POW = Primitive("pow", MONOTONE, 2, NUMBERS, torch.pow, LIBRARY, Accuracy.FEW_ULP, jumps_with=0)
NEG = Primitive("neg", MONOTONE, 1, NUMBERS, torch.neg)
ABS = Primitive("abs", VALLEY, 1, NUMBERS, torch.abs)
MAXIMUM = Primitive("maximum", MONOTONE, 2, NUMBERS, torch.maximum, accuracy=Accuracy.EXACT)
MINIMUM = Primitive("minimum", MONOTONE, 2, NUMBERS, torch.minimum, accuracy=Accuracy.EXACT)
COPYSIGN = Primitive("copysign", MONOTONE, 2, FLOATS, torch.copysign, accuracy=Accuracy.EXACT, jumps_with=1)
NEXTAFTER = Primitive("nextafter", MONOTONE, 2, FLOATS, torch.nextafter, LIBRARY)

EQUAL = Primitive("equal", ERRATIC, 2, COMPUTABLE, torch.eq, boolean=True)
NOT_EQUAL = Primitive("not_equal", ERRATIC, 2, COMPUTABLE, torch.ne, boolean=True)
LESS = Primitive("less", MONOTONE, 2, NUMBERS, torch.lt, boolean=True)
LESS_EQUAL = Primitive("less_equal", MONOTONE, 2, NUMBERS, torch.le, boolean=True)
IS_NAN = Primitive("is_nan", MONOTONE, 1, FLOATS, torch.isnan, boolean=True)

BIT_AND = Primitive("bit_and", ERRATIC, 2, INTEGERS | BOOLEANS, torch.bitwise_and, accuracy=Accuracy.EXACT)
BIT_OR = Primitive("bit_or", ERRATIC, 2, INTEGERS | BOOLEANS, torch.bitwise_or, accuracy=Accuracy.EXACT)
BIT_XOR = Primitive("bit_xor", ERRATIC, 2, INTEGERS | BOOLEANS, torch.bitwise_xor, accuracy=Accuracy.EXACT)
BIT_NOT = Primitive("bit_not", MONOTONE, 1, INTEGERS | BOOLEANS, torch.bitwise_not)
SHIFT_LEFT = Primitive("shift_left", ERRATIC, 2, INTEGERS, torch.bitwise_left_shift)
SHIFT_RIGHT = Primitive("shift_right", ERRATIC, 2, INTEGERS, torch.bitwise_right_shift)
RANDOM_BITS = Primitive("random_bits", ERRATIC, 4, frozenset({torch.int32}), _threefry, 70)

FLOOR = Primitive("floor", MONOTONE, 1, FLOATS, torch.floor, accuracy=Accuracy.EXACT)
CEIL = Primitive("ceil", MONOTONE, 1, FLOATS, torch.ceil, accuracy=Accuracy.EXACT)
TRUNC = Primitive("trunc", MONOTONE, 1, FLOATS, torch.trunc, accuracy=Accuracy.EXACT)
ROUND = Primitive("round", MONOTONE, 1, FLOATS, torch.round)

SQRT = _maths("sqrt", MONOTONE, 5)
EXP = _maths("exp", MONOTONE, INLINE)
LOG = _maths("log", MONOTONE, INLINE)
TANH = _maths("tanh", MONOTONE, INLINE)
ERF = _maths("erf", MONOTONE, INLINE)
ONE_PLUS_EXP = Primitive("one_plus_exp", MONOTONE, 1, FLOATS, lambda x: 1 + x.exp(), INLINE, accuracy=Accuracy.FEW_ULP)
LOG1P = _maths("log1p", MONOTONE, INLINE)
EXPM1 = _maths("expm1", MONOTONE, INLINE)
SIN = _maths("sin", WAVY, INLINE)
COS = _maths("cos", WAVY, INLINE)
EXP2 = _maths("exp2", MONOTONE, LIBRARY)
LOG2 = _maths("log2", MONOTONE, LIBRARY)
LOG10 = _maths("log10", MONOTONE, LIBRARY)
TAN = _maths("tan", WAVY, LIBRARY)
ERFC = _maths("erfc", MONOTONE, LIBRARY)
LGAMMA = _maths("lgamma", WAVY, LIBRARY)
ASIN = _maths("asin", MONOTONE, LIBRARY)
ACOS = _maths("acos", MONOTONE, LIBRARY)
ATAN = _maths("atan", MONOTONE, LIBRARY)
SINH = _maths("sinh", MONOTONE, LIBRARY)
COSH = _maths("cosh", VALLEY, LIBRARY)
ASINH = _maths("asinh", MONOTONE, LIBRARY)
ACOSH = _maths("acosh", MONOTONE, LIBRARY)
ATANH = _maths("atanh", MONOTONE, LIBRARY)
ATAN2 = _maths("atan2", MONOTONE, LIBRARY, arity=2, jumps_with=0)
HYPOT = _maths("hypot", VALLEY, LIBRARY, arity=2)


class Combiner(Word):
    """How a reduction, a scan or a scatter puts two values together."""

    SUM = "sum"
    PROD = "prod"
    MAX = "max"
    MIN = "min"
    REPLACE = "replace"  # only for scatters: the last update wins

    @property
    def primitive(self) -> Primitive:
        return {Combiner.SUM: ADD, Combiner.PROD: MUL, Combiner.MAX: MAXIMUM, Combiner.MIN: MINIMUM}[self]

    def identity(self, dtype: torch.dtype) -> dtypes.Number:
        """The value that leaves the result unchanged."""
        if self in (Combiner.SUM, Combiner.PROD):
            return dtypes.converted(int(self is Combiner.PROD), dtype)
        if dtype == torch.bool:
            return self is Combiner.MIN
        if dtype in FLOATS:
            return math.inf if self is Combiner.MIN else -math.inf
        return torch.iinfo(dtype).max if self is Combiner.MIN else torch.iinfo(dtype).min

    @property
    def on_booleans(self) -> Combiner:
        """The combiner that does its work on 0 and 1 without leaving them."""
        return {Combiner.SUM: Combiner.MAX, Combiner.PROD: Combiner.MIN}.get(self, self)
