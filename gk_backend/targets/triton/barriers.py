"""Keep the warps of a program in order wherever two of its accesses may meet in memory.

Triton gives each access its own layout, repeats small tiles in several warps, and may load a tile twice. So no two
accesses are assumed to share threads, whatever their shapes. A repeated load stays where the first one is, and so on
the same side of a barrier.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from gk_backend.kernel.values import Access, Buffer, Store
from gk_backend.targets.triton.tiles import Code

#: A load or a store.
Touch = Access | Store


class Barriers:
    """Is told of each access of a nest just before it is printed."""

    def __init__(self, code: Code, buffers: Sequence[Buffer]) -> None:
        self._code, self._buffers = code, buffers
        self._all: list[Touch] = []
        self._unfinished: set[Touch] = set()  # those that some warp may not have reached

    def before(self, touch: Touch) -> None:
        if any(self._conflict(earlier, touch) for earlier in self._unfinished):
            self._wait()
        self._all.append(touch)
        self._unfinished.add(touch)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Around a loop's body. Only a scatter can come back to an element in a later step."""
        outside, first = set(self._unfinished), len(self._all)
        yield
        pairs = product(self._unfinished - outside, self._all[first:])
        if any(self._conflict(*pair) and any(map(_scatters, pair)) for pair in pairs):
            self._wait()
        self._unfinished |= outside  # the loop may take no step

    def _wait(self) -> None:
        self._code.line("tl.debug_barrier()  # other warps may still be using the memory that comes next")
        self._unfinished.clear()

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
