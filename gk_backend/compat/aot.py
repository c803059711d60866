"""Driving AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

from gk_backend.compat import aot_cache
from gk_backend.compat.store import Store

#: Takes the inputs as one list, and empties it so that each can be freed at its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, str], Boxed],
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Any],
    cache: tuple[Store, str] | None = None,
    backward_now: bool = False,
) -> Callable[..., Any]:
    """Hand `compile_graph` each ATen graph of a Dynamo graph, with its kind.

    `cache` is a store for the results, and the backend's part of their key. A hit calls none of the functions given.
    The backward graph waits for the first backward pass, unless `backward_now` or the cache needs it at once.
    """
    if aot_cache.calls_foreign_code(module):
        cache = None

    def compile_boxed(graph: fx.GraphModule, _: Sequence[Any], kind: str) -> Boxed:
        tracing = TracingContext.try_get()
        if kind == "forward" and tracing is not None and tracing.fw_metadata is not None:
            tracing.fw_metadata.bw_donated_idxs = []  # saved tensors are never overwritten, so retain_graph works
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            compiled: Any = compile_graph(graph, kind)
        compiled._boxed_call = True
        return compiled

    def compiler(kind: str) -> Callable[..., Any]:
        plain = partial(compile_boxed, kind=kind)
        return plain if cache is None else aot_cache.cacheable(plain)

    with ExitStack() as settings:
        if config.backward_pass_autocast == "same_as_forward":
            # Backward belongs outside autocast. Traced inside, it would narrow what forward kept in full precision.
            settings.enter_context(config.patch(backward_pass_autocast="off"))
        if cache is not None:
            settings.enter_context(aot_cache.kept_in(*cache))
        if cache is not None or backward_now:
            settings.enter_context(config.patch(force_non_lazy_backward_lowering=True))
        return aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )(module, inputs)
