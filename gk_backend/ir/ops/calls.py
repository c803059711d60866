"""Ops that run outside kernels, on operands that are in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gk_backend.base.causes import Library, Reason
from gk_backend.compat import operators
from gk_backend.ir.ops.indexing import Policy, checked
from gk_backend.ir.spec import Declared, Equate, Op, Type, require
from gk_backend.symbolic.sizes import Shape, Size


@dataclass(frozen=True)
class Operand:
    """Stands for a node's input inside the arguments of a library call."""

    position: int


class Call(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class Extern(Declared, Call):
    """A library call."""

    name = "extern"
    target: str | Callable[..., Any]  # an overload's name, such as "aten.mm.default", or a function
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    reason: Reason = field(repr=False)  # why it is in no kernel
    idle: bool = False  # a view, an allocation or arithmetic on Python numbers, which does no work
    private: bool = False  # never shared with an equal call
    effect: bool = False  # never dead, and in order with other effects
    barrier: bool = False  # nothing that follows it may run before it
    final: bool = False  # it writes to an input, so it runs after everything else
    aliases: bool = False  # a result may share memory with an operand
    overwrites: int | None = None  # the operand whose buffer becomes its first result
    onednn: bool = False  # a matrix product that goes to oneDNN instead of BLAS
    native: bool = False  # it lists positions, which the CPU target does with its own code

    @property
    def target_name(self) -> str:
        return getattr(self.target, "__name__", str(self.target))

    @property
    def is_own_attention(self) -> bool:
        return self.reason.cause is Library.OWN_ATTENTION

    def reference(self, device: torch.device, *operands: Any) -> Any:
        return operators.resolve(self.target)(*_filled(self.args, operands), **_filled(self.kwargs, operands))


@dataclass(frozen=True)
class TupleGetItem(Declared, Call):
    """One result of a call that has several."""

    name = "tuple_get_item"
    index: int
    barrier: bool = False  # its sizes depend on data, so it is an effect that nothing later may pass

    def reference(self, device: torch.device, results: Sequence[Any]) -> Any:
        return results[self.index]


@dataclass(frozen=True)
class Plan(Call):
    """`(offsets, order)`: the positions of an index, grouped by their value.

    The operand is the index. With a recipe, the operands are constant inputs from which that makes it, and the plan
    is kept between calls.
    """

    name = "plan"
    count: Size  # of the rows that the index addresses
    policy: Policy
    label: str  # the op to name in an error
    dtype: torch.dtype = field(repr=False)  # of both results
    recipe: Callable[[Sequence[Tensor], Sequence[int]], Tensor] | None = None
    sizes: Shape = ()  # that the recipe takes

    def infer(self, equate: Equate, index: Type, *others: Type) -> Type:
        require(self.recipe or index.rank == 1, "the index is not one-dimensional")
        return Type((), None)

    def reference(self, device: torch.device, *operands: Tensor) -> tuple[Tensor, Tensor]:
        index = self.recipe(operands, self.sizes) if self.recipe else operands[0]
        rows, order = checked(index, self.count, self.policy, self.label).sort(stable=True)
        offsets = torch.searchsorted(rows, torch.arange(self.count + 1, device=index.device))
        return offsets.to(self.dtype), order.to(self.dtype)


def _filled(template: Any, operands: Sequence[Any]) -> Any:
    """The arguments of a library call, with its operands in place."""
    if isinstance(template, Operand):
        return operands[template.position]
    if type(template) is dict:
        return {key: _filled(item, operands) for key, item in template.items()}
    return type(template)(_filled(item, operands) for item in template) if type(template) in (list, tuple) else template
