"""Contract the operands of a network in the cheapest order, two at a time, with the edges first and the channels last.

einsum("eua,eb,abc->euc", x, y, table)    ->     t = (y @ table[b, c * a]).view(e, c, a); bmm(t, x.mT).mT

Eager goes from left to right, which here would store an outer product for each edge and channel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gk_backend.base.causes import Motive
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.compat import miniature, traced
from gk_backend.ir import dtypes
from gk_backend.products import spellings
from gk_backend.products.channels import FEWEST_CHANNELS, Turns
from gk_backend.products.formulas import composite, widened
from gk_backend.products.gradient_layouts import einsum_operands
from gk_backend.products.networks import UNIT, Network, labelled
from gk_backend.products.rewriter import Estimate, Rewriter
from gk_backend.products.spellings import Einsum

#: Each two numbers are positions among the remaining operands, whose contraction takes the place of the first.
Path = tuple[int, ...]


class Axes(NamedTuple):
    """The labels of one batched product."""

    batch: str
    rows: str
    summed: str
    columns: str

    @property
    def result(self) -> str:
        return self.batch + self.rows + self.columns


def _axes(labels: Sequence[str], left: int, right: int, result: str, order: str) -> Axes:
    a, b = {*labels[left]}, {*labels[right]}
    needed = {*result, *"".join(each for at, each in enumerate(labels) if at not in (left, right))}
    return Axes(*(_in_order(group, order) for group in (a & b & needed, a - b, (a & b) - needed, b - a)))


def _in_order(labels: Any, order: str) -> str:
    return "".join(label for label in order if label in labels)


def _after(items: Sequence[Any], left: int, right: int, new: Any) -> list[Any]:
    return [new if at == left else each for at, each in enumerate(items) if at != right]


def _paths(labels: Sequence[str], result: str, order: str) -> Iterator[Path]:
    if len(labels) == 1:
        yield ()
    for pair in combinations(range(len(labels)), 2):
        left, right = sorted(pair, key=lambda at: (order[0] not in labels[at], order[-1] in labels[at]))
        remaining = _after(labels, left, right, _axes(labels, left, right, result, order).result)
        yield from ((left, right, *rest) for rest in _paths(remaining, result, order))


def _steps(path: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(path[::2], path[1::2], strict=True)


def _arranged(x: Tensor, own: str, groups: Sequence[str], sizes: Mapping[str, Any]) -> Tensor:
    """With one axis for each group of labels. Every op takes time to trace, so none is made in vain."""
    positions = [own.index(label) for label in "".join(groups) if label in own]
    x = x if positions == sorted(positions) else x.permute(positions)
    if x.ndim == len(groups) and all(len(group) == 1 and group in own for group in groups):
        return x
    return x.reshape([math.prod(sizes[label] for label in group if label in own) for group in groups])


def _contracted(
    pair: Sequence[tuple[Tensor, str]], axes: Axes, order: str, sizes: Mapping[str, Any]
) -> tuple[Tensor, str]:
    if not axes.summed:
        result = _in_order(axes.result, order)
        a, b = (_arranged(x, own, result, sizes) for x, own in pair)
        return a * b, result
    batch = [axes.batch] if axes.batch else []
    a = _arranged(*pair[0], [*batch, axes.rows, axes.summed], sizes)
    b = _arranged(*pair[1], [*batch, axes.summed, axes.columns], sizes)
    product, groups = torch.bmm(a, b) if batch else torch.mm(a, b), [*batch, axes.rows, axes.columns]
    is_split = all(len(group) == 1 for group in groups)
    return product if is_split else product.reshape([sizes[label] for label in axes.result]), axes.result


@composite(
    "(Tensor[] operands, str[] labels, str result, str order, int[] path, ScalarType dtype, Tensor? like) -> Tensor"
)
def ordered_einsum(
    operands: Sequence[Tensor],
    labels: Sequence[str],
    result: str,
    order: str,
    path: Path,
    dtype: torch.dtype,
    like: Tensor | None,
) -> Tensor:
    """Only the strides of `like` are used, so tracing drops it."""
    sizes = {label: n for own, x in zip(labels, operands, strict=True) for label, n in zip(own, x.shape, strict=True)}
    values = [
        (widened(x.reshape([sizes[label] for label in labelled(own)]) if UNIT in own else x, dtype), labelled(own))
        for x, own in zip(operands, labels, strict=True)
    ]
    for left, right in _steps(path):
        axes = _axes([own for _, own in values], left, right, result, order)
        values = _after(values, left, right, _contracted((values[left], values[right]), axes, order, sizes))
    total = _arranged(*values[0], result, sizes).to(dtype)
    if like is None:
        return total
    inward = miniature.axes_outward(like)[::-1]
    in_memory = total.permute(inward).clone(memory_format=torch.contiguous_format)
    return in_memory.permute(list(map(inward.index, range(len(inward)))))


def order_contractions(rewriter: Rewriter, nodes: Sequence[fx.Node]) -> None:
    if not rewriter.allows(Rule.ORDER_CONTRACTIONS):
        return
    turns, settled = Turns(rewriter), set[fx.Node]()
    for node in reversed(nodes):
        if node in settled or (network := Network.of(rewriter, node)) is None:
            continue
        if _reorder(rewriter, network, turns):
            settled.update(network.steps)
    turns.turn_scatters()


def _reorder(rewriter: Rewriter, network: Network, turns: Turns) -> bool:
    node, result, channels = network.root, labelled(network.result), _channels(network)
    order = "".join(sorted(network.sizes.keys() - {UNIT}, key=lambda x: (x != result[0], x == channels, x)))
    costs, dtype = rewriter.costs(network.operands), traced.value(node).dtype

    def seconds(einsum: Einsum, path: Path, computed_in: torch.dtype) -> float:
        total, labels = 0.0, einsum.labels
        needs = [traced.has_gradient(node) and traced.has_gradient(each) for each in einsum.operands]
        for left, right in _steps(path):
            axes = _axes(labels, left, right, einsum.result, order)
            batch, rows, depth, columns = (math.prod(network.sizes[label] for label in group) for group in axes)
            total += costs.product(rows, depth, columns, computed_in, needs[left] + needs[right], batch)
            labels = _after(labels, left, right, axes.result)
            needs = _after(needs, left, right, needs[left] | needs[right])
        return total

    whole = Einsum(network.operands, list(map(labelled, network.labels)), result)
    best = min(_paths(whole.labels, result, order), key=lambda path: seconds(whole, path, dtypes.wide(dtype)))
    as_written = sum(seconds(step, (0, 1) * (len(step.operands) - 1), dtype) for step in network.steps.values())
    estimate = Estimate(as_written, seconds(whole, best, dtypes.wide(dtype)))
    hazard = rewriter.hazards.of_bypassing(network.bypassed, network.operands, node)
    if hazard or (estimate.saving < 0 and not math.isclose(*estimate)):
        rewriter.refuse(Rule.ORDER_CONTRACTIONS, [node], estimate, hazard)
        return False
    rewriter.record(Rule.ORDER_CONTRACTIONS, [node], Verdict.REWRITTEN, Motive.CHEAPEST_ORDER, estimate)
    operands, labels = zip(*_operands(rewriter, network, channels, turns), strict=True)
    like = rewriter.copy(node, node) if _shows_its_strides(node) else None
    arguments = list(operands), list(labels), network.result, order, list(best), dtype, like
    rewriter.replace(node, ordered_einsum, *arguments, bypassed=network.bypassed)
    if channels:
        turns.note(node, network.sizes[channels], network.result.index(channels))
    return True


def _channels(network: Network) -> str:
    """The longest axis of the result but its first, if that fills a vector."""
    longest = max(labelled(network.result)[1:], key=network.sizes.__getitem__, default="")
    return longest if network.sizes.get(longest, 0) >= FEWEST_CHANNELS else ""


def _operands(rewriter: Rewriter, network: Network, channels: str, turns: Turns) -> Iterator[tuple[fx.Node, str]]:
    stand_ins = einsum_operands(rewriter, network.root, network.operands, network.bypassed)
    for operand, labels in zip(network.operands, network.labels, strict=True):
        axis = labelled(labels).find(channels) if channels else -1
        if axis > 0 and labels[0] != UNIT and (turned := turns.gathered(operand, axis, network.root)):
            yield turned, labelled(labels)
        elif rewriter.hazards.is_private(operand):
            yield stand_ins.get(operand, operand), labels
        else:  # which operands eager saves depends on its order
            yield rewriter.call(network.root, torch.ops.aten.clone.default, stand_ins.get(operand, operand)), labels


def _shows_its_strides(node: fx.Node) -> bool:
    """Not if it is only flattened and joined."""
    while len(node.users) == 1:
        (node,) = node.users
        if spellings.concat_of(node) and traced.value(node).ndim == 2:
            return False
        if spellings.name_of(node) not in ("reshape", "flatten"):
            break
    return True
