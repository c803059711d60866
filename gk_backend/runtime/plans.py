"""Plans of an index: its positions grouped by value. They are kept between calls only on request.

A kept plan has a copy of the memory that it was made from, and is used only while the two agree. The host cannot
compare a GPU's memory without waiting, so there it compares versions, and the device asserts the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gk_backend.base.context import Declared
from gk_backend.compat import tensors
from gk_backend.ir import dtypes, ops
from gk_backend.ir.interpreter import Interpreted
from gk_backend.ir.ops import Policy
from gk_backend.passes.segments import piece_length
from gk_backend.symbolic import sizes

Plan = tuple[torch.Tensor, torch.Tensor]
#: (index, number of rows, policy, op to name in an error, dtype of the plan) -> (offsets, order)
Planner = Callable[[torch.Tensor, int, Policy, str, torch.dtype], Plan]
#: Has a GPU assert that two vectors are equal, without waiting for it.
Assertion = Callable[[torch.Tensor, torch.Tensor], None]

#: The plans of one declared index that one recipe keeps, such as one for each of its rows.
MOST_KEPT = 64
#: With their copies, they take at most this multiple of the declared memory, or else this many bytes.
MOST_TIMES_DECLARED, FEW_BYTES = 4, 32 << 20
#: A GPU ignores the declaration for a view of less than this share of it: mini-batches would each need a sort.
SMALLEST_SHARE = 1 / 8


class _Entry(NamedTuple):
    plan: Plan
    versions: Hashable
    copies: list[tuple[int, torch.Tensor]]  # of a stretch of each operand's memory, with its start

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.plan) + sum(copy.nbytes for _, copy in self.copies)

    def fits(self, operands: Sequence[torch.Tensor], assert_same: Assertion) -> bool:
        for view, (start, copy) in zip(operands, self.copies, strict=True):
            now = tensors.reinterpret(view, copy.shape, (1,), start)
            if not now.is_cpu:
                assert_same(now, copy)
            elif not torch.equal(now, copy):
                return False
        return True


class _Kept:
    def __init__(self, declared: torch.Tensor) -> None:
        self._witness = tensors.version_witness(declared)
        self._most_bytes = max(MOST_TIMES_DECLARED * declared.untyped_storage().nbytes(), FEW_BYTES)
        self._hubs: tuple[int, bool] | None = None
        self.declaration = object()
        #: For each recipe, the entries for the ways in which it was called, oldest first.
        self.made = weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]]()

    def versions(self, view: torch.Tensor) -> tuple[int, int]:
        """A view that forward saved for backward may have a counter of its own."""
        return tensors.version(self._witness), tensors.version(view)

    def has_hubs(self, view: torch.Tensor) -> bool:
        """Whether a value is too frequent for one program. It steers only speed, so it is found once for all views."""
        version = tensors.version(self._witness)
        if (self._hubs is None or self._hubs[0] != version) and not _is_being_captured(view):
            ordered = view.new_empty(0).set_(view.untyped_storage()).sort().values
            longest = 2 * piece_length(len(ordered))
            self._hubs = version, bool((ordered[longest:] == ordered[:-longest]).any())
        return self._hubs is None or self._hubs[1]

    def keep(self, recipe: Any, key: Hashable, entry: _Entry) -> None:
        """The newest stays whatever its size. Another thread may be reading the entries, so they are replaced."""
        if entry.plan[0].is_cuda:  # any stream may read this plan next, or still be reading one that is dropped
            torch.cuda.synchronize(entry.plan[0].device)
        entries = [*(each for each in self.made.get(recipe, {}).items() if each[0] != key), (key, entry)][-MOST_KEPT:]
        while len(entries) > 1 and sum(each.nbytes for _, each in entries) > self._most_bytes:
            del entries[0]
        self.made[recipe] = dict(entries)


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def constant_index(index: torch.Tensor) -> torch.Tensor:
    """Say that an index tensor will seldom change, so that compiled programs plan it once. Returns the tensor.

    This covers all of its memory, such as both rows of an edge list, for as long as that lives. A change is noticed.
    On a GPU, call this again after a write through `.data` or to an inference tensor, or the device fails an assertion.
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


