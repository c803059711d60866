"""A scatter as a reduction over segments: the runs of edges that go to one row.

    scatter(base, values, index)   ->   combine(base, segment(values, plan(index)))

One GPU program walks a whole segment. Where some may be long, the edges are also cut into pieces of one length. A row
takes its edges up to the second cut after its start, and other programs reduce the pieces beyond:

    edges, grouped by row    a a b b|b b b b|b b b b|b b c c|c d d d
    taken by the row         a a b b|b b b b|       |    c c|c d d d
    pieces                                  |b b b b|b b    |
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce

import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import unbroadcast
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.interpreter import Interpreted
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Declaration
from gk_backend.passes.index_facts import ancestors
from gk_backend.passes.scatter_form import ScatterForm, onto
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

SHORTEST_PIECE = 128
MOST_INT32_EDGES = torch.iinfo(torch.int32).max


class Grouping(Enum):
    """How an index is grouped by row."""

    SORT = auto()  # on each call
    KEEP = auto()  # sorted once, and kept
    SEARCH = auto()  # it is in order already


def piece_length(edges: int) -> int:
    """A row walks up to two pieces, and then one result for each further piece: a square root balances the two."""
    return max(SHORTEST_PIECE, 1 << math.isqrt(edges).bit_length() >> 3)


@dataclass(frozen=True)
class Segments:
    index: Node  # the row of each edge
    order: Node  # the edges, grouped by row
    offsets: Node  # where each row starts among those, and where the last one ends
    policy: Policy
    label: str


def planned(
    b: Composer, scatter: ScatterForm, policy: Policy, label: str, grouping: Grouping, is_bounded: bool
) -> Segments:
    """If the inputs bound the number of edges, a call with too many for int32 gets another program."""
    rows, edges = scatter.rows, scatter.edges
    if scatter.index_is_row:
        index, count = scatter.indices[0], rows
    else:
        index, count, policy = row_of_each_edge(b, scatter), sizes.add(rows, 1), Policy.REJECT
    index = b.reshape(b.broadcast_to(index, scatter.edge_shape), [edges])
    if grouping is Grouping.SEARCH:
        return Segments(index, b.iota(edges), _searched(b, index, rows, label), Policy.REJECT, label)
    dtype = torch.int32 if is_bounded and b.hint(edges) <= MOST_INT32_EDGES else torch.int64
    op = ops.Plan(count, policy, label, dtype)
    plan = _kept(b, op, index) if grouping is Grouping.KEEP else b.node(op, [b.store(index)])
    offsets, order = (
        b.node(ops.TupleGetItem(Declaration.dense([length], dtype), i), [plan], name)
        for i, (name, length) in enumerate([("offsets", sizes.add(count, 1)), ("order", edges)])
    )
    return Segments(index, order, b.narrow(offsets, 0, 0, sizes.add(rows, 1)), policy, label)


def segmented(b: Composer, scatter: ScatterForm, plan: Segments, splits: bool) -> Node:
    base, combiner = scatter.base, scatter.op.combiner
    width = [base.shape[axis] for axis in scatter.carried]
    values = b.transpose(scatter.values, [*scatter.edge_axes, *scatter.carried.values()])
    values = b.reshape(values, [scatter.edges, *width])
    if splits:
        total = _in_pieces(b, combiner, values, plan)
    else:
        total = _segment(b, combiner, plan, values, plan.offsets, plan.order, plan.index)
    layout = [*scatter.row_axes, *scatter.carried]
    total = b.reshape(total, [base.shape[axis] for axis in layout])
    return onto(b, combiner, base, b.transpose(total, [layout.index(axis) for axis in range(base.rank)]))


def _segment(b: Composer, combiner: Combiner, plan: Segments, *operands: Node, typical: int = 0) -> Node:
    return b.node(ops.Segment(combiner, plan.label, plan.policy, typical), operands)


def _in_pieces(b: Composer, combiner: Combiner, values: Node, plan: Segments) -> Node:
    edges, rows = values.shape[0], sizes.sub(plan.offsets.shape[0], 1)
    length = piece_length(b.hint(edges))
    offsets, pieces = b.cast(plan.offsets, torch.int64), b.iota(sizes.ceil_div(edges, length))

    def at(table: Node, positions: Node) -> Node:
        """0 out of range, as for the row to which masked edges go."""
        shape = (*positions.shape, *table.shape[1:])
        column = b.along(positions, 0, table.rank)
        return b.take(table, [column], [None, *range(1, table.rank)], shape, Policy.SKIP, plan.label)

    def piece_of(position: Node) -> Node:
        return b.map(primitives.SHIFT_RIGHT, position, length.bit_length() - 1)

    def spans(wanted: Node | None, start: Node, stop: Node) -> Node:
        stop = stop if wanted is None else b.select(wanted, stop, start)
        return b.concat([b.along(start, 0, 2), b.along(stop, 0, 2)], 1)

    # Each piece belongs to the row of its first edge.
    cut = b.mul(pieces, length)
    row = b.cast(at(plan.index, at(plan.order, cut)), torch.int64)
    row = b.select(b.less(row, 0), b.add(row, rows), row) if plan.policy is Policy.WRAP else row
    first, end = b.add(piece_of(at(offsets, row)), 2), at(offsets, b.add(row, 1))
    is_beyond = b.bit_and(b.less_equal(first, pieces), b.less(cut, end))
    beyond = spans(is_beyond, cut, b.minimum(b.add(cut, length), end))
    partials = b.store(_segment(b, combiner, plan, values, beyond, plan.order))
    following = spans(b.bit_and(is_beyond, b.equal(first, pieces)), pieces, piece_of(b.add(end, length - 1)))
    rests = b.store(_segment(b, combiner, plan, partials, following, typical=length))  # most are empty

    start, stop = (b.narrow(offsets, 0, shift, rows) for shift in (0, 1))
    first = b.add(piece_of(start), 2)
    limit = b.mul(first, length)
    total = _segment(b, combiner, plan, values, spans(None, start, b.minimum(stop, limit)), plan.order, plan.index)
    is_long = b.less(limit, stop)
    rest = at(rests, b.select(is_long, first, -1))
    identity = combiner.identity(values.dtype)
    return b.combine(combiner, total, b.select(b.along(is_long, 0, values.rank), rest, identity))


def _searched(b: Composer, index: Node, rows: Size, label: str) -> Node:
    """The offsets of a sorted index. It is in range if its ends are."""
    edges = index.shape[0]
    any_row = b.iota(sizes.maximum(rows, sizes.sub(1, edges)))  # an empty index reads as 0

    def checked(position: Size) -> Node:
        row = b.take(index, [b.constant(position, torch.int64, [1])], [None], [1], Policy.SKIP, label)
        return b.take(any_row, [row], [None], [1], Policy.REJECT, label)

    # Clamping to the ends changes no offset, and keeps their checks alive.
    bounds = b.minimum(b.maximum(b.iota(sizes.add(rows, 1)), checked(0)), b.add(checked(sizes.sub(edges, 1)), 1))
    operands, reason = [index, b.cast(bounds, index.dtype)], Reason(Library.ROW_ENDS)
    return b.library_call("aten.searchsorted.Tensor", operands, bounds.shape, torch.int64, reason)


def _kept(b: Composer, plan: ops.Plan, index: Node) -> Node:
    """A plan that takes the inputs that its index is made of, so that it makes the index only once."""
    nodes = ancestors([index])
    inputs = [node for node in nodes if isinstance(node.op, ops.Parameter)]
    recipe = Interpreted(LiteGraph("index", inputs, [node for node in nodes if node not in inputs], [index]))
    return b.node(replace(plan, recipe=recipe, sizes=tuple(recipe.symbols)), inputs)


def row_of_each_edge(b: Composer, scatter: ScatterForm) -> Node:
    """Checked, flat row numbers. Edges that are left out go to one more row, which nothing reads."""
    shape, policy, remaining = scatter.edge_shape, scatter.op.policy, iter(scatter.indices)
    live = b.broadcast_to(unbroadcast(scatter.mask), shape)
    digits = []
    for target in scatter.row_axes:
        axis, extent = scatter.op.axes[target], scatter.base.shape[target]
        if axis is not None:
            digits.append(b.along(b.iota(shape[axis]), axis, len(shape)))
            continue
        index = b.cast(next(remaining), torch.int64)
        if policy is Policy.SKIP:
            live = b.bit_and(live, b.bit_and(b.greater_equal(index, 0), b.less(index, extent)))
        else:
            index = b.take(b.iota(extent), [b.select(live, index, 0)], [None], shape, policy, scatter.op.label)
        digits.append(index)
    steps = sizes.dense_strides([scatter.base.shape[axis] for axis in scatter.row_axes])
    return b.select(live, reduce(b.add, map(b.mul, digits, steps)), scatter.rows)
