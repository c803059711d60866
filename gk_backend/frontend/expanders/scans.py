"""Running totals along an axis."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gk_backend.frontend.expanders.promotion import results, term
from gk_backend.frontend.expanders.terms import Term, positions, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import Combiner

#: One GPU program walks each row of a scan, so a few long rows are better left to the library.
LONG_SCAN, FEW_SCANS = 1 << 13, 128


def running(combiner: Combiner, x: Term, dim: int) -> Term:
    b, x = x.b, x.reshape(x.shape or (1,))
    if x.dtype == torch.bool:
        raise Unsupported("kernels do not scan booleans")
    length = b.hint(x.shape[dim])
    if b.device.type != "cpu" and length > LONG_SCAN and b.hint(x.node.numel) < FEW_SCANS * length:
        raise Unsupported("its rows are too few and too long to fill a GPU")
    return Term(b, b.running(combiner, x.node, dim % x.rank))


def cumulative(combiner: Combiner, b: Expansion, x: Node, dim: int, dtype: Any = None) -> Node:
    terms = term(b, x, b.result_dtype())
    is_wide = b.device.type == "cpu" and b.result_dtype() == torch.float32  # as in eager
    return results(b, running(combiner, terms.to(torch.float64) if is_wide else terms, dim))


def cumulative_extreme(combiner: Combiner, b: Expansion, x: Node, dim: int) -> tuple[Node, Node]:
    """The last of equal extremes wins, and NaN is more extreme than any number."""
    values = Term(b, x).reshape(x.shape or (1,))
    extreme, position = running(combiner, values, dim), positions(b, values.shape[dim], dim % values.rank, values.rank)
    wins = values.eq(extreme) | values.is_nan()
    return results(b, (extreme, running(Combiner.MAX, where(wins, position, 0).to(torch.int64), dim)))


for _combiner in (Combiner.SUM, Combiner.PROD):
    expander(f"cum{_combiner}.default")(partial(cumulative, _combiner))
for _combiner in (Combiner.MAX, Combiner.MIN):
    expander(f"cum{_combiner}.default")(partial(cumulative_extreme, _combiner))
