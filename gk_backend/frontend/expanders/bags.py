"""Reductions over runs of rows that offsets delimit: `segment_reduce` and `embedding_bag`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.frontend.expanders.gathers import subscripts
from gk_backend.frontend.expanders.promotion import checked
from gk_backend.frontend.expanders.scans import running
from gk_backend.frontend.expanders.scatters import COMBINER_OF
from gk_backend.frontend.expanders.terms import Term
from gk_backend.frontend.expanders.views import converted
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.composer import Value, axis_of
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import replaced
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

SUM, MEAN, MAX = range(3)
NAN, INFINITY = float("nan"), float("inf")


@dataclass(frozen=True)
class Segments:
    """Runs along the last axis of `offsets`, which cut an axis of `rows` positions. Earlier axes are a batch."""

    b: Expansion
    offsets: Node
    rows: Size
    label: str

    @property
    def axis(self) -> int:
        return self.offsets.rank - 1

    @property
    def count(self) -> Size:
        return sizes.sub(self.offsets.shape[-1], 1)

    def lengths(self) -> Node:
        return self.b.sub(
            self.b.narrow(self.offsets, self.axis, 1, self.count), self.b.narrow(self.offsets, self.axis, 0, self.count)
        )

    def ids(self) -> Node:
        return _segment_ids(self.b, self.offsets, self.rows)

    def reduce(self, combiner: Combiner, values: Node) -> Node:
        b, batch, inner = self.b, self.offsets.shape[:-1], values.shape[self.offsets.rank :]
        if not batch:
            return b.segment(combiner, values, self.offsets, self.label)
        # Laid end to end, each member of the batch has one more segment: the rows up to the next member's first.
        members = sizes.product(batch)
        total = sizes.mul(members, self.rows)
        shifted = b.add(b.cast(self.offsets, torch.int64), b.reshape(b.mul(b.iota(members), self.rows), (*batch, 1)))
        offsets = b.concat([b.reshape(shifted, [shifted.numel]), b.constant(total, torch.int64, [1])], 0)
        combined = b.segment(combiner, b.reshape(values, (total, *inner)), offsets, self.label)
        return b.narrow(b.reshape(combined, shifted.shape + inner), self.axis, 0, self.count)

    def tally(self, flags: Node) -> Node:
        return self.reduce(Combiner.SUM, self.b.cast(flags, torch.int32))

    def spread(self, x: Node) -> Node:
        """Each segment's value at every one of its rows, and 0 at rows outside all segments."""
        ids, axes = _leading(self.b, self.ids(), x.rank), replaced(range(x.rank), self.axis, None)
        return self.b.take(x, [ids], axes, replaced(x.shape, self.axis, self.rows), Policy.SKIP, self.label)


def _leading(b: Expansion, x: Node, rank: int) -> Node:
    """x laid along the first axes of `rank`."""
    return b.reshape(x, x.shape + (1,) * (rank - x.rank))


def _running_sum(b: Expansion, x: Node) -> Node:
    x = b.cast(x, torch.int64)
    try:
        return running(Combiner.SUM, Term(b, x), -1).node
    except Unsupported as refusal:
        return b.library_call(
            "aten.cumsum.default", [x, -1], x.shape, torch.int64, Reason(Library.RUNNING_SUM, str(refusal.reason))
        )


def _segment_ids(b: Expansion, offsets: Node, rows: Size) -> Node:
    """For each row, the position of the last offset at or before it; -1 if there is none."""
    zeros, ones = b.constant(0, torch.int64, (*offsets.shape[:-1], rows)), b.constant(1, torch.int64, offsets.shape)
    marks = b.scatter(
        Combiner.SUM, zeros, ones, [offsets], (*range(offsets.rank - 1), None), Policy.SKIP, "segment_ids"
    )
    return b.sub(_running_sum(b, marks), 1)


def _checked_zero(b: Expansion, x: Node, label: str) -> Node:
    """x, with a bounds error if it is not 0: the only valid index into one element."""
    return b.take(b.constant(0, x.dtype, [1]), [x], [None], x.shape, Policy.REJECT, label)


def _segments(b: Expansion, data: Node, axis: int, lengths: Node | None, offsets: Node | None, check: bool) -> Segments:
    given = offsets or lengths
    if given is None or given.rank != axis_of(axis, data.rank) + 1 or data.dtype not in dtypes.FLOATS:
        raise Unsupported("it needs floats, and lengths or offsets whose last axis is the reduced one")
    require_valid(given.dtype in dtypes.INDICES)
    last, rows = given.rank - 1, data.shape[axis]
    if offsets is None:
        ends, first = _running_sum(b, given), b.constant(0, torch.int64, replaced(given.shape, last, 1))
        if check:
            given = b.cast(given, torch.int64)
            excess = b.sub(b.reduce_sum(given, [last], keep_dims=True), rows)
            negative = b.reduce_sum(b.minimum(given, 0), [last], keep_dims=True)
            first = b.add(
                _checked_zero(b, excess, "segment_reduce (sum of the lengths minus the rows)"),
                _checked_zero(b, negative, "segment_reduce (sum of the negative lengths)"),
            )
        offsets = b.concat([first, ends], last)
    return Segments(b, offsets, rows, "segment_reduce")


