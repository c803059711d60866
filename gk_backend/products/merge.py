"""Multiply a table once by all the weights that meet it.

(x @ a)[i], (x @ b)[j]    ->     h = x @ cat([a, b], 1); h[:, :k][i], h[:, k:][j]

A gather reads a slice as cheaply as a whole, and the program never sees the slices' strides or their shared storage.
`projections.py` finds the other products of which that holds.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.base.causes import Hazard, Motive
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.compat import effects, traced
from gk_backend.ir import dtypes
from gk_backend.products import formulas, projections, spellings
from gk_backend.products.rewriter import Estimate, Rewriter, gradients
from gk_backend.products.spellings import Product

aten = torch.ops.aten
#: These give views of a weight, and so can be taken earlier.
_VIEWS = aten.t.default, aten.split_with_sizes.default, operator.getitem


class Candidate(NamedTuple):
    """The product of a table. Hoisting makes nodes without traced values, so those of the program stand in."""

    product: Product
    written: Product  # the one that it comes from
    table: fx.Node
    result: torch.dtype
    is_gathered: bool = True  # and so is computed in the wide dtype

    @staticmethod
    def of(rewriter: Rewriter, product: Product) -> Candidate | None:
        is_gathered = bool(spellings.readers(product.node)) and _is_only_gathered(product.node)
        if not (is_gathered or projections.may_have_gaps(rewriter, product)):
            return None
        return Candidate(product, product, product.x, traced.value(product.node).dtype, is_gathered)

    @property
    def dtype(self) -> torch.dtype:
        return traced.value(self.written.node).dtype

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for candidates that could be merged."""
        weight = traced.value(self.written.weight)
        trains = traced.has_gradient(self.written.node), weight.requires_grad
        return self.product.x, self.dtype, weight.dtype, *trains, self.is_gathered


def _is_only_gathered(node: fx.Node) -> bool:
    def gathers(user: fx.Node) -> bool:
        if spellings.is_plain_reshape(user):
            return _is_only_gathered(user)
        return (gather := spellings.gather_of(user)) is not None and gather.table is node

    return all(map(gathers, spellings.readers(node)))


def merge_products(rewriter: Rewriter, candidates: Sequence[Candidate]) -> None:
    if not rewriter.allows(Rule.MERGE_PRODUCTS, "cat"):
        return
    groups: dict[Any, list[Candidate]] = {}
    for each in sorted(candidates, key=lambda candidate: candidate.product.node):
        groups.setdefault(each.kind, []).append(each)
    for group in groups.values():
        while len(group) > 1 and rewriter.has_hints([group[0].table]):
            group = _merge_with_first(rewriter, group)


def _merge_with_first(rewriter: Rewriter, group: list[Candidate]) -> list[Candidate]:
    """Gives those that cannot join the first."""
    merged, rest = group[:1], list[Candidate]()
    for other in group[1:]:
        if hazard := _hazard(rewriter, group[0], other):
            pair = [group[0], other]
            rewriter.refuse(Rule.MERGE_PRODUCTS, _names(pair), _estimate(rewriter, pair), hazard)
        (rest if hazard else merged).append(other)
    if len(merged) > 1 and (estimate := _estimate(rewriter, merged)).saving > 0:
        rewriter.record(Rule.MERGE_PRODUCTS, _names(merged), Verdict.REWRITTEN, Motive.ONE_READ, estimate)
        _merge(rewriter, merged)
    elif len(merged) > 1:
        rewriter.refuse(Rule.MERGE_PRODUCTS, _names(merged), estimate)
    return rest


def _names(group: Sequence[Candidate]) -> list[fx.Node]:
    return list(dict.fromkeys(each.written.node for each in group))


def _hazard(rewriter: Rewriter, first: Candidate, second: Candidate) -> Hazard | None:
    place = first.product.node
    if _views_after(place, second.product.operands) is None:
        return Hazard.STEPS_BETWEEN
    values = [first.table, *first.written.operands[1:], *second.written.operands[1:]]
    if hazard := rewriter.hazards.of_moving([*values, place, second.product.node], place, second.product.node):
        return hazard
    if traced.has_gradient(first.written.node) and _ends(place) != _ends(second.product.node):
        return Hazard.OTHER_RESULTS
    return None


