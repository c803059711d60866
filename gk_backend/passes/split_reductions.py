"""Split a reduction that has too few rows to fill the machine, or whose rows are columns in memory.

    y = reduce_sum(x, 0)   ->   y = reduce_sum(strips(x, 0, chunk), 0)

The chunk depends on sizes alone, so the result is the same at any thread count. A variance or a softmax centres
each piece on its own mean or maximum, and the finaliser moves that centre, so x is read from memory once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.ir import ops
from gk_backend.ir.centred_sums import Summand, centred_sum
from gk_backend.ir.composer import Composer
from gk_backend.ir.cuts import cuts_of
from gk_backend.ir.folding import fill_value, unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Elementwise, replaced
from gk_backend.symbolic import sizes

#: A reduction of fewer elements is not worth a second launch.
SMALL = 1 << 16
#: The shortest row that is worth a reduction of its own.
SHORT_ROW = 256
#: The shortest and the longest strip, across contiguous columns and along a contiguous row.
COLUMN_CHUNKS, ROW_CHUNKS = (16, 512), (1 << 12, 1 << 16)
#: The shortest strip on a GPU whose programs take whole rows, so that only more strips give more programs.
WHOLE_ROWS_CHUNK = 4


def split_reductions(graph: LiteGraph, context: Context) -> LiteGraph:
    def is_large(node: Node) -> bool:
        return isinstance(node.op, ops.Reduce) and graph.hint(node.inputs[0].numel) >= SMALL

    large, cuts = list(filter(is_large, graph.ops)), cuts_of(graph)

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if not is_large(node):
            return None
        op = node.op_as(ops.Reduce)
        axes = list(op.axes)
        whole_rows = any(_crosses(node, other) for other in large)
        shape, machine = inputs[0].shape, context.machine(node.device)
        first = next((axis for axis, extent in enumerate(shape) if extent != 1), 0)
        cut = cuts.get(shape[first]) if first in axes else None
        pieces = _Strips(b, shape, [first], cut.tile) if cut else _pieces(b, shape, axes, machine, whole_rows)
        if pieces is None:
            return None
        context.record(Decision(Rule.SPLIT_REDUCTIONS, (node.name,), Verdict.SPLIT, Motive.FEW_ROWS))
        if centred := centred_sum(node, _Nodes()):
            partial = _SHARES[centred.summand](b, pieces, b.rebuilt[centred.x], b.rebuilt[centred.centre])
        else:
            partial = pieces.reduced(op.combiner, inputs[0])
        # Tiles are short, so they leave a GPU's finaliser too many pieces.
        if cut and machine.is_gpu and (fewer := _pieces(b, partial.shape, axes, machine)):
            partial = fewer.reduced(op.combiner, partial)
        return b.reduce(op.combiner, partial, axes, keep_dims=True)

    return Composer().rebuild(graph, rule) if large else graph


def _crosses(one: Node, other: Node) -> bool:
    """Whether two reductions run along different axes of one shape, as in a norm's backward. They tend to fuse."""
    ours, theirs = one.op_as(ops.Reduce).axes, other.op_as(ops.Reduce).axes
    return one.inputs[0].shape == other.inputs[0].shape and set(ours).isdisjoint(theirs)


@dataclass(frozen=True)
class _Rows:
    """Pieces that are whole along some of the reduced axes."""

    b: Composer
    shape: sizes.Shape
    axes: list[int]
    machine: Machine

    def reduced(self, combiner: Combiner, x: Node) -> Node:
        smaller = _pieces(self.b, self.shape, self.axes, self.machine)
        return self.b.reduce(combiner, smaller.reduced(combiner, x) if smaller else x, self.axes, keep_dims=True)

    def spread(self, partial: Node) -> Node:
        return partial

    def lengths(self) -> Node | sizes.Size:
        return sizes.product(self.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class _Strips:
    """Pieces of `chunk` elements along a run of axes, which is flattened into the first of them."""

    b: Composer
    shape: sizes.Shape
    axes: list[int]
    chunk: int

    @property
    def flat(self) -> sizes.Shape:
        ones = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(self.shape))
        return replaced(ones, self.axes[0], sizes.product(self.shape[axis] for axis in self.axes))

    def reduced(self, combiner: Combiner, x: Node) -> Node:
        return self.b.node(ops.Strips(combiner, self.axes[0], self.chunk), [self.b.reshape(x, self.flat)])

    def spread(self, partial: Node) -> Node:
        """Each strip's value at each of its elements."""
        b, axis = self.b, self.axes[0]
        before, after = partial.shape[: axis + 1], partial.shape[axis + 1 :]
        repeated = b.broadcast_to(b.reshape(partial, (*before, 1, *after)), (*before, self.chunk, *after))
        padded = b.reshape(repeated, replaced(partial.shape, axis, sizes.mul(before[-1], self.chunk)))
        return b.reshape(b.narrow(padded, axis, 0, self.flat[axis]), self.shape)

    def lengths(self) -> Node | sizes.Size:
        b, length = self.b, self.flat[self.axes[0]]
        starts = b.mul(b.iota(sizes.ceil_div(length, self.chunk)), self.chunk)
        return b.along(b.minimum(b.sub(length, starts), self.chunk), self.axes[0], len(self.shape))


