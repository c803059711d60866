"""Tracing takes an axis whose length depends on data to be longer than 1, and so `squeeze` keeps it.

A call in which that length is 1 stops at the `squeeze`, and starts again in eager.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._higher_order_ops.effects import has_effects
from torch._ops import OpOverloadPacket
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators, symbols, traced
from gk_backend.compat.as_written import as_written

PROBLEM = "an axis whose length depends on data has length 1; name only the other axes, or use reshape"
_WHOLE_SHAPE = r"\.shape\b(?!\[[-\w]+\])|\.size\(\)"


def may_occur(module: fx.GraphModule) -> bool:
    return any(_may_drop_an_axis(node) for graph in operators.graphs_in(module) for node in graph.nodes)


def _may_drop_an_axis(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if not node.op.startswith("call") or name not in ("squeeze", "squeeze_", "squeeze_copy"):
        return False
    shape, dims = traced.value(node.all_input_nodes[0]).shape, node.args[1:] or node.kwargs.get("dim")
    named = [shape[dim] for dim in tree_leaves(dims)] if shape and dims is not None else shape
    return any(symbols.is_size(size) and not symbols.has_hint(size) for size in named)


def restarting(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """`compiled` must write to no input until all else is done."""
    if _asks_for_a_rank():
        return compiled
    in_eager, nodes = as_written(module), [node for graph in operators.graphs_in(module) for node in graph.nodes]
    if any(map(_has_an_effect, nodes)):
        return in_eager
    gpus = {tensor.device.index for tensor in traced.tensors(nodes) if tensor.is_cuda}

    def run(*arguments: Any) -> Any:
        generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
        states = [generator.get_state() for generator in generators]
        try:
            return compiled(*arguments)
        except RuntimeError as error:
            if PROBLEM not in str(error):
                raise
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return in_eager(*arguments)

    return run


def _asks_for_a_rank() -> bool:
    """Dynamo's graph has only one side of `if hits.dim() == 0`, so it would be wrong in eager too."""
    own = str(Path(torch.__file__).parent)
    codes = [code for code in TracingContext.get_traced_code() or () if not code.co_filename.startswith(own + "/")]
    return any(map(_may_read_a_rank, codes))


def _may_read_a_rank(code: CodeType) -> bool:
    """One axis of a shape says nothing of its length, as in `x.shape[0]` and `x.size(0)`."""
    if {"dim", "ndim", "ndimension"} & {*code.co_names}:
        return True
    text = "".join(linecache.getline(code.co_filename, line) for *_, line in code.co_lines() if line)
    return bool({"shape", "size"} & {*code.co_names}) and (not text or bool(re.search(_WHOLE_SHAPE, text)))


def _has_an_effect(node: fx.Node) -> bool:
    target: Any = node.target
    ops = [getattr(target, name) for name in target.overloads()] if isinstance(target, OpOverloadPacket) else [target]
    names = " ".join(operators.operator_name(op) or getattr(op, "__module__", None) or "" for op in ops)
    return (
        "c10d" in names or "distributed" in names or any(operators.operator_name(op) and has_effects(op) for op in ops)
    )
