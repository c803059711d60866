"""Runs a LiteGraph on ordinary PyTorch ops: the oracle for every pass, and the fallback for a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from gk_backend.compat import operators
from gk_backend.ir import dtypes
from gk_backend.ir.graph import LiteGraph, Node, Operand
from gk_backend.ir.ops import combiner_of, replaced
from gk_backend.ir.primitives import PRIMITIVES
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import bind

Tensor = torch.Tensor
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def interpret(graph: LiteGraph, inputs: Sequence[Any], known: Mapping[sympy.Symbol, int] | None = None) -> list[Any]:
    """The outputs. Written parameters change once everything has been computed."""
    symbols = dict(known or {})
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    _observe(values, symbols)

    def value_of(node: Node) -> Any:
        if node not in values:
            unknown = 0 if node.attrs.get("barrier") else None  # its own sizes are known only once it has run
            attrs = sizes.map_sizes(node.attrs, lambda size: sizes.evaluate(size, symbols, unknown))
            values[node] = _reference(node)(node, *map(value_of, node.inputs), **attrs)
            if node.attrs.get("barrier"):
                _observe({node: values[node]}, symbols)
        return values[node]

    for node in sorted(graph.ordered_nodes(), key=lambda node: node.attrs.get("final", False)):
        value_of(node)
    outputs = [value_of(node) for node in graph.outputs]
    for parameter, value in [(parameter, value_of(node).clone()) for parameter, node in graph.writes]:
        values[parameter].copy_(value)
    values.clear()  # `value_of` refers to itself, so the tensors would wait for the garbage collector
    return outputs


class Interpreted:
    """Computes a subgraph's one output on PyTorch's ops, as a new contiguous tensor."""

    def __init__(self, graph: LiteGraph, symbols: list[sympy.Symbol]) -> None:
        self.graph, self.symbols, self.__name__ = graph, symbols, graph.name

    def __call__(self, operands: list[torch.Tensor], values: list[int]) -> torch.Tensor:
        (result,) = interpret(self.graph, operands, dict(zip(self.symbols, values, strict=True)))
        borrowed = any(result.untyped_storage() is operand.untyped_storage() for operand in operands)
        return result.clone(memory_format=torch.contiguous_format) if borrowed else result.contiguous()

    def __repr__(self) -> str:
        return self.__name__


def _observe(values: Mapping[Node, Any], symbols: dict[sympy.Symbol, int]) -> None:
    pairs: list[tuple[sizes.Size, int]] = []
    for node, value in values.items():
        if "size" in node.attrs:
            pairs.append((node.attrs["size"], value))
        elif isinstance(value, Tensor):
            pairs += zip(node.shape, value.shape, strict=False)
            pairs += zip(node.strides, value.stride(), strict=False) if node.strides else ()
    bind([expected for expected, _ in pairs], [actual for _, actual in pairs], symbols)


def _reference(node: Node) -> Callable[..., Any]:
    if node.op in PRIMITIVES:
        return lambda node, *operands: PRIMITIVES[node.op].reference(*(x.to(node.device) for x in operands))
    return _reduce if node.op.startswith("reduce_") else _REFERENCES[node.op]


def filled(template: Any, operands: Sequence[Any]) -> Any:
    """The arguments of a library call, with its operands in place."""
    if isinstance(template, Operand):
        return operands[template.position]
    if type(template) is dict:
        return {key: filled(item, operands) for key, item in template.items()}
    return type(template)(filled(item, operands) for item in template) if type(template) in (list, tuple) else template


def _extern(node: Node, *operands: Any, target: Any, args: Any, kwargs: Any, **_: Any) -> Any:
    return operators.resolve(target)(*filled(args, operands), **filled(kwargs, operands))


def _store(node: Node, x: Tensor, strides: tuple[int, ...], **_: Any) -> Tensor:
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=node.device).copy_(x)


def _as_strided(node: Node, x: Tensor, shape: Any, strides: Any, offset: int, **_: Any) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset).view(node.dtype)


def _slice(node: Node, x: Tensor, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Tensor:
    for axis, (start, step, length) in enumerate(zip(starts, steps, shape, strict=True)):
        x = x.index_select(axis, start + step * torch.arange(length, device=x.device))
    return x


def _reduce(node: Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    combiner = combiner_of(node)
    for axis in axes:
        if x.shape[axis] == 0:
            x = x.new_full(replaced(x.shape, axis, 1), dtypes.identity(combiner, x.dtype))
        x = getattr(x, _REDUCTIONS[combiner])(axis, keepdim=True).to(x.dtype)
    return x


def _by_row(x: Tensor, rows: Tensor, count: int, combiner: str) -> Tensor:
    base = x.new_full((count, *x.shape[1:]), dtypes.identity(combiner, x.dtype))
    return base.scatter_reduce(0, rows.view(-1, *[1] * (x.dim() - 1)).expand_as(x), x, _REDUCTIONS[combiner])


def _strips(node: Node, x: Tensor, combiner: str, axis: int, chunk: int) -> Tensor:
    rows = torch.arange(x.shape[axis], device=x.device) // chunk
    return _by_row(x.movedim(axis, 0), rows, -(-x.shape[axis] // chunk), combiner).movedim(0, axis)


def _scan(node: Node, x: torch.Tensor, combiner: str, axis: int, dtype: torch.dtype) -> torch.Tensor:
    totals = getattr(x.contiguous(), f"cum{combiner}")(axis)
    return (totals.values if combiner in ("max", "min") else totals).to(dtype)


def _segment(node: Node, values: Tensor, offsets: Tensor, *plan: Tensor, combiner: str, label: str, **_: Any) -> Tensor:
    offsets = _checked(offsets, len(values) + 1, "reject", label)
    starts, stops = offsets.unbind(1) if offsets.dim() == 2 else (offsets[:-1], offsets[1:])
    lengths = (stops - starts).clamp(min=0)
    rows = torch.repeat_interleave(lengths)
    positions = torch.arange(len(rows), device=rows.device) + (starts - lengths.cumsum(0) + lengths)[rows]
    return _by_row(values[plan[0][positions] if plan else positions], rows, len(lengths), combiner)


def _checked(index: Tensor, size: int, policy: str, label: str) -> Tensor:
    bad = (index >= size) | (index < (-size if policy == "wrap" else 0))
    if bad.any():
        raise IndexError(f"{label}: index {index[bad].flatten()[0].item()} is out of range for size {size}")
    return torch.where(index < 0, index + size, index).long()


def plan(index: Tensor, count: int, policy: str, label: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, order = _checked(index, count, policy, label).sort(stable=True)
    return torch.searchsorted(rows, torch.arange(count + 1, device=index.device)).to(dtype), order.to(dtype)


def _plan(node: Node, *operands: Tensor, recipe: Any = None, sizes: Any = (), **attrs: Any) -> tuple[Tensor, Tensor]:
    return plan(recipe(operands, sizes) if recipe else operands[0], **attrs)


def _addresses(
    target: Sequence[int], indices: Sequence[Tensor], axes: Sequence[int | None], live: Tensor, policy: str, label: str
) -> tuple[Tensor, Tensor]:
    """For the elements that take part, their mask and their flat positions in a tensor of shape `target`."""
    remaining, flat = iter(indices), torch.zeros_like(live, dtype=torch.int64)
    for size, axis in zip(target, axes, strict=True):
        if axis is not None:
            coordinate = torch.arange(live.shape[axis], device=live.device).view(replaced((1,) * live.dim(), axis, -1))
        elif policy == "skip":
            coordinate = next(remaining).to(live.device)
            live = live & (coordinate >= 0) & (coordinate < size)
        else:
            coordinate = torch.zeros_like(flat)
            coordinate[live] = _checked(next(remaining).to(live.device).expand_as(live)[live], size, policy, label)
        flat = flat * size + coordinate
    return live, flat[live]


def _take(node: Node, x: Tensor, *indices: Tensor, axes: Any, shape: Any, policy: str, label: str) -> Tensor:
    result = x.new_zeros(shape)
    if result.numel():
        live, flat = _addresses(x.shape, indices, axes, torch.ones_like(result, dtype=torch.bool), policy, label)
        result[live] = x.reshape(-1)[flat]
    return result


def _scatter(node: Node, base: Tensor, values: Tensor, mask: Tensor, *indices: Tensor, **attrs: Any) -> Tensor:
    axes, result = attrs["axes"], base.clone(memory_format=torch.contiguous_format)
    if "chunk" in attrs:
        strip = torch.arange(values.shape[attrs["axis"]], device=base.device) // attrs["chunk"]
        axes, indices = (None, *axes), (strip.view(replaced((1,) * values.dim(), attrs["axis"], len(strip))), *indices)
    if not values.numel():
        return result
    live, flat = _addresses(base.shape, indices, axes, mask.to(base.device), attrs["policy"], attrs["label"])
    updates, cells = values.to(base.device)[live], result.view(-1)
    if attrs["combiner"] == "replace":
        last = _by_row(torch.arange(len(flat), device=flat.device), flat, len(cells), "max")
        cells[last >= 0] = updates[last[last >= 0]]
    else:
        cells.scatter_reduce_(0, flat, updates, _REDUCTIONS[attrs["combiner"]])
    return result


def _scalar(node: Node, value: dtypes.Number, dtype: torch.dtype) -> Tensor:
    return torch.tensor(dtypes.converted(value, dtype), dtype=dtype, device=node.device)


_REFERENCES: dict[str, Callable[..., Any]] = {
    "scalar": _scalar,
    "tensor": lambda node, value, **_: value,
    "tuple": lambda node, value: value,
    "iota": lambda node, length: torch.arange(length, device=node.device),
    "select": lambda node, *operands: torch.where(*(x.to(node.device) for x in operands)),
    "cast": lambda node, x, dtype: x.to(node.device, dtype),
    "bitcast": lambda node, x, dtype: x.view(dtype),
    "reshape": lambda node, x, shape: x.reshape(shape),
    "broadcast_to": lambda node, x, shape: x.to(node.device).expand(shape),
    "transpose": lambda node, x, perm: x.permute(perm),
    "slice": _slice,
    "concat": lambda node, *parts, axis: torch.cat([part.to(node.device) for part in parts], axis),
    "scan": _scan,
    "strips": _strips,
    "segment": _segment,
    "take": _take,
    "scatter": _scatter,
    "plan": _plan,
    "store": _store,
    "as_strided": _as_strided,
    "extern": _extern,
    "tuple_get_item": lambda node, results, index, **_: results[index],
}
