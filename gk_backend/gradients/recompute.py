"""Have backward repeat cheap gathers, and cheap products on their edges, instead of reading saved ones.

    forward:  m = x[src]; save m                 forward:  save x, src
    backward: dot(m, grad[dst])           ->     backward: dot(x[src], grad[dst])

These are hints to the min-cut partitioner: what must, and what must not, be recomputed.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import fx

from gk_backend.base.options import Options
from gk_backend.compat import operators, partitioner
from gk_backend.gradients.edge_work import GATHERS, EdgeWork
from gk_backend.gradients.joint import Joint, elements, is_view, maker, occupied_bytes, packet, tensors
from gk_backend.gradients.repeats import rounds_by_order

aten = torch.ops.aten

#: As cheap as the ops that PyTorch tags as pointwise.
ELEMENTWISE = {
    *(aten._to_copy, aten._unsafe_view, aten.cat, aten.clone, aten.masked_fill, aten.where),
    *(aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.silu, aten.softplus),
    torch.ops.prims.convert_element_type,
}


def advise(joint: Joint, may_read: Container[fx.Node], options: Options) -> None:
    """`may_read` holds the values that can be saved without a copy."""
    for node in joint.forward:
        if operators.draws(maker(node)) or (not partitioner.has_policy(node) and _is_better_saved(node, joint)):
            partitioner.forbid_recomputing(node)
    if any(packet(node) in GATHERS for node in joint.graph.nodes):
        for node in _needed(_cheap_wide_nodes(joint, may_read, EdgeWork(joint, options)), joint.backward):
            partitioner.force_recomputing(node)
    # Nothing is computed ahead for backward.
    for node in joint.backward - joint.seeded.keys():
        if tensors(node) and not operators.draws(maker(node)):
            partitioner.force_recomputing(node)


def _is_better_saved(node: fx.Node, joint: Joint) -> bool:
    if is_view(node) or not tensors(node):
        return False
    reads_old_value = not joint.overwritten.isdisjoint(node.all_input_nodes)
    return rounds_by_order(node) or partitioner.defines_a_size(node) or reads_old_value


def _cheap_wide_nodes(joint: Joint, may_read: Container[fx.Node], on_edges: EdgeWork) -> list[fx.Node]:
    """Gathers that are larger than what they keep alive, and the elementwise ops that need little besides them."""
    wide: dict[fx.Node, None] = {}
    for node in joint.graph.nodes:
        operands = [operand for operand in node.all_input_nodes if tensors(operand)]
        if node in joint.seeded or partitioner.has_policy(node) or not tensors(node):
            continue
        if not joint.overwritten.isdisjoint(operands):
            continue
        if node in on_edges.cheap_products or _is_worth_repeating(node, operands, wide, joint, may_read, on_edges):
            wide[node] = None
    return list(wide)


def _is_worth_repeating(
    node: fx.Node,
    operands: list[fx.Node],
    wide: Container[fx.Node],
    joint: Joint,
    may_read: Container[fx.Node],
    on_edges: EdgeWork,
) -> bool:
    kept = [operand for operand in operands if operand not in wide]
    if packet(node) in GATHERS:
        # The index always counts: a gathered column is cheaper to read back than to gather again.
        added = [operand for operand in kept if operand is not node.args[0] or not _is_read(operand, joint.backward)]
        return sum(map(occupied_bytes, added)) < occupied_bytes(node) and not partitioner.defines_a_size(node)
    if (len(kept) == len(operands) and not on_edges.is_in_tiles(node)) or not (is_view(node) or is_elementwise(node)):
        return False
    if packet(node) is aten.add and any(on_edges.is_a_factor(operand) for operand in operands):
        return False  # a skip connection: backward would redo all the layers before it, and hold their results
    free = [each for each in kept if (each.op == "placeholder" and each in may_read) or _is_read(each, joint.backward)]
    return all(elements(operand) < elements(node) for operand in kept if operand not in free)


def _is_read(node: fx.Node, readers: set[fx.Node]) -> bool:
    """Whether one of `readers` takes more of a tensor than its size."""
    return any(user in readers and tensors(user) for user in node.users)


def _needed(wide: list[fx.Node], backward: set[fx.Node]) -> list[fx.Node]:
    """The wide nodes that backward depends on. The partitioner would plan to save the inputs of any other."""
    readers, needed = set(backward), []
    for node in reversed(wide):
        if _is_read(node, readers):
            readers.add(node)
            needed.append(node)
    return needed


def is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return packet(node) in ELEMENTWISE or (torch.Tag.pointwise in tags and not operators.is_random(node.target))
