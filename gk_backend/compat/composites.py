"""Mend the ops that tracing takes apart into something else than eager computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch._C import DispatchKey
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gk_backend.compat import miniature, patches
from gk_backend.compat.patch_kinds import Kernel
from gk_backend.compat.sparse_gradients import embedding_sparse_backward

aten = torch.ops.aten
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


@contextmanager
def eager_composites() -> Iterator[None]:
    with ExitStack() as undo:

        def wrap(kernel: Kernel, rule: Callable[..., Any], whole: Kernel) -> None:
            for key in kernel.python_keys() & {_COMPOSITE, DispatchKey.Autograd}:
                undo.enter_context(kernel.replaced(key, partial(rule, whole.get(), key)))

        undo.enter_context(patches.ONE_HOT.replaced(_COMPOSITE, _one_hot))
        undo.enter_context(patches.MASKED_SELECT_BACKWARD.replaced(_COMPOSITE, _masked_select_backward))
        undo.enter_context(patches.SPARSE_ROWS.replaced(_COMPOSITE, embedding_sparse_backward))
        for kernel in patches.TAKING_ANY_DTYPE:
            wrap(kernel, _for_valid_dtypes, kernel)
        for by_factors, by_size, backward in patches.RESIZES:
            wrap(by_factors, _by_factors, by_size)
            wrap(by_size, _by_size, by_size)
            # Most of these take no symbolic sizes.
            undo.enter_context(
                backward.replaced(DispatchKey.Meta, lambda _, grad, __, size, *rest: grad.new_empty(size))
            )
        yield


@cache
def mended_ops() -> frozenset[Any]:
    return frozenset(patch.get() for patch in patches.TRACING.patches if isinstance(patch, Kernel))


def _for_valid_dtypes(op: Any, key: DispatchKey, parts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _whole(op, key, *args, **kwargs) if miniature.refuses_dtypes(op, args, kwargs) else parts(*args, **kwargs)


def _whole(op: Any, key: DispatchKey, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if key == _COMPOSITE else op._op_dk(key, *args, **kwargs)


def _one_hot(parts: Callable[..., Any], x: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """A lookup rejects an unknown class, which torch 2.11 does not, and is contiguous."""
    if type(x) in (FunctionalTensor, FakeTensor) and x.dtype == torch.int64 and statically_known_true(num_classes > 0):
        classes = torch.arange(num_classes, device=x.device)
        return (classes.index_select(0, x.flatten()).view(*x.shape, 1) == classes).long()
    return parts(x, num_classes)


def _masked_select_backward(_: Any, grad: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """PyTorch's own fixes every size, so that each new one would be compiled."""
    return torch.zeros_like(x.expand(torch.broadcast_shapes(x.shape, mask.shape))).masked_scatter(mask, grad)


def _by_factors(op: Any, key: DispatchKey, parts: Callable[..., Any], x: torch.Tensor, size: Any, *rest: Any) -> Any:
    *corners, factors = rest
    size = patches.RESIZED_SIZE.get()(x.size(), size, factors)
    found = _resized(op, lambda: parts(x, None if factors else size, *rest), x, size, corners, factors or ())
    return op(x, size, *corners, *(factors or ())) if found is None else found


def _by_size(op: Any, key: DispatchKey, parts: Callable[..., Any], x: torch.Tensor, size: Any, *rest: Any) -> Any:
    first = "nearest" not in op.name()
    found = _resized(op, lambda: parts(x, size, *rest), x, size, rest[:first], rest[first:])
    return _whole(op, key, x, size, *rest) if found is None else found


def _resized(op: Any, traced: Callable[[], Any], x: torch.Tensor, size: Any, corners: Any, factors: Any) -> Any:
    """None if only eager's own op will do."""
    if _differs(op, x, size, factors):
        return None
    result = _blended(x, size, corners[0], factors) if "linear" in op.name() else traced()
    return result.contiguous(memory_format=suggest_memory_format(x))


def _blended(x: torch.Tensor, size: Sequence[Any], corners: bool, factors: Sequence[Any]) -> torch.Tensor:
    """Tracing computes `a + (b - a) * w`, which makes NaN of an infinite pixel."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))

    def blend(indices: list[torch.Tensor]) -> torch.Tensor:
        if len(indices) == len(axes):
            return aten._unsafe_index(wide, [None, None, *indices])
        low, high, weight = axes[len(indices)]
        return blend([*indices, low]) * (1 - weight) + blend([*indices, high]) * weight

    axes, step_of, source_of = [], patches.RESIZE_STEP.get(), patches.RESIZE_SOURCE.get()
    for axis, (old, new, factor) in enumerate(zip_longest(x.shape[2:], size, factors)):
        steps = torch.arange(new, device=x.device).to(wide.dtype).view(-1, *[1] * (len(size) - 1 - axis))
        at = source_of(step_of(old, new, corners, factor), steps, corners).clamp(min=0)
        low = at.long().clamp(max=old - 1)
        axes.append((low, (low + 1).clamp(max=old - 1), (at - low).clamp(0, 1)))
    return blend([]).to(x.dtype)


def _differs(op: Any, x: torch.Tensor, size: Sequence[Any], factors: Sequence[Any]) -> bool:
    """Whether the indexing that tracing makes of a resize may read other pixels than eager's op."""
    is_nearest = "nearest" in op.name()
    if not (x.is_floating_point() or (is_nearest and x.dtype == torch.uint8)):  # fixed point, or no kernel at all
        return True
    # Some of eager's kernels ignore the factor of an axis that keeps its length, or doubles it.
    for old, new, factor in zip(x.shape[2:], size, factors, strict=False):
        for whole in (1, 2) if is_nearest else (1,):
            is_near = isinstance(factor, torch.SymFloat) or whole < (factor or 0) < whole + 0.5
            if is_near and not statically_known_true(new != whole * old):
                return True
    # Some find the nearest pixel in float64 for such an image. It matters unless the step is a power of two.
    return is_nearest and x.dtype == torch.float64 and not (factors and {*factors} <= {0.25, 0.5, 1, 2, 4, 8})
