"""Give traced tensors the strides that eager gives. Tracing makes a reshape a view or a copy on their basis."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gk_backend.compat import miniature, operators, patches
from gk_backend.compat.composites import eager_composites, mended_ops
from gk_backend.compat.miniature import Layout, axes_outward, is_like_channels_last, typical, typical_strides
from gk_backend.compat.patch_kinds import Function, Misfit, swapped

aten = torch.ops.aten
#: Besides pointwise ops, those whose fake results may be laid out wrongly. `tests/opinfo.py --strides` finds them.
_DOUBTED = (
    r"roll|channel_shuffle|index|_unsafe_index|index_fill|log_sigmoid_forward|floor_divide"
    r"|max_pool3d_with_indices(_backward)?"
    r"|_?(native_)?batch_norm(_legit\w*|_\w+_update\w*|_backward)?|nll_loss2d_forward"
    r"|native_(group|layer)_norm\w*|re(flec|plica)tion_pad\w+"
    r"|((mse|huber|smooth_l1|soft_margin)_loss|binary_cross_entropy(_with_logits)?|_?upsample_\w+d)(_backward)?"
    r"|(hardswish|hardtanh)_backward|_log_softmax_backward_data"
)
#: Eager makes these contiguous. One draws random numbers, and the other's shapes do not shrink.
_CONTIGUOUS = aten.normal.Tensor_Tensor, aten.glu_backward.default
#: What a fake op is made of stays as it is, since its result goes into a cache that all tracing shares.
_is_inside = ContextVar("is inside a fake op", default=False)
_doubts: ContextVar[list[OpOverload] | None] = ContextVar("ops whose layouts eager did not tell", default=None)


def require_corrections() -> None:
    """Raises `Misfit` if this release of PyTorch cannot be corrected."""
    patches.TRACING.require()
    for patch, mode in (patches.FAKE_OP, FakeTensorMode), (patches.FUNCTIONAL_OP, FunctionalTensorMode):
        if not _sees_ops(patch, patch.target, mode):
            raise Misfit(patch, "is not called")


@cache
def _sees_ops(patch: Function, _target: str, mode: Callable[[], Any]) -> bool:
    """Tried once for each target."""
    calls = []

    def note(dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append(dispatch)
        return dispatch(*args, **kwargs)

    with _disable_current_modes(), torch._C._DisableFuncTorch(), patch.replaced(note), mode():
        aten.empty.memory_format([0], device="cpu")
    return bool(calls)


@contextmanager
def as_in_eager() -> Iterator[None]:
    """For each trace of a Dynamo graph. Raises `Misfit` as `require_corrections` does."""
    require_corrections()
    with patches.FAKE_OP.replaced(_fake), patches.FUNCTIONAL_OP.replaced(_functional), eager_composites():
        yield


@contextmanager
def noting_doubts() -> Iterator[list[OpOverload]]:
    """Gives a list that comes to hold the ops whose results may still not be laid out as in eager."""
    doubts: list[OpOverload] = []
    outer = _doubts.set(doubts)
    try:
        yield doubts
    finally:
        _doubts.reset(outer)


def _fake(
    dispatch: Callable[..., Any],
    mode: Any,
    op: Any,
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    if _is_inside.get() or not isinstance(op, OpOverload):
        return dispatch(mode, op, types, args, kwargs)
    outside = _is_inside.set(True)
    try:
        # Nor may the results of our own kernels go into that cache.
        with swapped(mode, "cache_enabled", False) if op in mended_ops() else nullcontext():
            results = dispatch(mode, op, types, args, kwargs)
        if op is torch.ops.aten.bincount.default:
            return as_counts(mode, results, args, kwargs or {})
        if op in _CONTIGUOUS and type(results) is FakeTensor:
            return _with_order(mode, results, reversed(range(results.ndim)))
        return _corrected(mode, results, op, args, kwargs or {}) if _is_doubted(op) else results
    finally:
        _is_inside.reset(outside)


def as_counts(mode: Any, counts: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """The result of a `bincount` with those arguments. torch 2.11 gives it the dtype of the bins."""
    weights = args[1] if len(args) > 1 else kwargs.get("weights")
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    with mode:
        return counts if counts.dtype == dtype else counts.new_empty(counts.shape, dtype=dtype)


@cache
def _is_doubted(op: OpOverload) -> bool:
    if op.namespace != "aten" or any(each.alias_info for each in op._schema.returns) or operators.is_random(op):
        return False
    return torch.Tag.pointwise in op.tags or bool(re.fullmatch(_DOUBTED, op.overloadpacket.__name__))


def _corrected(mode: Any, results: Any, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = miniature.tensors_in(args, kwargs)
    if not all(type(each) is FakeTensor and each.layout == torch.strided for each in tensors):
        return results
    if all(map(miniature.is_row_major, tensors)):
        return results
    fakes = results if isinstance(results, tuple) else (results,)
    if (layouts := _layouts_in_eager(op, args, kwargs, fakes)) is None:
        if (doubts := _doubts.get()) is not None:
            doubts.append(op)
        return results
    corrected = tuple(_restrided(mode, *pair) for pair in zip(fakes, layouts, strict=True))
    return corrected if isinstance(results, tuple) else corrected[0]


def _layouts_in_eager(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], fakes: Sequence[Any]
) -> list[Layout | None] | None:
    def if_telling(real: list[Layout | None] | str) -> list[Layout | None] | None:
        return None if isinstance(real, str) or not all(map(_tells, real, fakes)) else real

    if torch.Tag.pointwise in op.tags:  # they share their rule on all devices, and a GPU would have to load kernels
        return if_telling(miniature.outcome(op, args, kwargs, on_cpu=True))
    tensors = miniature.tensors_in(args, kwargs)
    _guard_what_decides(op, miniature.by_name(op, args, kwargs), tensors)
    # In a miniature, an overlap becomes a gap. Only the test for channels-last tells the two apart.
    is_true_to_life = not any(miniature.overlaps_itself(each) and _has_channels_inmost(each) for each in tensors)
    if is_true_to_life and (small := if_telling(miniature.outcome(op, args, kwargs, on_cpu=False))):
        return small
    if has_free_unbacked_symbols([size for each in miniature.tensors_in(tensors, fakes) for size in each.shape]):
        return None
    return if_telling(miniature.outcome_at_full_size(op, args, kwargs, fakes))


def _tells(real: Layout | None, fake: Any) -> bool:
    """Whether it shows the place of each of the fake's long axes, if there is any to show."""
    if real is None or not _has_an_order(real, fake):
        return True
    return all(min(typical(size), 2) <= small for size, small in zip(fake.shape, real.shape, strict=True))


