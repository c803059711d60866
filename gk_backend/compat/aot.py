"""Driving AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import innermost_fn
from torch._functorch import config
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from gk_backend.compat import aot_cache, shared_inputs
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
    # Hashing a nested tensor for the key fails, and logs a traceback.
    if aot_cache.calls_foreign_code(module) or any(getattr(value, "is_nested", False) for value in inputs):
        cache = None
    if shared_inputs.any_overlap(inputs):  # the key does not say how
        cache = None

    def compile_boxed(graph: fx.GraphModule, _: Sequence[Any], kind: str) -> Boxed:
        tracing = TracingContext.try_get()
        if kind == "forward" and tracing and tracing.fw_metadata and tracing.fw_metadata.bw_donated_idxs:
            # Saved tensors are never overwritten, so retain_graph works. A tensor subclass's metadata shares this list.
            tracing.fw_metadata.bw_donated_idxs.clear()
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            compiled: Any = compile_graph(graph, kind)
        compiled._boxed_call = True
        return compiled

    def compiler(kind: str) -> Callable[..., Any]:
        plain = partial(compile_boxed, kind=kind)
        return plain if cache is None else aot_cache.cacheable(plain)

    with ExitStack() as settings:
        written = settings.enter_context(shared_inputs.noting_writes())
        if config.backward_pass_autocast == "same_as_forward" and not _needs_autocast_in_backward(module):
            # Backward belongs outside autocast. Traced inside, it would narrow what forward kept in full precision.
            settings.enter_context(config.patch(backward_pass_autocast="off"))
        if cache is not None:
            settings.enter_context(aot_cache.kept_in(*cache))
        if cache is not None or backward_now:
            settings.enter_context(config.patch(force_non_lazy_backward_lowering=True))
        compiled = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )(module, inputs)
    # Dynamo turns itself off around what a backend returns. Doing that twice would cost every call.
    return _for_plain_tensors(innermost_fn(compiled), module, inputs, written)


def _needs_autocast_in_backward(module: fx.GraphModule) -> bool:
    """A custom function that says nothing of autocast may work only because the program runs backward under it."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    called = {getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes}
    return "autograd_function_apply" in called and "_enter_autocast" not in called


def _for_plain_tensors(
    compiled: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any], written: Sequence[bool]
) -> Callable[..., Any]:
    """Dynamo's graph takes dual tensors, fake tensors, and written inputs that newly overlap. Kernels cannot."""
    tracing = TracingContext.try_get()
    # DDP traces on fake tensors too, and AOTAutograd itself answers its one call with them.
    may_be_fake = any(map(is_fake, inputs)) and not (tracing and tracing.fakify_first_call)
    overlap = shared_inputs.new_overlap(inputs, written)

    def run(*arguments: Any) -> Any:
        is_dual = forward_ad._current_level >= 0
        if is_dual or (may_be_fake and any(map(is_fake, arguments))) or (overlap and overlap(arguments)):
            return module(*arguments)
        return compiled(*arguments)

    return run
