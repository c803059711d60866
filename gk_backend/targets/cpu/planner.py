"""Plans an index with the counting sort of `plan.h`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from gk_backend.base.errors import CompileError, warn_once
from gk_backend.compat.tensors import empty_cpu
from gk_backend.ir.ops import Policy
from gk_backend.runtime.plans import Plan, plan_by_sorting, require_room
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.toolchain import find_toolchain

_SOURCE = """#include "plan.h"
using namespace gk;
extern "C" i64 plan_index(
    const {0}* index, i64 edges, i64 rows, i64 wrap, {1}* offsets, {1}* order, i64 shares, {1}* spare) {{
    return plan(index, edges, rows, wrap, offsets, order, shares, spare);
}}
"""
#: A thread's share has at least this many edges, and twice as many as there are rows, since it counts them all.
FEWEST_SHARED_EDGES = 1 << 14


@cache
def _built(index: torch.dtype, result: torch.dtype) -> Callable[..., int] | CompileError:
    (library,) = find_toolchain().build([_SOURCE.format(STORAGE[index], STORAGE[result])])
    if isinstance(library, CompileError):
        return library
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 8)(("plan_index", library))


class NativePlanner:
    def __init__(self, strict: bool) -> None:
        self.strict = strict

    @staticmethod
    def prebuild(index: torch.dtype, result: torch.dtype) -> None:
        """A failure is reported by the first call."""
        _built(index, result)

    def __call__(self, index: torch.Tensor, count: int, policy: Policy, label: str, dtype: torch.dtype) -> Plan:
        native = _built(index.dtype, dtype)
        if isinstance(native, CompileError):
            if self.strict:
                raise native
            warn_once("build", f"the index planner failed to build, and runs as ordinary ops: {native}")
            return plan_by_sorting(index, count, policy, label, dtype)
        require_room(index, dtype)
        edges = index.numel()
        offsets, order = empty_cpu((count + 1,), (1,), dtype), empty_cpu((edges,), (1,), dtype)
        wrap = count if policy is Policy.WRAP else 0
        shares = max(1, min(torch.get_num_threads(), edges // max(FEWEST_SHARED_EDGES, 2 * count)))
        spare = empty_cpu(((shares - 1) * count,), (1,), dtype)
        bad = native(
            index.data_ptr(), edges, count, wrap, offsets.data_ptr(), order.data_ptr(), shares, spare.data_ptr()
        )
        if bad >= 0:
            raise IndexError(f"{label}: index {index[bad].item()} is out of range for size {count}")
        return offsets, order
