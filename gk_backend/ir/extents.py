"""What the inputs of a graph tell of its sizes before it runs."""

from __future__ import annotations

import sympy
import torch

from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

_SELECTIONS = "aten.nonzero.default", "aten.masked_select.default", "aten.index.Tensor"


def mask_of(call: Node) -> Node | None:
    """The mask of a library call that selects by one. It selects at most all of it, and mostly about that."""
    if not isinstance(call.op, ops.Extern) or call.op.target not in _SELECTIONS:
        return None
    operands = call.inputs[call.op.target != "aten.nonzero.default" :]
    return next((operand for operand in operands if operand.dtype == torch.bool), None)


def readings(value: Node, name: str) -> list[tuple[Size, str]]:
    """The sizes that a value shows at run time, each with the Python that reads it from a variable of that name."""
    own = [] if value.size is None else [(value.size, name)]
    return own + [(extent, f"{name}.size({axis})") for axis, extent in enumerate(value.shape)]


def upper_bounds(graph: LiteGraph) -> dict[sympy.Expr, Size]:
    """In terms of the inputs' symbols, each of which is its own bound. A size that has no bound is absent."""
    given = sizes.symbols_in([[node.shape, node.size] for node in graph.inputs])
    bounds: dict[sympy.Expr, Size] = {symbol: symbol for symbol in given}
    for node in graph.ops:
        if (mask := mask_of(node)) and sizes.symbols(mask.numel) <= bounds.keys():
            for symbol in sizes.symbols_in(node.shape):
                bounds.setdefault(symbol, sizes.substitute(mask.numel, bounds))
    return bounds
