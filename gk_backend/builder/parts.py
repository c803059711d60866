"""A tensor of any public dtype, as nodes that kernels compute on.

A complex tensor is its real and imaginary parts, which memory holds side by side along one more axis.
A uint16, uint32 or uint64 tensor is the signed integer with the same bits. Any other is one node.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from gk_backend.ir import dtypes, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import Node
from gk_backend.ir.spec import require
from gk_backend.symbolic.sizes import Shape, Size

COMPLEX = {torch.complex64: torch.float32, torch.complex128: torch.float64}
UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
PUBLIC_DTYPES = dtypes.COMPUTABLE | COMPLEX.keys() | UNSIGNED.keys()


@dataclass(frozen=True)
class Parts:
    dtype: torch.dtype
    nodes: tuple[Node, ...]

    @staticmethod
    def of(node: Node) -> Parts:
        return Parts(node.dtype, (node,))

    @property
    def node(self) -> Node:
        """The one node of an ordinary dtype."""
        require(self.dtype in dtypes.COMPUTABLE, f"it does not take {dtypes.name(self.dtype)}")
        return self.nodes[0]

    @property
    def shape(self) -> Shape:
        return self.nodes[0].shape

    @property
    def rank(self) -> int:
        return len(self.shape)


def partwise(function: Callable[..., Node], *operands: Parts) -> Parts:
    """Apply an op that only moves or adds values to each part."""
    require(len({x.dtype for x in operands}) == 1, "the dtypes differ")
    return Parts(operands[0].dtype, tuple(map(function, *(x.nodes for x in operands))))


def stored_type(shape: Sequence[Size], dtype: torch.dtype) -> tuple[Shape, torch.dtype]:
    return ((*shape, 2), COMPLEX[dtype]) if dtype in COMPLEX else (tuple(shape), UNSIGNED.get(dtype, dtype))


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with its `stored_type`."""
    if tensor.dtype in COMPLEX:
        return torch.view_as_real(tensor)
    return tensor.view(UNSIGNED[tensor.dtype]) if tensor.dtype in UNSIGNED else tensor


def as_declared(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in COMPLEX:
        return torch.view_as_complex(stored)
    return stored.view(dtype) if dtype in UNSIGNED else stored


def unpack(b: Composer, stored: Node, dtype: torch.dtype) -> Parts:
    if dtype not in COMPLEX:
        return Parts(dtype, (stored,))
    return Parts(dtype, tuple(b.reshape(b.narrow(stored, stored.rank - 1, i, 1), stored.shape[:-1]) for i in (0, 1)))


def pack(b: Composer, x: Parts) -> Node:
    return b.concat([b.reshape(part, (*x.shape, 1)) for part in x.nodes], -1) if x.dtype in COMPLEX else x.nodes[0]


def natural_dtype(number: Any) -> torch.dtype:
    """The dtype of a number that meets no tensor."""
    return {bool: torch.bool, float: torch.float32, complex: torch.complex64}.get(type(number), torch.int64)


def held(number: Any, dtype: torch.dtype) -> Any:
    """A number as the Python type for `dtype`. Floats round; any other change is an error."""
    if dtype in COMPLEX:
        return complex(held(number.real, COMPLEX[dtype]), held(number.imag, COMPLEX[dtype]))
    real, complaint = number.real, f"{dtypes.name(dtype)} cannot hold {number!r}"
    require(number.imag == 0, complaint)
    if dtype in dtypes.FLOATS:
        require(not torch.finfo(dtype).max < abs(real) < math.inf, complaint)
        return float(real)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    require(low <= real <= high and real == int(real), complaint)
    return bool(real) if dtype == torch.bool else int(real)


def constant(b: Composer, number: Any, dtype: torch.dtype) -> Parts:
    """A Python number or a size."""
    if isinstance(number, sympy.Expr):
        return cast(b, Parts.of(b.constant(number, torch.int64)), dtype)
    number = held(number, dtype)
    if dtype in COMPLEX:
        return Parts(dtype, tuple(b.constant(part, COMPLEX[dtype]) for part in (number.real, number.imag)))
    return Parts(dtype, (b.constant(number, UNSIGNED.get(dtype, dtype)),))


def cast(b: Composer, x: Parts, dtype: torch.dtype) -> Parts:
    first = x.nodes[0]
    if x.dtype == dtype:
        return x
    if dtype in COMPLEX:
        if x.dtype in COMPLEX:
            return Parts(dtype, tuple(b.cast(part, COMPLEX[dtype]) for part in x.nodes))
        return Parts(dtype, (cast(b, x, COMPLEX[dtype]).node, b.constant(0, COMPLEX[dtype], x.shape)))
    if x.dtype in COMPLEX and dtype == torch.bool:
        return Parts.of(b.bit_or(*(b.cast(part, torch.bool) for part in x.nodes)))
    if x.dtype == torch.uint64 and dtype in dtypes.FLOATS:
        first = _float_of_uint64(b, first, dtypes.wide(dtype))
    elif x.dtype in (torch.uint16, torch.uint32):
        first = b.bit_and(b.cast(first, torch.int64), torch.iinfo(x.dtype).max)
    elif dtype in UNSIGNED and first.dtype in dtypes.FLOATS:
        wide = b.widen(first)
        first = b.cast(b.select(b.greater_equal(wide, 2.0**63), b.sub(wide, 2.0**64), wide), torch.int64)
    return Parts(dtype, (b.cast(first, UNSIGNED.get(dtype, dtype)),))


def _float_of_uint64(b: Composer, bits: Node, dtype: torch.dtype) -> Node:
    # Halving keeps the lowest bit, so that the result is still rounded only once.
    half = b.bit_or(b.bit_and(b.map(primitives.SHIFT_RIGHT, bits, 1), (1 << 63) - 1), b.bit_and(bits, 1))
    return b.select(b.less(bits, 0), b.mul(b.cast(half, dtype), 2), b.cast(bits, dtype))
