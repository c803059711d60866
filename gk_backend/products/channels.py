"""Keep the channels of a tensor product last on the edges, by cutting and turning the rows of the nodes instead.

x[i][:, a:b].view(e, u, 3)                  ->     x[:, a:b].view(n, u, 3).mT.contiguous()[i].mT
segment_sum(cat([m.flatten(1), ...], 1))    ->     cat([segment_sum(m.mT).mT.flatten(1), ...], 1)

Vectors then run along the channels, and no derivative cuts or joins the rows of the edges.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from gk_backend.base.causes import Hazard, Motive
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.compat import traced
from gk_backend.compat.size_guards import is_fixed, surely
from gk_backend.products import formulas, spellings
from gk_backend.products.costs import guard_degree
from gk_backend.products.formulas import composite
from gk_backend.products.gradient_layouts import reaches_an_input
from gk_backend.products.rewriter import Estimate, Rewriter
from gk_backend.products.spellings import Scatter

aten = torch.ops.aten
#: Fewer do not fill a vector.
FEWEST_CHANNELS = 8


@composite("(Tensor table, Tensor index, str op, int start, int[] shape, int axis) -> Tensor")
def gathered_block(table: Tensor, index: Tensor, op: str, start: int, shape: Sequence[int], axis: int) -> Tensor:
    """Some columns of the gathered rows, in that shape. The result's `axis` is the last in memory."""
    block = table.flatten(1).narrow(1, start, math.prod(shape)).unflatten(1, shape).movedim(axis, -1)
    rows = formulas.gathered(block.clone(memory_format=torch.contiguous_format).flatten(1), table, 0, index, op)
    return rows.unflatten(1, block.shape[1:]).movedim(-1, axis)


@composite("(Tensor rows, int outer) -> Tensor")
def turned(rows: Tensor, outer: int) -> Tensor:
    """A copy in which each row, read as a matrix of `outer` rows, is transposed."""
    if outer in (1, rows.shape[1]):
        return rows.clone(memory_format=torch.contiguous_format)
    return rows.unflatten(1, (outer, -1)).mT.reshape(rows.shape)


