"""What every op has: a rule for its type, and a reference that says what it computes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from gk_backend.base.errors import GraphError
from gk_backend.ir import dtypes
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Record, Shape, Size

#: Told of two sizes that an op needs to be equal. It raises a GraphError if they cannot be.
Equate = Callable[[Size, Size], None]


@dataclass(eq=False)
class Type:
    shape: Shape
    dtype: Any  # a torch.dtype, or None for a value that is not a tensor
    strides: Shape | None = None  # set where the value's place in memory is fixed

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def type(self) -> str:
        if self.dtype is None:
            return "opaque"
        return f"{dtypes.name(self.dtype)}[{', '.join(map(str, self.shape))}]"


class Op(Record):
    """A frozen dataclass, whose fields are all that a node carries besides its operands."""

    name: str  # in dumps, and in the names of nodes

    def infer(self, equate: Equate, *operands: Any, **_: Any) -> Type:
        """The result's type, from one `Type` for each operand. Raises a GraphError if they do not fit."""
        raise NotImplementedError

    def reference(self, device: torch.device, *operands: Any, **_: Any) -> Any:
        """The result on that device, by PyTorch's own ops. The op's sizes have become numbers by then."""
        raise NotImplementedError

    def key(self) -> Hashable:
        """Equal for ops that give the same value."""
        return frozen(self)

    def shown(self) -> dict[str, Any]:
        """The fields for a dump: those that are neither at their default nor part of the result's type."""
        given = (field.name for field in fields(self) if field.repr and getattr(self, field.name) != field.default)  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in given}


class Elementwise(Op):
    """Each element comes from the same element of each operand."""

    cost: int = 1  # in additions


@dataclass(frozen=True)
class Declaration(Record):
    """The type of a value that no rule can infer, such as an input or the result of a library call."""

    shape: Shape
    dtype: Any
    strides: Shape | None
    opaque: bool = False  # a tensor that kernels cannot address
    sparse: bool = False
    size: Size | None = None  # for a Python integer, the size that it is

    @staticmethod
    def dense(shape: Sequence[Size], dtype: torch.dtype) -> Declaration:
        return Declaration(tuple(shape), dtype, sizes.dense_strides(shape))


NO_TENSOR = Declaration((), None, None)


@dataclass(frozen=True)
class Declared(Op):
    """An op that is told its type."""

    result: Declaration

    def infer(self, equate: Equate, *operands: Type) -> Type:
        return Type(self.result.shape, self.result.dtype, self.result.strides)

    def shown(self) -> dict[str, Any]:
        own = {name: value for name, value in super().shown().items() if name != "result"}
        return own if self.result.size is None else {**own, "size": self.result.size}


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise GraphError(complaint)


def same_shape(equate: Equate, first: Sequence[Size], second: Sequence[Size]) -> None:
    require(len(first) == len(second), "the ranks differ")
    for a, b in zip(first, second, strict=True):
        equate(a, b)


def broadcasts_to(equate: Equate, small: Sequence[Size], shape: Sequence[Size]) -> None:
    require(len(small) == len(shape), "the ranks differ")
    same_shape(equate, [b if a == 1 else a for a, b in zip(small, shape, strict=True)], shape)


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def frozen(value: Any) -> Hashable:
    """A key under which 0.0 and -0.0, or 1, 1.0 and True, stay apart."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(frozen, value))
    if isinstance(value, Record):
        return type(value), *map(frozen, vars(value).values())
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, (float, bool, complex)):
        return type(value).__name__, repr(value)
    return value if isinstance(value, Hashable) and not isinstance(value, torch.Tensor) else (id(value), None)
