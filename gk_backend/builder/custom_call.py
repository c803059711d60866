"""Build and launch the kernel of a `custom` op, as `name(*inputs, *results, *sizes)`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gk_backend.base.errors import CompileError, GraphError
from gk_backend.base.options import self_checks
from gk_backend.compat.patches import INTERPRETER
from gk_backend.runtime import cache
from gk_backend.targets.cpu.toolchain import find_toolchain

#: (tensors, sizes, programs)
Run = Callable[[Sequence[torch.Tensor], Sequence[int], int], None]

_POINTERS = {
    **{getattr(torch, f"int{bits}"): f"*i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"*u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"*fp{bits}" for bits in (16, 32, 64)},
    torch.bool: "*i1",
    torch.bfloat16: "*bf16",
    torch.complex64: "*fp32",
    torch.complex128: "*fp64",
}


@dataclass(frozen=True, eq=False)
class CustomKernel:
    name: str
    kind: str
    source: str
    dtypes: tuple[torch.dtype, ...]  # of the inputs, then the results
    inplace_input: int | None
    settings: dict[str, Any]


class CustomCall:
    """The target of the op's library call. It builds its kernel when first called, and pickles without it."""

    def __init__(self, kernel: CustomKernel) -> None:
        self.kernel, self.__name__ = kernel, kernel.name
        self._run: Run | None = None

    def __call__(
        self,
        inputs: list[torch.Tensor],
        types: list[tuple[tuple[int, ...], torch.dtype]],
        sizes: tuple[int, ...],
        programs: int,
        device: torch.device,
    ) -> list[torch.Tensor]:
        kernel, inputs = self.kernel, [tensor.contiguous() for tensor in inputs]
        if self._run is None:
            self._run = _cpp(kernel, device) if kernel.kind == "cpp" else _triton(kernel, device, len(sizes))
        results = [] if kernel.inplace_input is None else [inputs[kernel.inplace_input]]
        results += [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types[len(results) :]]
        if programs > 0:
            self._run([*inputs, *results], sizes, programs)
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomCall, (self.kernel,)

    def __repr__(self) -> str:
        return self.__name__


def _cpp(kernel: CustomKernel, device: torch.device) -> Run:
    if device.type != "cpu":
        raise GraphError(f"the custom kernel {kernel.name} is C++, which cannot run on {device}")
    toolchain, flags = find_toolchain(), kernel.settings.get("flags", ())
    fingerprint = cache.digest(toolchain.fingerprint, *flags)
    (library,) = replace(toolchain, command=toolchain.command + flags, fingerprint=fingerprint).build([kernel.source])
    if isinstance(library, CompileError):
        raise CompileError(f"the custom kernel {kernel.name} failed to build: {library}")
    try:
        function = library[kernel.name]
    except AttributeError:
        raise CompileError(f'the source of a custom kernel defines no extern "C" function {kernel.name}') from None
    function.restype = None

    def launch(tensors: Sequence[torch.Tensor], sizes: Sequence[int], programs: int) -> None:
        function(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), *map(ctypes.c_int64, sizes))

    return launch


def _triton(kernel: CustomKernel, device: torch.device, size_count: int) -> Run:
    types = [*(_POINTERS[dtype] for dtype in kernel.dtypes), *["i64"] * size_count]
    constants = dict(kernel.settings.get("constants", {}))
    try:
        from gk_backend.compat import triton_compiler
        from gk_backend.targets.triton.compiled import gpu_of

        function = triton_compiler.define(kernel.source, kernel.name)
        leading, trailing = function.arg_names[: len(types)], function.arg_names[len(types) :]
        if len(leading) < len(types) or set(trailing) != constants.keys():
            wanted = f"{len(kernel.dtypes)} pointers, {size_count} sizes and the constants {list(constants)}"
            raise CompileError(f"it takes {function.arg_names}, but is called with {wanted}")
        if device.type != "cpu" or self_checks():
            gpu = triton_compiler.SM_90 if device.type == "cpu" else gpu_of(device)
            signature, warps = dict(zip(leading, types, strict=True)), kernel.settings.get("num_warps", 4)
            compiled = triton_compiler.compile_function(function, signature, constants, {}, [warps], gpu, cache)
        if device.type == "cpu":
            INTERPRETER.require()
            from gk_backend.compat.triton_interpreter import interpret
    except Exception as error:
        raise CompileError(f"the custom kernel {kernel.name} failed to build: {error!r}") from error

    def launch(tensors: Sequence[torch.Tensor], sizes: Sequence[int], programs: int) -> None:
        if device.type == "cpu":
            return interpret(function, programs, [*tensors, *sizes], types, constants)
        with torch.cuda.device(device):
            compiled[programs, 1, 1](*tensors, *sizes, *(constants[name] for name in trailing))

    return launch
