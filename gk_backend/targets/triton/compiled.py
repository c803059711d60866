"""Compile a generated kernel for a GPU, and launch it with as little work on the host as possible."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from gk_backend.base.errors import CompileError
from gk_backend.compat import triton_compiler
from gk_backend.runtime import cache
from gk_backend.runtime.target import Source, Variant
from gk_backend.targets.triton.entry_point import EntryPoint

#: Bytes in the widest load.
ALIGNMENT = 16

_DRIVER_START = threading.Lock()


def machine_code(source: Source, gpu: Any = triton_compiler.SM_90, misaligned: Collection[int] = ()) -> Any:
    """Triton's compiled kernel, given which buffers are not aligned."""
    entry: EntryPoint = source.launch
    pointers = [entry.types[slot][0] for slot in entry.pointers if slot not in misaligned]
    divisors = dict(entry.divisors) | dict.fromkeys(pointers, ALIGNMENT)
    try:
        function = triton_compiler.define(source.text, entry.name)
        return triton_compiler.compile_function(
            function, dict(entry.types), entry.constants, divisors, entry.warp_counts, gpu, cache
        )
    except Exception as error:
        raise CompileError(f"Triton could not compile {entry.name}: {error}") from error


def gpu_of(device: torch.device | int) -> Any:
    """The architecture of a device. The first call starts Triton's driver, which it builds from C."""
    try:
        with _DRIVER_START, torch.cuda.device(device):
            return triton_compiler.current_gpu()
    except Exception as error:
        raise CompileError(f"Triton needs a GPU driver, a C compiler and Python's headers: {error}") from error


def ready_to_load(source: Source) -> Any:
    """All the slow work for aligned buffers on the kernel's device, which any thread may do."""
    compiled = machine_code(source, gpu_of(source.launch.device))
    with suppress(Exception):  # loading tries again, and reports the failure
        triton_compiler.build_launcher(compiled)
    return compiled


class CompiledVariant:
    def __init__(self, source: Source, aligned: Any) -> None:
        """`aligned` is the machine code for aligned buffers on the kernel's device."""
        self._source = source
        self._entry: EntryPoint = source.launch
        self._building = threading.Lock()
        self._compiled: list[Any] = []  # freeing one unloads it
        self._loaded: dict[tuple[int, tuple[int, ...]], triton_compiler.Launcher] = {}
        with torch.cuda.device(self._entry.device):
            home = torch.cuda.current_device()
            self._load((home, ()), aligned)
        current_device, self._current_stream = triton_compiler.device_queries()
        names: dict[str, Any] = {"current_device": current_device, "current_stream": self._current_stream}
        launcher = self._loaded[home, ()]
        names |= {"launch": launcher.call, "launch_anywhere": self._launch_anywhere}
        names |= {f"fixed_{position}": value for position, value in enumerate(launcher.fixed)}
        exec(_preparation(self._entry, launcher, home), names)
        self.for_sizes: Variant = names["for_sizes"]

    def _load(self, key: tuple[int, tuple[int, ...]], compiled: Any) -> None:
        try:
            self._loaded[key] = triton_compiler.load(compiled)
        except Exception as error:
            raise CompileError(f"Triton could not load {self._entry.name}: {error}") from error
        self._compiled.append(compiled)

    def _build(self, key: tuple[int, tuple[int, ...]]) -> triton_compiler.Launcher:
        """The form for another device, or for buffers that are not aligned."""
        with self._building:
            if key not in self._loaded:
                self._load(key, machine_code(self._source, gpu_of(key[0]), key[1]))
        return self._loaded[key]

    def _launch_anywhere(self, programs: int, tensors: Sequence[torch.Tensor], trailing: tuple[int, ...]) -> None:
        by_value = self._entry.by_value
        device, pairs = tensors[by_value.index(False)].get_device(), zip(tensors, by_value, strict=True)
        operands = [tensor.item() if passed else tensor.data_ptr() for tensor, passed in pairs]
        key = device, tuple(slot for slot, operand in enumerate(operands) if not by_value[slot] and operand % ALIGNMENT)
        with torch.cuda.device(device):
            (self._loaded.get(key) or self._build(key))(programs, self._current_stream(device), (*operands, *trailing))


def _preparation(entry: EntryPoint, launcher: triton_compiler.Launcher, home: int) -> str:
    """Straight-line Python for the usual launch: aligned buffers on the current device, where the kernel was loaded.

    Given addresses instead of tensors, Triton does not ask the driver about each.
    """
    slots, on_device = range(len(entry.by_value)), entry.pointers
    tensors, operands = ("".join(f"{stem}_{slot}, " for slot in slots) for stem in ("tensor", "operand"))
    readings = ", ".join(f"tensor_{slot}.{'data_ptr' if slot in on_device else 'item'}()" for slot in slots)
    low_bits = " | ".join(f"operand_{slot}" for slot in on_device)
    trailing = "".join(f"{value}, " for value in (*entry.sizes, *entry.constants.values()))
    fixed = "".join(f"fixed_{position}, " for position in range(len(launcher.fixed)))
    arguments = f"({operands}{trailing})" if launcher.takes_a_tuple else operands + trailing
    return f"""\
def for_sizes(sizes):
    [{", ".join(map(str, entry.sizes))}] = sizes
    programs = {entry.programs_code}

    def run({tensors}):
        {operands}= {readings},
        if ({low_bits}) % {ALIGNMENT} or not tensor_{on_device[0]}.get_device() == current_device() == {home}:
            launch_anywhere(programs, ({tensors}), ({trailing}))
        else:
            launch(programs, 1, 1, current_stream({home}), {fixed}{arguments})

    return run if programs else lambda *tensors: None
"""
