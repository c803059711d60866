"""Find the layers that repeat, so that one of them can stand for all."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gk_backend.inspector.flow import Block

#: A graph of up to this many blocks is easier to read whole, and a fold must hide at least this many.
SMALL_GRAPH, LEAST_HIDDEN = 12, 4
LONGEST_LAYER = 160


class Fold(NamedTuple):
    blocks: Sequence[Block]  # of the first layer
    times: int


class Folding:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self.folds: list[Fold] = []
        self.stand_in = {block: block for block in blocks}
        numbers: dict[Hashable, int] = {}
        keys = [numbers.setdefault(_likeness(block), len(numbers)) for block in blocks]
        start = 0
        while start < len(blocks):
            length, count = _best_repeat(keys, start) if len(blocks) > SMALL_GRAPH else (1, 1)
            self.folds.append(Fold(blocks[start : start + length], count))
            self.stand_in.update({blocks[start + i]: blocks[start + i % length] for i in range(length * count)})
            start += length * count


def _likeness(block: Block) -> Hashable:
    """Not the kernel itself, since layers that differ in a constant, such as dropout's, each have their own."""
    return block.kind, tuple((op.name, tuple(value.shape for value in op.reads.values())) for op in block.ops)


def _best_repeat(keys: list[int], start: int) -> tuple[int, int]:
    """The length and the count that hide the most blocks."""
    best, most = (1, 1), LEAST_HIDDEN - 1
    for length in range(1, min(LONGEST_LAYER, (len(keys) - start) // 2) + 1):
        end = start + length
        while end < len(keys) and keys[end] == keys[end - length]:
            end += 1
        count = (end - start) // length
        if (count - 1) * length > most:
            best, most = (length, count), (count - 1) * length
    return best
