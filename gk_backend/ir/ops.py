"""The op table: each op's kind, and the rule that gives its shape and dtype.

| Op | Inputs | Meaning |
|---|---|---|
| `slice` | x | `out[i] = x[starts + steps * i]` |
| `take` | x, indices | axis `d` of x is read at the next index if `axes[d]` is None, else at output axis `axes[d]` |
| `scatter` | base, values, mask, indices | the transpose of `take`, combined into a copy of base |
| `plan` | index, or the inputs of its `recipe` | `(offsets, order)`: the index's positions, grouped by their value |
| `segment` | values, offsets, [order, [index]] | row `n` combines rows `order[offsets[n]:offsets[n + 1]]` |
| `strips` | x | combines each run of `chunk` positions along `axis` |
| `scan` | x | the running sum, prod, max or min along `axis`, as `dtype`, in a contiguous buffer |
| `store` | x | x in a buffer of its own, with the given strides; as an `effect`, made only for its checks |
| `as_strided` | x | another reading of x's memory |
| `extern` | any | a library call |

An index has the rank of the values that it selects, with size 1 along the axes where it does not vary.
Offsets may instead be a start and a stop for each row. A segment that is given the index has only members whose
index is its own number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gk_backend.base.errors import GraphError
from gk_backend.ir import dtypes
from gk_backend.ir.graph import Node
from gk_backend.ir.primitives import COMBINERS, PRIMITIVES
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

Equate = Callable[[Size, Size], None]


class Type(NamedTuple):
    shape: Shape
    dtype: Any
    strides: Shape | None = None


@dataclass(frozen=True)
class Op:
    kind: str  # leaf, map, view, concat, reduce, scan, take, scatter, store, alias or extern
    infer: Callable[..., Type]


OPS: dict[str, Op] = {}


def kind(node: Node) -> str:
    return OPS[node.op].kind


def _rule(op_kind: str, *names: str) -> Callable[[Callable[..., Type]], Callable[..., Type]]:
    def register(infer: Callable[..., Type]) -> Callable[..., Type]:
        OPS.update(dict.fromkeys(names, Op(op_kind, infer)))
        return infer

    return register


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise GraphError(complaint)


def _same_shape(equate: Equate, first: Sequence[Size], second: Sequence[Size]) -> None:
    require(len(first) == len(second), "the ranks differ")
    for a, b in zip(first, second, strict=True):
        equate(a, b)


def _fits(equate: Equate, small: Sequence[Size], shape: Sequence[Size]) -> None:
    require(len(small) == len(shape), "the ranks differ")
    _same_shape(equate, [b if a == 1 else a for a, b in zip(small, shape, strict=True)], shape)


@_rule("leaf", "parameter")
@_rule("extern", "extern", "tuple_get_item")
@_rule("alias", "as_strided")
def _declared(equate: Equate, *inputs: Node, shape: Shape, dtype: Any, strides: Shape | None, **_: Any) -> Type:
    return Type(shape, dtype, strides)


@_rule("leaf", "scalar")
def _scalar(equate: Equate, value: Any, dtype: torch.dtype) -> Type:
    return Type((), dtype)


@_rule("leaf", "tensor")
def _tensor(equate: Equate, value: torch.Tensor, opaque: bool = False) -> Type:
    return Type(tuple(value.shape), value.dtype, None if opaque else value.stride())


@_rule("leaf", "tuple")
def _tuple(equate: Equate, value: Any) -> Type:
    return Type((), None)


@_rule("leaf", "iota")
def _iota(equate: Equate, length: Size) -> Type:
    return Type((length,), torch.int64)


def _primitive_rule(name: str) -> Callable[..., Type]:
    primitive = PRIMITIVES[name]

    def infer(equate: Equate, first: Node, *others: Node) -> Type:
        require(len(others) + 1 == primitive.arity, f"it takes {primitive.arity} operands")
        require(first.dtype in primitive.dtypes, f"it does not take {dtypes.name(first.dtype)}")
        for other in others:
            require(other.dtype == first.dtype, "the dtypes differ")
            _same_shape(equate, first.shape, other.shape)
        return Type(first.shape, torch.bool if primitive.boolean else first.dtype)

    return infer


OPS.update({name: Op("map", _primitive_rule(name)) for name in PRIMITIVES})


@_rule("map", "select")
def _select(equate: Equate, condition: Node, a: Node, b: Node) -> Type:
    require(condition.dtype == torch.bool, "the condition is not bool")
    require(a.dtype == b.dtype, "the dtypes differ")
    _same_shape(equate, condition.shape, a.shape)
    _same_shape(equate, a.shape, b.shape)
    return Type(a.shape, a.dtype)


@_rule("map", "cast", "bitcast")
def _cast(equate: Equate, x: Node, dtype: torch.dtype) -> Type:
    require(dtype in dtypes.COMPUTABLE, f"kernels do not compute on {dtypes.name(dtype)}")
    return Type(x.shape, dtype)


@_rule("view", "reshape")
def _reshape(equate: Equate, x: Node, shape: Shape) -> Type:
    equate(x.numel, sizes.product(shape))
    return Type(shape, x.dtype)


@_rule("view", "broadcast_to")
def _broadcast_to(equate: Equate, x: Node, shape: Shape) -> Type:
    if x.rank:
        _fits(equate, x.shape, shape)
    return Type(shape, x.dtype)


@_rule("view", "transpose")
def _transpose(equate: Equate, x: Node, perm: tuple[int, ...]) -> Type:
    require(sorted(perm) == list(range(x.rank)), f"{perm} is not a permutation of its axes")
    return Type(tuple(x.shape[axis] for axis in perm), x.dtype)


@_rule("view", "slice")
def _slice(equate: Equate, x: Node, starts: Shape, steps: Shape, shape: Shape) -> Type:
    require(len(starts) == len(steps) == len(shape) == x.rank, "it needs a start, a step and a length for each axis")
    return Type(shape, x.dtype)


@_rule("concat", "concat")
def _concat(equate: Equate, first: Node, *others: Node, axis: int) -> Type:
    length = first.shape[axis]
    for other in others:
        require(other.dtype == first.dtype, "the dtypes differ")
        require(other.rank == first.rank, "the ranks differ")
        _same_shape(equate, replaced(first.shape, axis, 1), replaced(other.shape, axis, 1))
        length = sizes.add(length, other.shape[axis])
    return Type(replaced(first.shape, axis, length), first.dtype)


def _accumulates(x: Node) -> None:
    require(x.dtype == dtypes.wide(x.dtype) != torch.bool, f"it cannot accumulate in {dtypes.name(x.dtype)}")


@_rule("reduce", *(f"reduce_{combiner}" for combiner in COMBINERS))
def _reduce(equate: Equate, x: Node, axes: tuple[int, ...]) -> Type:
    _accumulates(x)
    return Type(tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape)), x.dtype)


@_rule("reduce", "strips")
def _strips(equate: Equate, x: Node, combiner: str, axis: int, chunk: Size) -> Type:
    _accumulates(x)
    return Type(replaced(x.shape, axis, sizes.ceil_div(x.shape[axis], chunk)), x.dtype)


@_rule("reduce", "segment")
def _segment(equate: Equate, values: Node, offsets: Node, *plan: Node, combiner: str, **_: Any) -> Type:
    _accumulates(values)
    fits = offsets.rank and offsets.shape[1:] in ((), (2,)) and offsets.dtype in dtypes.INDICES
    require(fits, "the offsets are not a row of integers, or of pairs of them")
    return Type((sizes.sub(offsets.shape[0], int(offsets.rank == 1)), *values.shape[1:]), values.dtype)


@_rule("scan", "scan")
def _scan(equate: Equate, x: Node, combiner: str, axis: int, dtype: torch.dtype) -> Type:
    _accumulates(x)
    return Type(x.shape, dtype, sizes.dense_strides(x.shape))


def _check_indices(equate: Equate, indices: Sequence[Node], axes: Sequence[int | None], shape: Shape) -> None:
    require(axes.count(None) == len(indices), "it needs one index for each indexed axis")
    for index in indices:
        require(index.dtype in dtypes.INDICES, "an index is neither int32 nor int64")
        _fits(equate, index.shape, shape)


@_rule("take", "take")
def _take(equate: Equate, x: Node, *indices: Node, axes: tuple[int | None, ...], shape: Shape, **_: Any) -> Type:
    require(len(axes) == x.rank, "it needs an entry of `axes` for each axis")
    _check_indices(equate, indices, axes, shape)
    return Type(shape, x.dtype)


@_rule("scatter", "scatter")
def _scatter(
    equate: Equate, base: Node, values: Node, mask: Node, *indices: Node, axes: tuple[int | None, ...], **attrs: Any
) -> Type:
    require(len(axes) + ("chunk" in attrs) == base.rank, "it needs an entry of `axes` for each axis")
    require(base.dtype == values.dtype, "the dtypes differ")
    _check_indices(equate, indices, axes, values.shape)
    _same_shape(equate, mask.shape, values.shape)
    return Type(base.shape, base.dtype, base.strides if "strategy" in attrs else None)


@_rule("extern", "plan")
def _plan(equate: Equate, index: Node, *others: Node, **attrs: Any) -> Type:
    require("recipe" in attrs or index.rank == 1, "the index is not one-dimensional")
    return Type((), None)


@_rule("store", "store")
def _store(equate: Equate, x: Node, strides: Shape, **_: Any) -> Type:
    require(len(strides) == x.rank, "it needs a stride for each axis")
    return Type(x.shape, x.dtype, strides)


def may_check_an_index(call: Node, operands: Sequence[Node]) -> bool:
    """Whether a node is a plan, or a library call that works on integers, and so may raise an error from them."""
    works = call.op == "plan" or (call.op == "extern" and "reason" in call.attrs and not call.attrs.get("final"))
    return works and any(operand.dtype in dtypes.INTEGERS for operand in operands)


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def combiner_of(node: Node) -> str:
    return node.attrs.get("combiner") or node.op.removeprefix("reduce_")
