"""The dtypes that kernels compute on."""

from __future__ import annotations

import torch

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
INDICES = frozenset({torch.int32, torch.int64})
BOOLEANS = frozenset({torch.bool})
NUMBERS = FLOATS | INTEGERS
COMPUTABLE = NUMBERS | BOOLEANS

Number = bool | int | float


def name(dtype: torch.dtype | None) -> str:
    return "opaque" if dtype is None else str(dtype).removeprefix("torch.")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which an op on `dtype` computes, before it rounds or wraps its result."""
    if dtype in HALVES:
        return torch.float32
    return torch.int32 if dtype in (torch.uint8, torch.int8, torch.int16) else dtype


def converted(value: Number, dtype: torch.dtype) -> Number:
    """A Python number as `dtype` holds it."""
    if dtype == torch.bool:
        return bool(value)
    if dtype in INTEGERS:
        info = torch.iinfo(dtype)
        return (int(value) - info.min) % (1 << info.bits) + info.min
    if dtype == torch.float64:
        return float(value)
    source = torch.int64 if isinstance(value, int) and abs(value) < 1 << 63 else torch.float64
    return torch.tensor(value, dtype=source, device="cpu").to(dtype).item()
