"""PyTorch's CUDA graph trees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext

#: The trees replace an input that is not aligned to this many bytes by a copy, and never copy it back.
ALIGNMENT = 16


def static_inputs() -> tuple[int, ...]:
    """The inputs of the forward graph being compiled whose address never changes, such as parameters."""
    tracing = TracingContext.try_get()
    return tuple(tracing.fw_metadata.static_input_indices) if tracing and tracing.fw_metadata else ()


def replaying(
    run: Callable[[list[Any]], Any],
    inputs: list[Any],
    kind: str,
    device: int,
    static: Sequence[int],
    written: Sequence[int],
    constants: Sequence[torch.Tensor],
    sources: Sequence[str],
) -> Callable[[list[Any]], Any]:
    """`run`, recorded once for each set of integer inputs and replayed from then on.

    `sources` has a line for each output, which PyTorch quotes if that is read after a later replay overwrote it.
    """
    from torch._inductor.cudagraph_trees import cudagraphify_impl  # slow to import
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    return cudagraphify_impl(
        run,
        inputs,
        static,
        device_index=device,
        is_backward=kind == "backward",
        is_inference=kind == "inference",
        stack_traces=list(sources),
        constants=tuple(constants),
        placeholders=tuple(PlaceholderInfo(f"input {number}", None, [], None) for number in range(len(inputs))),
        mutated_input_idxs=tuple(written),
    )


def note_backward(device: int) -> None:
    """Until they hear of its backward, the trees keep a forward's memory, and record anew at every step."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(device, create_if_none_exists=False):
        manager.set_to_running_backward()
        manager.update_generation()  # as a replay does, so that an earlier graph's backward is part of this step