@expander("segment_reduce.default")
def segment_reduce(
    b: Expansion,
    data: Node,
    reduce: str,
    lengths: Node | None = None,
    indices: Node | None = None,
    offsets: Node | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Value | None = None,
) -> Node:
    if reduce not in COMBINER_OF:
        raise Unsupported(f"there is no reduction named {reduce}")
    segments = _segments(b, data, axis, lengths, offsets, check=not unsafe)
    result = segments.reduce(COMBINER_OF[reduce], b.widen(data))
    if initial is not None:
        start = converted(b, checked(b, initial, data.dtype), data.dtype)
        result = b.combine(COMBINER_OF[reduce], b.widen(start), result)
    if reduce != "mean":
        return result
    # An empty segment has its initial value as its mean, or else 0 / 0.
    divisor = segments.lengths() if initial is None else b.maximum(segments.lengths(), 1)
    return b.div(result, _leading(b, b.cast(divisor, result.dtype), result.rank))


@expander("_segment_reduce_backward.default")
def segment_reduce_backward(
    b: Expansion,
    grad: Node,
    output: Node,
    data: Node,
    reduce: str,
    lengths: Node | None = None,
    offsets: Node | None = None,
    axis: int = 0,
    initial: Value | None = None,
) -> Node:
    segments = _segments(b, data, axis, lengths, offsets, check=False)
    grad, output, data = b.widen(grad), b.widen(output), b.widen(data)
    if reduce == "mean":
        grad = b.div(grad, _leading(b, b.cast(segments.lengths(), grad.dtype), grad.rank))
    if COMBINER_OF[reduce] is Combiner.SUM:
        return segments.spread(grad)
    if COMBINER_OF[reduce] is Combiner.PROD:
        return _product_backward(b, segments, grad, output, data, 1 if initial is None else initial)
    wins = b.bit_or(b.map(primitives.IS_NAN, data), b.equal(data, segments.spread(output)))
    # As in eager, tied winners share a positive gradient, but each gets the whole of a negative one.
    share = b.select(b.greater(grad, 0), b.div(grad, b.cast(segments.tally(wins), grad.dtype)), grad)
    return b.select(wins, segments.spread(share), 0)


def _product_backward(b: Expansion, segments: Segments, grad: Node, output: Node, data: Node, initial: Value) -> Node:
    """The gradient times the other factors. A zero or a NaN cannot be divided out of the product."""
    is_zero, is_nan = b.equal(data, 0), b.map(primitives.IS_NAN, data)
    stuck = b.bit_or(is_zero, is_nan)

    def elsewhere(flags: Node) -> Node:
        return b.greater(segments.spread(segments.tally(flags)), b.cast(flags, torch.int32))

    ordinary = b.mul(segments.reduce(Combiner.PROD, b.select(stuck, 1, data)), converted(b, initial, data.dtype))
    rest = segments.spread(b.mul(grad, ordinary))
    others = b.select(elsewhere(is_nan), NAN, b.select(elsewhere(is_zero), b.mul(rest, 0), rest))
    return b.select(stuck, others, b.div(segments.spread(b.mul(grad, output)), data))


def _not_padding(b: Expansion, indices: Node, padding_idx: int) -> Node:
    return b.not_equal(indices, padding_idx) if padding_idx >= 0 else b.constant(True, torch.bool, indices.shape)


def _column(b: Expansion, row: Node) -> Node:
    return b.along(row, 0, 2)


def _rows(b: Expansion, table: Node, index: Node, policy: Policy = Policy.REJECT) -> Node:
    return subscripts(b, table, [index], "embedding_bag", policy).read(table)


@dataclass(frozen=True)
class _Bags:
    b: Expansion
    starts: Node
    stops: Node

    def limits(self) -> Node:
        return self.b.concat([_column(self.b, self.starts), _column(self.b, self.stops)], 1)

    def reduce(self, combiner: Combiner, values: Node) -> Node:
        return self.b.segment(combiner, values, self.limits(), "embedding_bag")


