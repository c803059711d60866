"""Compile a generated kernel for a GPU, and launch it with as little work on the host as possible."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from math import gcd
from typing import Any

import torch

from gk_backend.base.errors import CompileError
from gk_backend.compat import triton_compiler
from gk_backend.runtime import cache
from gk_backend.runtime.target import Run, Source
from gk_backend.targets.triton.printer import Launch

#: Bytes in the widest load.
ALIGNMENT = 16

_DRIVER_START = threading.Lock()


def machine_code(source: Source, gpu: Any = triton_compiler.SM_90, misaligned: Collection[int] = ()) -> Any:
    """Triton's compiled kernel, given which buffers are not aligned. The caller keeps the interpreter from running."""
    launch: Launch = source.launch
    pointers = [name for slot, (name, kind) in enumerate(launch.types) if kind[0] == "*" and slot not in misaligned]
    divisors = dict(launch.divisors) | dict.fromkeys(pointers, ALIGNMENT)
    try:
        function = triton_compiler.define(source.text, launch.name)
        return triton_compiler.compile_function(
            function, dict(launch.types), launch.constants, divisors, launch.warps, gpu, cache
        )
    except Exception as error:
        raise CompileError(f"Triton could not compile {launch.name}: {error}") from error


def gpu_of(device: torch.device | int) -> Any:
    """The architecture of a device. The first call starts Triton's driver, which it builds from C."""
    try:
        with _DRIVER_START, torch.cuda.device(device):
            return triton_compiler.current_gpu()
    except Exception as error:
        raise CompileError(f"Triton needs a GPU driver, a C compiler and Python's headers: {error}") from error


class CompiledVariant:
    def __init__(self, source: Source, aligned: Any) -> None:
        """`aligned` is the machine code for aligned buffers on the kernel's device."""
        self._source = source
        self._launch: Launch = source.launch
        self._compiled: list[Any] = []  # freeing one unloads it
        self._loaded: dict[tuple[int, tuple[int, ...]], triton_compiler.Launcher] = {}
        with torch.cuda.device(self._launch.device):
            self._load((torch.cuda.current_device(), ()), aligned)

    def _load(self, key: tuple[int, tuple[int, ...]], compiled: Any) -> None:
        try:
            self._loaded[key] = triton_compiler.load(compiled)
        except Exception as error:
            raise CompileError(f"Triton could not load {self._launch.name}: {error}") from error
        self._compiled.append(compiled)

    def _build(self, key: tuple[int, tuple[int, ...]]) -> triton_compiler.Launcher:
        """The form for another device, or for buffers that are not aligned."""
        with triton_compiler.LANGUAGE_LOCK:
            if key not in self._loaded:
                self._load(key, machine_code(self._source, gpu_of(key[0]), key[1]))
        return self._loaded[key]

    def __call__(self, sizes: tuple[int, ...]) -> Run:
        programs = self._launch.programs(sizes)
        if not programs:
            return lambda *tensors: None
        by_value = self._launch.by_value
        host_slots = [slot for slot, passed in enumerate(by_value) if passed]
        first_on_device = by_value.index(False)
        trailing = (*sizes, *self._launch.constants.values())
        current_device, current_stream = triton_compiler.device_queries()
        loaded = self._loaded

        def run(*tensors: torch.Tensor) -> None:
            device = tensors[first_on_device].get_device()
            if device != current_device():
                with torch.cuda.device(device):
                    return run(*tensors)
            # Given addresses instead of tensors, Triton does not ask the driver about each.
            operands: list[Any] = [tensor.data_ptr() for tensor in tensors]
            key = (device, () if gcd(ALIGNMENT, *operands) == ALIGNMENT else _misaligned(operands, by_value))
            for slot in host_slots:
                operands[slot] = tensors[slot].item()
            (loaded.get(key) or self._build(key))(programs, current_stream(device), (*operands, *trailing))

        return run


def _misaligned(addresses: Sequence[int], by_value: Sequence[bool]) -> tuple[int, ...]:
    return tuple(slot for slot, address in enumerate(addresses) if address % ALIGNMENT and not by_value[slot])
