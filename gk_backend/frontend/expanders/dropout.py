"""A dropout mask from counter-based random numbers, so that it fuses like any elementwise op."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gk_backend.frontend.registry import Expansion, expander
from gk_backend.ir import primitives
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

RESOLUTION = 1 << 30


@expander("graphkernel.dropout_mask")
def dropout_mask(b: Expansion, seed: Node, number: int, shape: Sequence[Size], p: float) -> Node:
    first, second = (b.reshape(b.narrow(seed, 0, i, 1), ()) for i in (0, 1))
    rows, columns = (b.cast(b.iota(sizes.product(part)), torch.int32) for part in (shape[:-1], shape[-1:]))
    rows, columns = b.reshape(rows, (*shape[:-1], 1)), b.reshape(columns, tuple(shape[-1:]))
    bits = b.reshape(b.map(primitives.RANDOM_BITS, first, b.add(second, number), rows, columns), tuple(shape))
    return b.less(b.bit_and(bits, RESOLUTION - 1), round((1 - p) * RESOLUTION))


def _as_library_call(seed: torch.Tensor, number: int, shape: Sequence[int], p: float) -> torch.Tensor:
    rows, columns = (torch.arange(math.prod(part), device=seed.device).int() for part in (shape[:-1], shape[-1:]))
    bits = primitives.RANDOM_BITS.function(seed[0], seed[1] + number, rows[:, None], columns)
    return (bits & RESOLUTION - 1).view(shape) < round((1 - p) * RESOLUTION)


_library = torch.library.Library("graphkernel", "FRAGMENT")
_library.define("dropout_mask(Tensor seed, int number, SymInt[] shape, float p) -> Tensor")
_library.impl("dropout_mask", _as_library_call, "CompositeExplicitAutograd")
_library.impl("dropout_mask", lambda seed, number, shape, p: seed.new_empty(shape, dtype=torch.bool), "Meta")
DROPOUT_MASK = torch.ops.graphkernel.dropout_mask.default
