"""Apply the rules to a Dynamo graph. Backward then comes from autograd, and gains as forward does."""

from __future__ import annotations

from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision
from gk_backend.base.options import Options
from gk_backend.compat import effects, traced
from gk_backend.products import spellings
from gk_backend.products.hoist import Hoist
from gk_backend.products.merge import Candidate, merge_products
from gk_backend.products.order import order_contractions
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.selections import selected_first
from gk_backend.products.sink import Sink
from gk_backend.products.spellings import Product


def rewrite_products(module: fx.GraphModule, options: Options) -> list[Decision]:
    """Changes the module. Each change is complete in one step, so the graph is right even after a failure."""
    nodes = _products(module)
    if not nodes or options.opt_level < 2 or any(map(effects.is_transform, module.graph.nodes)):
        return []
    rewriter = Rewriter(module.graph, Context(options))
    try:
        _drop_unused(rewriter, nodes)
        merge_products(rewriter, _move_all(rewriter, _products(module)))
        order_contractions(rewriter, _products(module))
        if rewriter.has_changed:  # each would take time to trace
            rewriter.erase_unused(filter(_only_rearranges, module.graph.nodes))
    finally:
        if rewriter.has_changed:
            module.recompile()
    return rewriter.context.decisions


def _products(module: fx.GraphModule) -> list[fx.Node]:
    return list(filter(spellings.may_be_a_product, module.graph.nodes))


def _only_rearranges(node: fx.Node) -> bool:
    name = spellings.name_of(node)
    is_a_view = name in spellings.VIEWS and traced.aliased(node) is not None
    return (is_a_view or name == "reshape") and spellings.is_float(node) and not node.meta.get("unbacked_bindings")


def _drop_unused(rewriter: Rewriter, nodes: list[fx.Node]) -> None:
    """Generated code has many, and they would count as readers."""
    unused = ((node, spellings.einsum_of(node)) for node in nodes if not node.users)
    rewriter.erase_unused([node for node, einsum in unused if einsum and rewriter.eager_accepts(node, einsum.operands)])


def _move_all(rewriter: Rewriter, nodes: list[fx.Node]) -> list[Candidate]:
    """Gives the products of tables."""
    tables: dict[fx.Node, fx.Node] = {}
    candidates: list[Candidate] = []
    for node in nodes:
        if (product := spellings.product_of(node)) and rewriter.eager_accepts(node, product.operands):
            with selected_first(rewriter, product) as selected:
                candidates += _move(rewriter, product, Hoist.of(rewriter, selected), Sink.of(rewriter, product), tables)
    return candidates


def _move(
    rewriter: Rewriter, product: Product, hoist: Hoist | None, sink: Sink | None, tables: dict[fx.Node, fx.Node]
) -> list[Candidate]:
    """Make the move that saves more, if either saves anything."""
    moves = [move for move in (hoist, sink) if move]
    best = max((move for move in moves if move.chosen), key=lambda move: move.estimate.saving, default=None)
    if best is None:
        for move in moves:
            move.guard()
            move.refuse()
        return list(filter(None, [Candidate.of(rewriter, product)]))
    best.guard()
    if isinstance(best, Hoist):
        return best.apply(tables)
    best.apply()
    return []
