"""Split a training graph so that backward repeats cheap gathers instead of reading saved ones.

    forward:  m = x[src]; save m                 forward:  save x, src
    backward: dot(m, grad[dst])           ->     backward: dot(x[src], grad[dst])

The min-cut partitioner does the split. This module only tells it what must, and what must not, be recomputed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import fx

from gk_backend.compat import partitioner

aten = torch.ops.aten

GATHERS = {aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.embedding}

#: As cheap as the ops that PyTorch tags as pointwise.
ELEMENTWISE = {
    *(aten._to_copy, aten._unsafe_view, aten.cat, aten.clone, aten.masked_fill, aten.where),
    *(aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.silu, aten.softplus),
    torch.ops.prims.convert_element_type,
}

#: Their rounding depends on the order of the terms, and the gradient of a max finds its winner by `==`.
ORDER_DEPENDENT = {
    *(aten.sum, aten.nansum, aten.mean, aten.prod, aten.cumsum, aten.var, aten.std, aten.var_mean, aten.std_mean),
    *(aten.norm, aten.linalg_vector_norm, aten.logsumexp, aten._softmax, aten._log_softmax),
    *(aten.native_layer_norm, aten.native_group_norm, aten.segment_reduce, aten._embedding_bag),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_reduce, aten.index_put),
    *(torch.ops.prims.sum, torch.ops.prims.var),
}


def partition(joint_module: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`."""
    has_gathers = any(_packet(node) in GATHERS for node in joint_module.graph.nodes)
    partitioner.merge_duplicates(joint_module)
    graph, count = joint_module.graph, kwargs["num_fwd_outputs"]
    results = list(graph.output_node().args[0])  # type: ignore[arg-type]
    forward = _ancestors(results[:count])
    overwritten = _with_views(graph, partitioner.mutated_inputs(graph))
    for node in forward:
        if not partitioner.has_policy(node) and _cannot_repeat(node, overwritten):
            partitioner.forbid_recomputing(node)
    if has_gathers:
        backward = _ancestors(results[count:]) - forward
        for node in _needed(_cheap_wide_nodes(graph, backward, overwritten), backward):
            partitioner.force_recomputing(node)
    return partitioner.min_cut(joint_module, joint_inputs, **kwargs)


def _cannot_repeat(node: fx.Node, overwritten: set[fx.Node]) -> bool:
    if _is_view(node) or not _tensors(node):
        return False
    rounds_by_order = _packet(node) in ORDER_DEPENDENT and _tensors(node)[0].is_floating_point()
    return rounds_by_order or partitioner.defines_a_size(node) or not overwritten.isdisjoint(node.all_input_nodes)


def _cheap_wide_nodes(graph: fx.Graph, backward: set[fx.Node], overwritten: set[fx.Node]) -> list[fx.Node]:
    """Gathers that are larger than what they keep alive, and the elementwise ops that need little besides them."""
    wide: dict[fx.Node, None] = {}
    gradients: set[fx.Node] = set()
    for node in graph.nodes:
        operands = [operand for operand in node.all_input_nodes if _tensors(operand)]
        if partitioner.is_tangent(node) or not gradients.isdisjoint(operands):
            gradients.add(node)
        elif partitioner.has_policy(node) or not _tensors(node) or not overwritten.isdisjoint(operands):
            continue
        elif _is_worth_repeating(node, operands, wide, backward):
            wide[node] = None
    return list(wide)


def _is_worth_repeating(
    node: fx.Node, operands: list[fx.Node], wide: Container[fx.Node], backward: set[fx.Node]
) -> bool:
    kept = [operand for operand in operands if operand not in wide]
    if _packet(node) in GATHERS:
        # The index always counts: a gathered column is cheaper to read back than to gather again.
        added = [operand for operand in kept if operand is not node.args[0] or not _is_read(operand, backward)]
        return sum(map(_bytes, added)) < _bytes(node) and not partitioner.defines_a_size(node)
    if len(kept) == len(operands) or not (_is_view(node) or _is_elementwise(node)):
        return False
    added = [operand for operand in kept if operand.op != "placeholder" and not _is_read(operand, backward)]
    return all(_elements(operand) < _elements(node) for operand in added)


def _is_read(node: fx.Node, readers: set[fx.Node]) -> bool:
    """Whether one of `readers` takes more of a tensor than its size."""
    return any(user in readers and _tensors(user) for user in node.users)


def _needed(wide: list[fx.Node], backward: set[fx.Node]) -> list[fx.Node]:
    """The wide nodes that backward depends on. The partitioner would plan to save the inputs of any other."""
    readers, needed = set(backward), []
    for node in reversed(wide):
        if _is_read(node, readers):
            readers.add(node)
            needed.append(node)
    return needed


def _ancestors(results: Iterable[Any]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [result for result in results if isinstance(result, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _with_views(graph: fx.Graph, bases: set[fx.Node]) -> set[fx.Node]:
    found = set(bases)
    for node in graph.nodes if bases else ():
        if _is_view(node) and node.args[0] in found:
            found.add(node)
    return found


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_view(node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False)


def _is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return _packet(node) in ELEMENTWISE or (
        torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    )


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(item, torch.Tensor)]


def _elements(node: fx.Node) -> int:
    """How many elements a value occupies, so that an expanded axis counts once."""
    tensor = _tensors(node)[0]
    strides = tensor.stride() if tensor.layout == torch.strided else (1,) * tensor.dim()
    extents = [size for size, step in zip(tensor.shape, strides, strict=True) if not isinstance(step, int) or step]
    return math.prod(map(partitioner.generous_hint, extents))


def _bytes(node: fx.Node) -> int:
    return _elements(node) * _tensors(node)[0].element_size()
