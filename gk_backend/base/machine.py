"""What the planner knows of the hardware that a kernel will run on."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from gk_backend.compat.ambient import allows_tf32, convolves_in_tf32


@dataclass(frozen=True)
class Machine:
    """Rough figures: they rank alternatives and predict no timing."""

    is_gpu: bool  # which gets Triton kernels, even if they are then interpreted on a CPU
    workers: int  # threads, or streaming multiprocessors
    launch_seconds: float
    bytes_per_second: float
    ops_per_second: float
    cache_bytes: int
    atomic_sectors_per_second: float = 0  # 32-byte sectors that atomics update, at random rows
    sorted_per_second: float = 0  # entries of an index that are grouped by row
    has_fma: bool = True
    prefers_onednn: bool = False  # to BLAS, for large float32 matrix products
    allows_tf32: bool = False  # in a GPU's float32 matrix products
    convolves_in_tf32: bool = False
    slab_cost: float = 1  # of a multiply-add in a CPU's own large products, where that of its BLAS is 1
    native_halves: tuple[torch.dtype, ...] = ()  # that a CPU's libraries multiply with instructions made for them


#: The card that other cards are scaled from. `tools/calibrate.py` writes this file from a card's measurements.
GPU_FIGURES = Path(__file__).with_name("gpu_figures.json")
H100 = Machine(is_gpu=True, **json.loads(GPU_FIGURES.read_text(encoding="utf-8"))["figures"])
DETERMINISTIC_THREADS = 8
#: Bytes that a GPU's memory moves at least.
SECTOR = 32


def cpu_with(threads: int) -> Machine:
    return Machine(
        is_gpu=False,
        workers=threads,
        launch_seconds=2e-6,
        bytes_per_second=1e10 * min(threads, 8),
        ops_per_second=5e10 * threads,
        cache_bytes=1 << 20,
        has_fma=_has_fma(),
        prefers_onednn=_prefers_onednn(),
        slab_cost=_slab_cost(),
        native_halves=_native_halves(),
    )


@cache
def _has_fma() -> bool:
    """Kernels fuse a multiply-add from AVX2 on, and with NEON."""
    return any(map(torch.cpu.get_capabilities().get, ("avx2", "neon")))


@cache
def _prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors. That matters from Zen 5 on, the first of them with AVX-VNNI."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    processor = torch.cpu.get_capabilities()
    return has_both and all(processor.get(feature) for feature in ("sse4a", "avx512_f", "avx_vnni"))  # SSE4a is AMD's


@cache
def _slab_cost() -> float:
    """Measured against MKL on AMD's AVX2. Elsewhere it is a cautious guess."""
    processor = torch.cpu.get_capabilities()
    is_measured = torch.backends.mkl.is_available() and processor.get("sse4a") and not processor.get("avx512_f")
    return 0.93 if is_measured else 1.15


@cache
def _native_halves() -> tuple[torch.dtype, ...]:
    features = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return tuple(dtype for dtype, names in features.items() if any(map(torch.cpu.get_capabilities().get, names)))


def machine_for(device: torch.device, target: str) -> Machine:
    """Triton kernels that have no GPU are planned for an H100."""
    if device.type == "cpu" and target == "auto":
        return cpu_with(max(2, torch.get_num_threads()))
    model = replace(H100, allows_tf32=allows_tf32(), convolves_in_tf32=convolves_in_tf32())
    if device.type != "cuda" or not torch.cuda.is_available():
        return model
    card = torch.cuda.get_device_properties(device)
    share = card.multi_processor_count / H100.workers
    return replace(
        model,
        workers=card.multi_processor_count,
        bytes_per_second=H100.bytes_per_second * share,
        ops_per_second=H100.ops_per_second * share,
        cache_bytes=card.L2_cache_size,
        atomic_sectors_per_second=H100.atomic_sectors_per_second * share,
        sorted_per_second=H100.sorted_per_second * share,
    )
