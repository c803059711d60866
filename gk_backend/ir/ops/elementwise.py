"""The elementwise ops whose operands and result may differ in dtype, which a primitive's cannot."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gk_backend.ir import dtypes
from gk_backend.ir.spec import Elementwise, Equate, Type, require, same_shape


@dataclass(frozen=True)
class Select(Elementwise):
    name = "select"

    def infer(self, equate: Equate, condition: Type, a: Type, b: Type) -> Type:
        require(condition.dtype == torch.bool, "the condition is not bool")
        require(a.dtype == b.dtype, "the dtypes differ")
        same_shape(equate, condition.shape, a.shape)
        same_shape(equate, a.shape, b.shape)
        return Type(a.shape, a.dtype)

    def reference(self, device: torch.device, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition.to(device), a.to(device), b.to(device))


@dataclass(frozen=True)
class Cast(Elementwise):
    name = "cast"
    dtype: torch.dtype = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        return _as(x, self.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return x.to(device, self.dtype)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits, in another dtype of the same width."""

    name = "bitcast"
    dtype: torch.dtype = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        return _as(x, self.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return x.view(self.dtype)


def _as(x: Type, dtype: torch.dtype) -> Type:
    require(dtype in dtypes.COMPUTABLE, f"kernels do not compute on {dtypes.name(dtype)}")
    return Type(x.shape, dtype)
