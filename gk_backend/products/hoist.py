"""Multiply a table before its rows are gathered, and split a product over a concat so that it can be.

x[i] @ w                  ->     (x @ w)[i]
cat([e, x[i]], -1) @ w    ->     e @ w[:k] + (x @ w[k:])[i]
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.base.causes import Hazard, Motive
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.compat import traced
from gk_backend.compat.size_guards import surely
from gk_backend.ir import dtypes
from gk_backend.products import formulas, spellings
from gk_backend.products.costs import guard_degree
from gk_backend.products.gradient_layouts import as_part_of_a_concat, reaches_an_input, with_eagers_weight
from gk_backend.products.merge import Candidate
from gk_backend.products.rewriter import Estimate, Rewriter, gradients, row_count
from gk_backend.products.spellings import Gather, Product

aten = torch.ops.aten
#: A part with fewer columns is cheaper to multiply than its result is to gather, or to store by itself.
NARROW = 8
#: A table's product of so few multiply-adds stays hoisted at any size: undoing it could never repay a compilation.
TRIFLING = 1 << 20


class Part(NamedTuple):
    """Some columns of a product's operand."""

    node: fx.Node
    joins: tuple[fx.Node, ...]  # the concats and reshapes between it and the product
    reshapes: tuple[fx.Node, ...]  # between its gather and it
    gather: Gather | None


def _parts(node: fx.Node, joins: tuple[fx.Node, ...] = ()) -> Iterator[Part]:
    *reshapes, source = spellings.before_reshapes(node)
    if (parts := spellings.concat_of(source)) is None:
        yield Part(node, joins, tuple(reshapes), spellings.gather_of(source))
        return
    for part in parts:
        yield from _parts(part, (*joins, *reshapes, source))


