"""Tracing takes an axis whose length depends on data to be longer than 1, and so `squeeze` keeps it.

A call in which that length is 1 stops at the `squeeze`, and starts again in eager.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.effects import has_effects
from torch._ops import OpOverloadPacket
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators, program_code, symbols, traced
from gk_backend.compat.as_written import as_written

PROBLEM = "an axis whose length depends on data has length 1; name only the other axes, or use reshape"
#: These can ask anything, by a name that the code does not show.
_BY_NAME = "getattr", "__getattribute__", "attrgetter", "methodcaller"


def may_restart(module: fx.GraphModule) -> bool:
    """Whether a single hit may occur, and the graph would be right in eager then. If not, a hit raises an error."""
    nodes = (node for graph in operators.graphs_in(module) for node in graph.nodes)
    return any(map(_may_drop_an_axis, nodes)) and not _asks_for_a_rank()


def _may_drop_an_axis(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if not node.op.startswith("call") or name not in ("squeeze", "squeeze_", "squeeze_copy"):
        return False
    shape, dims = traced.value(node.all_input_nodes[0]).shape, node.args[1:] or node.kwargs.get("dim")
    is_known = all(isinstance(dim, int) for dim in tree_leaves(dims))
    named = [shape[dim] for dim in tree_leaves(dims)] if shape and is_known else shape
    return any(symbols.is_size(size) and not symbols.has_hint(size) for size in named)


def restarting(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """`compiled` must write to no input until all else is done."""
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
    """Dynamo's graph has only one side of `if hits.dim() == 0`, and takes `size(0)` for the number of hits."""
    return program_code.may_ask_a_result({"dim", "ndim", "ndimension", "shape", "size", "len", *_BY_NAME})


def _has_an_effect(node: fx.Node) -> bool:
    target: Any = node.target
    ops = [getattr(target, name) for name in target.overloads()] if isinstance(target, OpOverloadPacket) else [target]
    names = " ".join(operators.operator_name(op) or getattr(op, "__module__", None) or "" for op in ops)
    return (
        "c10d" in names or "distributed" in names or any(operators.operator_name(op) and has_effects(op) for op in ops)
    )
