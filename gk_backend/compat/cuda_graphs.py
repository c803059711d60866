"""PyTorch's CUDA graph trees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._guards import TracingContext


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
) -> Callable[[list[Any]], Any]:
    """`run`, recorded once for each set of sizes and replayed from then on."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl  # slow to import
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    return cudagraphify_impl(
        run,
        inputs,
        static,
        device_index=device,
        is_backward=kind == "backward",
        is_inference=kind == "inference",
        placeholders=tuple(PlaceholderInfo(f"input {number}", None, [], None) for number in range(len(inputs))),
        mutated_input_idxs=tuple(written),
    )