def _pieces(
    b: Composer, shape: sizes.Shape, axes: list[int], machine: Machine, whole_rows: bool = False
) -> _Rows | _Strips | None:
    def count(chosen: list[int]) -> int:
        return b.hint(sizes.product(shape[axis] for axis in chosen))

    real = [axis for axis, extent in enumerate(shape) if extent != 1]
    reduced, kept = [axis for axis in real if axis in axes], [axis for axis in real if axis not in axes]
    wanted = 512 if machine.is_gpu else 64
    by_column = bool(kept) and real[-1] in kept and count(kept) > 4
    if not reduced or (not by_column and count(kept) >= wanted // 4):
        return None
    if not by_column and count(reduced[1:]) >= SHORT_ROW and count(reduced[:1]) > 1:
        return _Rows(b, shape, reduced[1:], machine)
    run = [axis for axis in reduced if all(other < reduced[0] or other > axis for other in kept)]
    shortest, longest = COLUMN_CHUNKS if by_column else ROW_CHUNKS
    chunk = min(max(1 << (count(run) // wanted).bit_length() >> 1, shortest), longest)
    if count(run) < (16 if by_column else 2) * chunk:
        return None
    if by_column and whole_rows and machine.is_gpu:
        while chunk > WHOLE_ROWS_CHUNK and count(run) < machine.workers * chunk:
            chunk //= 2
    return _Strips(b, shape, run, chunk)


class _Nodes:
    """The terms of a LiteGraph, as `centred_sum` reads them."""

    def operands(self, term: Node, op: Elementwise) -> Sequence[Node]:
        return term.inputs if term.op == op else ()

    def is_zero(self, term: Node) -> bool:
        return fill_value(term) == 0

    def reduced(self, term: Node, combiner: Combiner, like: Node) -> Node | None:
        return term.inputs[0] if term.op == ops.Reduce(combiner, like.op_as(ops.Reduce).axes) else None

    def per_result(self, term: Node, total: Node) -> Node | None:
        return unbroadcast(term)  # a centre has its reduction's shape, since no op broadcasts by itself


def _exponentials(b: Composer, pieces: _Rows | _Strips, x: Node, centre: Node) -> Node:
    top = pieces.reduced(Combiner.MAX, x)
    shift = b.select(b.equal(b.abs(top), float("inf")), 0, top)
    return b.mul(pieces.reduced(Combiner.SUM, b.exp(b.sub(x, pieces.spread(shift)))), b.exp(b.sub(top, centre)))


def _recentred(b: Composer, pieces: _Rows | _Strips, x: Node, centre: Node) -> tuple[Node, Node, Node]:
    """x less the mean of its piece; how far that mean is from the centre; and that distance for a whole piece."""
    lengths = pieces.lengths()
    lengths = b.cast(lengths, x.dtype) if isinstance(lengths, Node) else b.constant(lengths, x.dtype)
    mean = b.div(pieces.reduced(Combiner.SUM, x), lengths)
    moved = b.sub(mean, centre)
    return b.sub(x, pieces.spread(mean)), moved, b.mul(lengths, moved)


def _offsets(b: Composer, pieces: _Rows | _Strips, x: Node, centre: Node) -> Node:
    offset, _, all_moved = _recentred(b, pieces, x, centre)
    return b.add(pieces.reduced(Combiner.SUM, offset), all_moved)


def _squares(b: Composer, pieces: _Rows | _Strips, x: Node, centre: Node) -> Node:
    """Chan, Golub and LeVeque's formula. The sum of the offsets makes up for the rounding of each piece's mean."""
    offset, moved, all_moved = _recentred(b, pieces, x, centre)
    slope = b.add(b.mul(pieces.reduced(Combiner.SUM, offset), 2), all_moved)
    return b.add(pieces.reduced(Combiner.SUM, b.mul(offset, offset)), b.mul(moved, slope))


#: Each piece's share of a centred sum.
_SHARES = {Summand.EXPONENTIALS: _exponentials, Summand.OFFSETS: _offsets, Summand.SQUARES: _squares}
