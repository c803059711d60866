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
from typing import Any

import sympy
import torch

from gk_backend.ir import dtypes
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.interpreter import interpret
from gk_backend.ir.ops import combiner_of, kind
from gk_backend.ir.primitives import PRIMITIVES

Tensor = torch.Tensor
#: Applies a node's op to other operands; keywords replace its attributes.
Apply = Callable[..., Tensor]

#: How far a transcendental function may be from PyTorch's.
ULPS = 16
#: A dense reduction may round as a serial sum of this many terms does. Eager's does far better.
LONGEST_CHAIN = 4096

_EXACT = {"fmod", "nextafter"}
_ROUNDED = {name for name, op in PRIMITIVES.items() if op.cost >= 5 and torch.float32 in op.dtypes} - _EXACT | {"fma"}
#: Within a range of operands, these can jump or turn anywhere. The others have their extremes at the ends or at 0.
_ERRATIC = {"fmod", "bitcast", "random_bits", "shift_left", "shift_right", "bit_and", "bit_or", "bit_xor"}
#: These are smooth only over a short range.
_WAVY = {"sin", "cos", "tan", "lgamma"}
#: These jump where the operand at this position is 0.
_JUMPS_AT_ZERO = {"div": 1, "trunc_div": 1, "copysign": 1, "pow": 0, "atan2": 0}
#: Where the reference is no guide: the sign and bits of a NaN are not kept, and PyTorch's fmod may overflow.
_UNSPECIFIED: dict[str, Callable[..., Tensor]] = {
    "copysign": lambda size, sign: sign.isnan(),
    "bitcast": torch.isnan,
    "fmod": lambda a, b: (a / b).isinf() & a.isfinite() & (b != 0),
}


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
    found = {node: Range.of(tensor) for node, tensor in zip(graph.inputs, inputs, strict=True)}
    nodes = graph.ordered_nodes()
    last_reader = {operand: node for node in nodes for operand in node.inputs if operand not in graph.outputs}
    for node in nodes:
        operands = [found.get(operand) or Range.of(_apply(operand, known)) for operand in node.inputs]
        found[node] = _range(node, partial(_apply, node, known), operands)
        for operand in node.inputs:
            if last_reader.get(operand) is node:
                found.pop(operand, None)
    return [found[node] for node in graph.outputs]


def _apply(node: Node, known: Mapping[sympy.Symbol, int], *operands: Tensor, **attrs: Any) -> Tensor:
    slots = [Node("parameter", (), {}, (), None) for _ in operands]
    op = f"reduce_{attrs.get('combiner', combiner_of(node))}" if node.op.startswith("reduce_") else node.op
    step = replace(node, op=op, inputs=tuple(slots), attrs={k: attrs.get(k, v) for k, v in node.attrs.items()})
    return interpret(LiteGraph(node.name, slots, [step], [step]), operands, known)[0]


def _range(node: Node, apply: Apply, operands: list[Range]) -> Range:
    value = apply(*(x.value for x in operands))
    combiner = combiner_of(node) if kind(node) in ("reduce", "scan", "scatter") else None
    rounds = value.is_floating_point() and (node.op in _ROUNDED or combiner in ("sum", "prod"))
    if not rounds and node.op not in _UNSPECIFIED and all(x.is_exact for x in operands):
        return Range.of(value)
    if kind(node) == "map":
        return _mapped(node, apply, operands, value)
    count = len(operands) if node.op == "concat" else 2 if node.op == "scatter" else 1
    data, indices = operands[:count], operands[count:]

    def over(part: Callable[[Range], Tensor], **attrs: Any) -> Tensor:
        return apply(*map(part, data), *(x.value for x in indices), **attrs)

    def total(part: Callable[[Range], Tensor], combiner: str = "sum") -> Tensor:
        return over(lambda x: part(x).double(), combiner=combiner, dtype=torch.float64)

    free = total(lambda x: x.free) > 0 if combiner else over(lambda x: x.free)
    for index in indices:
        free = free | (index.in_doubt if node.op == "take" else index.in_doubt.any())
    if combiner in ("sum", "prod"):
        low, high, overflows = _combined(node, combiner, total, data[0].value.dtype)
        return _settled(value, low.to(value.dtype), high.to(value.dtype), free | overflows)
    return _settled(value, over(lambda x: x.low), over(lambda x: x.high), free)


