"""Choosing by the symbolic sizes of a Dynamo graph: their likely values, and a guard that has the choice made again."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true

from gk_backend.compat import symbols, traced


def surely(condition: Any) -> bool:
    """Whether it holds at every size. It adds no guard."""
    return statically_known_true(condition)


def is_fixed(size: Any) -> bool:
    """Whether a size is a number, or a symbol that the guards have made one."""
    return isinstance(size, int) or not symbols.expression(size).free_symbols


class Hints:
    """The values that sizes had while tracing. One that depends on data is taken to be as large as its source."""

    def __init__(self, graph: fx.Graph) -> None:
        self._guesses: dict[sympy.Symbol, int] = {}
        for node in graph.nodes:
            for symbol in node.meta.get("unbacked_bindings") or ():
                operands = [each for each in traced.tensors(node.all_input_nodes) if not each.is_nested]
                masks = [each.numel() for each in operands if each.dtype == torch.bool]
                if sizes := masks or [size for each in operands for size in each.shape]:
                    self._guesses[symbol] = max(self.of(size) or 0 for size in sizes)

    def of(self, size: Any) -> int | None:
        """None if nothing is known, as of a number that is read from a tensor."""
        if isinstance(size, int):
            return size
        if symbols.has_hint(size):
            return int(size.node.hint)
        shape_env, expression = symbols.environment(size), symbols.expression(size)
        values = {each: symbols.hint(shape_env, each) or self._guesses.get(each) for each in expression.free_symbols}
        return int(expression.xreplace(values)) if all(values.values()) else None


def guard(condition: Any) -> None:
    """Have the graph traced again when this changes, unless it depends on data."""
    if isinstance(condition, torch.SymBool) and symbols.has_hint(condition):
        promised = _with_declared_range(condition.node.shape_env)
        if promised.isdisjoint(symbols.expression(condition).free_symbols):
            bool(condition)


def _with_declared_range(shape_env: Any) -> set[sympy.Symbol]:
    """After `mark_dynamic` with `min` or `max`, one graph must serve the whole range: a guard would be an error."""
    found: set[sympy.Symbol] = set()
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(constraint, StrictMinMaxConstraint) and symbols.is_size(size):
                found |= symbols.expression(size).free_symbols
    return found