def _bags(b: Expansion, offsets: Node, rows: Size, include_last_offset: bool, stretch_last: bool) -> _Bags:
    """The last bag is told apart by a select. A concat would give it a copy of the kernel's code."""
    offsets, count = b.cast(offsets, torch.int64), b.result_shape()[0]
    starts, following = b.narrow(offsets, 0, 0, count), b.add(b.iota(count), 1)
    if include_last_offset:
        stops = b.narrow(offsets, 0, 1, count)
    else:
        stops = b.take(offsets, [following], [None], [count], Policy.SKIP, "embedding_bag")
    if stretch_last or not include_last_offset:
        stops = b.select(b.equal(following, count), b.maximum(stops, rows), stops)
    misplaced = b.select(b.equal(following, 1), starts, 0)
    misplaced = b.select(b.less(stops, starts), b.sub(stops, starts), misplaced)
    starts = b.add(starts, _checked_zero(b, misplaced, "embedding_bag (first offset, or a fall in the offsets)"))
    return _Bags(b, starts, stops)


@expander("graphkernel.spread_over_bags")
def spread_over_bags(b: Expansion, x: Node, offsets: Node, rows: Size) -> Node:
    """Each bag's row of x, once for each of its ids. Whatever the offsets, the bags run from 0 to `rows`."""
    count = x.shape[0]
    if count == 0:
        return b.constant(0, x.dtype, (rows, *x.shape[1:]))
    offsets, following = b.narrow(b.cast(offsets, torch.int64), 0, 0, count), b.add(b.iota(count), 1)
    stops = b.take(offsets, [following], [None], [count], Policy.SKIP, "embedding_bag")
    bags = _Bags(b, b.select(b.equal(following, 1), 0, offsets), b.select(b.equal(following, count), rows, stops))
    return b.node(ops.Spread(rows, "embedding_bag"), [x, bags.limits()])


def _bag_numbers(b: Expansion, starts: Node, rows: Size) -> Node:
    return spread_over_bags(b, b.iota(starts.shape[0]), starts, rows)


def _spread_as_library_call(x: torch.Tensor, offsets: torch.Tensor, rows: int) -> torch.Tensor:
    return x[torch.searchsorted(offsets[1 : len(x)].contiguous(), torch.arange(rows, device=x.device), right=True)]


_library = torch.library.Library("graphkernel", "FRAGMENT")
_library.define("spread_over_bags(Tensor x, Tensor offsets, SymInt rows) -> Tensor")
_library.impl(
    "spread_over_bags", lambda *args: _spread_as_library_call(*args).contiguous(), "CompositeExplicitAutograd"
)
_library.impl("spread_over_bags", lambda x, offsets, rows: x.new_empty((rows, *x.shape[1:])), "Meta")
SPREAD_OVER_BAGS = torch.ops.graphkernel.spread_over_bags.default


@expander("_embedding_bag.default", "_embedding_bag_forward_only.default")
def embedding_bag(
    b: Expansion,
    weight: Node,
    indices: Node,
    offsets: Node,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Node, Node, Node, Node]:
    """The pooled rows, then for backward: each index's bag, each bag's size, and the row that gave each maximum."""
    if indices.rank != 1 or offsets.rank != 1:
        raise Unsupported("its indices and offsets are not one-dimensional")
    # Where eager works from each index's bag, the last bag runs to the end whatever the last offset says.
    by_index = b.result_shape(1) != (0,)
    bags = _bags(b, offsets, indices.shape[0], include_last_offset, stretch_last=by_index and include_last_offset)
    counted = _not_padding(b, indices, padding_idx)
    bag_size = b.sub(bags.stops, bags.starts)
    if padding_idx >= 0:
        bag_size = bags.reduce(Combiner.SUM, b.cast(counted, torch.int32))
    starts = b.narrow(offsets, 0, 0, b.result_shape()[0])
    bag_of = _bag_numbers(b, starts, indices.shape[0]) if by_index else b.constant(0, torch.int64, [0])
    rows = b.widen(_rows(b, weight, indices))
    if per_sample_weights is not None:
        rows = b.mul(rows, _column(b, b.cast(per_sample_weights, rows.dtype)))
    if mode == MAX:
        pooled, winners = _first_maximum(b, bags, bag_of, weight, indices, counted)
    else:
        pooled = bags.reduce(Combiner.SUM, b.select(_column(b, counted), rows, 0))
        if mode == MEAN:
            pooled = b.div(pooled, _column(b, b.cast(b.maximum(bag_size, 1), pooled.dtype)))
        elif b.device.type == "cpu":
            bag_size = b.constant(0, torch.int64, bag_size.shape)  # eager leaves what a sum's backward never reads at 0
        winners = _resized(b, bag_size, b.result_shape(3)[0])
    return pooled, bag_of, _resized(b, bag_size, b.result_shape(2)[0]), winners


