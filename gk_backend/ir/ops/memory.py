"""The ops that give a value a place in memory. Any other value has no layout."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gk_backend.ir.ops.views import Concat
from gk_backend.ir.spec import Declared, Equate, Op, Type, require
from gk_backend.symbolic.sizes import Shape, Size


@dataclass(frozen=True)
class Store(Op):
    """The operand in a buffer, with these strides."""

    name = "store"
    strides: Shape = field(repr=False)
    private: bool = False  # the buffer is shared with no other result
    effect: bool = False  # it is made only for the checks of its operand, and is never dead

    def infer(self, equate: Equate, x: Type) -> Type:
        require(len(self.strides) == x.rank, "it needs a stride for each axis")
        return Type(x.shape, x.dtype, self.strides)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, self.strides, dtype=x.dtype, device=device).copy_(x)


@dataclass(frozen=True)
class Joined(Op):
    """A concat that takes no work. Its operands are stores that nothing else reads, and they lie in its buffer."""

    name = "joined"
    axis: int

    def infer(self, equate: Equate, *parts: Type) -> Type:
        strides = parts[0].strides
        require(strides is not None and all(part.strides == strides for part in parts), "the strides differ")
        whole = Concat(self.axis).infer(equate, *parts)
        return Type(whole.shape, whole.dtype, strides)

    def reference(self, device: torch.device, *parts: Tensor) -> Tensor:
        whole = torch.cat(parts, self.axis)
        return whole.new_empty_strided(whole.shape, parts[0].stride()).copy_(whole)


@dataclass(frozen=True)
class AsStrided(Declared):
    """Another reading of the operand's memory."""

    name = "as_strided"
    offset: Size  # from the operand's own

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        assert self.result.strides is not None
        view = x.as_strided(self.result.shape, self.result.strides, x.storage_offset() + self.offset)
        return view.view(self.result.dtype)
