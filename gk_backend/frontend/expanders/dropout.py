"""Dropout, with counter-based random numbers, so that it fuses like any elementwise op."""

from __future__ import annotations

from typing import Any

from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir import dtypes
from gk_backend.ir.graph import Node

RESOLUTION = 1 << 30


@expander("native_dropout")
def dropout(b: Expansion, x: Node, p: Any, train: bool | None) -> tuple[Node, Node]:
    if train is False or not isinstance(p, (int, float)) or not 0 <= p <= 1 or x.dtype not in dtypes.FLOATS:
        raise Unsupported("only training with a constant probability is expanded")
    kept = b.less(b.bit_and(b.random_bits(x.shape), RESOLUTION - 1), round((1 - p) * RESOLUTION))
    wide = b.widen(x)
    return b.mul(b.mul(wide, b.cast(kept, wide.dtype)), 1 / (1 - p) if p < 1 else 0), kept
