"""Select a head or a tower from the tables instead of from the gathered rows, so that its product can be hoisted.

cat([x[i], e], -1)[:, t]    ->     cat([x[:, t][i], e[:, t]], -1)

Each new node stands beside the one that it is a part of, and its traced value is a view of that one's. So it meets the
same hazards.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from gk_backend.compat import effects, traced
from gk_backend.products import spellings
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.spellings import Product


@contextmanager
def selected_first(rewriter: Rewriter, product: Product) -> Iterator[Product]:
    """Gives the product with another form of its operand. What no rewrite has used by the end is taken out again."""
    selection = spellings.selection_of(product.x)
    if selection is None:
        yield product
        return
    source, axis, position = selection
    made: list[fx.Node] = []
    passed = [product.x]

    def add(place: fx.Node, whole: fx.Node, op: Any, *arguments: Any) -> fx.Node:
        made.append(rewriter.call(place, op, *arguments))
        effects.set_traced_value(made[-1], traced.value(whole).select(axis, position))
        return made[-1]

    def selected(node: fx.Node, user: fx.Node) -> fx.Node:
        if parts := spellings.concat_of(node):
            passed.append(node)
            return add(node, node, torch.cat, [selected(part, node) for part in parts], -1)
        if (gather := spellings.gather_of(node)) and _keeps_other_axes(gather) and gather.dim != axis:
            passed.append(node)
            table = add(node, gather.table, torch.select, gather.table, axis, position)
            dim = gather.dim - (axis < gather.dim)
            if gather.op == "index_select":
                return add(node, node, torch.index_select, table, dim, gather.index)
            return add(node, node, operator.getitem, table, (*[slice(None)] * dim, gather.index))
        return add(user, node, torch.select, node, axis, position)

    try:
        x = selected(source, product.x)
        is_safe = len(passed) > 1 and rewriter.hazards.of_bypassing(passed, made, product.node) is None
        yield product._replace(x=x) if is_safe else product
    finally:
        rewriter.erase_unused([*made, *passed])


def _keeps_other_axes(gather: spellings.Gather) -> bool:
    return gather.op in ("index", "index_select") and traced.value(gather.index).ndim == 1