def is_declared(value: Any) -> bool:
    return bool(_kept) and type(value) is torch.Tensor and _declaration_of(value) is not None


def _declaration_of(view: torch.Tensor) -> _Kept | None:
    if view.layout != torch.strided or view.is_floating_point():
        return None
    storage = view.untyped_storage()
    return _kept.get(storage) if view.nbytes >= SMALLEST_SHARE * storage.nbytes() else None


def _is_being_captured(index: torch.Tensor) -> bool:
    """By the program's own CUDA graph, in which nothing has a value yet."""
    return index.is_cuda and torch.cuda.is_current_stream_capturing()


def kept_plan(
    assert_same: Assertion,
    recipe: Interpreted,
    operands: list[torch.Tensor],
    values: tuple[int, ...],
    settings: tuple[int, Policy, str, torch.dtype],
) -> Plan:
    """The plan of an index that is computed from constant indices alone. `values` are those of its sizes."""
    declared = [kept for operand in operands if (kept := _kept.get(operand.untyped_storage()))]
    # A replay of the program's own CUDA graph would see no version change, and might outlive a kept plan.
    if len(declared) < len(operands) or _is_being_captured(operands[0]):
        return plan_by_sorting(recipe(operands, list(values)), *settings)
    pairs = list(zip(declared, operands, strict=True))
    key = values, settings, *((kept.declaration, view.storage_offset(), view.stride()) for kept, view in pairs)
    versions = tuple(kept.versions(view) for kept, view in pairs if not view.is_cpu)
    entry = declared[0].made.get(recipe, {}).get(key)
    if entry and entry.versions == versions and entry.fits(operands, assert_same):
        return entry.plan
    plan = plan_by_sorting(recipe(operands, list(values)), *settings)
    declared[0].keep(recipe, key, _Entry(plan, versions, _copies(recipe, operands, values)))
    return plan


def _copies(recipe: Interpreted, operands: list[torch.Tensor], values: Sequence[int]) -> list[tuple[int, torch.Tensor]]:
    """Of each operand, from the first entry that a recipe reads to the last: often one row of an edge list."""
    known, users, copies = dict(zip(recipe.symbols, values, strict=True)), recipe.graph.users(), []
    for parameter, view in zip(recipe.graph.inputs, operands, strict=True):
        match [user.op for user in users[parameter]]:
            case [ops.Slice() as only]:
                read = only.resized(lambda size: sizes.evaluate(size, known))
            case _:
                read = ops.Slice((0,) * view.dim(), (1,) * view.dim(), view.shape)
        axes = zip(read.starts, read.steps, read.shape, view.stride(), strict=True)
        ends = [(start * stride, (start + step * (extent - 1)) * stride) for start, step, extent, stride in axes]
        first, last = sum(map(min, ends)), sum(map(max, ends))
        length = last - first + 1 if all(read.shape) else 0
        copies.append((first, tensors.reinterpret(view, (length,), (1,), first).clone()))
    return copies


def keeping(planner: Planner) -> Planner:
    """A planner that reuses the plans of constant indices on a CPU. All programs share those."""

    def plan(index: torch.Tensor, count: int, policy: Policy, label: str, dtype: torch.dtype) -> Plan:
        kept = _kept.get(index.untyped_storage()) if _kept and index.is_cpu else None
        if kept is None:
            return planner(index, count, policy, label, dtype)
        key = index.storage_offset(), len(index), index.dtype, count, policy, dtype
        entry = kept.made.get(keeping, {}).get(key)
        if not (entry and torch.equal(index, entry.copies[0][1])):
            entry = _Entry(planner(index, count, policy, label, dtype), (), [(0, index.clone())])
            kept.keep(keeping, key, entry)
        return entry.plan

    return plan


def plan_by_sorting(index: torch.Tensor, count: int, policy: Policy, label: str, dtype: torch.dtype) -> Plan:
    """With library calls; on a GPU, without waiting for the device."""
    require_room(index, dtype)
    if index.is_cpu:
        return ops.Plan(count, policy, label, dtype).reference(index.device, index)
    rows = torch.where(index < 0, index + count, index) if policy is Policy.WRAP else index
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
