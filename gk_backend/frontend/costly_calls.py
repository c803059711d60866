"""Warn of library calls that cost far more here than their users expect."""

from __future__ import annotations

from torch import fx

from gk_backend.base.errors import warn_once
from gk_backend.compat import operators
from gk_backend.compat.operators import graphs_in

_WARNINGS = {
    "higher_order.flex_attention": (
        "flex_attention runs unfused: it computes and stores every score (batch x heads x queries x keys), whatever "
        "the block mask. Use scaled_dot_product_attention if that can express your mask, or leave this one call to "
        'Inductor: call torch.compile(flex_attention, backend="inductor") from a function marked '
        "@torch.compiler.disable."
    )
}


def warn_of_costly_calls(module: fx.GraphModule) -> None:
    """Takes Dynamo's graph, which the backend sees even when all that follows comes from the cache."""
    for graph in graphs_in(module):
        for step in graph.nodes:
            if (name := operators.operator_name(step.target)) in _WARNINGS:
                warn_once(name, _WARNINGS[name])
