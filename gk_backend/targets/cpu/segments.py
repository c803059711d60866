"""Hubs: segments so long that all threads must share them."""

from __future__ import annotations

from collections.abc import Sequence

from gk_backend.ir.primitives import COMBINERS
from gk_backend.kernel.sweeps import Task
from gk_backend.kernel.values import Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.expressions import compute_type
from gk_backend.targets.cpu.loops import pointer, size_text
from gk_backend.targets.cpu.prefetch import FetchingPrinter

#: A hub is cut into this many pieces, whatever the number of threads, so its result does not depend on that.
HUB_PIECES = 32
#: No segment among fewer edges is a hub; see `is_hub` in parallel.h.
FEWEST_HUB_EDGES = 4096


class SegmentPrinter(FetchingPrinter):
    """Prints any nest. In one with segments, it leaves out the hubs."""

    takes_hubs = False

    def may_have_hubs(self) -> bool:
        return any(not sizes.known_le(axis.extent, FEWEST_HUB_EDGES) for axis in self.schedule.members)

    def body(self) -> None:
        if self.may_have_hubs():
            spans = [(*self.limits(axis), sizes.code(axis.extent)) for axis in self.schedule.members]
            is_hub = " || ".join(f"is_hub({stop} - {start}, {edges})" for start, stop, edges in spans)
            self.line(f"if ({f'!({is_hub})' if self.takes_hubs else is_hub}) continue;")
        super().body()


class HubPrinter(SegmentPrinter):
    """Prints the same nest for the hubs alone. One thread runs it, and all of them share each sweep over the members.

    Scratch memory comes in slices of `pitch` bytes: one for the nest, then one for each piece.
    """

    takes_hubs = True

    def loop(self, axis: Axis, tasks: Sequence[Task]) -> None:
        if axis not in self.schedule.members:
            return super().loop(axis, tasks)
        start, stop = self.limits(axis)
        members = self.let(f"most({stop} - {start}, 0)")
        reductions = {task.sink: task.loops for task in tasks if isinstance(task.sink, Value)}
        whole = {value: self.results[value] for value in reductions}
        slots: dict[Value, tuple[str, Size, int]] = {}
        head = f"parallel({HUB_PIECES}, 0, {members} * 64, threads, [&](i64 first_piece, i64 last_piece, i64)"
        with self.block(head, end="});"), self.block("for (i64 piece = first_piece; piece < last_piece; ++piece)"):
            self.line("char *slice = scratch + (piece + 1) * pitch, *scratch = slice;")
            for value, loops in reductions.items():
                self.start(value, loops)
            self.sweep(
                axis, tasks, *(self.let(f"{start} + {members} * ({p}) / {HUB_PIECES}") for p in ("piece", "piece + 1"))
            )
            for value in reductions:
                slots[value] = self._hand_over(value)
        self.results.update(whole)
        with self.block(f"for (i64 piece = 0; piece < {HUB_PIECES}; ++piece)"):
            for value, (offset, length, width) in slots.items():
                piece = f"({compute_type(value.dtype)}*)(scratch + (piece + 1) * pitch + {offset})"
                total = pointer(self.results[value])
                combined = (
                    f"gk::{COMBINERS[value.attr.combiner]}(load<{width}>({total} + i), load<{width}>({piece} + i))"
                )
                self.line(
                    f"for (i64 i = 0; i < {size_text(length)}; i += {width}) store<{width}>({total} + i, {combined});"
                )
        return None

    def _hand_over(self, reduction: Value) -> tuple[str, Size, int]:
        """Copy a piece's result to its slice; gives the offset there, the length, and a width that divides it."""
        length, width = self.flat_shape(reduction)
        nbytes = sizes.mul(length, reduction.dtype.itemsize)
        offset = self.reserve(nbytes)
        self.line(f"__builtin_memcpy(scratch + {offset}, {pointer(self.results[reduction])}, {size_text(nbytes)});")
        return offset, length, width
