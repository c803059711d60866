"""The elementwise primitives. Each target prints every row; everything else is composed from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from gk_backend.base.words import Word
from gk_backend.ir.dtypes import BOOLEANS, COMPUTABLE, FLOATS, INTEGERS, NUMBERS


@dataclass(frozen=True)
class Primitive:
    arity: int
    dtypes: frozenset[torch.dtype]  # of its operands, which all agree
    reference: Callable[..., torch.Tensor]
    cost: int = 1  # in additions
    boolean: bool = False  # whether the result is bool instead of the operands' dtype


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


_INLINE_MATHS = ("exp", "log", "tanh", "erf", "log1p", "expm1", "sin", "cos")
_LIBRARY_MATHS = (
    *("exp2", "log2", "log10", "tan", "erfc", "lgamma"),
    *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, NUMBERS, torch.add),
    "sub": Primitive(2, NUMBERS, torch.sub),
    "mul": Primitive(2, NUMBERS, torch.mul),
    "div": Primitive(2, FLOATS, torch.div, 4),
    "fma": Primitive(3, FLOATS, _fma),
    "trunc_div": Primitive(2, INTEGERS, partial(torch.div, rounding_mode="trunc"), 30),
    "fmod": Primitive(2, NUMBERS, torch.fmod, 100),
    "pow": Primitive(2, NUMBERS, torch.pow, 100),
    "neg": Primitive(1, NUMBERS, torch.neg),
    "abs": Primitive(1, NUMBERS, torch.abs),
    "maximum": Primitive(2, NUMBERS, torch.maximum),
    "minimum": Primitive(2, NUMBERS, torch.minimum),
    "copysign": Primitive(2, FLOATS, torch.copysign),
    "equal": Primitive(2, COMPUTABLE, torch.eq, boolean=True),
    "not_equal": Primitive(2, COMPUTABLE, torch.ne, boolean=True),
    "less": Primitive(2, NUMBERS, torch.lt, boolean=True),
    "less_equal": Primitive(2, NUMBERS, torch.le, boolean=True),
    "is_nan": Primitive(1, FLOATS, torch.isnan, boolean=True),
    "bit_and": Primitive(2, INTEGERS | BOOLEANS, torch.bitwise_and),
    "bit_or": Primitive(2, INTEGERS | BOOLEANS, torch.bitwise_or),
    "bit_xor": Primitive(2, INTEGERS | BOOLEANS, torch.bitwise_xor),
    "bit_not": Primitive(1, INTEGERS | BOOLEANS, torch.bitwise_not),
    "shift_left": Primitive(2, INTEGERS, torch.bitwise_left_shift),
    "shift_right": Primitive(2, INTEGERS, torch.bitwise_right_shift),
    "random_bits": Primitive(4, frozenset({torch.int32}), _threefry, 70),
    "sqrt": Primitive(1, FLOATS, torch.sqrt, 5),
    **{name: Primitive(1, FLOATS, getattr(torch, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{name: Primitive(1, FLOATS, getattr(torch, name), 16) for name in _INLINE_MATHS},
    **{name: Primitive(1, FLOATS, getattr(torch, name), 100) for name in _LIBRARY_MATHS},
    **{name: Primitive(2, FLOATS, getattr(torch, name), 100) for name in ("atan2", "hypot", "nextafter")},
}


class Combiner(Word):
    SUM = "sum"
    PROD = "prod"
    MAX = "max"
    MIN = "min"
    REPLACE = "replace"  # only for scatters: the last update wins


#: The primitive behind each combiner of a reduction or a scatter.
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
