"""What the inputs of a graph tell of its sizes before it runs."""

from __future__ import annotations

from collections.abc import Callable

import sympy
import torch

from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

SELECTIONS = "aten.nonzero.default", "aten.masked_select.default", "aten.index.Tensor"
#: Taken for the mean of the counts that `repeat_interleave` is given.
TYPICAL_REPEATS = 8


def mask_of(call: Node) -> Node | None:
    """The mask of a library call that selects by one. It selects at most all of it, and mostly about that."""
    if not isinstance(call.op, ops.Extern) or call.op.target not in SELECTIONS:
        return None
    operands = call.inputs[call.op.target != "aten.nonzero.default" :]
    return next((operand for operand in operands if operand.dtype == torch.bool), None)


def likely_length(call: Node) -> Size | None:
    """A guess at a length that a call takes from data. It steers only speed."""
    if mask := mask_of(call):
        return mask.numel
    match call.op:
        case ops.Extern(target="aten.repeat_interleave.Tensor"):
            return sizes.mul(TYPICAL_REPEATS, call.inputs[0].numel)
        case ops.Extern(target="aten._local_scalar_dense.default"):
            return _summarised(call.inputs[0])
    return None


def _summarised(number: Node) -> Size | None:
    """How many elements a number is reduced from. A count of them, or the largest of their ids, is seldom more."""
    for node in (pending := [number]):
        if isinstance(node.op, ops.Reduce):
            return node.inputs[0].numel
        pending += (each for each in node.inputs if each not in pending and node.numel == 1)
    return None


def readings(value: Node, name: str) -> list[tuple[Size, str]]:
    """The sizes that a value shows at run time, each with the Python that reads it from a variable of that name."""
    own = [] if value.size is None else [(value.size, name)]
    return own + [(extent, f"{name}.shape[{axis}]") for axis, extent in enumerate(value.shape)]


def upper_bounds(graph: LiteGraph) -> dict[sympy.Expr, Size]:
    """In terms of the inputs' symbols, each of which is its own bound. A size that has no bound is absent."""
    return _from_inputs(graph, lambda call: mask.numel if (mask := mask_of(call)) else None)


def likely_sizes(graph: LiteGraph) -> dict[sympy.Expr, Size]:
    """The bounds, and guesses where there are none."""
    return _from_inputs(graph, likely_length)


def _from_inputs(graph: LiteGraph, length_of: Callable[[Node], Size | None]) -> dict[sympy.Expr, Size]:
    given = sizes.symbols_in([[node.shape, node.size] for node in graph.inputs])
    found: dict[sympy.Expr, Size] = {symbol: symbol for symbol in given}
    for node in graph.ops:
        if (length := length_of(node)) is not None and sizes.symbols(length) <= found.keys():
            for symbol in sizes.symbols_in([node.shape, node.size]):
                found.setdefault(symbol, sizes.substitute(length, found))
    return found
