"""What each op of GraphBuilder means, in primitives. A definition is also the op's rule for shape and dtype.

It is called as `definition(b, *operands, **attrs)`. An operand is `Parts`, or a number that has no dtype yet.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.builder import complex as complex_ops
from gk_backend.builder import parts
from gk_backend.builder.custom import custom
from gk_backend.builder.parts import COMPLEX, UNSIGNED, Parts, partwise
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.composer import Composer, axis_of
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Operand, Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Declaration, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

Function = TypeVar("Function", bound=Callable[..., Any])

DEFINITIONS: dict[str, Callable[..., Any]] = {"custom": custom}
#: The ops whose definitions give a number its dtype. The others get numbers as 0-d tensors.
_TAKE_NUMBERS = {"select", "cast", "assign", "complex", "tuple_get_item"}
#: The ops that compute on integers and booleans in float32.
_INEXACT = ("div", "reciprocal", "exp", "log", "sqrt", "tanh")
_ORDERINGS = ("greater", "less", "greater_equal", "less_equal")


def define(b: Composer, op: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """Emit an op. The result is Parts, or a list of them for an op with several."""
    if op not in _TAKE_NUMBERS:
        operands = [as_tensor(b, operand) for operand in operands]
    return DEFINITIONS[op](b, *operands, **attrs)


def as_tensor(b: Composer, value: Any) -> Parts:
    return _alike(b, value)[0]


def _alike(b: Composer, *operands: Any, inexact: bool = False) -> list[Parts]:
    """Operands in the dtype that they share."""
    found = {x.dtype for x in operands if isinstance(x, Parts)}
    require(len(found) <= 1, "the dtypes differ")
    dtype = found.pop() if found else reduce(torch.promote_types, map(parts.natural_dtype, operands))
    if inexact and dtype in dtypes.INTEGERS | dtypes.BOOLEANS:
        dtype = torch.float32
    return [parts.cast(b, x, dtype) if isinstance(x, Parts) else parts.constant(b, x, dtype) for x in operands]


def _defines(function: Function) -> Function:
    DEFINITIONS[function.__name__.removeprefix("_")] = function
    return function


def _same_shape(b: Composer, shape: Shape, wanted: Shape, complaint: str) -> None:
    require(len(shape) == len(wanted), complaint)
    for extent, other in zip(shape, wanted, strict=True):
        b.equate(extent, other)


@_defines
def _parameter(b: Composer, shape: Shape, dtype: torch.dtype, name: str | None = None) -> Parts:
    return parts.unpack(b, b.parameter(*parts.stored_type(shape, dtype), name), dtype)


@_defines
def _tensor(b: Composer, value: torch.Tensor, dtype: torch.dtype) -> Parts:
    if not value.dim():
        return parts.constant(b, value.item(), dtype)
    return parts.unpack(b, b.node(ops.Tensor(parts.as_stored(value).to(b.device))), dtype)


def _elementwise(op: str, b: Composer, *operands: Any) -> Parts:
    typed = _alike(b, *((1, *operands) if op == "reciprocal" else operands), inexact=op in _INEXACT)
    op, dtype = "div" if op == "reciprocal" else op, typed[0].dtype
    if dtype in COMPLEX and op in complex_ops.ARITHMETIC:
        return complex_ops.ARITHMETIC[op](b, *typed)
    return Parts.of(_real_elementwise(b, op, dtype, *(x.node for x in typed)))


def _real_elementwise(b: Composer, op: str, dtype: torch.dtype, *xs: Node) -> Node:
    if op in ("is_nan", "is_inf"):
        if dtype not in dtypes.FLOATS:
            return b.constant(False, torch.bool, xs[0].shape)
        return b.map(primitives.IS_NAN, *xs) if op == "is_nan" else b.equal(b.abs(*xs), float("inf"))
    if op == "logical_or" or (dtype == torch.bool and op in ("add", "mul")):
        return b.map(primitives.BIT_AND if op == "mul" else primitives.BIT_OR, *(b.cast(x, torch.bool) for x in xs))
    if dtype == torch.bool and op in _ORDERINGS:
        xs = tuple(b.cast(x, torch.int32) for x in xs)
    return getattr(b, op)(*xs)


for _op in (*_INEXACT, *_ORDERINGS, "add", "sub", "mul", "equal", "logical_or", "neg", "abs", "is_inf", "is_nan"):
    DEFINITIONS[_op] = partial(_elementwise, _op)
    _TAKE_NUMBERS.add(_op)


@_defines
def _select(b: Composer, cond: Any, x: Any, y: Any) -> Parts:
    return partwise(partial(b.select, as_tensor(b, cond).node), *_alike(b, x, y))


@_defines
def _cast(b: Composer, x: Any, dtype: torch.dtype) -> Parts:
    if isinstance(x, (float, complex)):
        x = parts.constant(b, x, torch.float64 if isinstance(x, float) else torch.complex128)
    return parts.cast(b, as_tensor(b, x), dtype)


@_defines
def _assign(b: Composer, dst: Parts, value: Any) -> Parts:
    return _broadcast_to(b, _alike(b, dst, value)[1], dst.shape)


@_defines
def _complex(b: Composer, re: Any, im: Any) -> Parts:
    real, imag = (x.node for x in _alike(b, re, im))
    require(real.dtype in COMPLEX.values(), "the parts are neither float32 nor float64")
    shape = b.joint_shape(real.shape, imag.shape)
    return Parts(real.dtype.to_complex(), (b.broadcast_to(real, shape), b.broadcast_to(imag, shape)))


@_defines
def _real(b: Composer, x: Parts) -> Parts:
    return Parts.of(x.nodes[0]) if x.dtype in COMPLEX else x


@_defines
def _imag(b: Composer, x: Parts) -> Parts:
    require(x.dtype in COMPLEX, "the operand is not complex")
    return Parts.of(x.nodes[1])


@_defines
def _reshape(b: Composer, x: Parts, shape: Shape) -> Parts:
    return partwise(lambda part: b.reshape(part, shape), x)


@_defines
def _broadcast_to(b: Composer, x: Parts, shape: Shape) -> Parts:
    require(-1 not in shape, "a size is negative")
    return partwise(lambda part: b.broadcast_to(part, shape), x)


@_defines
def _transpose(b: Composer, x: Parts, perm: tuple[int, ...]) -> Parts:
    return partwise(lambda part: b.transpose(part, perm), x)


@_defines
def _concat(b: Composer, *xs: Parts, axis: int) -> Parts:
    require(xs, "there is nothing to join")
    return partwise(lambda *pieces: b.concat(pieces, axis), *xs)


@_defines
def _strided_slice(b: Composer, x: Parts, begin: Shape, end: Shape, strides: tuple[int, ...]) -> Parts:
    require(len(begin) == len(end) == len(strides), "begin, end and strides differ in length")
    require(len(begin) <= x.rank, "there are more bounds than axes")
    require(0 not in strides, "a stride is 0")
    whole = x.rank - len(begin)
    cuts = list(map(_cut, x.shape, begin, end, strides)) + [(0, extent) for extent in x.shape[len(begin) :]]
    starts, shape = tuple(start for start, _ in cuts), tuple(length for _, length in cuts)
    return partwise(lambda part: b.node(ops.Slice(starts, strides + (1,) * whole, shape), [part]), x)


def _cut(extent: Size, begin: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    """The start and the length of a Python slice. A bound is not clamped where that only empties the slice."""
    first, last = (0, extent) if step > 0 else (sizes.sub(extent, 1), -1)
    inwards, outwards = (sizes.maximum, sizes.minimum)[:: 1 if step > 0 else -1]
    start = first if begin is None else inwards(first, _from_front(begin, extent))
    stop = last if end is None else outwards(last, _from_front(end, extent))
    distance = sizes.sub(stop, start) if step > 0 else sizes.sub(start, stop)
    return start, sizes.maximum(0, sizes.ceil_div(distance, abs(step)))


def _from_front(bound: Size, extent: Size) -> Size:
    is_negative = sizes.minimum(1, sizes.maximum(0, sizes.mul(-1, bound)))
    return sizes.add(bound, sizes.mul(extent, is_negative))


@_defines
def _shape(b: Composer, x: Parts) -> Parts:
    extents = [b.constant(extent, torch.int64, [1]) for extent in x.shape]
    return Parts.of(b.concat(extents, 0) if extents else b.constant(0, torch.int64, [0]))


def _summable(x: Parts) -> Parts:
    require(x.dtype not in UNSIGNED, f"it does not take {dtypes.name(x.dtype)}")
    return x


def _reduce(combiner: Combiner, b: Composer, x: Parts, axes: tuple[int, ...], keep_dims: bool) -> Parts:
    require(len({axis_of(axis, x.rank) for axis in axes}) == len(axes), "an axis is listed twice")
    if combiner is not Combiner.SUM:
        return Parts.of(b.reduce(combiner, x.node, axes, keep_dims))
    x = parts.cast(b, x, torch.int64) if x.dtype == torch.bool else _summable(x)
    return partwise(lambda part: b.reduce(Combiner.SUM, part, axes, keep_dims), x)


DEFINITIONS.update(
    {f"reduce_{combiner}": partial(_reduce, combiner) for combiner in (Combiner.SUM, Combiner.MAX, Combiner.MIN)}
)


def _indices(index: Parts) -> Node:
    require(index.dtype in dtypes.INTEGERS, f"the indices are {dtypes.name(index.dtype)}, not integers")
    return index.node


@_defines
def _gather(b: Composer, p: Parts, idx: Parts, axis: int, batch_dims: int) -> Parts:
    require(p.rank, "there is no axis to gather along")
    axis, shared = axis_of(axis, p.rank), batch_dims + idx.rank * (batch_dims < 0)
    require(0 <= shared <= min(axis, idx.rank), "batch_dims exceeds the axis or the rank of the indices")
    _same_shape(b, idx.shape[:shared], p.shape[:shared], "the batch axes differ")
    picked, after = idx.shape[shared:], p.shape[axis + 1 :]
    shape = (*p.shape[:axis], *picked, *after)
    index = b.reshape(_indices(idx), (*idx.shape[:shared], *(1,) * (axis - shared), *picked, *(1,) * len(after)))
    axes = (*range(axis), None, *range(axis + len(picked), len(shape)))
    return partwise(lambda part: b.take(part, [index], axes, shape, Policy.SKIP, "gather"), p)


def _scatter_add(b: Composer, base: Parts, indices: Sequence[Node], updates: Parts, label: str) -> Parts:
    """Each index covers the leading axes of the updates, and addresses one leading axis of the base."""
    lead, carried = indices[0].shape, base.shape[len(indices) :]
    _same_shape(b, updates.shape, lead + carried, f"the updates need the shape {list(lead + carried)}")
    indices = [b.reshape(index, lead + (1,) * len(carried)) for index in indices]
    axes = (*(None for _ in indices), *range(len(lead), updates.rank))
    return partwise(
        lambda x, values: b.scatter(Combiner.SUM, x, values, indices, axes, Policy.SKIP, label), base, updates
    )


@_defines
def _tensor_scatter_add(b: Composer, x: Parts, idx: Parts, updates: Parts) -> Parts:
    depth = b.canonical(idx.shape[-1]) if idx.rank else 0
    require(depth in range(1, x.rank + 1), f"the last axis of the indices needs a constant size from 1 to {x.rank}")
    columns = [b.reshape(b.narrow(_indices(idx), idx.rank - 1, k, 1), idx.shape[:-1]) for k in range(depth)]
    return _scatter_add(b, _summable(x), columns, updates, "tensor_scatter_add")


@_defines
def _unsorted_segment_sum(b: Composer, data: Parts, ids: Parts, num_segments: Size) -> Parts:
    require(ids.rank <= data.rank, "the shape of the ids is not a prefix of the data's")
    require(not sizes.known_le(num_segments, -1), "num_segments is negative")
    zeros = _broadcast_to(b, parts.constant(b, 0, data.dtype), (num_segments, *data.shape[ids.rank :]))
    return _scatter_add(b, zeros, [_indices(ids)], _summable(data), "unsorted_segment_sum")


@_defines
def _matmul(b: Composer, x: Parts, y: Parts, dtype: torch.dtype | None, transpose_a: bool, transpose_b: bool) -> Parts:
    require(x.dtype == y.dtype, "the dtypes differ")
    require(min(x.rank, y.rank) >= 2, "an operand has fewer than two axes")
    dtype = dtype or _summable(x).dtype
    # A wider result keeps the digits that the operands' dtype would round away.
    inner = torch.promote_types(_summable(x).dtype, torch.int64 if dtype in UNSIGNED else dtype)
    x, y = parts.cast(b, x, inner), parts.cast(b, y, inner)
    times = partial(_matrix_product, b, (transpose_a, transpose_b))
    return parts.cast(b, complex_ops.product(b, x, y, times) if inner in COMPLEX else partwise(times, x, y), dtype)


def _matrix_product(b: Composer, swaps: tuple[bool, bool], *factors: Node) -> Node:
    orders = [
        (*range(x.rank - 2), x.rank - 2 + swap, x.rank - 1 - swap) for x, swap in zip(factors, swaps, strict=True)
    ]
    x, y = map(b.transpose, factors, orders)
    b.equate(x.shape[-1], y.shape[-2])
    shape = (*b.joint_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    if x.dtype not in dtypes.FLOATS:  # the GPU's libraries have no integer product
        rows, columns = b.reshape(x, (*x.shape, 1)), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
        return b.reduce(Combiner.SUM, _real_elementwise(b, "mul", x.dtype, rows, columns), [-2])
    operands = [b.store(z, sizes.dense_strides(z.shape, order)) for z, order in zip((x, y), orders, strict=True)]
    call = ops.Extern(
        Declaration.dense(shape, x.dtype),
        target="aten.mm.default" if len(shape) == 2 else "aten.matmul.default",
        args=(Operand(0), Operand(1)),
        reason=Reason(Library.MATRIX_PRODUCT),
    )
    return b.node(call, operands, "matmul")


@_defines
def _tuple_get_item(b: Composer, results: list[Parts], i: int) -> Parts:
    require(-len(results) <= i < len(results), f"there are {len(results)} results")
    return results[i]
