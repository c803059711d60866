"""Plans of an index: its positions grouped by value. They are kept between calls only on request."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from gk_backend.compat import tensors
from gk_backend.ir import interpreter

Plan = tuple[torch.Tensor, torch.Tensor]
#: (index, number of rows, policy, op to name in an error, dtype of the plan) -> (offsets, order)
Planner = Callable[[torch.Tensor, int, str, str, torch.dtype], Plan]


class _Kept:
    def __init__(self, declared: torch.Tensor) -> None:
        self.declared, self.version = weakref.ref(declared), tensors.version(declared)
        self.plans: dict[Hashable, Plan] = {}

    def current(self) -> dict[Hashable, Plan]:
        """The plans; a write that PyTorch has seen drops them."""
        declared = self.declared()
        if declared is not None and tensors.version(declared) != self.version:
            self.version, self.plans = tensors.version(declared), {}
        return self.plans


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def constant_index(index: torch.Tensor) -> torch.Tensor:
    """Promise that an index tensor will not change, so that compiled programs plan it once. Returns the tensor.

    The promise covers its views, such as the rows of an edge list, and lasts as long as its memory.
    After changing the tensor, call this again.
    """
    if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int32, torch.int64):
        found = index.dtype if isinstance(index, torch.Tensor) else type(index).__name__
        raise TypeError(f"constant_index takes an int32 or int64 tensor, not {found}")
    _kept[index.untyped_storage()] = _Kept(index)
    return index


def keeping(planner: Planner) -> Planner:
    """A planner that reuses the plans of constant indices."""

    def plan(index: torch.Tensor, count: int, policy: str, label: str, dtype: torch.dtype) -> Plan:
        kept = _kept.get(index.untyped_storage()) if _kept else None
        if kept is None:
            return planner(index, count, policy, label, dtype)
        plans, key = kept.current(), (index.storage_offset(), len(index), index.dtype, count, policy, dtype)
        if key not in plans:
            plans[key] = planner(index, count, policy, label, dtype)
        return plans[key]

    return plan


def plan_by_sorting(index: torch.Tensor, count: int, policy: str, label: str, dtype: torch.dtype) -> Plan:
    """With library calls; on a GPU, without waiting for the device."""
    require_room(index, dtype)
    if index.is_cpu:
        return interpreter.plan(index, count, policy, label, dtype)
    rows = torch.where(index < 0, index + count, index) if policy == "wrap" else index
    tensors.assert_on_device(
        ((rows >= 0) & (rows < count)).all(), f"{label}: an index is out of range for size {count}"
    )
    rows, order = rows.sort(stable=True)
    bounds = torch.arange(count + 1, device=index.device, dtype=rows.dtype)
    return torch.searchsorted(rows, bounds, out_int32=dtype == torch.int32), order.to(dtype)


def require_room(index: torch.Tensor, dtype: torch.dtype) -> None:
    if index.numel() > torch.iinfo(dtype).max:
        raise RuntimeError(f"a program compiled for a small index got one of {index.numel()} entries; compile it anew")
