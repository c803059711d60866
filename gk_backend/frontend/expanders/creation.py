"""Tensors made from nothing but sizes and numbers, and the triangular masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import deterministic

from gk_backend.frontend.expanders.promotion import checked, term, working_dtype
from gk_backend.frontend.expanders.terms import Term, positions, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import dtypes, primitives
from gk_backend.ir.composer import Value
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def _require_ordinary_memory(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise Unsupported("its result is in pinned memory")


def _filled(b: Expansion, value: Value, options: dict[str, Any]) -> Node:
    _require_ordinary_memory(options)
    return term(b, checked(b, value, b.result_dtype()), b.result_dtype()).expand(b.result_shape()).node


def _filled_with(value: int) -> Callable[..., Node]:
    return lambda b, *args, **options: _filled(b, value, options)


expander("zeros", "zeros_like", "new_zeros", "zero")(_filled_with(0))
expander("ones", "ones_like", "new_ones")(_filled_with(1))


@expander("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def empty(b: Expansion, *args: Any, **options: Any) -> Node:
    dtype, fills = b.result_dtype(), deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if not (fills and torch.are_deterministic_algorithms_enabled()):
        return _filled(b, 0, options)
    return _filled(b, math.nan if dtype in dtypes.FLOATS else dtype == torch.bool or torch.iinfo(dtype).max, options)


@expander("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(b: Expansion, *args: Any, **options: Any) -> Node:
    return _filled(b, args[-1], options)


@expander("arange.default")
def arange_from_zero(b: Expansion, end: Value, **options: Any) -> Node:
    return arange(b, 0, end, **options)


@expander("arange.start", "arange.start_step")
def arange(b: Expansion, start: Value, end: Value, step: Value = 1, **options: Any) -> Node:
    _require_ordinary_memory(options)
    dtype = b.result_dtype()
    require_valid(dtype != torch.bool)
    if not any(isinstance(value, (float, Node)) for value in (start, step)):
        exact = torch.int64
    elif dtype not in dtypes.FLOATS:
        raise Unsupported("it counts in integers from a float")
    else:
        exact = torch.float64 if dtype == torch.float32 and b.device.type == "cpu" else working_dtype(dtype)
    steps = term(b, b.iota(b.result_shape()[0]), exact) * term(b, step, exact)
    return (steps if exact == torch.int64 and start == 0 else steps + term(b, start, exact)).node


def _evenly_spaced(b: Expansion, start: Value, end: Value, count: Size, dtype: torch.dtype) -> Term:
    """Each half is measured from its own end, so that both ends are exact."""
    if b.result_dtype() not in (torch.float32, torch.float64):
        raise Unsupported("eager's rounding of the step depends on the device")
    first, last = (term(b, value, b.result_dtype()) for value in (start, end))
    position = term(b, b.iota(count), dtype)
    step = (last - first).to(dtype) / sizes.maximum(sizes.sub(count, 1), 1)
    early = Term(b, b.iota(count)) < sizes.maximum(sizes.floor_div(count, 2), 1)
    origin = where(early, first, last).to(dtype)
    return step.map(primitives.FMA, where(early, position, position - sizes.sub(count, 1)), origin)


@expander("linspace")
def linspace(b: Expansion, start: Value, end: Value, count: Size, **options: Any) -> Node:
    _require_ordinary_memory(options)
    return _evenly_spaced(b, start, end, count, b.result_dtype()).node


@expander("logspace")
def logspace(b: Expansion, start: Value, end: Value, count: Size, base: Value = 10.0, **options: Any) -> Node:
    _require_ordinary_memory(options)
    dtype = torch.float64 if b.device.type == "cpu" else b.result_dtype()
    return term(b, base, dtype).map(primitives.POW, _evenly_spaced(b, start, end, count, dtype)).node


def _above_diagonal(b: Expansion) -> Term:
    """How far each element of the result lies to the right of the main diagonal."""
    rows, columns = b.result_shape()[-2:]
    row, column = positions(b, rows, 0, 2), positions(b, columns, 1, 2)
    dtype = torch.promote_types(row.dtype, column.dtype)
    return column.to(dtype) - row.to(dtype)


def _offset(b: Expansion, diagonal: Size) -> Term:
    """`_above_diagonal`, in a dtype that holds `diagonal` too."""
    small = isinstance(diagonal, int) and abs(diagonal) <= torch.iinfo(torch.int32).max
    return _above_diagonal(b) if small else _above_diagonal(b).to(torch.int64)


@expander("eye")
def eye(b: Expansion, *extents: Size, **options: Any) -> Node:
    _require_ordinary_memory(options)
    return _above_diagonal(b).eq(0).node


@expander("tril")
def tril(b: Expansion, x: Node, diagonal: Size = 0) -> Node:
    return where(_offset(b, diagonal) <= diagonal, Term(b, x), 0).node


@expander("triu")
def triu(b: Expansion, x: Node, diagonal: Size = 0) -> Node:
    return where(_offset(b, diagonal) >= diagonal, Term(b, x), 0).node
