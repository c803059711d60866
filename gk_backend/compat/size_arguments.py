"""Have a call read its changing sizes as `x.shape[i]`. Dynamo's own way takes two microseconds for each."""

from __future__ import annotations

import torch
from torch import fx
from torch._dynamo.source import AttrSource, GetItemSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import tls


def read_sizes_directly(module: fx.GraphModule) -> None:
    """Dynamo's detour keeps it from tracing a `__torch_function__`, so it stays for subclasses and under modes."""
    tracer = getattr(tls, "current_tx", None)
    if tracer is None or tracer.output.torch_function_mode_stack:
        return
    nodes = module.graph.find_nodes(op="placeholder")
    arguments = [node.meta["grapharg"] for node in nodes if "grapharg" in node.meta]
    plain = {each.source for each in arguments if each.is_tensor and type(each.example) is torch.Tensor}
    for each in arguments:
        source = each.source
        if isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE and source.base in plain:
            each.source = GetItemSource(AttrSource(source.base, "shape"), source.idx)
