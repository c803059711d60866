"""Gathers and scatters.

An index has the rank of the values that it selects, with size 1 along the axes where it does not vary.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gk_backend.base.strategy import Strategy
from gk_backend.base.words import Word
from gk_backend.ir import dtypes
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Equate, Op, Type, broadcasts_to, replaced, require, same_shape
from gk_backend.symbolic.sizes import Record, Shape, Size

#: What PyTorch calls each combiner.
REDUCE = {Combiner.SUM: "sum", Combiner.PROD: "prod", Combiner.MAX: "amax", Combiner.MIN: "amin"}


class Policy(Word):
    """What becomes of an index that is negative or too large."""

    REJECT = "reject"  # either is an error
    WRAP = "wrap"  # a negative one counts from the end, and any other is an error
    SKIP = "skip"  # a take reads 0, and a scatter leaves the update out


@dataclass(frozen=True)
class Indexing(Op):
    """Axis `d` of the table is reached by the next index if `axes[d]` is None, else by that axis of the values."""

    axes: tuple[int | None, ...]
    policy: Policy
    label: str  # the op to name in an error
    computed: bool = field(default=False, kw_only=True)  # from sizes or a mask, so its indices are always in range

    def _check_indices(self, equate: Equate, indices: Sequence[Type], shape: Shape) -> None:
        require(self.axes.count(None) == len(indices), "it needs one index for each indexed axis")
        for index in indices:
            require(index.dtype in dtypes.INDICES, "an index is neither int32 nor int64")
            broadcasts_to(equate, index.shape, shape)

    def _addresses(
        self, table: Sequence[int], indices: Sequence[Tensor], axes: Sequence[int | None], live: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For the elements that take part, their mask and their flat positions in a table of that shape."""
        remaining, flat = iter(indices), torch.zeros_like(live, dtype=torch.int64)
        for size, axis in zip(table, axes, strict=True):
            if axis is not None:
                coordinate = torch.arange(live.shape[axis], device=live.device)
                coordinate = coordinate.view(replaced((1,) * live.dim(), axis, -1))
            elif self.policy is Policy.SKIP:
                coordinate = next(remaining).to(live.device)
                live = live & (coordinate >= 0) & (coordinate < size)
            else:
                coordinate, index = torch.zeros_like(flat), next(remaining).to(live.device)
                coordinate[live] = checked(index.expand_as(live)[live], size, self.policy, self.label)
            flat = flat * size + coordinate
        return live, flat[live]


@dataclass(frozen=True)
class Take(Indexing):
    """Operands: the table, and the indices."""

    name = "take"
    shape: Shape = field(repr=False)

    def infer(self, equate: Equate, x: Type, *indices: Type) -> Type:
        require(len(self.axes) == x.rank, "it needs an entry of `axes` for each axis")
        self._check_indices(equate, indices, self.shape)
        return Type(self.shape, x.dtype)

    def reference(self, device: torch.device, x: Tensor, *indices: Tensor) -> Tensor:
        result = x.new_zeros(self.shape)
        if result.numel():
            live, flat = self._addresses(x.shape, indices, self.axes, torch.ones_like(result, dtype=torch.bool))
            result[live] = x.reshape(-1)[flat]
        return result


@dataclass(frozen=True)
class Chunks(Record):
    """Each run of `length` updates along `axis` goes to a copy of its own, along one more first axis of the base."""

    axis: int
    length: Size


@dataclass(frozen=True)
class Scatter(Indexing):
    """The transpose of a take, combined into a copy of its base. Operands: base, values, mask, and the indices.

    An update where the mask is false is left out, and its index is not checked.
    """

    name = "scatter"
    combiner: Combiner
    unique: bool = False  # no two updates meet
    chunks: Chunks | None = None
    strategy: Strategy | None = None  # once it has one, it updates its base's own buffer

    def infer(self, equate: Equate, base: Type, values: Type, mask: Type, *indices: Type) -> Type:
        require(len(self.axes) + bool(self.chunks) == base.rank, "it needs an entry of `axes` for each axis")
        require(base.dtype == values.dtype, "the dtypes differ")
        self._check_indices(equate, indices, values.shape)
        same_shape(equate, mask.shape, values.shape)
        return Type(base.shape, base.dtype, base.strides if self.strategy else None)

    def reference(self, device: torch.device, base: Tensor, values: Tensor, mask: Tensor, *indices: Tensor) -> Tensor:
        axes, result = self.axes, base.clone(memory_format=torch.contiguous_format)
        if self.chunks:
            copy = torch.arange(values.shape[self.chunks.axis], device=base.device) // self.chunks.length
            copy = copy.view(replaced((1,) * values.dim(), self.chunks.axis, len(copy)))
            axes, indices = (None, *axes), (copy, *indices)
        if not values.numel():
            return result
        live, flat = self._addresses(base.shape, indices, axes, mask.to(base.device))
        updates, cells = values.to(base.device)[live], result.view(-1)
        if self.combiner is Combiner.REPLACE:
            last = by_row(torch.arange(len(flat), device=flat.device), flat, len(cells), Combiner.MAX)
            cells[last >= 0] = updates[last[last >= 0]]
        else:
            cells.scatter_reduce_(0, flat, updates, REDUCE[self.combiner])
        return result


def checked(index: Tensor, size: int, policy: Policy, label: str) -> Tensor:
    """As int64 and counted from the front, or else an IndexError."""
    bad = (index >= size) | (index < (-size if policy is Policy.WRAP else 0))
    if bad.any():
        raise IndexError(f"{label}: index {index[bad].flatten()[0].item()} is out of range for size {size}")
    return torch.where(index < 0, index + size, index).long()


def by_row(x: Tensor, rows: Tensor, count: int, combiner: Combiner) -> Tensor:
    """`count` rows, each combined from those of x that `rows` sends there."""
    base = x.new_full((count, *x.shape[1:]), combiner.identity(x.dtype))
    return base.scatter_reduce(0, rows.view(-1, *[1] * (x.dim() - 1)).expand_as(x), x, REDUCE[combiner])
