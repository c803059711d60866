"""Contract the operands of an einsum in the cheapest order, two at a time, with the result's first axis first.

einsum("eua,eb,abc->euc", x, y, table)    ->     t = (y @ table[b, a * c]).view(e, a, c); bmm(x, t)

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
from gk_backend.compat.size_guards import surely
from gk_backend.ir import dtypes
from gk_backend.products import spellings
from gk_backend.products.formulas import composite, widened
from gk_backend.products.gradient_layouts import einsum_operands
from gk_backend.products.rewriter import Estimate, Rewriter

#: The longest contracted axis. Harmonics of degree 7 have 15 components.
TINY = 16
#: Every order is tried.
MOST_OPERANDS = 5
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


def _axes(labels: Sequence[str], left: int, right: int, result: str) -> Axes:
    a, b = labels[left], labels[right]
    needed = result + "".join(each for at, each in enumerate(labels) if at not in (left, right))

    def among(chosen: set[str]) -> str:
        return "".join(sorted(chosen, key=lambda label: (label not in result[:1], (a + b).index(label))))

    shared = {*a} & {*b}
    return Axes(among(shared & {*needed}), among({*a} - shared), among(shared - {*needed}), among({*b} - shared))


def _after(items: Sequence[Any], left: int, right: int, new: Any) -> list[Any]:
    return [new if at == left else each for at, each in enumerate(items) if at != right]


def _paths(labels: Sequence[str], result: str) -> Iterator[Path]:
    if len(labels) == 1:
        yield ()
    for left, right in combinations(range(len(labels)), 2):
        if result[:1] in labels[right] and result[:1] not in labels[left]:
            left, right = right, left
        remaining = _after(labels, left, right, _axes(labels, left, right, result).result)
        yield from ((left, right, *rest) for rest in _paths(remaining, result))


def _steps(path: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(path[::2], path[1::2], strict=True)


def _contracted(a: Tensor, b: Tensor, labels: tuple[str, str], axes: Axes, sizes: Mapping[str, Any]) -> Tensor:
    def matrices(x: Tensor, own: str, *groups: str) -> Tensor:
        x = x.permute([own.index(label) for label in "".join(groups)])
        return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

    batch = [axes.batch] if axes.batch else []
    a, b = (
        matrices(a, labels[0], *batch, axes.rows, axes.summed),
        matrices(b, labels[1], *batch, axes.summed, axes.columns),
    )
    product = a * b if surely(a.shape[-1] == 1) else torch.bmm(a, b) if batch else a @ b
    return product.reshape([sizes[label] for label in axes.result])


@composite("(Tensor[] operands, str equation, str[] labels, str result, int[] path, ScalarType dtype) -> Tensor")
def ordered_einsum(
    operands: Sequence[Tensor], equation: str, labels: Sequence[str], result: str, path: Path, dtype: torch.dtype
) -> Tensor:
    # Only its strides are used, so tracing drops it.
    inward = miniature.axes_outward(torch.einsum(equation, [each.detach().to(dtype) for each in operands]))[::-1]
    sizes = {
        label: size for own, x in zip(labels, operands, strict=True) for label, size in zip(own, x.shape, strict=True)
    }
    # Which of them eager saves depends on its order.
    values = [widened(each.clone(), dtype) for each in operands]
    for left, right in _steps(path):
        axes = _axes(labels, left, right, result)
        value = _contracted(values[left], values[right], (labels[left], labels[right]), axes, sizes)
        values, labels = _after(values, left, right, value), _after(labels, left, right, axes.result)
    in_memory = values[0].permute([labels[0].index(result[axis]) for axis in inward]).to(dtype)
    return in_memory.clone(memory_format=torch.contiguous_format).permute(list(map(inward.index, range(len(inward)))))


def order_contraction(rewriter: Rewriter, node: fx.Node) -> None:
    einsum = spellings.einsum_of(node)
    if einsum is None or not 3 <= len(einsum.operands) <= MOST_OPERANDS or not einsum.result:
        return
    if not (rewriter.allows(Rule.ORDER_CONTRACTIONS) and rewriter.has_hints(einsum.operands)):
        return
    if not rewriter.eager_accepts(node, einsum.operands):
        return
    pairs = zip(einsum.labels, map(rewriter.shape, einsum.operands), strict=True)
    sizes = {label: size for own, shape in pairs for label, size in zip(own, shape, strict=True)}
    summed, every = sizes.keys() - {*einsum.result}, "".join(einsum.labels)
    if not summed or any(sizes[label] > TINY or every.count(label) == 1 for label in summed):
        return
    costs, dtype = rewriter.costs(einsum.operands), traced.value(node).dtype

    def seconds(path: Path, computed_in: torch.dtype) -> float:
        total, labels = 0.0, einsum.labels
        needs = [traced.has_gradient(node) and traced.has_gradient(each) for each in einsum.operands]
        for left, right in _steps(path):
            axes = _axes(labels, left, right, einsum.result)
            batch, rows, depth, columns = (math.prod(sizes[label] for label in group) for group in axes)
            total += costs.product(rows, depth, columns, computed_in, needs[left] + needs[right], batch)
            labels, needs = (
                _after(labels, left, right, axes.result),
                _after(needs, left, right, needs[left] | needs[right]),
            )
        return total

    best = min(_paths(einsum.labels, einsum.result), key=lambda path: seconds(path, dtypes.wide(dtype)))
    estimate = Estimate(seconds((0, 1) * (len(einsum.operands) - 1), dtype), seconds(best, dtypes.wide(dtype)))
    hazard = rewriter.hazards.of_bypassing([], einsum.operands, node)
    if hazard or estimate.saving < 0:
        rewriter.refuse(Rule.ORDER_CONTRACTIONS, [node], estimate, hazard)
        return
    rewriter.record(Rule.ORDER_CONTRACTIONS, [node], Verdict.REWRITTEN, Motive.CHEAPEST_ORDER, estimate)
    stand_ins = einsum_operands(rewriter, node)
    operands = [stand_ins.get(each, each) for each in einsum.operands]
    rewriter.replace(node, ordered_einsum, operands, node.args[0], einsum.labels, einsum.result, list(best), dtype)
