"""For each element of a fused subgraph's results, the range of values that a correct kernel may give.

A kernel may reorder a sum, and its transcendental functions may be a few ulp off. Everything else must be exact.
Interval arithmetic carries these two freedoms through the graph, so cancellation widens a range, and so does a
comparison or a rounding that could go either way, but a large element never excuses an error in a small one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import sympy
import torch

from gk_backend.compat.ambient import allows_tf32
from gk_backend.ir import dtypes, ops
from gk_backend.ir import primitives as p
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.primitives import Accuracy, Combiner, Course, Primitive
from gk_backend.ir.spec import Op
from gk_backend.symbolic import sizes

Tensor = torch.Tensor
#: Applies a node's op to other operands.
Apply = Callable[..., Tensor]

#: How far a transcendental function may be from PyTorch's.
ULPS = 16
#: A dense reduction may round as a serial sum of this many terms does. Eager's does far better.
LONGEST_CHAIN = 4096
#: Of a term whose two factors are rounded to TensorFloat-32, in a kernel and in the reference.
TF32_ERROR = 2**-8

_ROUNDING_COMBINERS = Combiner.SUM, Combiner.PROD


@dataclass(frozen=True)
class Range:
    value: Tensor  # the interpreter's
    low: Tensor
    high: Tensor
    free: Tensor  # where any result could be right, NaN included

    @staticmethod
    def of(value: Tensor) -> Range:
        return Range(value, value, value, value.new_zeros((), dtype=torch.bool).expand(value.shape))

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def in_doubt(self) -> Tensor:
        return self.free | (self.low < self.high)

    def admits(self, result: Tensor) -> Tensor:
        agrees = (result == self.value) | (result.isnan() & self.value.isnan())
        return agrees | self.free | ((self.low <= result) & (result <= self.high))


def ranges(graph: LiteGraph, inputs: Sequence[Tensor], known: Mapping[sympy.Symbol, int]) -> list[Range]:
    """One for each output. They may share memory with the inputs."""

    def numeric(node: Node) -> Op:
        return node.op.resized(lambda size: sizes.evaluate(size, known))

    found = {node: Range.of(tensor) for node, tensor in zip(graph.inputs, inputs, strict=True)}
    nodes = graph.ordered_nodes()
    last_reader = {operand: node for node in nodes for operand in node.inputs if operand not in graph.outputs}
    for node in nodes:
        operands = [found.get(x) or Range.of(numeric(x).reference(x.device)) for x in node.inputs]
        found[node] = _range(node, numeric(node), operands)
        for operand in node.inputs:
            if last_reader.get(operand) is node:
                found.pop(operand, None)
    return [found[node] for node in graph.outputs]


def _range(node: Node, op: Op, operands: list[Range]) -> Range:
    """`op` is the node's, with numbers for its sizes."""
    apply = partial(op.reference, node.device)
    value = apply(*(x.value for x in operands))
    if isinstance(op, ops.Elementwise):
        return _mapped(op, apply, operands, value)
    if isinstance(op, (ops.Contract, ops.SlabProduct)):
        return _multiplied(op, apply, operands, value)
    combiner = op.combiner if isinstance(op, ops.COMBINING) else None
    if not (value.is_floating_point() and combiner in _ROUNDING_COMBINERS) and all(x.is_exact for x in operands):
        return Range.of(value)
    count = len(operands) if isinstance(op, ops.Concat) else 2 if isinstance(op, ops.Scatter) else 1
    data, indices = operands[:count], operands[count:]

    def over(part: Callable[[Range], Tensor], op: Op = op) -> Tensor:
        return op.reference(node.device, *map(part, data), *(x.value for x in indices))

    def total(part: Callable[[Range], Tensor], combiner: Combiner = Combiner.SUM) -> Tensor:
        assert isinstance(op, ops.COMBINING)
        wide = replace(op, dtype=torch.float64) if isinstance(op, ops.Scan) else op
        return over(lambda x: part(x).double(), replace(wide, combiner=combiner))

    free = total(lambda x: x.free) > 0 if combiner else over(lambda x: x.free)
    for index in indices:
        free = free | (index.in_doubt if isinstance(op, ops.Take) else index.in_doubt.any())
    if combiner in _ROUNDING_COMBINERS:
        low, high, overflows = _combined(op, combiner, total, data[0].value.dtype)
        return _settled(value, low.to(value.dtype), high.to(value.dtype), free | overflows)
    return _settled(value, over(lambda x: x.low), over(lambda x: x.high), free)


