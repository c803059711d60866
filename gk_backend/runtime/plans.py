"""Plans of an index: its positions grouped by value. They are kept between calls only on request."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from gk_backend.base.context import Declared
from gk_backend.compat import tensors
from gk_backend.ir import dtypes, interpreter
from gk_backend.passes.library_calls import Interpreted
from gk_backend.passes.segments import piece_length

Plan = tuple[torch.Tensor, torch.Tensor]
#: (index, number of rows, policy, op to name in an error, dtype of the plan) -> (offsets, order)
Planner = Callable[[torch.Tensor, int, str, str, torch.dtype], Plan]

#: The plans that one recipe keeps for one declared index, such as one for each of its rows.
MOST_KEPT = 16
#: A GPU ignores the declaration for a view of less than this share of it: mini-batches would each need a sort.
SMALLEST_SHARE = 1 / 8


class _Kept:
    def __init__(self, declared: torch.Tensor) -> None:
        self._witness = tensors.version_witness(declared)
        self._version = tensors.version(declared)
        self._plans: dict[Hashable, Plan] = {}
        #: For each recipe and each way of calling it, the versions of its operands and the plan made from them.
        self.made = weakref.WeakKeyDictionary[Interpreted, dict[Hashable, tuple[Hashable, Plan]]]()
        self.declaration = object()
        self._has_hubs: bool | None = None

    def versions(self, view: torch.Tensor) -> tuple[int, int]:
        """A view that forward saved for backward may have a counter of its own."""
        return tensors.version(self._witness), tensors.version(view)

    def has_hubs(self, view: torch.Tensor) -> bool:
        """Whether a value is too frequent for one program. It steers only speed, so it is found once for all views."""
        if self._has_hubs is None and not _is_being_captured(view):
            ordered = view.new_empty(0).set_(view.untyped_storage()).sort().values
            longest = 2 * piece_length(len(ordered))
            self._has_hubs = bool((ordered[longest:] == ordered[:-longest]).any())
        return self._has_hubs is not False

    def current(self) -> dict[Hashable, Plan]:
        """The plans; a write that PyTorch has seen drops them."""
        if tensors.version(self._witness) != self._version:
            self._version, self._plans = tensors.version(self._witness), {}
        return self._plans


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def constant_index(index: torch.Tensor) -> torch.Tensor:
    """Promise that an index tensor will not change, so that compiled programs plan it once. Returns the tensor.

    The promise covers its views, such as the rows of an edge list, and lasts as long as its memory.
    After changing the tensor, call this again.
    """
    if not isinstance(index, torch.Tensor) or index.dtype not in dtypes.INDICES:
        found = index.dtype if isinstance(index, torch.Tensor) else type(index).__name__
        raise TypeError(f"constant_index takes an int32 or int64 tensor, not {found}")
    _kept[index.untyped_storage()] = _Kept(index)
    return index


def declared_among(inputs: Sequence[Any], positions: Iterable[int]) -> Declared:
    if not _kept:
        return ()
    return tuple((at, kept.has_hubs(inputs[at])) for at in positions if (kept := _declaration_of(inputs[at])))


def _declaration_of(view: torch.Tensor) -> _Kept | None:
    if view.layout != torch.strided or view.is_floating_point():
        return None
    storage = view.untyped_storage()
    return _kept.get(storage) if view.nbytes >= SMALLEST_SHARE * storage.nbytes() else None


def _is_being_captured(index: torch.Tensor) -> bool:
    """By the program's own CUDA graph, in which nothing has a value yet."""
    return index.is_cuda and torch.cuda.is_current_stream_capturing()


def kept_plan(
    recipe: Interpreted,
    operands: list[torch.Tensor],
    sizes: tuple[int, ...],
    settings: tuple[int, str, str, torch.dtype],
) -> Plan:
    """The plan of an index that is computed from constant indices alone."""
    declared = [kept for operand in operands if (kept := _kept.get(operand.untyped_storage()))]
    if len(declared) < len(operands):
        return plan_by_sorting(recipe(operands, list(sizes)), *settings)
    made, pairs = declared[0].made.setdefault(recipe, {}), list(zip(declared, operands, strict=True))
    key = sizes, settings[0], *((kept.declaration, view.storage_offset(), view.stride()) for kept, view in pairs)
    versions = tuple(kept.versions(view) for kept, view in pairs)
    if key in made and made[key][0] == versions:
        return made[key][1]
    plan = plan_by_sorting(recipe(operands, list(sizes)), *settings)
    if not _is_being_captured(plan[0]):
        if plan[0].is_cuda:  # any stream may read this plan next, or still be reading the one that it replaces
            torch.cuda.synchronize(plan[0].device)
        made[key] = versions, plan
        if len(made) > MOST_KEPT:
            del made[next(iter(made))]
    return plan


def keeping(planner: Planner) -> Planner:
    """A planner that reuses the plans of constant indices."""

    def plan(index: torch.Tensor, count: int, policy: str, label: str, dtype: torch.dtype) -> Plan:
        kept = _kept.get(index.untyped_storage()) if _kept else None
        if kept is None:
            return planner(index, count, policy, label, dtype)
        plans, key = kept.current(), (index.storage_offset(), len(index), index.dtype, count, policy, dtype)
        if key not in plans and _is_being_captured(index):
            return planner(index, count, policy, label, dtype)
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
    # A radix sort takes a pass for each byte of its keys.
    rows, order = (rows.int() if count < torch.iinfo(torch.int32).max else rows).sort(stable=True)
    bounds = torch.arange(count + 1, device=index.device, dtype=rows.dtype)
    return torch.searchsorted(rows, bounds, out_int32=dtype == torch.int32), order.to(dtype)


def require_room(index: torch.Tensor, dtype: torch.dtype) -> None:
    if index.numel() > torch.iinfo(dtype).max:
        raise RuntimeError(f"a program compiled for a small index got one of {index.numel()} entries; compile it anew")
