"""Compiling Triton source for a named GPU, and launching the result without Triton's per-call argument binding."""

from __future__ import annotations

import hashlib
import linecache
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

#: Held to interpret and to compile: the interpreter rewires `triton.language` for the whole process while it runs.
LANGUAGE_LOCK = threading.RLock()

SM_90 = GPUTarget("cuda", 90, 32)

_OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "debug": True,  # keeps device assertions
    "sanitize_overflow": False,  # which `debug` would otherwise add to all integer arithmetic
    "num_stages": 1,
}


class _Source(ASTSource):
    """Python 3.11's `ast.parse` fails at random if two threads use it, so they take turns until the IR exists."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def define(text: str, name: str) -> Any:
    """The `@triton.jit` function of this name in a module's text."""
    filename = f"<graphkernel {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    # Triton reads a function's source through `inspect`; an entry with no modification time is never dropped.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "graphkernel"}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[name]


def compile_function(
    function: Any,
    types: Mapping[str, str],
    constants: Mapping[str, int],
    divisors: Mapping[str, int],
    warps: int,
    gpu: GPUTarget,
) -> Any:
    """Needs no device. `divisors` are promises about integers, and about pointers in bytes."""
    names = function.arg_names
    signature = {name: types.get(name, "constexpr") for name in names}
    promises = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in divisors.items()}
    source = _Source(function, signature, dict(constants), promises)
    return triton.compile(source, target=gpu, options={**_OPTIONS, "num_warps": warps})


def current_gpu() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def device_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions that give the current CUDA device, and the current stream of a device as an address."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def load(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`(launch, handles)`, for `launch(x, y, z, stream, *handles, *arguments)` on the current device.

    The arguments include the constants. The code is unloaded when `compiled` is freed.
    """
    launch = compiled.run  # loads the module, which sets `function`
    return launch, (compiled.function, compiled.packed_metadata, None, None, None)
