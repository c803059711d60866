"""PyTorch's own decompositions, and a way for ours to speak to the partitioner."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch._decomp import get_decompositions
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["get_decompositions", "recomputed_in_backward"]


@contextmanager
def recomputed_in_backward() -> Iterator[None]:
    """The ops traced in the block are never saved, unless the user's checkpointing has its own say."""
    outer = traceback.current_meta
    # A value is saved after all if a region with a greater number reads it. NaN is neither greater nor smaller.
    traceback.current_meta = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": float("nan"), **outer}
    try:
        yield
    finally:
        traceback.current_meta = outer