def _has_an_order(real: Layout, fake: Any) -> bool:
    return type(fake) is FakeTensor and len(real.shape) == fake.ndim and typical(fake.numel()) > 0


def _guard_what_decides(op: OpOverload, given: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> None:
    """Have the graph traced again for other sizes at which eager would choose another layout."""
    for each in (each for each in tensors if not miniature.is_dense(each)):
        is_like_channels_last(each.shape, each.stride())
    if op is aten.roll.default and (x := given["self"]).is_cpu and typical(x.numel()) and _may_stay_channels_last(x):
        # A CPU joins two parts of the axis. The result is channels-last if both are, and an empty one never is.
        for shift, dim in zip(given["shifts"], given.get("dims", ()), strict=False):
            moved = shift % x.size(dim)
            for length in () if guard_or_false(moved == 0) else (moved, x.size(dim) - moved):
                is_like_channels_last([length if at == dim % x.ndim else n for at, n in enumerate(x.shape)], x.stride())


def _has_channels_inmost(x: torch.Tensor) -> bool:
    """They are on the first axis if there is no batch. A matrix has none."""
    strides = typical_strides(x)
    return x.ndim > 2 and min(strides[:2]) == min(strides)


def _may_stay_channels_last(x: torch.Tensor) -> bool:
    return x.ndim in (4, 5) and typical(x.stride(1)) == min(typical_strides(x))


def _restrided(mode: Any, fake: Any, real: Layout | None) -> Any:
    if real is None or not _has_an_order(real, fake):
        return fake
    return _with_order(mode, fake, sorted(range(fake.ndim), key=lambda at: (real.strides[at], real.shape[at])))


def _with_order(mode: Any, fake: FakeTensor, outward: Iterable[int]) -> Any:
    strides, reach = [0] * fake.ndim, 1
    for axis in outward:
        strides[axis], reach = reach, reach * fake.size(axis)
    if tuple(map(typical, strides)) == typical_strides(fake):
        return fake
    options = {"dtype": fake.dtype, "device": fake.device}
    return mode.dispatch(aten.empty_strided.default, (), (fake.shape, strides), options)


def _functional(
    dispatch: Callable[..., Any],
    mode: Any,
    op: Any,
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """A written tensor keeps its layout, but the value that stands for it has that of the op's out-of-place form."""
    results = dispatch(mode, op, types, args, kwargs)
    written = operators.written_arguments(op)
    if not written or results is NotImplemented or torch.Tag.inplace_view in op.tags:
        return results
    for tensor in tree_leaves([args[at] if at < len(args) else (kwargs or {}).get(name) for at, name in written]):
        if isinstance(tensor, FunctionalTensor) and tensor.layout == torch.strided:
            value = torch._from_functional_tensor(tensor.elem)
            if long_axes(value) != long_axes(tensor) and sorted(long_axes(value)) == sorted(long_axes(tensor)):
                order = axes_outward(tensor)[::-1]
                memory = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
                tensor.replace_(aten.copy.default(memory, value))
                tensor.commit_update()
                tensor.sync()
    return results


def long_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis in axes_outward(tensor) if typical(tensor.size(axis)) > 1 and typical(tensor.stride(axis))]