@composite("(Tensor base, Tensor index, str op, Tensor[] parts, int[] channels) -> Tensor")
def sums_by_parts(base: Tensor, index: Tensor, op: str, parts: Sequence[Tensor], channels: Sequence[int]) -> Tensor:
    """Each part is `turned` by its channels."""
    sums, bases = [], base.split([part.shape[1] for part in parts], 1)
    for own, part, count in zip(bases, parts, channels, strict=True):
        total = formulas.scattered(turned(own, count), 0, index, part, op)
        sums.append(turned(total, part.shape[1] // count))
    return torch.cat(sums, 1)


class Turns:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._blocks: dict[tuple[fx.Node, int, tuple[int, ...], int], fx.Node] = {}
        self._channels: dict[fx.Node, int] = {}  # of the results of networks, which have them after their edges

    def note(self, result: fx.Node, channels: int, axis: int) -> None:
        if math.prod(self._rewriter.shape(result)[1:axis]) == 1:
            self._channels[result] = channels

    def gathered(self, operand: fx.Node, axis: int, place: fx.Node) -> fx.Node | None:
        """An operand of `place`, without its axes of size 1, if it is some columns of a gather."""
        rewriter, chain = self._rewriter, [operand]
        while not (gather := spellings.gather_of(chain[-1])):
            if spellings.name_of(chain[-1]) not in spellings.VIEWS or (source := traced.aliased(chain[-1])) is None:
                return None
            chain.append(source)
        is_plain = traced.value(gather.index).ndim == (2 if gather.op == "gather" else 1)
        if gather.dim or not is_plain or (block := _block(operand, gather.node, rewriter)) is None:
            return None
        start, shape = block
        if axis == len(shape) and math.prod(shape) == math.prod(rewriter.shape(gather.node)[1:]):
            return None
        key = gather.node, start, shape, axis
        hazard = rewriter.hazards.of_bypassing(chain, [gather.table, gather.index], place)
        if not self._pays(gather.node, gather.table, gather.op, hazard, is_news=key not in self._blocks):
            return None
        if key not in self._blocks:
            arguments = gather.table, gather.index, gather.op, start, list(shape), axis
            self._blocks[key] = rewriter.call(gather.node.next, gathered_block, *arguments, origin=gather.node)
        return self._blocks[key]

    def turn_scatters(self) -> None:
        for node in list(self._rewriter.graph.nodes) if self._channels else ():
            scatter = spellings.scatter_of(node)
            if scatter and traced.value(node).ndim == 2 and scatter.includes_base and not scatter.is_mean:
                self._turn(scatter)

    def _turn(self, scatter: Scatter) -> None:
        rewriter, place = self._rewriter, scatter.node
        chain, scalings = spellings.before_reshapes(scatter.updates), list[tuple[fx.Node, fx.Node]]()
        while (rows := spellings.rescaled_by(chain[-1])) is not None:
            scalings.insert(0, (chain[-1], rows))
            chain += spellings.before_reshapes(rows)
        parts = spellings.concat_of(chain[-1]) or [chain.pop()]
        channels = list(map(self._channels_of, parts))
        if not any(channels) or any(len(spellings.readers(node)) > 1 for node in chain):
            return
        values = traced.tensors([*chain, *parts])
        if any(x.ndim != 2 or x.dtype != traced.value(place).dtype for x in values):
            return
        if any(map(reaches_an_input, [*parts, scatter.base])) or not all(is_fixed(x.shape[1]) for x in values):
            return
        scales = [scale for node, rows in scalings for scale in node.all_input_nodes if scale is not rows]
        hazard = rewriter.hazards.of_bypassing(chain, [*parts, *scales], place)
        if not self._pays(scatter.updates, scatter.base, scatter.op, hazard):
            return
        counts = [count or 1 for count in channels]
        updates = [self._turned(place, *pair) for pair in zip(parts, counts, strict=True)]
        for node, rows in scalings:
            updates = [rewriter.copy(place, node, {rows: part}) for part in updates]
        arguments = scatter.base, scatter.index, scatter.op, updates, counts
        rewriter.replace_scatter(scatter, sums_by_parts, *arguments, bypassed=chain)

    def _turned(self, place: fx.Node, part: fx.Node, channels: int) -> fx.Node:
        """Straight from a network where that can be done, since each copy on the edges takes long to trace."""
        rewriter, hazards = self._rewriter, self._rewriter.hazards
        for source in part.all_input_nodes[:1] if spellings.name_of(part) in ("reshape", "flatten") else ():
            is_direct = source in self._channels and rewriter.shape(source)[:-1] == [rewriter.rows(part), channels]
            if is_direct and hazards.is_private(source) and not hazards.of_bypassing([part], [source], place):
                return rewriter.call(place, aten.flatten.using_ints, rewriter.call(place, aten.mT.default, source), 1)
        return rewriter.call(place, turned, part, channels)

    def _channels_of(self, part: fx.Node) -> int | None:
        """If it is the flattened result of a network, or arithmetic on some. A wrong guess would only cost time."""
        if part in self._channels:
            return self._channels[part]
        if spellings.name_of(part) not in (*spellings.RESHAPES, "add", "mul"):
            return None
        count = next(filter(None, map(self._channels_of, part.all_input_nodes)), None)
        return count if count and math.prod(self._rewriter.shape(part)[1:]) % count == 0 else None

    def _pays(self, edges: fx.Node, nodes: fx.Node, op: str, hazard: Hazard | None, is_news: bool = True) -> bool:
        rewriter = self._rewriter
        if not (rewriter.allows(Rule.TURN_CHANNELS, op, "cat") and rewriter.has_hints([edges, nodes])):
            return False
        costs, dtype = rewriter.costs([edges]), traced.value(edges).dtype
        estimate = Estimate(*(costs.moving(2 * math.prod(rewriter.shape(each)), dtype) for each in (edges, nodes)))
        pays = hazard is None and estimate.saving > 0
        guard_degree(traced.value(edges).shape[0], traced.value(nodes).shape[0], pays, lambda _: hazard is None)
        if not pays:
            rewriter.refuse(Rule.TURN_CHANNELS, [edges], estimate, hazard)
        elif is_news:
            rewriter.record(Rule.TURN_CHANNELS, [edges], Verdict.REWRITTEN, Motive.FEWER_TO_TURN, estimate)
        return pays


def _block(view: fx.Node, rows: fx.Node, rewriter: Rewriter) -> tuple[int, tuple[int, ...]] | None:
    """The first column and the shape, if a view takes the same run of columns from every row."""
    part, whole = traced.value(view), traced.value(rows)
    numbers = *part.shape[1:], *part.stride(), part.storage_offset(), *whole.shape[1:]
    if part.dtype != whole.dtype or not all(map(is_fixed, numbers)) or not spellings.is_contiguous(rows):
        return None
    axes = [(int(n), int(step)) for n, step in zip(part.shape[1:], part.stride()[1:], strict=True) if n != 1]
    shape, start, width = tuple(n for n, _ in axes), int(part.storage_offset()), math.prod(rewriter.shape(rows)[1:])
    is_a_run = all(step == math.prod(shape[at:]) for at, (_, step) in enumerate(axes, 1))
    is_in_each_row = surely(part.shape[0] == whole.shape[0]) and part.stride(0) == width
    return (start, shape) if is_a_run and is_in_each_row and start + math.prod(shape) <= width else None
