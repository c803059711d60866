"""Replace library calls by values that kernels can fuse with. Whatever reads memory still finds eager's layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

#: Emits the value of a call's result. `Composer.rebuilt` has what the call's operands have become.
Replacement = Callable[[Composer], Node]


def replace_calls(graph: LiteGraph, replacements: Mapping[Node, Replacement]) -> LiteGraph:
    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node in replacements:
            return b.store(replacements[node](b), node.strides, private=True)
        if reads_memory(node) or replacements.keys().isdisjoint(node.inputs):
            return None
        pairs = zip(node.inputs, inputs, strict=True)
        return b.copy(node, [new.inputs[0] if old in replacements else new for old, new in pairs])

    with_dead_ops = replace(graph, effects=graph.ops)  # `check_indices` checks their indices too
    return Composer().rebuild(with_dead_ops, rule)


def reads_memory(node: Node) -> bool:
    return isinstance(node.op, (ops.Call, ops.AsStrided, ops.SlabProduct))


def value_of(b: Composer, operand: Node) -> Node:
    """What a library call's operand holds, with no store beneath it, where views can say that."""
    base = operand.beneath(ops.AsStrided)
    if not isinstance(base.op, ops.Store) or base.dtype != operand.dtype:
        return operand
    if base is operand:
        return base.inputs[0]
    order = _outermost_first(base, b.hint)
    if not sizes.same_layout(base.shape, base.op.strides, sizes.dense_strides(base.shape, order)):
        return operand
    return _as_views(b, b.transpose(base.inputs[0], order), operand) or operand


def _outermost_first(node: Node, hint: Callable[[Size], int]) -> list[int]:
    strides: Sequence[Size] = node.strides or ()
    return sorted(range(node.rank), key=lambda axis: -hint(strides[axis]))


def _as_views(b: Composer, memory: Node, view: Node) -> Node | None:
    """`view` as a slice of some reshape of `memory`, whose elements are in the order of their addresses."""
    strides, offset = view.strides or (), view.op_as(ops.AsStrided).offset
    moving = [axis for axis in _outermost_first(view, b.hint) if view.shape[axis] != 1 and strides[axis] != 0]
    steps = [*(strides[axis] for axis in moving), 1]
    extents = [sizes.exact_div(outer, inner) for outer, inner in pairwise([memory.numel, *steps])]
    if None in extents or (offset != 0 and not isinstance(offset, int)):
        return None
    starts = []
    for step in steps:
        start, offset = divmod(offset, step) if isinstance(step, int) else (0, offset)
        starts.append(start)
    lengths = (*(view.shape[axis] for axis in moving), 1)
    if not all(map(sizes.known_le, map(sizes.add, starts, lengths), extents)):
        return None
    sliced = b.node(ops.Slice(tuple(starts), (1,) * len(steps), lengths), [b.reshape(memory, extents)])
    ordered = b.transpose(b.reshape(sliced, lengths[:-1]), [moving.index(axis) for axis in sorted(moving)])
    small = [extent if axis in moving else 1 for axis, extent in enumerate(view.shape)]
    return b.broadcast_to(b.reshape(ordered, small), view.shape)
