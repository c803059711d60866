"""Take a common factor out of two batches of products that autograd adds up, as in the gradient of `x @ x.mT`.

add(contract(g, x), contract(g.mT, x))     ->     contract(store(g + g.mT), x)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node

MATRIX_TRANSPOSE = ops.Transpose((0, 2, 1))


class _Factor(NamedTuple):
    operand: Node
    transposed: bool

    def value(self, b: Composer) -> Node:
        operand = b.rebuilt[self.operand]
        return b.node(MATRIX_TRANSPOSE, [operand]) if self.transposed else operand

    def memory(self) -> object:
        """Equal for two views that read the same elements."""
        node, order = self.operand, MATRIX_TRANSPOSE.perm if self.transposed else range(3)
        offset = node.op.offset if isinstance(node.op, ops.AsStrided) else 0
        return node.beneath(ops.AsStrided), offset, [(node.shape[axis], (node.strides or ())[axis]) for axis in order]


def without_common_factors(graph: LiteGraph) -> LiteGraph:
    users = graph.users()
    sums = {}
    for node in graph.ordered_nodes():
        if node.op is primitives.ADD and node.origin.adds_gradients:
            first, second = (_factors(term, users) for term in node.inputs)
            if first and second and first[1].memory() == second[1].memory():
                sums[node] = first[0], second[0], first[1]

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in sums:
            return None
        first, second, common = sums[node]
        op = node.inputs[0].beneath(ops.Transpose).op_as(ops.BatchContract)
        left = b.store(b.add(first.value(b), second.value(b)))
        return b.node(replace(op, transposed=(False, common.transposed)), [left, b.rebuilt[common.operand]])

    return Composer().rebuild(replace(graph, effects=graph.ops), rule) if sums else graph


def _factors(term: Node, users: Mapping[Node, Sequence[Node]]) -> list[_Factor]:
    """Empty unless it is a product, or the transpose of one, that nothing else needs."""
    product = term.inputs[0] if term.op == MATRIX_TRANSPOSE else term
    if not isinstance(product.op, ops.BatchContract) or len(users[term]) > 1 or len(users[product]) > 1:
        return []
    turned = product is not term
    factors = [_Factor(x, flag != turned) for x, flag in zip(product.inputs, product.op.transposed, strict=True)]
    return factors[::-1] if turned else factors
