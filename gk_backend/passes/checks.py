"""Check an index by itself, where the kernel that uses it would check too little or too late.

    y = take(x, i)[:1]   ->   store(take(false, i), effect)      a kernel checks only the rows that it reads
                              y = take(x, i)[:1]

On a CPU an error is an exception, so whatever comes before a scatter into an input is also checked first.
A divisor of integers is treated like an index.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Primitive
from gk_backend.ir.writes import errors_are_caught
from gk_backend.passes.scatter_form import ScatterForm
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

Axes = frozenset[int]


@dataclass(frozen=True)
class _Check:
    """Equal checks fail on the same inputs."""

    operand: Node
    extent: Size | None = None  # None for a divisor
    policy: Policy = Policy.REJECT
    mask: Node | None = None
    position: int = field(default=1, compare=False)  # among the op's inputs


def check_indices(graph: LiteGraph, context: Context) -> LiteGraph:
    checks = {node: found for node in graph.ops if (found := _checks_of(node))}
    if not checks:
        return graph
    users, live, early = graph.users(), set(graph.ordered_nodes()), _before_an_update(graph)
    in_kernels = {
        check
        for node in live.intersection(checks)
        for check in checks[node]
        if isinstance(node.op, ops.Scatter) or _is_read_whole(node, _varying(node.inputs[check.position]), users)
    }
    owners: dict[_Check, Node] = {}
    for node, own in checks.items():
        needed = [check for check in own if check not in owners and (node in early or check not in in_kernels)]
        owners.update(dict.fromkeys(needed, node))
        if needed:
            motive = Motive.WRITE_FOLLOWS if node in early else Motive.SOME_ROWS_READ
            context.record(Decision(Rule.CHECK_INDICES, (node.name,), Verdict.CHECKED, motive))

    def rule(b: Composer, node: Node, inputs: list[Node]) -> None:
        for check in (check for check in checks.get(node, ()) if owners.get(check) is node):
            passed = _checked(b, node, inputs, check)
            b.node(ops.Store(sizes.dense_strides(passed.shape), private=True, effect=True), [passed], "check")

    with_dead_owners = replace(graph, effects=[*graph.effects, *owners.values()])
    return Composer().rebuild(with_dead_owners, rule) if owners else graph


def _checks_of(node: Node) -> list[_Check]:
    if node.op in (primitives.TRUNC_DIV, primitives.FMOD) and node.dtype in dtypes.INTEGERS:
        divisor = unbroadcast(node.inputs[1])
        return [] if isinstance(divisor.op, ops.Scalar) else [_Check(divisor)]
    if not isinstance(node.op, ops.Indexing) or node.op.policy is Policy.SKIP or node.op.computed:
        return []
    extents = [extent for extent, axis in zip(node.inputs[0].shape, node.op.axes, strict=True) if axis is None]
    found = []
    for position, extent in enumerate(extents, len(node.inputs) - len(extents)):
        index = node.inputs[position].beneath(ops.Reshape)
        if not (isinstance(index.op, ops.Iota) and sizes.known_le(index.numel, extent)):
            found.append(_Check(index, extent, node.op.policy, _mask_of(node), position))
    return found


def _mask_of(node: Node) -> Node | None:
    return node.inputs[2] if isinstance(node.op, ops.Scatter) and ScatterForm.of(node).masked else None


def _checked(b: Composer, node: Node, inputs: Sequence[Node], check: _Check) -> Node:
    """Bytes that nothing reads, whose making fails if the check does."""
    operand = unbroadcast(inputs[check.position])
    if check.extent is None:
        is_used = b.greater(b.constant(node.numel, torch.int64), 0)
        return b.cast(b.map(node.op_as(Primitive), 1, b.select(is_used, operand, 1)), torch.bool)
    index = b.select(unbroadcast(inputs[2]), operand, 0) if check.mask else operand
    table = b.constant(False, torch.bool, [check.extent])
    return b.take(table, [index], [None], index.shape, check.policy, node.op_as(ops.Indexing).label)


def _before_an_update(graph: LiteGraph) -> set[Node]:
    """The ops before the last one that changes only a part of an input."""
    values = (value.beneath(ops.Cast) for _, value in graph.writes)
    updates = {
        value for value in values if isinstance(value.op, (ops.Scatter, ops.Concat)) and errors_are_caught(value.device)
    }
    last = max((place for place, node in enumerate(graph.ops) if node in updates), default=0)
    return {node for node in graph.ops[:last] if errors_are_caught(node.device)}


def _varying(operand: Node) -> Axes:
    return frozenset(axis for axis, extent in enumerate(unbroadcast(operand).shape) if extent != 1)


def _is_read_whole(start: Node, axes: Axes, users: Mapping[Node, Sequence[Node]]) -> bool:
    """Whether some kernel evaluates a node at every position along some of its axes."""
    pending, seen = [(start, axes)], set[tuple[Node, Axes]]()
    while pending:
        node, axes = pending.pop()
        if not users[node]:  # the new value of an input
            return True
        for user in users[node]:
            if not isinstance(user.op, ops.INLINED):
                if not _skips_some(user, node, start):
                    return True
            elif (moved := _moved(node, axes, user)) is not None and (user, moved) not in seen:
                seen.add((user, moved))
                pending.append((user, moved))
    return False


def _skips_some(root: Node, operand: Node, checked: Node) -> bool:
    """A root is computed whole. But it may leave out masked updates, or rows that are in no segment."""
    if isinstance(root.op, (ops.Segment, ops.Spread)):
        return operand is root.inputs[0] and root.origin is not checked.origin
    is_masked = isinstance(root.op, ops.Scatter) and (_mask_of(root) is not None or root.op.policy is Policy.SKIP)
    return is_masked and operand is root.inputs[1]


def _moved(node: Node, axes: Axes, user: Node) -> Axes | None:
    """The axes of a user that run through those of its operand. None if it leaves positions out."""
    match user.op:
        case ops.Slice():
            return axes if all(user.shape[axis] == node.shape[axis] for axis in axes) else None
        case ops.Transpose(perm):
            return frozenset(map(perm.index, axes))
        case ops.Concat(joined):
            return axes | {joined}
        case ops.Reshape():
            leading = max(axes, default=-1) + 1
            return frozenset(range(leading if user.shape[:leading] == node.shape[:leading] else user.rank))
        case ops.Take(axes=places) if node not in user.inputs[1:]:
            kept = [to for axis in axes if (to := places[axis]) is not None and user.shape[to] == node.shape[axis]]
            return frozenset(kept) if len(kept) == len(axes) else None
    return axes
