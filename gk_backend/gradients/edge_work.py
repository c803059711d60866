"""The matrix products on the edges of a joint graph, and which of them backward had better repeat than read."""

from __future__ import annotations

import torch
from torch import fx

from gk_backend.base import placement
from gk_backend.base.context import Context
from gk_backend.base.options import Options
from gk_backend.compat import partitioner
from gk_backend.gradients.joint import Joint, is_tensor, maker, packet
from gk_backend.gradients.repeats import PRODUCTS, compared_exactly, factors, rounds_by_order
from gk_backend.ir import dtypes

aten = torch.ops.aten

GATHERS = {aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.embedding}


class EdgeWork:
    """Edges are the rows of a gather that has more of them than its table."""

    def __init__(self, joint: Joint, options: Options) -> None:
        self.cheap_products: set[fx.Node] = set()
        self._tiled_rows: set[int] = set()
        if options.opt_level < 2 or not options.runs("place_products"):
            return
        gathers = (node for node in joint.graph.nodes if packet(node) in GATHERS and is_tensor(node))
        edges = {_rows(node) for node in gathers if _rows(node) > _rows(node.all_input_nodes[0])}
        exact, context = compared_exactly(list(joint.graph.nodes), joint.backward, _may_be_repeated), Context(options)
        for node in joint.forward:
            if packet(node) in PRODUCTS and _rows(node) in edges and not options.disables(str(node.target)):
                value = node.meta["val"]
                shape, machine = _shape(node), context.machine(value.device)
                if value.dtype not in dtypes.FLOATS or shape is None:
                    continue
                if placement.fits_tiles(shape, value.dtype, machine) or placement.is_tiny(shape):
                    self._tiled_rows.add(_rows(node))
                if node not in exact and placement.is_worth_repeating(shape, value.dtype, machine):
                    self.cheap_products.add(node)

    def is_a_factor(self, node: fx.Node) -> bool:
        return self.is_in_tiles(node) and any(packet(user) in PRODUCTS and node is user.args[-2] for user in node.users)

    def is_in_tiles(self, node: fx.Node) -> bool:
        """Whether a value lies along edges that go through products, so that a product can take it unstored."""
        return is_tensor(node) and maker(node) is node and _rows(node) in self._tiled_rows


def _rows(node: fx.Node) -> int:
    extents = map(partitioner.generous_hint, node.meta["val"].shape)
    return next((extent for extent in extents if extent != 1), 1)


def _shape(product: fx.Node) -> placement.Shape | None:
    """None unless both factors are plain matrices, or batches of them."""
    left, right = factors(product)
    if any(x.layout != torch.strided or x.dim() < 2 for x in (left, right)):
        return None
    extents = left.shape[0] if left.dim() > 2 else 1, *left.shape[-2:], right.shape[-1]
    return placement.Shape(*map(partitioner.generous_hint, extents))


def _may_be_repeated(node: fx.Node) -> bool:
    """Once it is compared exactly. A sum or a product is then saved."""
    return packet(node) not in PRODUCTS and not rounds_by_order(node)