def _combined(node: Node, combiner: str, total: Apply, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The ends of a sum or product in any order, and where some order would overflow or underflow."""
    if not dtype.is_floating_point:
        doubtful = total(lambda x: x.in_doubt) > 0
        low, high = total(lambda x: x.low, combiner), total(lambda x: x.high, combiner)
        return low, high, doubtful if combiner == "prod" else doubtful & (total(_size) > 2**31)
    info, steps = torch.finfo(dtype), total(lambda x: x.value != (combiner == "prod") if x.is_exact else ~x.free) - 1
    if combiner == "sum":
        size = total(lambda x: _size(x).nan_to_num(0, 0))
        slack = steps.clamp(0, LONGEST_CHAIN if node.op in ("reduce_sum", "strips") else None) * info.eps * size
        return total(lambda x: x.low) - slack, total(lambda x: x.high) + slack, size > info.max
    centre = total(lambda x: x.value, "prod")
    slack = (total(_size, "prod") * (1 + steps.clamp(min=0) * info.eps) - centre.abs()).nan_to_num(0, torch.inf)
    grown = total(lambda x: _size(x).nan_to_num(1, 1).clamp(min=1), "prod")
    shrunk = total(lambda x: x.value.abs().nan_to_num(1).clamp(max=1).where(x.value != 0, 1), "prod")
    return centre - slack, centre + slack, (grown > info.max) | (shrunk < info.tiny)


def _size(x: Range) -> Tensor:
    return torch.maximum(x.low.abs(), x.high.abs())


def _mapped(node: Node, apply: Apply, operands: list[Range], value: Tensor) -> Range:
    # A GPU kernel may read a CPU scalar.
    operands = [x if x.value.device == value.device else _moved(x, value.device) for x in operands]
    ends = [(x.value,) if x.is_exact else (x.low, x.high) for x in operands]
    samples = [value, *itertools.starmap(apply, itertools.product(*ends))]
    first, last = operands[0], operands[-1]
    free = reduce(torch.logical_or, (x.free for x in operands))
    if node.op == "select":
        chosen = torch.where(first.value, operands[1].free, last.free)
        free = torch.where(first.in_doubt, free, chosen)
    elif node.op in ("equal", "not_equal"):
        samples.append(
            apply(first.low.maximum(last.low).minimum(first.high), last.low.maximum(first.low).minimum(last.high))
        )
    elif node.op in ("abs", "cosh", "hypot", "cast") and first.value.dtype != torch.bool:
        samples.append(apply(*(x.low.clamp(min=0).minimum(x.high) for x in operands)))
    elif node.op in _ERRATIC and first.value.dtype != torch.bool:
        free = reduce(torch.logical_or, (x.in_doubt for x in operands))
    elif node.op in _JUMPS_AT_ZERO and not (x := operands[_JUMPS_AT_ZERO[node.op]]).is_exact:
        free = free | ((x.low <= 0) & (x.high >= 0))
    if node.op in _UNSPECIFIED:
        free = free | _UNSPECIFIED[node.op](*(x.value for x in operands))
    low, high = reduce(torch.minimum, samples), reduce(torch.maximum, samples)
    free = free | (low.isnan() & ~reduce(torch.logical_and, map(torch.isnan, samples)))
    if node.op in _ROUNDED and value.is_floating_point():
        info, size = torch.finfo(value.dtype), torch.maximum(low.abs(), high.abs())
        if node.op in ("fma", "lgamma"):  # their references cancel
            size = size + (_size(last) if node.op == "fma" else 1)
        slack = (size + info.tiny) * max(ULPS * torch.finfo(dtypes.wide(value.dtype)).eps, info.eps)
        if node.op in _WAVY and not first.is_exact:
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
