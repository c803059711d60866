"""The CPU target: which variants exist, and how a built one is called."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from gk_backend.base.errors import CompileError
from gk_backend.compat.tensors import empty_cpu
from gk_backend.kernel.axes import specialised
from gk_backend.kernel.scalar_ops import Check
from gk_backend.kernel.slabs import on_one_slab
from gk_backend.kernel.tiles import on_one_tile
from gk_backend.kernel.values import Kernel
from gk_backend.runtime.target import DeclinedError, Fit, Source, Variant
from gk_backend.symbolic.shape_function import function_of
from gk_backend.symbolic.sizes import code
from gk_backend.targets.cpu.printing.functions import Entry, print_kernel
from gk_backend.targets.cpu.schedule import Schedule
from gk_backend.targets.cpu.scheduling.nests import schedule_kernel
from gk_backend.targets.cpu.scheduling.slabs import choose_slabs
from gk_backend.targets.cpu.toolchain import Toolchain

#: A width up to this is a constant of a close variant.
EXACT_WIDTHS = 8
#: See `DECLINED` in parallel.h.
_DECLINED = 1 << 32
_Failure = ctypes.c_int64 * 3


class CpuTarget:
    suffix = ".cpp"

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain

    def variant(self, kernel: Kernel, sizes: tuple[int, ...], fit: Fit = Fit.CLOSE) -> tuple[int | None, ...]:
        """The sizes to make constants. Feature widths seldom change, so the first ones seen get their own build."""
        triples = list(zip(kernel.sizes, sizes, kernel.hints, strict=True))
        as_traced = all(size == hint for symbol, size, hint in triples if symbol in kernel.widths)

        def is_fixed(size: int, hint: int) -> bool:
            return as_traced or (size <= EXACT_WIDTHS and (fit is Fit.CLOSE or (fit is Fit.SHARED and size == hint)))

        return tuple(size if s in kernel.widths and is_fixed(size, hint) else None for s, size, hint in triples)

    def classifier(self, kernel: Kernel) -> Callable[..., tuple[int, ...]]:
        return function_of(kernel.sizes, "".join(f"{symbol}, " for symbol in kernel.sizes if symbol in kernel.widths))

    def schedule(self, kernel: Kernel, variant: tuple[int | None, ...]) -> Schedule:
        fixed = {symbol: size for symbol, size in zip(kernel.sizes, variant, strict=True) if size is not None}
        kernel = on_one_tile(kernel) if kernel.tiles else kernel
        slab = choose_slabs(kernel, self.toolchain.vector_bytes) if kernel.slabs else None
        kernel = on_one_slab(kernel, slab.height, slab.width, slab.pitch) if slab else kernel
        return replace(schedule_kernel(specialised(kernel, fixed), self.toolchain.vector_bytes), slab=slab)

    def generate(self, kernel: Kernel, variant: tuple[int | None, ...]) -> Source:
        return Source(*print_kernel(self.schedule(kernel, variant)))

    def build(self, sources: Sequence[Source]) -> list[Variant | CompileError]:
        libraries = self.toolchain.build([source.text for source in sources])
        return [
            library if isinstance(library, CompileError) else _variant(library, source.launch)
            for source, library in zip(sources, libraries, strict=True)
        ]


def _variant(library: ctypes.CDLL, entry: Entry) -> Variant:
    """All that does not depend on the sizes is done here, since a program may have new ones at every call."""
    count = len(entry.kernel.arguments) + len(entry.sizes) + 3
    # ctypes converts a number to a pointer in half the time that an int64 takes.
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)((entry.kernel.name, library))
    scratch_bytes = function_of(entry.sizes, f"{code(entry.thread_scratch)}, {code(entry.hub_scratch)}")
    address, get_threads = torch.Tensor.data_ptr, torch.get_num_threads

    def run(sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
        function(*map(address, tensors), *sizes, get_threads(), None, None)

    def run_with_care(sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
        threads, failure, (each, shared) = get_threads(), _Failure(), scratch_bytes(*sizes)
        scratch = empty_cpu((max(threads * each, shared),), (1,), torch.uint8) if each or shared else None
        function(*map(address, tensors), *sizes, threads, None if scratch is None else address(scratch), failure)
        if failure[0]:
            raise _error(entry.checks, *failure)

    needs_care = entry.thread_scratch != 0 or entry.hub_scratch != 0 or entry.checks
    return partial(partial, run_with_care if needs_care else run)


def _error(checks: Sequence[Check], number: int, index: int, size: int) -> Exception:
    """Checks count from 1; a negative number stands for a division."""
    if number == _DECLINED:
        return DeclinedError()
    label = checks[abs(number) - 1].label
    if number < 0:
        return RuntimeError(f"ZeroDivisionError: {label} divides an integer by zero")
    return IndexError(f"{label}: index {index} is out of range for size {size}")
