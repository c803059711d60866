"""When a rewrite would be wrong: it reads its operands later than the program did, and some values no longer exist."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from gk_backend.base.causes import Hazard
from gk_backend.compat import effects, traced

Memory = set[torch.UntypedStorage]


class Hazards:
    """Of a graph as the program wrote it. The rewrites keep the place of every call that is noted here."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = _memory_of(graph.find_nodes(op="placeholder"))
        self._barriers: list[fx.Node] = []
        self._writes: list[tuple[fx.Node, Memory | None]] = []  # a subclass may write anywhere
        self._watched = _memory_of(traced.results(graph))  # the program may ask for its gradient
        self._reshaped: Memory = set()  # its traced shapes cannot be trusted
        for node in graph.nodes:
            if effects.is_opaque(node):
                self._barriers.append(node)
                self._watched |= _memory_of(node.all_input_nodes)
            elif written := traced.tensors(effects.written_by(node)):
                self._writes.append((node, _memory_of(written) if all(map(effects.is_ordinary, written)) else None))
            if effects.changes_metadata(node):
                self._reshaped |= _memory_of(node.all_input_nodes)

    def is_private(self, node: fx.Node) -> bool:
        """Whether nothing can change a value before backward reads it."""
        memory, writes = _memory_of([node]), (written for _, written in self._writes)
        is_seen = not memory or memory & self._inputs or memory & self._watched
        return not (is_seen or any(each is None or each & memory for each in writes))

    def is_reshaped(self, values: Sequence[fx.Node]) -> bool:
        return bool(_memory_of(values) & self._reshaped)

    def of_moving(self, values: Sequence[fx.Node], first: fx.Node, last: fx.Node) -> Hazard | None:
        """Of reading the values at one of these places instead of the other."""
        memory = _memory_of(values)
        if self.is_reshaped(values):
            return Hazard.WRITE_BETWEEN
        if any(first < node < last for node in self._barriers):
            return Hazard.STATE_BETWEEN
        # Inputs may overlap in a later call, and an error must come before a later write to any of them.
        writes = (written for node, written in self._writes if first < node < last)
        is_written = any(each is None or each & memory or each & self._inputs for each in writes)
        return Hazard.WRITE_BETWEEN if is_written else None

    def of_bypassing(self, bypassed: Sequence[fx.Node], operands: Sequence[fx.Node], place: fx.Node) -> Hazard | None:
        """Of computing the value at `place` straight from the operands."""
        if _memory_of([node for node in bypassed if traced.has_gradient(node)]) & self._watched:
            return Hazard.GRADIENT_IS_SEEN
        return self.of_moving([*bypassed, *operands, place], min(bypassed, default=place), place)


def _memory_of(values: Sequence[fx.Node | torch.Tensor]) -> Memory:
    return traced.storages_of(*values)
