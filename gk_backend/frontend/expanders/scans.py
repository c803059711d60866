"""Running totals along an axis."""

from __future__ import annotations

from typing import Any

import torch

from gk_backend.frontend.expanders.promotion import results, term
from gk_backend.frontend.expanders.terms import Term
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir.graph import Node

#: One GPU program walks each row of a scan, so a few long rows are better left to the library.
LONG_SCAN, FEW_SCANS = 1 << 13, 128


def running(combiner: str, x: Term, dim: int) -> Term:
    b, x = x.b, x.reshape(x.shape or (1,))
    if x.dtype == torch.bool:
        raise Unsupported("kernels do not scan booleans")
    length = b.hint(x.shape[dim])
    if b.device.type != "cpu" and length > LONG_SCAN and b.hint(x.node.numel) < FEW_SCANS * length:
        raise Unsupported("its rows are too few and too long to fill a GPU")
    return Term(b, b.running_sum(x.node, dim % x.rank))


@expander("cumsum.default")
def cumsum(b: Expansion, x: Node, dim: int, dtype: Any = None) -> Node:
    return results(b, running("sum", term(b, x, b.result_dtype()), dim))
