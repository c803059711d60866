"""A way for our decompositions to speak to the partitioner."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch.utils.checkpoint import CheckpointPolicy

from gk_backend.compat.patches import NODE_NOTES, RECOMPUTE_HINTS


def recomputed_in_backward() -> AbstractContextManager[None]:
    """The ops traced in the block are never saved, unless the user's checkpointing has its own say."""
    if not RECOMPUTE_HINTS.is_available():
        return nullcontext()
    # A value is saved after all if a region with a greater number reads it. NaN is neither greater nor smaller.
    hint = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": float("nan")}
    return NODE_NOTES.set_to(hint | NODE_NOTES.get())
