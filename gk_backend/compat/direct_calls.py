"""Call an inference graph past AOTAutograd's wrappers where they are idle, since they outlast a small kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from gk_backend.compat import operators
from gk_backend.compat.ambient import autocast_now

#: Tells the next graph which axes of a result have changing sizes. Its name depends on the release.
_MARKERS = "mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper"
_mark: Any = next(filter(None, (getattr(runtime_wrappers, name, None) for name in _MARKERS)), None)


def directly(
    function: Callable[[list[Any]], Any], metadata: Any, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any] | None:
    """What the wrappers around `function` come to; None unless it only makes new tensors from its own inputs."""
    if _mark is None or autocast_now() or not _is_plain(metadata, inputs) or operators.calls_foreign_code(module):
        return None
    changing = [(at, info.dynamic_dims) for at, info in enumerate(metadata.output_info) if info.dynamic_dims]
    if type(function).__name__ == "SerializableCompiledFunction":  # it only passes each call on
        function = vars(function)["compiled_fn"]
    is_recording, set_recording = torch.is_grad_enabled, torch._C._set_grad_enabled

    def run(*arguments: Any) -> Any:
        if not is_recording():
            results = function([*arguments])
        else:
            set_recording(False)
            try:
                results = function([*arguments])
            finally:
                set_recording(True)
        for at, axes in changing:
            _mark(results[at], axes)
        return results

    return run


def _is_plain(metadata: Any, inputs: Sequence[Any]) -> bool:
    writes = any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in metadata.input_info)
    shares = metadata.num_outputs_aliased or metadata.num_intermediate_bases
    has_effects = metadata.tokens or metadata.grad_enabled_mutation is not None
    is_regrouped = len(metadata.input_info) != len(inputs) or any(map(is_traceable_wrapper_subclass, inputs))
    return not (writes or shares or has_effects or is_regrouped)
