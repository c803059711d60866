"""PTX's number formats as NumPy arrays, and their rounding."""

from __future__ import annotations

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

#: One value for each lane, or of length 1 when all lanes agree.
Array = np.ndarray[Any, Any]

HALVES = ("f16", "bf16", "f16x2", "bf16x2")
DIRECTED = {
    "x86_64": {"rm": 0x400, "rp": 0x800, "rz": 0xC00},
    "aarch64": {"rm": 0x800000, "rp": 0x400000, "rz": 0xC00000},
}[platform.machine()]
libm = ctypes.CDLL("libm.so.6")
libm.fma.restype, libm.fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3


@cache
def bits_in(kind: str) -> int:
    return 1 if kind == "pred" else int(re.findall(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


@cache
def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


@cache
def dtype_of(kind: str) -> np.dtype[Any]:
    """bfloat16 has none, and is held as bits."""
    return (
        np.dtype(f"{'i' if kind[0] == 's' else 'f'}{bits_in(kind) // 8}")
        if kind[0] in "sf"
        else unsigned(bits_in(kind))
    )


def is_float(kind: str) -> bool:
    return "f" in kind


def decoded(bits: Array, kind: str) -> Array:
    """Halves become float64, and packed pairs get a second axis."""
    if kind.endswith("x2"):
        return decoded(np.ascontiguousarray(bits).view(np.uint16).reshape(*bits.shape, 2), kind[:-2])
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if kind == "tf32":
        return (bits & 0xFFFFE000).view(np.float32)
    return bits.view(np.float16).astype(np.float64) if kind == "f16" else bits.view(dtype_of(kind))


def encoded(value: Array, kind: str) -> Array:
    """Rounds. As on a GPU, a computed NaN loses its sign and payload unless it is a float64."""
    if kind.endswith("x2"):
        return np.ascontiguousarray(encoded(value, kind[:-2])).view(np.uint32)[..., 0]
    if kind == "bf16":
        nearest = value.astype(np.float32)
        single = rounded_to_odd(nearest, value - nearest).view(np.uint32)
        bits = ((single + 0x7FFF + (single >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        bits = value.astype(dtype_of(kind), copy=False).view(unsigned(bits_in(kind)))
    if kind in ("f16", "bf16", "f32") and np.count_nonzero(nan := value != value):
        return np.where(nan, np.iinfo(bits.dtype).max >> 1, bits)
    return bits


def rounded_to_odd(nearest: Array, error: Array) -> Array:
    """Such a value can be rounded again, to fewer bits, as if the exact one were."""
    inexact = (error != 0) & np.isfinite(error)
    truncated = nearest.view(f"i{nearest.itemsize}") - (inexact & (np.signbit(error) != np.signbit(nearest)))
    return (truncated | inexact).view(nearest.dtype)


def flushed(x: Array) -> Array:
    return x * (np.abs(x) >= 2.0**-126)


@contextmanager
def rounding(mode: str) -> Iterator[None]:
    libm.fesetround(DIRECTED[mode])
    try:
        yield
    finally:
        libm.fesetround(0)
