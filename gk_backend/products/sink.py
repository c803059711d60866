"""Sum the rows of each segment before they are multiplied.

segment_sum((m @ w + b) * s)    ->     segment_sum(m * s) @ w + segment_sum(s) * b
"""

from __future__ import annotations

import torch
from torch import fx

from gk_backend.base.causes import Hazard, Motive
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.compat import traced
from gk_backend.ir import dtypes
from gk_backend.products import formulas, spellings
from gk_backend.products.costs import guard_degree
from gk_backend.products.gradient_layouts import as_a_factor, with_eagers_weight
from gk_backend.products.rewriter import Estimate, Rewriter, gradients, row_count
from gk_backend.products.spellings import Product, Scatter


class Sink:
    """The rewrite of one product. `chain` leads from it to the scatter's updates."""

    def __init__(
        self, rewriter: Rewriter, product: Product, chain: list[fx.Node], scale: fx.Node | None, scatter: Scatter
    ) -> None:
        self.rewriter, self.product, self.chain, self.scale, self.scatter = rewriter, product, chain, scale, scatter
        self.costs, self.dtype = rewriter.costs([product.node, scatter.base]), traced.value(product.node).dtype
        self.nodes, self.hazard = rewriter.rows(scatter.base), self._hazard()
        self.estimate = self._estimate(rewriter.rows(product.node))
        self.chosen = self._pays(rewriter.rows(product.node))

    @staticmethod
    def of(rewriter: Rewriter, product: Product) -> Sink | None:
        chain, scale = [product.node], None
        while len(users := spellings.readers(chain[-1])) == 1:
            user, last = users[0], chain[-1]
            if (scatter := spellings.scatter_of(user)) and scatter.updates is last and scatter.base is not last:
                is_as_wide = dtypes.wide(traced.value(user).dtype) == dtypes.wide(traced.value(product.node).dtype)
                is_known = rewriter.has_hints([product.node, product.x, scatter.base])
                is_allowed = is_as_wide and is_known and rewriter.allows(Rule.SINK_PRODUCTS, scatter.op)
                return Sink(rewriter, product, chain, scale, scatter) if is_allowed else None
            if scale is not None:
                return None
            if (scaled := spellings.scaled_by(user)) and scaled[0] is last:
                scale = scaled[1]
            elif product.bias is None and (biased := spellings.biased_by(user)) and biased[0] is last:
                product = product._replace(bias=biased[1])
            elif spellings.reshaped_by(user) is not last:
                return None
            chain.append(user)
        return None

    def _hazard(self) -> Hazard | None:
        operands = [*self.product.operands, *filter(None, [self.scale])]
        return self.rewriter.hazards.of_bypassing(self.chain, operands, self.scatter.node)

    def _pays(self, edges: int) -> bool:
        return self.hazard is None and self.nodes < edges and self._estimate(edges).saving > 0

    def _estimate(self, edges: int) -> Estimate:
        costs, product, wide = self.costs, self.product, dtypes.wide(self.dtype)
        depth, columns = self.rewriter.shape(product.x)[-1], self.rewriter.shape(product.node)[-1]
        trains = traced.has_gradient(self.scatter.updates)
        to_edges, to_weight = trains * bool(gradients(product.x, self.scale)), trains * gradients(product.weight)
        before = costs.product(edges, depth, columns, self.dtype, to_edges + to_weight)
        before += costs.scatter(edges, columns, wide) + trains * costs.moving(edges * columns, self.dtype)
        after = costs.product(self.nodes, depth, columns, wide, to_edges + to_weight)
        after += costs.scatter(edges, depth, wide) + to_edges * costs.moving(edges * depth, wide)
        after += costs.scatter(edges, 1, torch.int64) + (1 + trains) * costs.moving(2 * self.nodes * columns, wide, 1)
        return Estimate(before, after)

    def guard(self) -> None:
        edges, nodes = row_count(self.product.node), row_count(self.scatter.base)
        guard_degree(edges, nodes, self.chosen, lambda degree: self._pays(degree * self.nodes))

    def refuse(self) -> None:
        self.rewriter.refuse(Rule.SINK_PRODUCTS, [self.product.node, self.scatter.node], self.estimate, self.hazard)

    def apply(self) -> None:
        rewriter, product, scatter, place = self.rewriter, self.product, self.scatter, self.scatter.node
        rewriter.record(Rule.SINK_PRODUCTS, [product.node, place], Verdict.REWRITTEN, Motive.FEWER_SUMS, self.estimate)
        x = as_a_factor(rewriter, product, product.x)
        weight = rewriter.matrix(place, with_eagers_weight(rewriter, product))
        arguments = (
            *(scatter.base, scatter.dim, scatter.index),
            *(x, weight, product.bias, self.scale, self.dtype),
            *(scatter.op, scatter.is_mean, scatter.includes_base),
        )
        rewriter.replace_scatter(scatter, formulas.product_of_sums, *arguments, bypassed=self.chain)
