"""What steering AOTAutograd's min-cut partitioner needs from PyTorch's private modules."""

from __future__ import annotations

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut
from torch.utils.checkpoint import CheckpointPolicy

from gk_backend.compat import symbols

__all__ = [
    "defines_a_size",
    "forbid_recomputing",
    "force_recomputing",
    "generous_hint",
    "has_policy",
    "is_tangent",
    "merge_duplicates",
    "min_cut",
    "mutated_inputs",
]

_UNBOUNDED = 1 << 40


def has_policy(node: fx.Node) -> bool:
    return "recompute" in node.meta


def force_recomputing(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    # A value is saved after all if a region with a greater number reads it. NaN is neither greater nor smaller.
    node.meta["ac_graph_id"] = float("nan")


def forbid_recomputing(node: fx.Node) -> None:
    """The value is still saved only if backward needs it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def merge_duplicates(module: fx.GraphModule) -> None:
    """The partitioner does this itself, and then keeps the policy of only the first of two equal nodes."""
    if config.cse:
        module.graph = fx_graph_cse(module.graph)


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def defines_a_size(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def mutated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that are overwritten, in the graph or by AOTAutograd once it has run."""
    results = graph.output_node().meta.get("desc") or ()
    afterwards = [result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)]
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inputs = graph.find_nodes(op="placeholder")
    return {copy.args[0] for copy in copies} | {node for node in inputs if node.meta.get("desc") in afterwards}


def generous_hint(size: int | torch.SymInt) -> int:
    """A size's value while tracing, with what depends on data taken at its largest. It adds no guard."""
    if isinstance(size, int):
        return size
    shapes, expression = symbols.environment(size), symbols.expression(size)
    values = {
        symbol: symbols.hint(shapes, symbol) or min(shapes.var_to_range[symbol].upper, _UNBOUNDED)
        for symbol in expression.free_symbols
    }
    return max(int(expression.xreplace(values)), 1)
