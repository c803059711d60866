"""The ops of the Kernel IR. It also has the LiteGraph's elementwise ops, where integer division by 0 must not trap."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from gk_backend.ir.dtypes import Number
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic.index import Axis, Index
from gk_backend.symbolic.sizes import Size


class ScalarOp:
    name: ClassVar[str]
    cost: ClassVar[int] = 1  # in additions

    @property
    def indices(self) -> list[Index]:
        """Those that it evaluates."""
        return []


@dataclass(frozen=True)
class Const(ScalarOp):
    name, cost = "const", 0
    number: Number


@dataclass(frozen=True)
class OfIndex(ScalarOp):
    index: Index

    @property
    def indices(self) -> list[Index]:
        return [self.index]


class Position(OfIndex):
    """The value of an index, as int64."""

    name = "index"


class Negative(OfIndex):
    """Whether an index is below 0."""

    name = "negative"


@dataclass(frozen=True)
class Access:
    slot: int  # among the kernel's buffers
    address: Index  # in elements


@dataclass(frozen=True)
class Load(ScalarOp):
    """Args: [guard]. An element; 0, and no access, where the guard is false."""

    name = "load"
    access: Access

    @property
    def indices(self) -> list[Index]:
        return [self.access.address]


@dataclass(frozen=True)
class Check(ScalarOp):
    """Args: a value, [guard]. It fails only where the guard holds."""

    label: str  # the op to name in the error


@dataclass(frozen=True)
class InRange(Check):
    """An index as int64, counted from the front."""

    name = "checked"
    extent: Size
    wraps: bool = False


class Divisor(Check):
    """The value, which must not be 0."""

    name = "divisor"


@dataclass(frozen=True)
class After(ScalarOp):
    """Args: a value, and checks whose results nothing reads. It gives the value, and keeps them alive."""

    name, cost = "after", 0


@dataclass(frozen=True)
class Reduction(ScalarOp):
    """Its argument's values along some axes, combined."""

    name = "reduce"
    combiner: Combiner
    axes: tuple[Axis, ...]

    @property
    def indices(self) -> list[Index]:
        return [limit for axis in self.axes for limit in axis.limits]


@dataclass(frozen=True)
class Running(ScalarOp):
    """Its argument's total so far along its ragged axis. It is evaluated once for each element."""

    name = "running"
    combiner: Combiner
    address: Index  # of its result, which gives it its axes

    @property
    def indices(self) -> list[Index]:
        return [self.address]


@dataclass(frozen=True)
class Narrow(ScalarOp):
    """Its argument, rounded or wrapped to a dtype and then widened again."""

    name = "narrow"
    dtype: torch.dtype
