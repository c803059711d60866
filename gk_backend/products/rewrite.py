"""Apply the rules to a Dynamo graph. Backward then comes from autograd, and gains as forward does."""

from __future__ import annotations

from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision
from gk_backend.base.options import Options
from gk_backend.compat import effects
from gk_backend.products import spellings
from gk_backend.products.hoist import Hoist
from gk_backend.products.merge import Candidate, merge_products
from gk_backend.products.order import order_contraction
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.sink import Sink


def rewrite_products(module: fx.GraphModule, options: Options) -> list[Decision]:
    """Changes the module. Each change is complete in one step, so the graph is right even after a failure."""
    nodes = list(filter(spellings.may_be_a_product, module.graph.nodes))
    if not nodes or options.opt_level < 2 or any(map(effects.is_transform, module.graph.nodes)):
        return []
    rewriter = Rewriter(module.graph, Context(options))
    try:
        merge_products(rewriter, _move(rewriter, nodes))
    finally:
        if rewriter.has_changed:
            module.recompile()
    return rewriter.context.decisions


def _move(rewriter: Rewriter, nodes: list[fx.Node]) -> list[Candidate]:
    """Move each product to where it meets the fewest rows. Gives the products of tables."""
    tables: dict[fx.Node, fx.Node] = {}
    candidates: list[Candidate] = []
    for node in nodes:
        if (product := spellings.product_of(node)) is None:
            order_contraction(rewriter, node)
            continue
        moves = [move for move in (Hoist.of(rewriter, product), Sink.of(rewriter, product)) if move]
        best = max((move for move in moves if move.chosen), key=lambda move: move.estimate.saving, default=None)
        for move in [best] if best else moves:
            move.guard()
        if isinstance(best, Hoist):
            candidates += best.apply(tables)
        elif best:
            best.apply()
        else:
            for move in moves:
                move.refuse()
            candidates += filter(None, [Candidate.of(product)])
    return candidates