class Hoist:
    """The rewrite of one product."""

    def __init__(self, rewriter: Rewriter, product: Product, parts: list[Part]) -> None:
        self.rewriter, self.product, self.parts = rewriter, product, parts
        self.rule = Rule.SPLIT_PRODUCTS if len(parts) > 1 else Rule.HOIST_PRODUCTS
        self.gathers = {at: part.gather for at, part in enumerate(parts) if part.gather}
        self.costs = rewriter.costs([product.node, *(gather.table for gather in self.gathers.values())])
        self.dtype, self.trains = traced.value(product.node).dtype, traced.has_gradient(product.node)
        self.hazards = {at: hazard for at in self.gathers if (hazard := self._hazard(at))}
        self.chosen, self.estimate = self._best(rewriter.rows(product.node))

    @staticmethod
    def of(rewriter: Rewriter, product: Product) -> Hoist | None:
        def may_move(part: Part) -> bool:
            if part.gather is None or not rewriter.allows(Rule.HOIST_PRODUCTS, part.gather.op):
                return False
            return rewriter.has_hints([part.gather.table]) and rewriter.shape(part.node)[-1] >= NARROW

        parts = [part if may_move(part) else part._replace(gather=None) for part in _parts(product.x)]
        if not any(part.gather for part in parts) or not rewriter.has_hints([product.node, product.x]):
            return None
        return (
            Hoist(rewriter, product, parts) if len(parts) == 1 or rewriter.allows(Rule.SPLIT_PRODUCTS, "cat") else None
        )

    def _bypassed(self, at: int) -> list[fx.Node]:
        return [*self.parts[at].joins, *self.parts[at].reshapes, self.gathers[at].node]

    def _hazard(self, at: int) -> Hazard | None:
        """Moving any part takes every concat apart."""
        joins = [node for part in self.parts for node in part.joins]
        operands = [*(part.node for part in self.parts), self.gathers[at].table, self.gathers[at].index]
        bypassed, weights = [*joins, *self._bypassed(at)], self.product.operands[1:]
        return self.rewriter.hazards.of_bypassing(bypassed, [*operands, *weights], self.product.node)

    # Estimates, for any number of rows

    def _best(self, edges: int) -> tuple[list[int], Estimate]:
        """The positions of the parts to move."""
        able = [at for at in self.gathers if at not in self.hazards]
        fewer = [at for at in able if self.rewriter.rows(self.gathers[at].table) < edges]
        chosen = [at for at in fewer if self._moved(at, edges) < self._gathering(at, edges) + self._kept([at], edges)]
        estimate = self._estimate(chosen or list(self.gathers), edges)
        return chosen if estimate.saving > 0 else [], estimate

    def _estimate(self, moved: list[int], edges: int) -> Estimate:
        costs, product = self.costs, self.product
        depth, columns = self.rewriter.shape(product.x)[-1], self.rewriter.shape(product.node)[-1]
        before = costs.product(edges, depth, columns, self.dtype, self._gradients(product.x))
        before += sum(self._gathering(at, edges) for at in moved)
        after = sum(self._moved(at, edges) for at in moved) + sum(self._kept(run, edges) for run in self._runs(moved))
        return Estimate(before, after)

    def _gradients(self, *operands: fx.Node) -> int:
        return self.trains * (bool(gradients(*operands)) + gradients(self.product.weight))

    def _gathering(self, at: int, edges: int) -> float:
        """This product's share of gathering the part and storing it."""
        part, width = self.parts[at], self.rewriter.shape(self.parts[at].node)[-1]
        seconds = self.costs.gather(edges, width, self.dtype, self.trains and traced.has_gradient(part.node))
        seconds += self.costs.moving(edges * width, self.dtype, launches=1)
        return seconds / max(len(spellings.readers(node)) or 1 for node in self._bypassed(at))

    def _moved(self, at: int, edges: int) -> float:
        table, wide = self.gathers[at].table, dtypes.wide(self.dtype)
        nodes, depth = self.rewriter.rows(table), self.rewriter.shape(table)[-1]
        columns = self.rewriter.shape(self.product.node)[-1]
        seconds = self.costs.product(nodes, depth, columns, wide, self._gradients(table))
        seconds += self.trains * self.costs.moving(2 * nodes * depth + edges, wide, launches=2)
        return seconds + self.costs.gather(edges, columns, wide, self.trains)

    def _kept(self, run: list[int], edges: int) -> float:
        nodes, wide = [self.parts[at].node for at in run], dtypes.wide(self.dtype)
        depth = sum(self.rewriter.shape(node)[-1] for node in nodes)
        columns = self.rewriter.shape(self.product.node)[-1]
        cost = self.costs.narrow_product if depth < NARROW else self.costs.product
        return cost(edges, depth, columns, wide, self._gradients(*nodes))

    def _runs(self, moved: list[int]) -> list[list[int]]:
        """The parts that stay. Narrow neighbours in one concat stay joined."""
        runs: list[list[int]] = []
        for at, part in enumerate(self.parts):
            if at in moved:
                continue
            pair = self.parts[at - 1], part
            are_narrow = all(self.rewriter.shape(each.node)[-1] < NARROW for each in pair)
            if runs and runs[-1][-1] == at - 1 and are_narrow and pair[0].joins == pair[1].joins:
                runs[-1].append(at)
            else:
                runs.append([at])
        return runs

    def guard(self) -> None:
        def is_moved(at: int, degree: int) -> bool:
            return at in self._best(degree * self.rewriter.rows(self.gathers[at].table))[0]

        for at, gather in self.gathers.items():
            rows = row_count(gather.table)
            if not (at in self.chosen and surely(rows * traced.value(self.product.weight).numel() <= TRIFLING)):
                guard_degree(row_count(gather.node), rows, at in self.chosen, partial(is_moved, at))

    # The change

    def refuse(self) -> None:
        self.rewriter.refuse(self.rule, [self.product.node], self.estimate, next(iter(self.hazards.values()), None))

    def apply(self, tables: dict[fx.Node, fx.Node]) -> list[Candidate]:
        """`tables` has the private copy of each gather's table so far. Gives the products of tables."""
        self._record()
        rewriter, place, bias = self.rewriter, self.product.node, self.product.bias
        runs, terms, made = sorted([*([at] for at in self.chosen), *self._runs(self.chosen)]), [], []
        for run, weight in zip(runs, self._weights(runs), strict=True):
            if run[0] not in self.chosen:
                parts = [self._staying(at) for at in run]
                terms.append(rewriter.call(place, formulas.partial_product, parts, weight, None, self.dtype))
                continue
            node, op, table, dim, index = self.gathers[run[0]]
            if self.trains and node not in tables:
                tables[node] = rewriter.call(place, formulas.rows_read, table, dim, index, op)
            x = tables[node] if self.trains else table
            rows = rewriter.call(place, formulas.table_product, x, weight, bias, self.dtype)
            terms.append(rewriter.call(place, formulas.gathered, rows, table, dim, index, op))
            made.append(Candidate(Product(rows, x, weight, bias, False), self.product, table, dtypes.wide(self.dtype)))
            bias = None
        bypassed = [node for at in self.chosen for node in self._bypassed(at)]
        bypassed += [node for part in self.parts for node in part.joins]
        rewriter.replace(place, formulas.rounded_sum, terms, self._shape(), self.dtype, bypassed=bypassed)
        return made

    def _staying(self, at: int) -> fx.Node:
        node, made = self.parts[at].node, self.rewriter.concat_parts
        if node not in made and self.trains and reaches_an_input(node):
            sides = list(range(at)), list(range(at + 1, len(self.parts)))
            widths = (self._width(side) if side else 0 for side in sides)
            made[node] = self.rewriter.call(self.product.node, as_part_of_a_concat, node, *widths)
        return made.get(node, node)

    def _record(self) -> None:
        rewriter, node = self.rewriter, self.product.node
        if len(self.parts) > 1:
            rewriter.record(self.rule, [node], Verdict.REWRITTEN, Motive.PART_GAINS, self.estimate)
        for at in self.chosen:
            edges, nodes = rewriter.rows(node), [node, self.gathers[at].node]
            own = Estimate(self._gathering(at, edges) + self._kept([at], edges), self._moved(at, edges))
            estimate = own if len(self.parts) > 1 else self.estimate
            rewriter.record(Rule.HOIST_PRODUCTS, nodes, Verdict.REWRITTEN, Motive.FEWER_ROWS, estimate)

    def _weights(self, runs: list[list[int]]) -> list[fx.Node]:
        """The weight is split as it is given, so that its gradient is joined in its own layout."""
        product, call = with_eagers_weight(self.rewriter, self.product), partial(self.rewriter.call, self.product.node)
        if len(runs) == 1:
            return [self.rewriter.matrix(product.node, product)]
        widths = [self._width(run) for run in runs]
        split = call(aten.split_with_sizes.default, product.weight, widths, int(product.is_transposed))
        pieces = (product._replace(weight=call(operator.getitem, split, at)) for at in range(len(runs)))
        return [self.rewriter.matrix(product.node, piece) for piece in pieces]

    def _width(self, run: list[int]) -> Any:
        nodes = [self.gathers[at].table if at in self.chosen else self.parts[at].node for at in run]
        total, *others = (self.rewriter.size(self.product.node, node, -1) for node in nodes)
        for size in others:
            is_static = isinstance(total, int) and isinstance(size, int)
            total = total + size if is_static else self.rewriter.call(self.product.node, operator.add, total, size)
        return total

    def _shape(self) -> list[Any] | None:
        """Of the result, without its last axis. None if every term has it already."""
        x, leading = self.product.x, traced.value(self.product.x).shape[:-1]
        sources = (self.gathers[at].node if at in self.chosen else part.node for at, part in enumerate(self.parts))
        if all(spellings.has_shape(node, [*leading, spellings.width(node)]) for node in sources):
            return None
        return [self.rewriter.size(self.product.node, x, axis) for axis in range(len(leading))]
