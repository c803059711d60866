"""Ops whose results have a length that depends on data.

Only the list of positions is made outside kernels. What selects by it is an ordinary gather or scatter, and so fuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Operand, Policy
from gk_backend.ir.permissions import forbidden
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import NO_TENSOR, Declaration
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def _revealing(b: Expansion, target: str, x: Node, result: Declaration, **kwargs: Size | None) -> Node:
    """A call that may define a size. Equal calls are made once, which also makes their sizes one."""
    if cause := forbidden(ops.Take, b.options):
        raise Unsupported(cause)
    key = target, x, *kwargs.values()
    if key not in b.revealed:
        call = ops.Extern(
            result,
            target=target,
            args=(Operand(0),),
            kwargs={name: value for name, value in kwargs.items() if value is not None},
            reason=Reason(Library.POSITIONS if result.dtype else Library.DATA_DEPENDENT),
            effect=True,
            barrier=all(value is None for value in kwargs.values()),
            native=result.dtype is not None and b.runs_native_code,
        )
        b.revealed[key] = b.node(call, [b.store(x)], "positions" if result.dtype else "length")
    return b.revealed[key]


def selected(b: Expansion, mask: Node) -> Node:
    """The positions of the elements that are not zero, counted row by row."""
    row, count = b.reshape(b.cast(mask, torch.bool), [mask.numel]), b.new_length()
    column = _revealing(b, "aten.nonzero.default", row, Declaration.dense((count, 1), torch.int64))
    return b.reshape(column, column.shape[:1])


@expander("nonzero.default")
def nonzero(b: Expansion, x: Node) -> Node:
    if not x.rank or 0 in x.shape:
        raise Unsupported("there are no positions to list")
    rest, columns = b.along(selected(b, x), 0, 2), []
    for extent in x.shape[:0:-1]:
        outer = b.map(primitives.TRUNC_DIV, rest, sizes.maximum(extent, 1))
        columns.append(b.sub(rest, b.mul(outer, extent)))
        rest = outer
    return b.concat([rest, *reversed(columns)], 1)


@expander("masked_select.default")
def masked_select(b: Expansion, x: Node, mask: Node) -> Node:
    require_valid(mask.dtype == torch.bool)
    shape = b.joint_shape(x.shape, mask.shape)
    found = selected(b, b.broadcast_to(mask, shape))
    row = b.reshape(b.broadcast_to(x, shape), [sizes.product(shape)])
    return b.take(row, [found], [None], found.shape, Policy.REJECT, "masked_select", computed=True)


@expander("masked_scatter_backward.default")
def masked_scatter_backward(b: Expansion, grad: Node, mask: Node, source_shape: Sequence[Size]) -> Node:
    used, length = masked_select(b, grad, mask), sizes.product(source_shape)
    return b.reshape(b.take(used, [b.iota(length)], [None], [length], Policy.SKIP, "masked_scatter"), source_shape)


@expander("repeat_interleave.Tensor")
def repeat_interleave(b: Expansion, repeats: Node, *, output_size: Size | None = None) -> Node:
    require_valid(repeats.rank == 1 and repeats.dtype in dtypes.INDICES and repeats.numel != 0)
    length = b.new_length() if output_size is None else output_size
    result = Declaration.dense([length], repeats.dtype)
    return _revealing(b, "aten.repeat_interleave.Tensor", repeats, result, output_size=output_size)


@expander("bincount.default")
def bincount(b: Expansion, x: Node, weights: Node | None = None, minlength: Size = 0) -> Node:
    require_valid(x.rank == 1 and x.dtype in dtypes.INTEGERS and x.numel != 0 and b.proves_le(0, minlength))
    if weights is not None and not (weights.shape == x.shape and b.proves_le(1, x.numel)):
        raise Unsupported("eager may refuse the weights, or give integers for none")
    if cause := forbidden(ops.Scatter, b.options):
        raise Unsupported(cause)
    bins = b.cast(x, torch.int64)
    needed = b.maximum(b.add(b.reduce(Combiner.MAX, bins, []), 1), minlength)
    # No bins at all stand for a negative value, so that one number tells the host of both.
    needed = b.select(b.less(b.reduce(Combiner.MIN, bins, []), 0), 0, b.maximum(needed, 0))
    result = replace(NO_TENSOR, size=b.new_length())
    length = _revealing(b, "aten._local_scalar_dense.default", needed, result).size
    assert length is not None
    b.require_nonzero(sizes.maximum(length, sizes.sub(1, x.numel)), "only non-negative inputs are supported")
    values = b.constant(1, torch.int64, x.shape) if weights is None else b.cast(weights, b.result_dtype())
    zeros = b.constant(0, values.dtype, [length])
    return b.scatter(Combiner.SUM, zeros, values, [bins], [None], Policy.REJECT, "bincount")
