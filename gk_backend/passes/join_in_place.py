"""Have the parts of a concat written straight into its buffer, each by the kernel that makes it.

    y = concat(a, b)     ->     y = joined(store(a), store(b))       both stores have the strides of y

Any other concat is inlined into its users, which choose a part for each element. That needs code for every part, and
a sum over segments would have to be stored first.
"""

from __future__ import annotations

from collections.abc import Sequence

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes


def join_in_place(graph: LiteGraph, context: Context) -> LiteGraph:
    users = graph.users()
    concats = (node for node in graph.ordered_nodes() if isinstance(node.op, ops.Concat))
    motives = {node: motive for node in concats if (motive := _motive(graph, node, users[node]))}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in motives:
            return None
        context.record(Decision(Rule.JOIN, (node.name,), Verdict.IN_PLACE, motives[node]))
        wanted = next((user.op.strides for user in users[node] if isinstance(user.op, ops.Store)), None)
        order = sorted(range(node.rank), key=lambda axis: -graph.hint(wanted[axis])) if wanted else None
        strides = sizes.dense_strides(node.shape, order)
        parts = [b.store(part, strides, private=True) for part in inputs]
        return b.node(ops.Joined(node.op_as(ops.Concat).axis), parts)

    return Composer().rebuild(graph, rule) if motives else graph


def _motive(graph: LiteGraph, node: Node, users: Sequence[Node]) -> Motive | None:
    if len(node.inputs) > ops.Concat.MOST_INLINED:
        return Motive.MANY_PARTS
    if not any(isinstance(user.op, ops.Store) for user in users):
        return None
    summed = sum(graph.hint(part.numel) for part in node.inputs if _ends_segments(part))
    return Motive.PARTS_ARE_SEGMENTS if 2 * summed >= graph.hint(node.numel) > 0 else None


def _ends_segments(part: Node) -> bool:
    """Whether it can be finished by a kernel that reduces segments."""
    seen, pending = {part}, [part]
    for node in pending:
        if isinstance(node.op, ops.Segment):
            return True
        if isinstance(node.op, (ops.Elementwise, ops.Reshape)):
            pending += set(node.inputs) - seen
            seen.update(node.inputs)
    return False
