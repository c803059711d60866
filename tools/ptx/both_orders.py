"""Executes a launch twice on poisoned outputs, with warps and blocks in opposite orders. The results must agree."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from ptx import grid
from ptx.counters import Counters
from ptx.errors import Fault
from ptx.parsing import parse

#: Float sums by atomics may differ between orders by this many roundings of the largest element.
REORDERING_ROUNDINGS = 256
INTEGER_POISON = 0x55


class Arrival(NamedTuple):
    """A launch as the driver got it."""

    ptx: str
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    arguments: list[bytes]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


def execute(arrival: Arrival, buffers: Sequence[tuple[str, torch.Tensor]], counters: Counters | None = None) -> None:
    """Each buffer comes with its use: "input", "output", or another for one that is both."""
    module = parse(arrival.ptx)
    needed = {_span(tensor) for use, tensor in buffers if use != "output"}
    written = [_host_view(tensor) for use, tensor in buffers if use != "input" and tensor.numel()]
    for tensor in written:
        if _span(tensor) not in needed:
            tensor.fill_(torch.nan if tensor.is_floating_point() else INTEGER_POISON)
    spans = [_span(tensor) for _, tensor in buffers]
    start = partial(grid.launch, module, arrival.grid, arrival.threads, arrival.shared_bytes, arrival.arguments, spans)
    before = [tensor.clone() for tensor in written]
    start(reverse=True)
    reversed_results = [tensor.clone() for tensor in written]
    for tensor, old in zip(written, before, strict=True):
        tensor.copy_(old)
    start(counters=counters)
    reorders = bool(re.search(r"\b(atom|red)\.\S*(add\S*f\d\d|cas)", arrival.ptx))
    if not all(_agree(one, other, reorders) for one, other in zip(written, reversed_results, strict=True)):
        raise Fault(f"the result of {module.kernel.name} depends on the order of its warps or blocks")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a CPU tensor that autograd does not know. Under `hollow`, a CUDA tensor has host memory."""
    start, end = _span(tensor)
    storage = torch.frombuffer(
        (ctypes.c_uint8 * (end - start)).from_address(start), dtype=torch.uint8
    ).untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _agree(one: torch.Tensor, other: torch.Tensor, reorders: bool) -> bool:
    if not one.is_floating_point():
        return torch.equal(one, other)
    rounding = torch.finfo(one.dtype).eps * one.nan_to_num(0, 0, 0).abs().max().item() if reorders else 0
    return torch.allclose(one, other, 0, REORDERING_ROUNDINGS * rounding, equal_nan=True)
