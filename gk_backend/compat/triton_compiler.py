"""Compiling Triton source for a named GPU, and launching the result without Triton's per-call argument binding."""

from __future__ import annotations

import hashlib
import linecache
import pickle
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gk_backend.compat.patches import FIND_CACHE_MANAGER, KERNEL_CACHE
from gk_backend.compat.store import Store
from gk_backend.compat.triton_usage import resource_usage, spilled_bytes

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


class _CacheEntry:
    """Triton's cache manager for one kernel. Its files are one item of a store, unpacked while Triton needs them."""

    def __init__(self, store: Store, folder: str, key: str) -> None:
        self.store, self.folder, self.key = store, folder, key

    def get_file(self, filename: str) -> str:
        return str(Path(self.folder, filename))

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        Path(self.folder, filename).write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return self.get_file(filename)

    def get_group(self, filename: str) -> dict[str, str]:
        packed = self.store.read(self.key)
        files = pickle.loads(zlib.decompress(packed)) if packed else {}
        return {name: self.put(data, name) for name, data in files.items()}

    def put_group(self, filename: str, group: Mapping[str, str]) -> None:
        files = {name: Path(path).read_bytes() for name, path in group.items()}
        self.store.write(self.key, zlib.compress(pickle.dumps(files), level=1))


@contextmanager
def _cached_in(store: Store) -> Iterator[None]:
    """Only for this thread: the program's own kernels keep Triton's cache."""
    if not KERNEL_CACHE.is_available():
        yield
        return
    with (
        tempfile.TemporaryDirectory(prefix="graphkernel-") as folder,
        FIND_CACHE_MANAGER.replaced(lambda _, key: _CacheEntry(store, folder, key)),
    ):
        yield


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
    warps: Sequence[int],
    gpu: GPUTarget,
    store: Store,
) -> Any:
    """Needs no device. `divisors` are promises about integers, and about pointers in bytes.

    Takes the first number of `warps` with which no register spills, or else the last.
    """
    names = function.arg_names
    signature = {name: types.get(name, "constexpr") for name in names}
    promises = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in divisors.items()}
    source = _Source(function, signature, dict(constants), promises)
    with _cached_in(store):
        for count in warps:
            options, registers = {**_OPTIONS, "num_warps": count}, min(255, 65536 // (32 * count))
            compiled = triton.compile(source, target=gpu, options=options)
            if _spills(compiled, gpu) and resource_usage(compiled)["REG"] < registers:
                # Told no limit, ptxas picks a low one, and spills to meet it.
                compiled = triton.compile(source, target=gpu, options=options | {"maxnreg": registers})
            if not _spills(compiled, gpu):
                break
    return compiled


def _spills(compiled: Any, gpu: GPUTarget) -> bool:
    return gpu.backend == "cuda" and spilled_bytes(compiled) > 0


def current_gpu() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def device_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions that give the current CUDA device, and the current stream of a device as an address."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


class Launcher(NamedTuple):
    """Called as `call(programs, 1, 1, stream, *fixed, *arguments)`, with the kernel's constants among its arguments."""

    call: Callable[..., None]
    fixed: tuple[Any, ...]
    takes_a_tuple: bool = False  # of the arguments, instead of each by itself

    def __call__(self, programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        self.call(programs, 1, 1, stream, *self.fixed, *((arguments,) if self.takes_a_tuple else arguments))


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 compiles a C module for each signature. It lands in Triton's cache, where `load` finds it."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def load(compiled: Any) -> Launcher:
    """Load code on the current device. It is unloaded when `compiled` is freed."""
    wrapper = compiled.run  # loads the module, which sets `function`
    function, metadata = compiled.function, (compiled.packed_metadata, None, None, None)
    # Triton's Python wrapper only allocates scratch memory, and is slow. The C call behind it differs by release.
    extras = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    is_plain = compiled.metadata.target.backend == "cuda" and not any(getattr(wrapper, name, 0) for name in extras)
    if is_plain and triton.__version__ in ("3.6.0", "3.8.0"):
        native, head = wrapper.launch, (function, wrapper.launch_cooperative_grid, wrapper.launch_pdl)
        if triton.__version__ == "3.6.0":
            return Launcher(native, (*head, None, None, *metadata))
        described = (*head, *metadata, None, None, wrapper.arg_annotations, wrapper.kernel_signature)
        return Launcher(native, described, takes_a_tuple=True)
    return Launcher(wrapper, (function, *metadata))
