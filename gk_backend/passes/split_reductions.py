"""Split a reduction that has too few rows to fill the machine, or whose rows are columns in memory.

    y = reduce_sum(x, 0)   ->   y = reduce_sum(strips(x, 0, chunk), 0)

The chunk depends on sizes alone, so the result is the same at any thread count.
"""

from __future__ import annotations

from gk_backend.base.context import Context
from gk_backend.base.machine import Machine
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import combiner_of
from gk_backend.symbolic import sizes

#: A reduction of fewer elements is not worth a second launch.
SMALL = 1 << 16
#: The shortest row that is worth a reduction of its own.
SHORT_ROW = 256
#: The shortest and the longest strip, across contiguous columns and along a contiguous row.
COLUMN_CHUNKS, ROW_CHUNKS = (16, 512), (1 << 12, 1 << 16)


def split_reductions(graph: LiteGraph, context: Context) -> LiteGraph:
    def is_large(node: Node) -> bool:
        return node.op.startswith("reduce_") and graph.hint(node.inputs[0].numel) >= SMALL

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if not is_large(node):
            return None
        result = _split(b, combiner_of(node), inputs[0], list(node.attrs["axes"]), context.machine(node.device))
        if result is not None:
            context.decide("split_reductions", node.name, "split", "its rows are too few or not contiguous")
        return result and b.reshape(result, node.shape)

    return Composer().rebuild(graph, rule) if any(map(is_large, graph.ops)) else graph


def _split(b: Composer, combiner: str, x: Node, axes: list[int], machine: Machine) -> Node | None:
    def count(chosen: list[int]) -> int:
        return b.hint(sizes.product(x.shape[axis] for axis in chosen))

    real = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    reduced, kept = [axis for axis in real if axis in axes], [axis for axis in real if axis not in axes]
    pieces = 512 if machine.has_atomics else 64
    by_column = bool(kept) and real[-1] in kept and count(kept) > 4
    if not reduced or (not by_column and count(kept) >= pieces // 4):
        return None
    run = [axis for axis in reduced if all(other < reduced[0] or other > axis for other in kept)]
    if not by_column and count(reduced[1:]) >= SHORT_ROW and count(reduced[:1]) > 1:
        rows = b.reduce(combiner, x, reduced[1:], keep_dims=True)
        rows = _split(b, combiner, x, reduced[1:], machine) or rows
        return b.reduce(combiner, b.reshape(rows, [1 if a in reduced[1:] else n for a, n in enumerate(x.shape)]), axes)
    shortest, longest = COLUMN_CHUNKS if by_column else ROW_CHUNKS
    chunk = min(max(1 << (count(run) // pieces).bit_length() >> 1, shortest), longest)
    if count(run) < (16 if by_column else 2) * chunk:
        return None
    length = sizes.product(x.shape[axis] for axis in run)
    flat = b.reshape(x, [length if axis == run[0] else 1 if axis in run else n for axis, n in enumerate(x.shape)])
    return b.reduce(combiner, b.node("strips", [flat], combiner=combiner, axis=run[0], chunk=chunk), axes)