def _views_after(place: fx.Node, nodes: Sequence[fx.Node]) -> set[fx.Node] | None:
    """What must move ahead of `place` for the nodes to be known there. None if more than views would have to."""
    found, pending = set(), [node for node in nodes if not node < place]
    while pending:
        node = pending.pop()
        if node.target not in _VIEWS or traced.value(node) is not None:  # the program's own stay where they are
            return None
        found.add(node)
        pending += [operand for operand in node.all_input_nodes if not operand < place]
    return found


def _ends(start: fx.Node) -> set[fx.Node]:
    """Where a gradient can come from: results, and the nodes behind which it cannot be told whether one flows."""
    ends, seen, pending = set(), {start}, [start]
    while pending:
        node = pending.pop()
        for user in spellings.readers(node):
            is_ours = traced.value(user) is None and str(user.target).startswith(("graphkernel.", "aten."))
            if user.op == "output" or (not is_ours and _hides_gradients(user)):
                ends.add(node)
            elif user not in seen and (is_ours or traced.has_gradient(user)):
                seen.add(user)
                pending.append(user)
    return ends


def _hides_gradients(user: fx.Node) -> bool:
    if str(user.target).startswith("graphkernel."):
        return False
    if not torch.is_tensor(traced.value(user)):  # each of several results may come from other operands
        return True
    # A write reaches whatever reads that memory later, under any name.
    written = [each for each in effects.written_by(user) if traced.tensors([each])]
    return effects.is_opaque(user) or any(len(spellings.readers(each)) > 1 or traced.is_view(each) for each in written)


def _estimate(rewriter: Rewriter, group: Sequence[Candidate]) -> Estimate:
    first = group[0]
    costs, wide = rewriter.costs([first.table]), dtypes.wide(first.dtype) if first.is_gathered else first.dtype
    rows, depth = rewriter.rows(first.table), rewriter.shape(first.table)[-1]
    widths = [rewriter.shape(each.written.node)[-1] for each in group]
    trains = traced.has_gradient(first.written.node)
    count = trains * gradients(first.table, first.written.weight)
    before = sum(costs.product(rows, depth, n, each.result, count) for n, each in zip(widths, group, strict=True))
    before += trains * gradients(first.table) * costs.moving(2 * (len(group) - 1) * rows * depth, wide)  # their sum
    after = costs.product(rows, depth, sum(widths), wide, count)
    after += costs.moving(2 * depth * sum(widths), wide, launches=1)
    after += trains * costs.moving(rows * sum(widths), wide)  # the gradients of the results are joined
    return Estimate(before, after)


def _merge(rewriter: Rewriter, group: Sequence[Candidate]) -> None:
    place, products = group[0].product.node, [each.product for each in group]
    call = partial(rewriter.call, place)
    for view in sorted(_views_after(place, [node for each in products for node in each.operands]) or ()):
        place.prepend(view)
    weights, biases = [rewriter.matrix(place, each) for each in products], [each.bias for each in products]
    bias = call(formulas.joined_biases, weights, biases) if any(biases) else None
    formula = formulas.table_product if group[0].is_gathered else formulas.projection
    whole = call(formula, products[0].x, call(formulas.joined_weights, weights), bias, group[0].dtype)
    parts = call(aten.split_with_sizes.default, whole, [call(aten.sym_size.int, each, 1) for each in weights], -1)
    for at, each in enumerate(group):
        columns = rewriter.call(each.product.node, operator.getitem, parts, at)
        _allow_gaps(each.product.node)
        rewriter.replace(each.product.node, aten.to.dtype, columns, each.result)


def _allow_gaps(node: fx.Node) -> None:
    """Not every view of a whole tensor is one of a slice."""
    for view in projections.views_of(node):
        view.target = "reshape" if view.target == "view" else view.target
