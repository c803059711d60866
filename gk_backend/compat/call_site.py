"""Trim the bytecode with which Dynamo calls a graph, since it can outlast a small kernel."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import fx
from torch._dynamo.source import AttrSource, GetItemSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import tls

from gk_backend.compat import patches


def trim_call(module: fx.GraphModule) -> None:
    """Dynamo writes that bytecode once the backend has returned, and then runs its hooks."""
    tracer = getattr(tls, "current_tx", None)
    if tracer is None:
        return
    # Naming the loading of the arguments for a profiler takes four microseconds, even if none is running.
    if patches.QUICK_CALLS.is_available():
        undo = ExitStack()
        tracer.output.add_cleanup_hook(undo.close)
        undo.enter_context(patches.NAME_OVERHEAD.set_to(False))
    if not tracer.output.torch_function_mode_stack:
        _read_sizes_directly(module)


def _read_sizes_directly(module: fx.GraphModule) -> None:
    """As `x.shape[i]`. Dynamo's detour keeps it from tracing a `__torch_function__`, so it stays for subclasses."""
    nodes = module.graph.find_nodes(op="placeholder")
    arguments = [node.meta["grapharg"] for node in nodes if "grapharg" in node.meta]
    plain = {each.source for each in arguments if each.is_tensor and type(each.example) is torch.Tensor}
    for each in arguments:
        source = each.source
        if isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE and source.base in plain:
            each.source = GetItemSource(AttrSource(source.base, "shape"), source.idx)
