"""Make a size symbolic from the first call if it looks counted, not chosen. Dynamo would wait and trace twice."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from gk_backend.compat import patches

#: People choose short sizes of any kind, and long ones that are powers of two or multiples of these.
LONGEST_CHOSEN, ROUND, ROUND_WIDTH = 256, 50, 16


def expecting() -> AbstractContextManager[None]:
    def record(original: Any, tx: Any, name: str, tensor: torch.Tensor) -> Any:
        seen, longest = original(tx, name, tensor), max(tensor.shape, default=0)
        if isinstance(seen.size, tuple) and _looks_counted(longest, tensor.is_floating_point()):
            seen.size = tuple(patches.CHANGING_SIZE.get() if size == longest else size for size in seen.size)
        return seen

    return patches.RECORD_SIZES.replaced(record)


def _looks_counted(size: int, may_be_a_width: bool) -> bool:
    """As a number of edges or of ids does."""
    is_round = size % ROUND == 0 or size.bit_count() == 1 or (may_be_a_width and size % ROUND_WIDTH == 0)
    return size > LONGEST_CHOSEN and not is_round
