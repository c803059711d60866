"""Assert on a GPU, in one launch, that a constant index still equals the copy that its plan has."""

from __future__ import annotations

from functools import cache

import torch

from gk_backend.base.errors import CompileError
from gk_backend.base.machine import machine_for
from gk_backend.compat.tensors import assert_on_device
from gk_backend.runtime.target import Source, Variant
from gk_backend.symbolic import sizes
from gk_backend.targets.registry import target_for
from gk_backend.targets.triton.entry_point import EntryPoint
from gk_backend.targets.triton.schedule import Dimension, Role
from gk_backend.targets.triton.tiling import Tiling

BLOCK = 1024
MESSAGE = "a constant index changed, but not its version: call constant_index again after such a write"
_SOURCE = f"""\
import triton
import triton.language as tl


@triton.jit
def unchanged(now, before, length, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.device_assert(tl.load(now + at, at < length, 0) == tl.load(before + at, at < length, 0), "{MESSAGE}")
"""


def assert_unchanged(now: torch.Tensor, before: torch.Tensor) -> None:
    kernel = _built(now.device, now.dtype)
    if isinstance(kernel, CompileError):  # the program's own kernels have reported the cause
        assert_on_device((now == before).all(), MESSAGE)
    else:
        kernel((now.numel(),))(now, before)


@cache
def _built(device: torch.device, dtype: torch.dtype) -> Variant | CompileError:
    pointer, length = f"*i{8 * dtype.itemsize}", sizes.symbol("length")
    entry = EntryPoint(
        name="unchanged",
        device=device,
        types=(("now", pointer), ("before", pointer), ("length", "i64")),
        by_value=(False, False),
        uses=("input", "input"),
        sizes=(length,),
        tilings=(Tiling((Dimension(0, Role.GRID, length, BLOCK),), (frozenset([0]),)),),
        warps=4,
        blocks=(("BLOCK", 0, 0),),
    )
    return target_for(machine_for(device, "triton")).build([Source(_SOURCE, entry)])[0]
