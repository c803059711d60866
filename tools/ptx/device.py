"""Runs the kernels of the Triton target from their PTX, where the interpreter would run their source.

After `install`, a kernel is built as for `cuda:0`, and goes through the project's launch and Triton's launcher into
the stand-in driver. What arrives there is executed. Under `hollow`, so are the kernels of CUDA tensors.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from importlib import import_module
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import stand_in_driver
from gk_backend.base.errors import CompileError
from gk_backend.compat import triton_compiler
from gk_backend.runtime.target import Run, Source, Target, Variant
from gk_backend.targets.triton.entry_point import EntryPoint
from ptx.both_orders import Arrival, execute
from ptx.counters import Counters
from ptx.errors import DeviceAssertion
from ptx.parsing import parameter_sizes

SM_80 = GPUTarget("cuda", 80, 32)

#: Each is called before every launch is executed.
launch_listeners: list[Callable[[], object]] = []
#: Each is given the counters of every launch that finishes. With none, nothing is counted.
counter_listeners: list[Callable[[Counters], object]] = []


class _Arrivals(threading.local):
    """The driver's callback cannot raise, so launches wait here until it has returned."""

    waiting: list[Arrival] | None = None


_arrivals = _Arrivals()
_ptx_of_function: dict[int, str] = {}
_real_load = CompiledKernel._init_handles
_real_compile: Callable[..., Any] = triton_compiler.compile_function


def is_installed() -> bool:
    # Under `on_ptx.py` this import installs the device, so it cannot stand at the top of this module.
    import_module("gk_backend.targets.triton.target")

    return CompiledKernel._init_handles is _load


def install() -> None:
    """Lasts as long as the process."""
    from gk_backend.targets.triton.target import TritonTarget

    if CompiledKernel._init_handles is _load:
        return
    library = stand_in_driver.under_hollow() or stand_in_driver.StandIn().install()
    ctypes.c_void_p.in_dll(library, "report_launch").value = ctypes.cast(_arrived, ctypes.c_void_p).value
    CompiledKernel._init_handles = _load
    triton_compiler.compile_function = _compile  # type: ignore[assignment]
    TritonTarget.build = partialmethod(_build, TritonTarget.build)  # type: ignore[method-assign, assignment]


@contextmanager
def counting() -> Iterator[list[Counters]]:
    """Gives a list that collects the counters of each launch."""
    if not is_installed():
        raise RuntimeError("only kernels that run from PTX are counted: use tools/on_ptx.py, or call install()")
    launches: list[Counters] = []
    counter_listeners.append(launches.append)
    try:
        yield launches
    finally:
        counter_listeners.remove(launches.append)


def _compile(*arguments: Any) -> Any:
    """On sm_90 a `tl.dot` may become `wgmma`, which cannot be executed here."""
    *kernel, gpu, store = arguments
    compiled = _real_compile(*arguments)
    if gpu.backend == "cuda" and gpu.arch > SM_80.arch and "tt.dot " in compiled.asm["ttir"]:
        return _real_compile(*kernel, SM_80, store)
    return compiled


def _load(compiled: Any) -> None:
    _real_load(compiled)
    _ptx_of_function[compiled.function] = compiled.asm["ptx"]


def _build(target: Target, build: Callable[..., Any], sources: Sequence[Source]) -> list[Variant | CompileError]:
    return [
        built if isinstance(built, CompileError) else partial(_prepare, built, source.launch)
        for source, built in zip(sources, build(target, list(map(_for_a_gpu, sources))), strict=True)
    ]


def _for_a_gpu(source: Source) -> Source:
    if source.launch.device.type == "cuda":
        return source
    return replace(source, launch=replace(source.launch, device=torch.device("cuda:0")))


class _OnDevice:
    """A CPU tensor, with all that a launch may ask of a CUDA tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.data_ptr, self.item, self.get_device = tensor.data_ptr, tensor.item, lambda: 0


def _prepare(variant: Variant, entry: EntryPoint, sizes: tuple[int, ...]) -> Run:
    send = variant(sizes)

    def run(*tensors: torch.Tensor) -> None:
        arrived: list[Arrival] = []
        _arrivals.waiting = arrived
        try:
            send(*(tensor if tensor.is_cuda else _OnDevice(tensor) for tensor in tensors))
        finally:
            _arrivals.waiting = None
        for arrival in arrived:
            _execute(arrival, entry, tensors)

    return run


@stand_in_driver.LaunchCallback
def _arrived(pointer: Any, function: int, addresses: Any) -> None:
    if _arrivals.waiting is None:  # not one of ours
        return
    config, ptx = pointer.contents, _ptx_of_function[function]
    arguments = [ctypes.string_at(addresses[n], size) for n, size in enumerate(parameter_sizes(ptx))]
    _arrivals.waiting.append(Arrival(ptx, tuple(config.grid), config.block[0], config.shared_bytes, arguments))


def _execute(arrival: Arrival, entry: EntryPoint, tensors: Sequence[torch.Tensor]) -> None:
    for listener in launch_listeners:
        listener()
    counters = Counters(entry.name, arrival.blocks, arrival.threads, arrival.shared_bytes)
    buffers = [(use, t) for use, t, passed in zip(entry.uses, tensors, entry.by_value, strict=True) if not passed]
    try:
        execute(arrival, buffers, counters if counter_listeners else None)
    except DeviceAssertion as failure:
        raise RuntimeError(f"device-side assert triggered: {failure}") from None
    for report in counter_listeners:
        report(counters)