def _resized(b: Expansion, per_bag: Node, length: Size) -> Node:
    """Depending on the device, a result that has one entry per bag is empty or has one per offset."""
    if length == 0:
        return b.narrow(per_bag, 0, 0, 0)
    return b.concat([per_bag, b.constant(0, per_bag.dtype, [sizes.sub(b.canonical(length), per_bag.shape[0])])], 0)


def _first_maximum(
    b: Expansion, bags: _Bags, bag_of: Node, weight: Node, indices: Node, counted: Node
) -> tuple[Node, Node]:
    """A row displaces the bag's leader only by being greater: ties go to the first, and so does a NaN there."""
    (count,) = indices.shape
    rows, position = b.widen(_rows(b, weight, indices)), b.iota(count)
    competes = b.bit_and(_column(b, counted), b.equal(rows, rows))
    top = bags.reduce(Combiner.MAX, b.select(competes, rows, -INFINITY))
    at_top = b.bit_and(competes, b.equal(rows, _rows(b, top, bag_of, Policy.SKIP)))
    winner = bags.reduce(Combiner.MIN, b.select(at_top, _column(b, position), count))

    first = bags.reduce(Combiner.MIN, b.select(counted, position, count))
    leader = b.widen(_rows(b, weight, _rows(b, indices, first, Policy.SKIP), Policy.SKIP))
    stays = b.map(primitives.IS_NAN, leader)
    pooled = b.select(_column(b, b.less(first, count)), b.select(stays, leader, top), 0)
    return pooled, _rows(b, indices, b.select(stays, _column(b, first), winner), Policy.SKIP)


def _bag_of(b: Expansion, grad: Node, indices: Node, offsets: Node, offset2bag: Node, mode: int) -> Node:
    """Forward leaves `offset2bag` empty where it had no use for it. For a bfloat16 sum, tracing does not say so."""
    absent = offset2bag.shape == (0,) or (mode, grad.dtype, b.device.type) == (SUM, torch.bfloat16, "cpu")
    return _bag_numbers(b, offsets, indices.shape[0]) if absent else offset2bag


@expander("_embedding_bag_backward.default")
def embedding_bag_backward(
    b: Expansion,
    grad: Node,
    indices: Node,
    offsets: Node,
    offset2bag: Node,
    bag_size: Node,
    maximum_indices: Node,
    num_weights: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Node | None,
    padding_idx: int = -1,
) -> Node:
    if sparse:
        raise Unsupported("its result is a sparse tensor")
    return embedding_bag_dense_backward(
        b,
        grad,
        indices,
        _bag_of(b, grad, indices, offsets, offset2bag, mode),
        bag_size,
        maximum_indices,
        num_weights,
        scale_grad_by_freq,
        mode,
        per_sample_weights,
        padding_idx,
    )


@expander("_embedding_bag_dense_backward.default")
def embedding_bag_dense_backward(
    b: Expansion,
    grad: Node,
    indices: Node,
    offset2bag: Node,
    bag_size: Node,
    maximum_indices: Node,
    num_weights: Size,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Node | None,
    padding_idx: int = -1,
) -> Node:
    if indices.rank != 1:
        raise Unsupported("its indices are not one-dimensional")
    grad, label = b.widen(grad), "embedding_bag_backward"
    zeros, bag_size = b.constant(0, grad.dtype, b.result_shape()), _column(b, b.narrow(bag_size, 0, 0, grad.shape[0]))
    if mode == MAX:
        return b.scatter(
            Combiner.SUM, zeros, grad, [maximum_indices], (None, 1), Policy.REJECT, label, b.greater(bag_size, 0)
        )
    if mode == MEAN:
        grad = b.div(grad, b.cast(bag_size, grad.dtype))
    updates = _rows(b, grad, offset2bag, Policy.SKIP)
    if per_sample_weights is not None:
        updates = b.mul(updates, _column(b, b.cast(per_sample_weights, grad.dtype)))
    rows = subscripts(b, zeros, [indices], label, Policy.REJECT)
    total = rows.write(Combiner.SUM, zeros, updates, _column(b, _not_padding(b, indices, padding_idx)))
    return b.div(total, b.cast(b.maximum(rows.count(zeros.shape), 1), total.dtype)) if scale_grad_by_freq else total


@expander("_embedding_bag_per_sample_weights_backward.default")
def per_sample_weights_backward(
    b: Expansion,
    grad: Node,
    weight: Node,
    indices: Node,
    offsets: Node,
    offset2bag: Node,
    mode: int,
    padding_idx: int = -1,
) -> Node:
    bag_grad = _rows(b, grad, _bag_of(b, grad, indices, offsets, offset2bag, mode), Policy.SKIP)
    dot = b.reduce_sum(b.mul(b.widen(bag_grad), b.widen(_rows(b, weight, indices))), [1])
    return b.select(_not_padding(b, indices, padding_idx), dot, 0)
