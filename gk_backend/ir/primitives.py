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


@dataclass(frozen=True, eq=False)
class Primitive(Elementwise):
    name: str
    arity: int
    dtypes: frozenset[torch.dtype]  # of its operands, which all agree
    function: Callable[..., torch.Tensor]
    cost: int = 1
    accuracy: Accuracy = Accuracy.ROUNDED
    boolean: bool = False  # whether the result is bool instead of the operands' dtype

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


def _maths(name: str, cost: int, arity: int = 1) -> Primitive:
    return Primitive(name, arity, FLOATS, getattr(torch, name), cost, Accuracy.FEW_ULP)


ADD = Primitive("add", 2, NUMBERS, torch.add)
SUB = Primitive("sub", 2, NUMBERS, torch.sub)
MUL = Primitive("mul", 2, NUMBERS, torch.mul)
DIV = Primitive("div", 2, FLOATS, torch.div, 4)
FMA = Primitive("fma", 3, FLOATS, _fma, accuracy=Accuracy.FEW_ULP)
TRUNC_DIV = Primitive("trunc_div", 2, INTEGERS, partial(torch.div, rounding_mode="trunc"), 30)
FMOD = Primitive("fmod", 2, NUMBERS, torch.fmod, LIBRARY)
POW = Primitive("pow", 2, NUMBERS, torch.pow, LIBRARY, Accuracy.FEW_ULP)
NEG = Primitive("neg", 1, NUMBERS, torch.neg)
ABS = Primitive("abs", 1, NUMBERS, torch.abs)
MAXIMUM = Primitive("maximum", 2, NUMBERS, torch.maximum, accuracy=Accuracy.EXACT)
MINIMUM = Primitive("minimum", 2, NUMBERS, torch.minimum, accuracy=Accuracy.EXACT)
COPYSIGN = Primitive("copysign", 2, FLOATS, torch.copysign, accuracy=Accuracy.EXACT)
NEXTAFTER = Primitive("nextafter", 2, FLOATS, torch.nextafter, LIBRARY)

EQUAL = Primitive("equal", 2, COMPUTABLE, torch.eq, boolean=True)
NOT_EQUAL = Primitive("not_equal", 2, COMPUTABLE, torch.ne, boolean=True)
LESS = Primitive("less", 2, NUMBERS, torch.lt, boolean=True)
LESS_EQUAL = Primitive("less_equal", 2, NUMBERS, torch.le, boolean=True)
IS_NAN = Primitive("is_nan", 1, FLOATS, torch.isnan, boolean=True)

BIT_AND = Primitive("bit_and", 2, INTEGERS | BOOLEANS, torch.bitwise_and, accuracy=Accuracy.EXACT)
BIT_OR = Primitive("bit_or", 2, INTEGERS | BOOLEANS, torch.bitwise_or, accuracy=Accuracy.EXACT)
BIT_XOR = Primitive("bit_xor", 2, INTEGERS | BOOLEANS, torch.bitwise_xor, accuracy=Accuracy.EXACT)
BIT_NOT = Primitive("bit_not", 1, INTEGERS | BOOLEANS, torch.bitwise_not)
SHIFT_LEFT = Primitive("shift_left", 2, INTEGERS, torch.bitwise_left_shift)
SHIFT_RIGHT = Primitive("shift_right", 2, INTEGERS, torch.bitwise_right_shift)
RANDOM_BITS = Primitive("random_bits", 4, frozenset({torch.int32}), _threefry, 70)

FLOOR = Primitive("floor", 1, FLOATS, torch.floor, accuracy=Accuracy.EXACT)
CEIL = Primitive("ceil", 1, FLOATS, torch.ceil, accuracy=Accuracy.EXACT)
TRUNC = Primitive("trunc", 1, FLOATS, torch.trunc, accuracy=Accuracy.EXACT)
ROUND = Primitive("round", 1, FLOATS, torch.round)

SQRT = _maths("sqrt", 5)
EXP = _maths("exp", INLINE)
LOG = _maths("log", INLINE)
TANH = _maths("tanh", INLINE)
ERF = _maths("erf", INLINE)
LOG1P = _maths("log1p", INLINE)
EXPM1 = _maths("expm1", INLINE)
SIN = _maths("sin", INLINE)
COS = _maths("cos", INLINE)
EXP2 = _maths("exp2", LIBRARY)
LOG2 = _maths("log2", LIBRARY)
LOG10 = _maths("log10", LIBRARY)
TAN = _maths("tan", LIBRARY)
ERFC = _maths("erfc", LIBRARY)
LGAMMA = _maths("lgamma", LIBRARY)
ASIN = _maths("asin", LIBRARY)
ACOS = _maths("acos", LIBRARY)
ATAN = _maths("atan", LIBRARY)
SINH = _maths("sinh", LIBRARY)
COSH = _maths("cosh", LIBRARY)
ASINH = _maths("asinh", LIBRARY)
ACOSH = _maths("acosh", LIBRARY)
ATANH = _maths("atanh", LIBRARY)
ATAN2 = _maths("atan2", LIBRARY, arity=2)
HYPOT = _maths("hypot", LIBRARY, arity=2)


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
