"""PyTorch's CPU attention and its backward, with the loops of `attention.h`.

The library takes each call that those do not suit. It also repeats one whose result is not finite, since where a NaN
spreads to depends on the library's blocks.
"""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gk_backend.base.attention_places import Attention
from gk_backend.base.errors import CompileError, warn_once
from gk_backend.compat import operators
from gk_backend.compat.tensors import empty_cpu
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.toolchain import find_toolchain

_SOURCE = """#include "attention.h"
using namespace gk;
extern "C" i64 room(const Attention<{0}>* call) {{ return detail::room_for(*call, {2}); }}
extern "C" i64 run(const Attention<{0}>* call, f32 scale, f32* scratch, i64 threads) {{
    return {1}(*call, scale, scratch, threads);
}}
"""
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_ABSENT = (0,) * 5
_LIBRARY, _LIBRARY_BACKWARD = map(operators.resolve, (operators.CPU_ATTENTION, operators.CPU_ATTENTION_BACKWARD))


class _Routine(NamedTuple):
    room: Callable[..., int]
    run: Callable[..., int]


@cache
def prebuild(dtype: torch.dtype, is_backward: bool) -> _Routine | CompileError:
    source = _SOURCE.format(STORAGE[dtype], "attend_backward" if is_backward else "attend", int(is_backward))
    (library,) = find_toolchain().build([source])
    if isinstance(library, CompileError):
        return library
    number, address = ctypes.c_int64, ctypes.c_void_p
    run = ctypes.CFUNCTYPE(number, address, ctypes.c_float, address, number)(("run", library))
    return _Routine(ctypes.CFUNCTYPE(number, address)(("room", library)), run)


def attention(
    strict: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Sequence[Tensor]:
    call = _Call(query, key, value, attn_mask, dropout_p, is_causal, scale, is_backward=False)
    if shape := call.suited_shape():
        by_head = shape.heads * shape.queries, 1, shape.heads
        results = torch.empty_like(query), empty_cpu((shape.batch, shape.heads, shape.queries), by_head, torch.float32)
        if results[0].stride(3) == 1 and call.run(shape, results, strict):
            return results
    return _LIBRARY(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)


def attention_backward(
    strict: bool,
    seeds: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Sequence[Tensor]:
    call = _Call(query, key, value, attn_mask, dropout_p, is_causal, scale, is_backward=True)
    has_sums = logsumexp.shape == query.shape[:3] and _is_readable(logsumexp, torch.float32)
    if has_sums and _is_like(seeds, query) and _is_like(result, query) and (shape := call.suited_shape()):
        gradients = list(map(_with_heads_inside, (query, key, value)))
        if call.run(shape, [result, logsumexp, seeds, *gradients], strict):
            return gradients
    operands = seeds, query, key, value, result, logsumexp
    return _LIBRARY_BACKWARD(*operands, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    is_backward: bool

    def suited_shape(self) -> Attention | None:
        """None also unless eager takes the call as it stands."""
        query, key, mask = self.query, self.key, self.mask
        (batch, heads, queries, width), (_, groups, keys, _) = query.shape, key.shape
        shape = Attention(batch, heads, groups, queries, keys, width)
        threads = 1 if torch.are_deterministic_algorithms_enabled() else torch.get_num_threads()
        if self.dropout or not shape.suits_own_routine(query.dtype, self.is_backward, threads):
            return None
        # We would not notice a NaN that the library makes of a hidden key, mask entry or score.
        is_positive = self.scale is None or self.scale >= _SMALLEST_SCALE
        if self.is_causal and (keys > queries or mask is not None or not is_positive):
            return None
        if not (_is_readable(query, key.dtype) and _is_readable(key, query.dtype) and _is_like(self.value, key)):
            return None
        if mask is not None:
            pairs = zip(mask.shape[::-1], (keys, queries, heads, batch), strict=False)
            if mask.dim() not in (2, 4) or not _is_readable(mask, key.dtype) or any(n not in (1, m) for n, m in pairs):
                return None
        return shape if key.shape[::3] == (batch, width) and heads % groups == 0 else None

    def run(self, shape: Attention, others: Sequence[Tensor], strict: bool) -> bool:
        """`others` are the fields that follow the mask in the header's `Attention`. False if they are of no use."""
        routine = prebuild(self.query.dtype, self.is_backward)
        if isinstance(routine, CompileError):
            if strict:
                raise routine
            warn_once("build", f"the code for attention failed to build, and PyTorch's runs in its place: {routine}")
            return False
        mask = None if self.mask is None else self.mask.expand(shape.batch, shape.heads, shape.queries, shape.keys)
        fields = [*shape, self.is_causal]
        for x in self.query, self.key, self.value, mask, *others:
            fields += _ABSENT if x is None else (x.data_ptr(), *x.stride(), 0)[:5]
        record, threads = array("q", [*fields, *_ABSENT * (6 - len(others))]), torch.get_num_threads()
        address, _ = record.buffer_info()
        scratch = empty_cpu((threads * routine.room(address),), (1,), torch.float32)
        scale = 1 / math.sqrt(shape.width) if self.scale is None else self.scale
        return bool(routine.run(address, scale, scratch.data_ptr(), threads))


def _with_heads_inside(x: Tensor) -> Tensor:
    """Room for its gradient, as eager lays that out."""
    batch, heads, rows, width = x.shape
    return empty_cpu((batch, heads, rows, width), (rows * heads * width, width, heads * width, 1), x.dtype)


def _is_like(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and _is_readable(x, other.dtype)


def _is_readable(x: Tensor, dtype: torch.dtype) -> bool:
    """Autograd has zeros with no memory, and negations that are only a flag."""
    return x.dtype is dtype and x.data_ptr() != 0 and not x.is_neg()
