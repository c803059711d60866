"""A library's matrix product, read as batch x rows x depth times batch x depth x columns."""

from __future__ import annotations

from dataclasses import dataclass

from gk_backend.base.causes import Library
from gk_backend.ir import dtypes, ops
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

_PLAIN = {f"aten.{name}.default" for name in ("mm", "bmm", "mv", "dot", "matmul")}
_WITH_ADDEND = {f"aten.{name}.default" for name in ("addmm", "baddbmm", "addmv")}


@dataclass(frozen=True)
class ProductForm:
    batch: Size
    rows: Size
    depth: Size
    columns: Size

    @staticmethod
    def of(node: Node) -> ProductForm | None:
        """None unless the node is a product that a kernel may take. Its last two operands are then the factors."""
        call = node.op
        if not isinstance(call, ops.Extern) or call.reason.cause is not Library.MATRIX_PRODUCT:
            return None
        count = 2 if call.target in _PLAIN else 3 if call.target in _WITH_ADDEND else 0
        if not count or call.kwargs or call.args != tuple(map(ops.Operand, range(count))):
            return None
        if node.opaque or node.dtype not in dtypes.FLOATS or 0 in node.shape:
            return None
        if any(x.opaque or (x.dtype, x.device) != (node.dtype, node.device) or 0 in x.shape for x in node.inputs):
            return None
        left, right = node.inputs[-2:]
        if left.shape[:-2] != right.shape[:-2]:
            return None
        rows, columns = left.shape[-2] if left.rank > 1 else 1, right.shape[-1] if right.rank > 1 else 1
        return ProductForm(sizes.product(left.shape[:-2]), rows, left.shape[-1], columns)
