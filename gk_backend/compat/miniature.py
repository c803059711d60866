"""Ask eager what tracing gets wrong, by making a traced call for real on tensors of a few elements, or at full size."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, permutations
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gk_backend.compat import symbols, traced

#: Other errors come from the miniature's shapes, or from an op that is deterministic only when it is generated.
_ABOUT_DTYPES = r"(?is)(?!.*deterministic).*(type|not implemented|support|bool|float|double|half|integ|\blong)"
#: The arguments that describe a geometry, and values that fit any shape.
_FITTING = {
    **dict.fromkeys(("kernel_size", "stride", "dilation", "repeats", "upscale_factor", "downscale_factor"), 1),
    **dict.fromkeys(("padding", "pad"), 0),
}
#: Like pointwise ops, these order axes whose strides are equal by their lengths.
_ORDERS_AS_POINTWISE = r"index|(mse|huber|smooth_l1|soft_margin)_loss|binary_cross|floor_divide|hard\w+_backward"
#: The most memory for the operands and results of a call at full size.
_MOST_BYTES = 8 << 20


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def typical(number: Any) -> Any:
    """The value while tracing, read without a guard. A size that depends on data is taken to be large."""
    if not symbols.is_number(number):
        return number
    if symbols.has_hint(number):
        return number.node.hint
    unknown, known = symbols.expression(number), symbols.environment(number)
    values = {symbol: symbols.hint(known, symbol) or 64 for symbol in unknown.free_symbols}
    return number.node.pytype(unknown.subs(values))


def typical_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(typical, tensor.shape))


def typical_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(typical, tensor.stride()))


def axes_outward(tensor: torch.Tensor) -> list[int]:
    """From the least stride to the greatest."""
    return sorted(range(tensor.ndim), key=lambda at: (typical(tensor.stride(at)), typical(tensor.size(at)), -at))


def is_row_major(tensor: torch.Tensor) -> bool:
    """It may have gaps."""
    axes = _strides_and_lengths(tensor)
    is_nested = all(outer >= stride * length for (outer, _), (stride, length) in pairwise(axes))
    is_descending = axes == sorted(axes, reverse=True)
    return is_nested and is_descending


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether a step along one axis ends inside another, as after `unfold`. A stride of 0 does not count."""
    pairs = permutations(_strides_and_lengths(tensor), 2)
    return any(
        stride < step < stride * length or (stride == step != 0 and min(length, other) > 1)
        for (stride, length), (step, other) in pairs
    )


def is_dense(tensor: torch.Tensor) -> bool:
    axes = _strides_and_lengths(tensor)
    span = 1 + sum(stride * (length - 1) for stride, length in axes)
    return span == math.prod(length for _, length in axes) and not overlaps_itself(tensor)


