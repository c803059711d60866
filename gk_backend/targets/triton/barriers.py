"""Keep the warps of a program in order wherever two of its accesses may meet in memory.

Triton gives each access its own layout, repeats small tiles in several warps, and may load a tile twice. So no two
accesses are assumed to share threads, whatever their shapes. A repeated load stays where the first one is, and so on
the same side of a barrier.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from gk_backend.kernel.scalar_ops import Access
from gk_backend.kernel.values import Buffer, Store

#: A load or a store.
Touch = Access | Store


class Barriers:
    """Is told of the accesses and loops of a nest in their order, and answers where the warps must wait."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers
        self._all: list[Touch] = []
        self._unfinished: set[Touch] = set()  # those that some warp may not have reached
        self._loops: list[tuple[set[Touch], int]] = []  # those two as each open loop found them

    def waits_before(self, touch: Touch) -> bool:
        waits = any(self._conflict(earlier, touch) for earlier in self._unfinished)
        self._unfinished = {touch} if waits else self._unfinished | {touch}
        self._all.append(touch)
        return waits

    def open_loop(self) -> None:
        self._loops.append((self._unfinished, len(self._all)))

    def close_loop(self) -> bool:
        """Whether each step must end with a wait. Only a scatter can come back to an element in a later step."""
        outside, first = self._loops.pop()
        pairs = product(self._unfinished - outside, self._all[first:])
        waits = any(self._conflict(*pair) and any(map(_scatters, pair)) for pair in pairs)
        self._unfinished = outside if waits else outside | self._unfinished  # the loop may take no step
        return waits

    def _conflict(self, one: Touch, other: Touch) -> bool:
        if isinstance(one, Store) and isinstance(other, Store):
            commute = one.atomic and other.atomic and one.combiner == other.combiner
            apart = not one.combiner and not other.combiner and one.access != other.access  # parts of a concatenation
            return one.access.slot == other.access.slot and not commute and not apart
        if isinstance(one, Access) and isinstance(other, Access):
            return False
        first, second = (touch.access.slot if isinstance(touch, Store) else touch.slot for touch in (one, other))
        return first == second or (self._buffers[first].aliased and self._buffers[second].aliased)


def _scatters(touch: Touch) -> bool:
    return isinstance(touch, Store) and touch.combiner is not None