def _combined(op: Op, combiner: Combiner, total: Apply, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The ends of a sum or product in any order, and where some order would overflow or underflow."""
    if not dtype.is_floating_point:
        doubtful = total(lambda x: x.in_doubt) > 0
        low, high = total(lambda x: x.low, combiner), total(lambda x: x.high, combiner)
        return low, high, doubtful if combiner is Combiner.PROD else doubtful & (total(_size) > 2**31)
    info, steps = (
        torch.finfo(dtype),
        total(lambda x: x.value != (combiner is Combiner.PROD) if x.is_exact else ~x.free) - 1,
    )
    if combiner is Combiner.SUM:
        size = total(lambda x: _size(x).nan_to_num(0, 0))
        slack = steps.clamp(0, LONGEST_CHAIN if isinstance(op, (ops.Reduce, ops.Strips)) else None) * info.eps * size
        return total(lambda x: x.low) - slack, total(lambda x: x.high) + slack, size > info.max
    centre = total(lambda x: x.value, Combiner.PROD)
    slack = (total(_size, Combiner.PROD) * (1 + steps.clamp(min=0) * info.eps) - centre.abs()).nan_to_num(0, torch.inf)
    grown = total(lambda x: _size(x).nan_to_num(1, 1).clamp(min=1), Combiner.PROD)
    shrunk = total(lambda x: x.value.abs().nan_to_num(1).clamp(max=1).where(x.value != 0, 1), Combiner.PROD)
    return centre - slack, centre + slack, (grown > info.max) | (shrunk < info.tiny)


def _multiplied(op: ops.Contract | ops.SlabProduct, apply: Apply, operands: list[Range], value: Tensor) -> Range:
    """A matrix product, in any order of its terms."""
    left, right = operands
    largest = [_size(x).double().nan_to_num(0, 0) for x in operands]
    size = apply(*largest)
    if isinstance(op, ops.SlabProduct):
        depth = op.depth(left.value.shape, right.value.shape)
    elif isinstance(op, ops.BatchContract):
        depth = right.value.shape[1 + op.transposed[1]]
    else:
        depth = op.cut.strip if op.across else len(right.value)
    slack = min(depth, LONGEST_CHAIN) * torch.finfo(value.dtype).eps * size
    if left.value.dtype == torch.float32 and allows_tf32():
        slack += TF32_ERROR * size
    spreads = [(x.high.double() - x.low).nan_to_num(0, torch.inf) for x in operands]
    slack += apply(spreads[0], largest[1]) + apply(largest[0], spreads[1]) + torch.finfo(value.dtype).tiny
    ones = [torch.ones_like(x) for x in largest]
    # Which value that is not finite comes out depends on the order.
    free = apply(left.free.double(), ones[1]) + apply(ones[0], right.free.double()) > 0
    free |= ~value.isfinite() | ~(size + slack < torch.finfo(value.dtype).max)
    return _settled(value, (value - slack).to(value.dtype), (value + slack).to(value.dtype), free)


def _size(x: Range) -> Tensor:
    return torch.maximum(x.low.abs(), x.high.abs())


def _unspecified(op: Op, *operands: Tensor) -> Tensor | None:
    """Where the reference is no guide: the sign and bits of a NaN are not kept, and PyTorch's fmod may overflow."""
    if op is p.COPYSIGN or isinstance(op, ops.Bitcast):
        return operands[-1].isnan()
    if op is p.FMOD:
        a, b = operands
        return (a / b).isinf() & a.isfinite() & (b != 0)
    return None


def _mapped(op: Op, apply: Apply, operands: list[Range], value: Tensor) -> Range:
    was_exact = all(x.is_exact for x in operands)
    # A GPU kernel may read a CPU scalar.
    operands = [x if x.value.device == value.device else _moved(x, value.device) for x in operands]
    unspecified = _unspecified(op, *(x.value for x in operands))
    is_inexact = isinstance(op, Primitive) and op.accuracy is Accuracy.FEW_ULP and value.is_floating_point()
    if not is_inexact and unspecified is None and was_exact:
        return Range.of(value)
    ends = [(x.value,) if x.is_exact else (x.low, x.high) for x in operands]
    samples = [value, *itertools.starmap(apply, itertools.product(*ends))]
    course = op.course if isinstance(op, Primitive) else Course.VALLEY if isinstance(op, ops.Cast) else Course.ERRATIC
    first, last = operands[0], operands[-1]
    free = reduce(torch.logical_or, (x.free for x in operands))
    if isinstance(op, ops.Select):
        chosen = torch.where(first.value, operands[1].free, last.free)
        free = torch.where(first.in_doubt, free, chosen)
    elif op in (p.EQUAL, p.NOT_EQUAL):
        samples.append(
            apply(first.low.maximum(last.low).minimum(first.high), last.low.maximum(first.low).minimum(last.high))
        )
    elif course is Course.VALLEY and first.value.dtype != torch.bool:
        samples.append(apply(*(x.low.clamp(min=0).minimum(x.high) for x in operands)))
    elif course is Course.ERRATIC and first.value.dtype != torch.bool:
        free = reduce(torch.logical_or, (x.in_doubt for x in operands))
    elif isinstance(op, Primitive) and op.jumps_with is not None and not (x := operands[op.jumps_with]).is_exact:
        free = free | ((x.low <= 0) & (x.high >= 0))
    if unspecified is not None:
        free = free | unspecified
    low, high = reduce(torch.minimum, samples), reduce(torch.maximum, samples)
    free = free | (low.isnan() & ~reduce(torch.logical_and, map(torch.isnan, samples)))
    if is_inexact:
        info, size = torch.finfo(value.dtype), torch.maximum(low.abs(), high.abs())
        if op in (p.FMA, p.LGAMMA):  # their references cancel
            size = size + (_size(last) if op is p.FMA else 1)
        slack = (size + info.tiny) * max(ULPS * torch.finfo(dtypes.wide(value.dtype)).eps, info.eps)
        if course is Course.WAVY and not first.is_exact:
            width = first.high - first.low
            slack, free = slack + width * width, free | (width > 1) | ((low < -1) & (high > 1))
        low, high = low - slack.nan_to_num(0, 0), high + slack.nan_to_num(0, 0)
        # PyTorch's sinh and cosh overflow early.
        low, high = low.where(low != torch.inf, info.max / 4), high.where(high != -torch.inf, info.min / 4)
    return _settled(value, low, high, free)


def _moved(x: Range, device: torch.device) -> Range:
    return Range(*(part.to(device) for part in (x.value, x.low, x.high, x.free)))


def _settled(value: Tensor, low: Tensor, high: Tensor, free: Tensor) -> Range:
    """A range with NaN at one end says nothing, and neither does one that an integer has wrapped round."""
    free = free | (low.isnan() != value.isnan()) | (high.isnan() != value.isnan()) | (low > high)
    if value.dtype == torch.bool:
        return Range(value, value & low & ~free, value | high | free, torch.zeros_like(value))
    return Range(value, torch.minimum(low, value), torch.maximum(high, value), free)
