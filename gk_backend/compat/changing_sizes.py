"""Make a size symbolic from the first call if it looks counted, not chosen. Dynamo would wait and trace twice."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from gk_backend.compat import patches

#: People choose short sizes of any kind, and long ones that are multiples of these.
LONGEST_CHOSEN, ROUND = 256, (16, 50)


def expecting() -> AbstractContextManager[None]:
    def record(original: Any, tx: Any, name: str, tensor: torch.Tensor) -> Any:
        seen, longest = original(tx, name, tensor), max(tensor.shape, default=0)
        if isinstance(seen.size, tuple) and looks_counted(longest):
            seen.size = tuple(patches.CHANGING_SIZE.get() if size == longest else size for size in seen.size)
        return seen

    return patches.RECORD_SIZES.replaced(record)


def looks_counted(size: int) -> bool:
    """As a number of edges or of ids does."""
    return size > LONGEST_CHOSEN and all(size % step for step in ROUND)
