"""The matrix products that kernels compute. All others are library calls, or plain arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gk_backend.ir import dtypes
from gk_backend.ir.spec import Equate, Op, Type, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Record, Shape, Size


@dataclass(frozen=True)
class Cut(Record):
    """Rows cut into strips, which threads or programs share out, and each strip into tiles, which they take in turn."""

    rows: Size
    strips: int  # the last ones may be short or empty
    strip: Size  # its rows, which are whole tiles, and at least one
    tile: int

    @staticmethod
    def of(rows: Size, strips: int, tile: int) -> Cut:
        return Cut(rows, strips, sizes.mul(sizes.add(sizes.floor_div(rows, strips * tile), 1), tile), tile)

    def __repr__(self) -> str:
        return f"{self.strips} strips in tiles of {self.tile}"


@dataclass(frozen=True)
class Contract(Op):
    """A product of many rows, in their wide dtype. Both operands are in memory, and those with the rows are contiguous.

    It is `rows @ weights`. Or, `across` the rows, it is `left.T @ right` for each strip, as in a weight's gradient.
    """

    name = "contract"
    cut: Cut
    across: bool = False

    def infer(self, equate: Equate, left: Type, right: Type) -> Type:
        require(left.rank == right.rank == 2, "an operand is not a matrix")
        require(left.dtype == right.dtype and left.dtype in dtypes.FLOATS, "the operands are not floats of one dtype")
        require(left.strides is not None and right.strides is not None, "an operand is not in memory")
        equate(left.shape[0], self.cut.rows)
        equate(left.shape[0 if self.across else 1], right.shape[0])
        shape = (self.cut.strips, left.shape[1], right.shape[1]) if self.across else (left.shape[0], right.shape[1])
        return Type(shape, dtypes.wide(left.dtype), sizes.dense_strides(shape))

    def reference(self, device: torch.device, left: Tensor, right: Tensor) -> Tensor:
        left, right = (x.to(dtypes.wide(x.dtype)) for x in (left, right))
        if not self.across:
            return left @ right
        strips = (slice(number * self.cut.strip, (number + 1) * self.cut.strip) for number in range(self.cut.strips))
        return torch.stack([left[rows].T @ right[rows] for rows in strips])


@dataclass(frozen=True)
class BatchContract(Contract):
    """Each row has matrices of its own. Only a CPU has this op, and its operands may have any strides."""

    transposed: tuple[bool, bool] = (False, False)  # whether each operand's matrices are to be read so

    def infer(self, equate: Equate, left: Type, right: Type) -> Type:
        require(left.rank == right.rank == 3, "an operand is not a batch of matrices")
        require(left.dtype == right.dtype == dtypes.wide(left.dtype), "the operands are not of one wide dtype")
        require(left.strides is not None and right.strides is not None, "an operand is not in memory")
        (batch, height, depth), (other_batch, other_depth, width) = self.as_read(left.shape, right.shape)
        for ours, theirs in (batch, self.cut.rows), (other_batch, self.cut.rows), (depth, other_depth):
            equate(ours, theirs)
        return Type((batch, height, width), left.dtype, sizes.dense_strides((batch, height, width)))

    def as_read(self, *operands: Shape) -> list[Shape]:
        """Takes the shapes of both operands, or their strides."""
        return [(x[0], x[2], x[1]) if flag else x for x, flag in zip(operands, self.transposed, strict=True)]

    def reference(self, device: torch.device, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(*(x.mT if flag else x for x, flag in zip((left, right), self.transposed, strict=True)))
