"""Ops that combine values along an axis. They take only the wide dtypes that a kernel accumulates in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gk_backend.ir import dtypes
from gk_backend.ir.ops.indexing import REDUCE, Policy, by_row, checked
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Equate, Op, Type, replaced, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


@dataclass(frozen=True)
class Reduction(Op):
    """Each element of the result has terms of its own. With none, it is the combiner's identity."""

    combiner: Combiner


@dataclass(frozen=True)
class Reduce(Reduction):
    """The axes stay, with size 1."""

    axes: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"reduce_{self.combiner}"

    def infer(self, equate: Equate, x: Type) -> Type:
        _require_wide(x)
        return Type(tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape)), x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        for axis in self.axes:
            if x.shape[axis] == 0:
                x = x.new_full(replaced(x.shape, axis, 1), self.combiner.identity(x.dtype))
            x = getattr(x, REDUCE[self.combiner])(axis, keepdim=True).to(x.dtype)
        return x

    def shown(self) -> dict[str, Any]:
        return {"axes": self.axes}


@dataclass(frozen=True)
class Strips(Reduction):
    """Combines each run of `chunk` positions along an axis."""

    name = "strips"
    axis: int
    chunk: Size

    def infer(self, equate: Equate, x: Type) -> Type:
        _require_wide(x)
        return Type(replaced(x.shape, self.axis, sizes.ceil_div(x.shape[self.axis], self.chunk)), x.dtype)

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        length = x.shape[self.axis]
        rows = torch.arange(length, device=x.device) // self.chunk
        return by_row(x.movedim(self.axis, 0), rows, -(-length // self.chunk), self.combiner).movedim(0, self.axis)


@dataclass(frozen=True)
class Segment(Reduction):
    """Row `n` combines rows `order[offsets[n]:offsets[n + 1]]`. Operands: values, offsets, [order, [index]].

    Offsets may instead be a start and a stop for each row. A segment that is given the index has only members whose
    index is its own number.
    """

    name = "segment"
    label: str  # the op to name in an error
    policy: Policy = Policy.REJECT  # under which the index was planned
    typical: int = 0  # a likely length of a segment that has members, where most have none

    def infer(self, equate: Equate, values: Type, offsets: Type, *plan: Type) -> Type:
        _require_wide(values)
        fits = offsets.rank and offsets.shape[1:] in ((), (2,)) and offsets.dtype in dtypes.INDICES
        require(fits, "the offsets are not a row of integers, or of pairs of them")
        return Type((sizes.sub(offsets.shape[0], int(offsets.rank == 1)), *values.shape[1:]), values.dtype)

    def reference(self, device: torch.device, values: Tensor, offsets: Tensor, *plan: Tensor) -> Tensor:
        offsets = checked(offsets, len(values) + 1, Policy.REJECT, self.label)
        starts, stops = offsets.unbind(1) if offsets.dim() == 2 else (offsets[:-1], offsets[1:])
        lengths = (stops - starts).clamp(min=0)
        rows = torch.repeat_interleave(lengths)
        positions = torch.arange(len(rows), device=rows.device) + (starts - lengths.cumsum(0) + lengths)[rows]
        return by_row(values[plan[0][positions] if plan else positions], rows, len(lengths), self.combiner)


@dataclass(frozen=True)
class Spread(Op):
    """The transpose of a segment sum: row `n` fills `limits[n, 0]` to `limits[n, 1]` of a contiguous buffer.

    The limits must leave out none of the `rows`.
    """

    name = "spread"
    rows: Size
    label: str  # the op to name in an error

    def infer(self, equate: Equate, x: Type, limits: Type) -> Type:
        require(limits.shape[1:] == (2,) and limits.dtype in dtypes.INDICES, "the limits are not pairs of integers")
        equate(x.shape[0], limits.shape[0])
        shape = (self.rows, *x.shape[1:])
        return Type(shape, x.dtype, sizes.dense_strides(shape))

    def reference(self, device: torch.device, x: Tensor, limits: Tensor) -> Tensor:
        stops = checked(limits, self.rows + 1, Policy.REJECT, self.label)[:, 1].cummax(0).values
        return x[torch.searchsorted(stops, torch.arange(self.rows, device=x.device), right=True)].contiguous()


@dataclass(frozen=True)
class Scan(Op):
    """The running total along an axis, as `dtype`, in a contiguous buffer."""

    name = "scan"
    combiner: Combiner
    axis: int
    dtype: torch.dtype = field(repr=False)

    def infer(self, equate: Equate, x: Type) -> Type:
        _require_wide(x)
        return Type(x.shape, self.dtype, sizes.dense_strides(x.shape))

    def reference(self, device: torch.device, x: Tensor) -> Tensor:
        totals = getattr(x.contiguous(), f"cum{self.combiner}")(self.axis)
        return (totals.values if self.combiner in (Combiner.MAX, Combiner.MIN) else totals).to(self.dtype)


def _require_wide(x: Type) -> None:
    require(x.dtype == dtypes.wide(x.dtype) != torch.bool, f"it cannot accumulate in {dtypes.name(x.dtype)}")
