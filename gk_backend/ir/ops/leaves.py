"""Ops with no operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from gk_backend.ir import dtypes
from gk_backend.ir.spec import Declared, Equate, Op, Type
from gk_backend.symbolic.sizes import Size


class Leaf(Op):
    pass


@dataclass(frozen=True)
class Parameter(Declared, Leaf):
    name = "parameter"

    #: A tensor that forward saved for itself. The graph may write over it in a call where nothing else holds it.
    is_lent: bool = False


@dataclass(frozen=True)
class Constant(Leaf):
    """Stands outside a graph's list of ops."""

    value: Any

    def reference(self, device: torch.device) -> Any:
        return self.value

    def shown(self) -> dict[str, Any]:
        return {"value": self.value}


@dataclass(frozen=True)
class Scalar(Constant):
    """A number or a size, as a 0-d tensor."""

    name = "scalar"
    value: dtypes.Number | sympy.Expr
    dtype: torch.dtype

    def infer(self, equate: Equate) -> Type:
        return Type((), self.dtype)

    def reference(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(dtypes.converted(self.value, self.dtype), dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Tensor(Constant):
    name = "tensor"
    value: torch.Tensor
    opaque: bool = False  # kernels cannot address it

    def infer(self, equate: Equate) -> Type:
        return Type(tuple(self.value.shape), self.value.dtype, None if self.opaque else self.value.stride())


@dataclass(frozen=True)
class Tuple(Constant):
    """Any Python value that a graph returns."""

    name = "tuple"

    def infer(self, equate: Equate) -> Type:
        return Type((), None)


@dataclass(frozen=True)
class Iota(Leaf):
    """0, 1, 2, ... as int64."""

    name = "iota"
    length: Size

    def infer(self, equate: Equate) -> Type:
        return Type((self.length,), torch.int64)

    def reference(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self.length, device=device)
