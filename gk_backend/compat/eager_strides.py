"""Give traced tensors the strides that eager gives. Tracing makes a reshape a view or a copy on their basis."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from gk_backend.compat import miniature, operators, patches, program_code
from gk_backend.compat.composites import eager_composites, mended_ops
from gk_backend.compat.miniature import axes_outward, typical
from gk_backend.compat.patch_kinds import swapped

aten = torch.ops.aten
#: Besides pointwise ops, those whose fake results may be laid out wrongly. `tests/opinfo.py --strides` finds them.
_DOUBTED = (
    r"roll|channel_shuffle|index|_unsafe_index|index_fill|log_sigmoid_forward|floor_divide|max_pool3d_with_indices"
    r"|_?(native_)?batch_norm(_legit\w*|_\w+_update\w*|_backward)?|nll_loss2d_forward"
    r"|native_(group|layer)_norm\w*|re(flec|plica)tion_pad\w+"
    r"|((mse|huber|smooth_l1|soft_margin)_loss|binary_cross_entropy(_with_logits)?|_?upsample_\w+d)(_backward)?"
    r"|(hardswish|hardtanh)_backward|_log_softmax_backward_data"
)
#: Eager makes these contiguous. One draws random numbers, and the other's shapes do not shrink.
_CONTIGUOUS = aten.normal.Tensor_Tensor, aten.glu_backward.default
_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "switch", "while_loop", "scan", "associative_scan")}
_RELIES = "relies_on_traced_strides"
#: What a fake op is made of stays as it is, since its result goes into a cache that all tracing shares.
_is_inside = ContextVar("is inside a fake op", default=False)


def note_reliance(module: fx.GraphModule) -> None:
    """Mark a Dynamo graph that would be wrong with other strides than Dynamo's. Its pieces inherit the marks.

    Dynamo has folded the strides that the program reads, and has checked control flow against its own layouts.
    """
    names = (operators.operator_name(node.target) for each in operators.graphs_in(module) for node in each.nodes)
    if not _CONTROL_FLOW.isdisjoint(names) or program_code.may_ask_a_result({"stride", "is_contiguous", "dim_order"}):
        for node in module.graph.nodes:
            node.meta[_RELIES] = True


def relies_on_traced_strides(module: fx.GraphModule | None) -> bool:
    return module is not None and any(_RELIES in node.meta for node in module.graph.nodes)


@contextmanager
def as_in_eager(module: fx.GraphModule | None = None) -> Iterator[None]:
    """For each trace of a Dynamo graph."""
    patches.TRACING.require()
    with (
        nullcontext() if relies_on_traced_strides(module) else patches.FAKE_OP.replaced(_fake),
        patches.FUNCTIONAL_OP.replaced(_functional),
        eager_composites(),
    ):
        yield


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
        with swapped(mode, "cache_enabled", False) if op in mended_ops() else nullcontext():
            results = dispatch(mode, op, types, args, kwargs)
        if op in _CONTIGUOUS and type(results) is FakeTensor:
            return _with_order(mode, results, reversed(range(results.ndim)))
        return _corrected(mode, results, op, args, kwargs or {}) if _is_doubted(op) else results
    finally:
        _is_inside.reset(outside)


@cache
def _is_doubted(op: OpOverload) -> bool:
    if op.namespace != "aten" or any(each.alias_info for each in op._schema.returns) or operators.is_random(op):
        return False
    return torch.Tag.pointwise in op.tags or bool(re.fullmatch(_DOUBTED, op.overloadpacket.__name__))


def _corrected(mode: Any, results: Any, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = miniature.tensors_in(args, kwargs)
    if not all(type(each) is FakeTensor and each.layout == torch.strided for each in tensors):
        return results
    if all(axes_outward(each) == [*reversed(range(each.ndim))] for each in tensors):
        return results
    # Pointwise ops share their rule on all devices, and a GPU would first have to load their kernels.
    real = miniature.outcome(op, args, kwargs, on_cpu=torch.Tag.pointwise in op.tags)
    if isinstance(real, str):
        return results
    if not isinstance(results, tuple):
        return _restrided(mode, results, real[0])
    return tuple(_restrided(mode, *pair) for pair in zip(results, real, strict=True))


def _restrided(mode: Any, fake: Any, real: miniature.Layout | None) -> Any:
    if real is None or type(fake) is not FakeTensor or len(real.shape) != fake.ndim:
        return fake
    if not all(0 < min(typical(size), 2) <= small for size, small in zip(fake.shape, real.shape, strict=True)):
        return fake
    return _with_order(mode, fake, sorted(range(fake.ndim), key=lambda at: (real.strides[at], real.shape[at])))


def _with_order(mode: Any, fake: FakeTensor, outward: Iterable[int]) -> Any:
    strides, reach = [0] * fake.ndim, 1
    for axis in outward:
        strides[axis], reach = reach, reach * fake.size(axis)
    if list(map(typical, strides)) == list(map(typical, fake.stride())):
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
            if _long_axes(value) != _long_axes(tensor) and sorted(_long_axes(value)) == sorted(_long_axes(tensor)):
                order = axes_outward(tensor)[::-1]
                memory = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
                tensor.replace_(aten.copy.default(memory, value))
                tensor.commit_update()
                tensor.sync()
    return results


def _long_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis in axes_outward(tensor) if typical(tensor.size(axis)) > 1 and typical(tensor.stride(axis))]
