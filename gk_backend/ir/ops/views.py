"""Ops that only move elements, by a rule that does not depend on data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from gk_backend.ir.spec import Equate, Op, Type, broadcasts_to, replaced, require, same_shape
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Coordinates, reshaped
from gk_backend.symbolic.sizes import Shape


class View(Op):
    def source(self, at: Coordinates, shape: Shape) -> Coordinates:
        """Where an element of the view lies in its operand, which has that shape."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Shape = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        equate(x.numel, sizes.product(self.shape))
        return Type(self.shape, x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return x.reshape(self.shape)

    def source(self, at: Coordinates, shape: Shape) -> Coordinates:
        return reshaped(at, self.shape, shape)


@dataclass(frozen=True)
class BroadcastTo(View):
    """The operand has the same rank, or none."""

    name = "broadcast_to"
    shape: Shape = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        if x.rank:
            broadcasts_to(equate, x.shape, self.shape)
        return Type(self.shape, x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return x.to(device).expand(self.shape)

    def source(self, at: Coordinates, shape: Shape) -> Coordinates:
        return tuple(ZERO if extent == 1 else index for extent, index in zip(shape, at, strict=False))


@dataclass(frozen=True)
class Transpose(View):
    name = "transpose"
    perm: tuple[int, ...]

    def infer(self, equate: Equate, x: Type) -> Type:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} is not a permutation of its axes")
        return Type(tuple(x.shape[axis] for axis in self.perm), x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        return x.permute(self.perm)

    def source(self, at: Coordinates, shape: Shape) -> Coordinates:
        return tuple(at[self.perm.index(axis)] for axis in range(len(shape)))


@dataclass(frozen=True)
class Slice(View):
    """`out[i] = x[starts + steps * i]`."""

    name = "slice"
    starts: Shape
    steps: Shape
    shape: Shape = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        lengths = {len(self.starts), len(self.steps), len(self.shape)}
        require(lengths == {x.rank}, "it needs a start, a step and a length for each axis")
        return Type(self.shape, x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        for axis, (start, step, length) in enumerate(zip(self.starts, self.steps, self.shape, strict=True)):
            x = x.index_select(axis, start + step * torch.arange(length, device=x.device))
        return x

    def source(self, at: Coordinates, shape: Shape) -> Coordinates:
        return tuple(index * step + start for index, step, start in zip(at, self.steps, self.starts, strict=True))


@dataclass(frozen=True)
class Concat(Op):
    name = "concat"
    MOST_INLINED: ClassVar[int] = 16  # parts, since a kernel that reads it has code for each
    axis: int

    def infer(self, equate: Equate, first: Type, *others: Type) -> Type:
        length = first.shape[self.axis]
        for other in others:
            require(other.dtype == first.dtype, "the dtypes differ")
            require(other.rank == first.rank, "the ranks differ")
            same_shape(equate, replaced(first.shape, self.axis, 1), replaced(other.shape, self.axis, 1))
            length = sizes.add(length, other.shape[self.axis])
        return Type(replaced(first.shape, self.axis, length), first.dtype)

    def reference(self, device: torch.device, *parts: Tensor) -> Tensor:
        return torch.cat([part.to(device) for part in parts], self.axis)
