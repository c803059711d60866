"""`nonzero` and `repeat_interleave` of a contiguous vector, with the loops of `positions.h`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from gk_backend.base.errors import CompileError, warn_once
from gk_backend.compat.tensors import empty_cpu
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.toolchain import find_toolchain

_SOURCE = """#include "positions.h"
using namespace gk;
extern "C" i64 count(const {0}* counts, i64 length, i64 shares, i64* starts) {{
    return count_positions(counts, length, shares, starts);
}}
extern "C" void fill(const {0}* counts, i64 length, i64 shares, const i64* starts, {1}* out) {{
    list_positions(counts, length, shares, starts, out);
}}
"""
#: A thread's share has at least this many bytes.
FEWEST_SHARED = 1 << 15


@cache
def prebuild(dtype: torch.dtype) -> tuple[Callable[..., int], Callable[..., None]] | CompileError:
    types = ("u8", "i64") if dtype == torch.bool else (STORAGE[dtype],) * 2
    (library,) = find_toolchain().build([_SOURCE.format(*types)])
    if isinstance(library, CompileError):
        return library
    shared = ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
    count = ctypes.CFUNCTYPE(ctypes.c_int64, *shared)(("count", library))
    return count, ctypes.CFUNCTYPE(None, *shared, ctypes.c_int64)(("fill", library))


def positions(strict: bool, counts: torch.Tensor, output_size: int | None = None) -> torch.Tensor:
    """As the op for that dtype gives them: a column for a mask, and else a vector."""
    native = prebuild(counts.dtype)
    if isinstance(native, CompileError):
        if strict:
            raise native
        warn_once("build", f"the code that lists positions failed to build, and runs as ordinary ops: {native}")
        return _by_library(counts, output_size)
    (count, fill), length, address = native, counts.numel(), counts.data_ptr()
    shares = max(1, min(torch.get_num_threads(), counts.nbytes // FEWEST_SHARED))
    starts = (ctypes.c_int64 * (shares + 1))()
    total = count(address, length, shares, starts)
    if total < 0 or output_size not in (None, total):
        return _by_library(counts, output_size)  # for its error
    is_mask = counts.dtype == torch.bool
    found = empty_cpu((total, 1), (1, 1), torch.int64) if is_mask else empty_cpu((total,), (1,), counts.dtype)
    fill(address, length, shares, starts, found.data_ptr())
    return found


def _by_library(counts: torch.Tensor, output_size: int | None) -> torch.Tensor:
    if counts.dtype == torch.bool:
        return counts.nonzero()
    found = torch.repeat_interleave(counts, output_size=output_size)
    if output_size not in (None, len(found)):  # eager ignores it if there are no counts
        raise RuntimeError(f"repeat_interleave: the counts add up to {len(found)}, but output_size is {output_size}")
    return found