def _strides_and_lengths(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [*zip(typical_strides(tensor), typical_shape(tensor), strict=True)]


def is_like_channels_last(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """ATen's test, by which many ops choose their result's layout. On symbolic sizes it adds guards."""
    if len(shape) not in (4, 5) or guard_or_false(strides[1] == 0):
        return False
    reach = strides[1]
    for axis in 1, *reversed(range(2, len(shape))), 0:
        if guard_or_false(strides[axis] < reach) or guard_or_false(shape[axis] == 0):
            return False
        if axis == 0 and guard_or_false(reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


def tensors_in(*tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def outcome(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on_cpu: bool) -> list[Layout | None] | str:
    """The results of an op that draws no random numbers, or its error, which may be due to the shrinking alone."""
    tensors = tensors_in(args, kwargs)
    if not tensors or not all(_can_stand_for(each, on_cpu) for each in tensors):
        return "it cannot be tried"
    given = by_name(op, args, kwargs)
    compares_lengths = torch.Tag.pointwise in op.tags or re.search(_ORDERS_AS_POINTWISE, op.name())
    lengths = {typical(size) for each in tensors for size in each.shape} if compares_lengths else ()
    short = {length: min(rank, 5) for rank, length in enumerate(sorted({0, 1, *lengths}))}
    small = {name: _shrunk(value, name, on_cpu, short) for name, value in given.items()}
    _fit_together(op, small, given)
    return _outcome(op, tuple(small.items()), tuple(map(type, small.values())))


def outcome_at_full_size(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]
) -> list[Layout | None] | str:
    """For the calls that no miniature is true to. `results` are the traced ones."""
    tensors = tensors_in(args, kwargs)
    if not all(_can_stand_for(each, on_cpu=False) for each in tensors):
        return "it cannot be tried"
    if sum(map(_bytes_for, tensors_in(tensors, results))) > _MOST_BYTES:
        return "it is too large to be tried"
    full = {name: _as_it_is(value) for name, value in by_name(op, args, kwargs).items()}
    return _outcome(op, tuple(full.items()), tuple(map(type, full.values())))


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}, **kwargs}


def refuses_dtypes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    def refuses(on_cpu: bool) -> bool:
        found = outcome(op, args, kwargs, on_cpu)
        return isinstance(found, str) and bool(re.match(_ABOUT_DTYPES, found))

    # A GPU would load a kernel for each trial. In these common cases it takes whatever a CPU takes.
    dtypes = {each.dtype for each in tensors_in(args, kwargs)} - {torch.int64}
    is_usual = torch.Tag.pointwise in op.tags or (len(dtypes) == 1 and dtypes.pop().is_floating_point)
    return (not is_usual or refuses(on_cpu=True)) and refuses(on_cpu=False)


def _can_stand_for(tensor: torch.Tensor, on_cpu: bool) -> bool:
    has_device = tensor.device.type == "cpu" or (tensor.device.type == "cuda" and (on_cpu or torch.cuda.is_available()))
    return has_device and traced.is_plain(tensor) and not tensor.is_nested


def _bytes_for(tensor: torch.Tensor) -> int:
    """With its gaps, or as the dense copy that an op may make."""
    axes = _strides_and_lengths(tensor)
    span, count = sum(stride * length for stride, length in axes), math.prod(length for _, length in axes)
    return max(span, count) * tensor.element_size()


def _fit_together(op: Any, small: dict[str, Any], given: Mapping[str, Any]) -> None:
    """For the ops whose arguments cannot shrink one by one."""
    if "HxW" in small:  # group norm is told its input's sizes
        shape = small["input"].shape
        small.update(N=shape[0], C=shape[1], HxW=math.prod(shape[2:]))
    if op is torch.ops.aten.linalg_cross.default:
        small.update({name: Layout((3,), (1,), *small[name][2:]) for name in ("self", "other")}, dim=0)
    if "shifts" in small and len(small["shifts"]) == len(small.get("dims", ())):  # a roll by whole turns is none
        turns = (typical(given["self"].size(dim)) if given["self"].ndim else 1 for dim in small["dims"])
        small["shifts"] = tuple(min(shift % max(n, 1), 1) for shift, n in zip(small["shifts"], turns, strict=True))
    if re.search(r"_pad\dd_backward", op.name()):
        small["grad_output"] = small["self"]


def _as_it_is(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_as_it_is, value))
    if isinstance(value, torch.Tensor):
        return Layout(typical_shape(value), typical_strides(value), value.dtype, value.device)
    return typical(value)


def _shrunk(value: Any, name: str, on_cpu: bool, short: Mapping[int, int]) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_shrunk(item, name, on_cpu, short) for item in value)
    if isinstance(value, torch.Tensor):
        return _layout(value, torch.device("cpu") if on_cpu else value.device, short)
    value = typical(value)
    is_size = name in ("normalized_shape", "input_size", "output_size", "size", "group", "groups")
    return min(value, 2) if is_size and value is not None else _FITTING.get(name, value)


def _layout(tensor: torch.Tensor, device: torch.device, short: Mapping[int, int]) -> Layout:
    """Lengths are those in `short`, or else 2. Axes keep their order, their gaps, and their strides of 0."""
    shape, strides = [short.get(typical(size), 2) for size in tensor.shape], [0] * tensor.ndim
    small_of, reach, small_reach = {0: 0}, 1, 1
    for axis in axes_outward(tensor):
        size, stride = typical(tensor.size(axis)), typical(tensor.stride(axis))
        strides[axis] = small_of.setdefault(stride, small_reach + (stride != reach or small_reach in strides))
        reach, small_reach = max(reach, stride * size), max(small_reach, strides[axis] * shape[axis])
    return Layout(tuple(shape), tuple(strides), tensor.dtype, device)


@lru_cache(maxsize=4096)
def _outcome(op: Any, arguments: tuple[tuple[str, Any], ...], _types: Any) -> list[Layout | None] | str:
    """`_types` tell 1 from 1.0 and True."""
    divides = torch.Tag.pointwise in op.tags or "div" in op.name()
    masks = (torch.bool, torch.uint8) if op is torch.ops.aten.index.Tensor else ()

    def real(value: Any) -> Any:
        if isinstance(value, Layout):  # 0 is a valid index, 1 is a valid divisor, and a mask must have hits
            span = 1 + sum(stride * size for size, stride in zip(value.shape, value.strides, strict=True))
            memory = torch.full((span,), divides or value.dtype in masks, dtype=value.dtype).to(value.device)
            return memory.as_strided(value.shape, value.strides)
        return list(map(real, value)) if isinstance(value, tuple) else value

    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            results = op._op(**{name: real(value) for name, value in arguments})
        except Exception as refusal:
            if isinstance(refusal, (MemoryError, torch.OutOfMemoryError)) or "DefaultCPUAllocator" in str(refusal):
                raise  # it says nothing about the call, so it must not be remembered
            return str(refusal)
        return [_described(each) if torch.is_tensor(each) else None for each in tree_leaves(results)]


def _described(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
