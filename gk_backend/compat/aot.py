"""Driving AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

#: Takes the inputs as one list, and empties it so that each can be freed at its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, str], Boxed],
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Any],
) -> Callable[..., Any]:
    """Hand `compile_graph` each ATen graph of a Dynamo graph, with its kind."""

    def compiler(graph: fx.GraphModule, _: Sequence[Any], kind: str) -> Boxed:
        tracing = TracingContext.try_get()
        if kind == "forward" and tracing is not None and tracing.fw_metadata is not None:
            tracing.fw_metadata.bw_donated_idxs = []  # saved tensors are never overwritten, so retain_graph works
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            compiled: Any = compile_graph(graph, kind)
        compiled._boxed_call = True
        return compiled

    return aot_autograd(
        fw_compiler=partial(compiler, kind="forward"),
        bw_compiler=partial(compiler, kind="backward"),
        inference_compiler=partial(compiler, kind="inference"),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )(module, inputs)
