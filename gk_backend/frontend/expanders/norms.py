"""Layer, RMS, group and batch normalisation. A variance is always taken around the mean, in a second pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from gk_backend.frontend.expanders.arithmetic import rsqrt
from gk_backend.frontend.expanders.promotion import formula
from gk_backend.frontend.expanders.reductions import mean_and_squares, mean_and_squares_at_any_scale
from gk_backend.frontend.expanders.terms import Scalar, Term
from gk_backend.frontend.registry import Unsupported
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

MaybeTerm: TypeAlias = "Term | None"
Results: TypeAlias = "tuple[Term | None, ...]"


def _moments(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    mean, squares = mean_and_squares(x, axes)
    return mean, squares / x.count(axes)


def _batch_moments(x: Term) -> tuple[Term, Term]:
    """Eager on a CPU takes them in float64, unless x is contiguous or channels-last."""
    axes, strides = _across_batch(x), sizes.map_sizes(x.b.first_strides(), x.b.canonical)
    orders = [range(x.rank), *([[*axes, 1]] if x.rank in (4, 5) else [])]
    is_plain = any(sizes.same_layout(x.shape, strides, sizes.dense_strides(x.shape, order)) for order in orders)
    is_wide = x.b.device.type == "cpu" and not is_plain
    mean, squares = (mean_and_squares_at_any_scale if is_wide else mean_and_squares)(x, axes)
    return mean, squares / x.count(axes)


def _affine(x: Term, weight: MaybeTerm, bias: MaybeTerm = None) -> Term:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _scaled(x: Term, mean: Term, rstd: Term, weight: MaybeTerm, bias: MaybeTerm) -> Term:
    return _affine(x - mean, _affine(rstd, weight), bias)


def _wanted(mask: Sequence[bool], *gradients: Term) -> Results:
    return tuple(gradient if wanted else None for wanted, gradient in zip(mask, gradients, strict=True))


def _outer_and_inner(x: Term, normalized_shape: Sequence[Size]) -> tuple[range, range]:
    first = x.rank - len(normalized_shape)
    return range(first), range(first, x.rank)


def _per_row(statistic: Term, x: Term, outer: range) -> Term:
    return statistic.reshape([extent if axis in outer else 1 for axis, extent in enumerate(x.shape)])


@formula("native_layer_norm")
def layer_norm(x: Term, shape: Sequence[Size], weight: MaybeTerm, bias: MaybeTerm, eps: Scalar) -> Results:
    if 0 in shape:
        raise Unsupported("an empty row has no statistics")
    mean, variance = _moments(x, _outer_and_inner(x, shape)[1])
    rstd = rsqrt(variance + eps)
    return by_layer(x, mean, rstd, weight, bias), mean, rstd


def by_layer(x: Term, mean: MaybeTerm, rstd: Term, weight: MaybeTerm, bias: MaybeTerm) -> Term:
    return _affine((x if mean is None else x - mean) * rstd, weight, bias)


@formula("native_layer_norm_backward")
def layer_norm_backward(
    grad: Term, x: Term, shape: Shape, mean: Term, rstd: Term, weight: MaybeTerm, bias: MaybeTerm, mask: Sequence[bool]
) -> Results:
    outer, inner = _outer_and_inner(x, shape)
    mean, rstd = _per_row(mean, x, outer), _per_row(rstd, x, outer)
    normal, scaled = (x - mean) * rstd, _affine(grad, weight)
    grad_x = (scaled - scaled.mean(inner) - normal * (scaled * normal).mean(inner)) * rstd
    return _wanted(mask, grad_x, (grad * normal).sum(outer), grad.sum(outer))


@formula("_fused_rms_norm")
def rms_norm(x: Term, shape: Sequence[Size], weight: MaybeTerm, eps: Scalar | None) -> Results:
    square = (x * x).mean(_outer_and_inner(x, shape)[1])
    rstd = rsqrt(square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return by_layer(x, None, rstd, weight, None), rstd


@formula("_fused_rms_norm_backward")
def rms_norm_backward(
    grad: Term, x: Term, shape: Shape, rstd: Term, weight: MaybeTerm, mask: Sequence[bool]
) -> Results:
    outer, inner = _outer_and_inner(x, shape)
    rstd = _per_row(rstd, x, outer)
    normal, scaled = x * rstd, _affine(grad, weight)
    return _wanted(mask, (scaled - normal * (scaled * normal).mean(inner)) * rstd, (grad * normal).sum(outer))


def _grouped(x: Term, groups: Size) -> Term:
    """(batch, group, channel within the group, ...)"""
    return x.reshape((x.shape[0], groups, sizes.floor_div(x.shape[1], groups), *x.shape[2:]))


def _per_group_channel(parameter: MaybeTerm, grouped: Term) -> MaybeTerm:
    return None if parameter is None else parameter.reshape(grouped.shape[1:3] + (1,) * (grouped.rank - 3))


def _require_batch_and_channels(x: Term, batch: Size, channels: Size) -> None:
    if tuple(map(x.b.canonical, x.shape[:2])) != (x.b.canonical(batch), x.b.canonical(channels)):
        raise Unsupported("the input does not start with its batch and channel axes")


@formula("native_group_norm")
def group_norm(
    x: Term, weight: MaybeTerm, bias: MaybeTerm, batch: Size, channels: Size, area: Size, groups: int, eps: Scalar
) -> Results:
    _require_batch_and_channels(x, batch, channels)
    grouped = _grouped(x, groups)
    mean, variance = _moments(grouped, range(2, grouped.rank))
    rstd = rsqrt(variance + eps)
    return by_group(x, mean, rstd, weight, bias), mean, rstd


def by_group(x: Term, mean: Term, rstd: Term, weight: MaybeTerm, bias: MaybeTerm) -> Term:
    grouped = _grouped(x, mean.shape[1])
    mean, rstd = _per_row(mean, grouped, range(2)), _per_row(rstd, grouped, range(2))
    weight, bias = _per_group_channel(weight, grouped), _per_group_channel(bias, grouped)
    return _scaled(grouped, mean, rstd, weight, bias).reshape(x.shape)


@formula("native_group_norm_backward")
def group_norm_backward(
    grad: Term,
    x: Term,
    mean: Term,
    rstd: Term,
    weight: MaybeTerm,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    mask: Sequence[bool],
) -> Results:
    _require_batch_and_channels(x, batch, channels)
    grad, grouped = _grouped(grad, groups), _grouped(x, groups)
    mean, rstd = _per_row(mean, grouped, range(2)), _per_row(rstd, grouped, range(2))
    weight, normal = _per_group_channel(weight, grouped), (grouped - mean) * rstd
    # All three gradients come from these two sums for each channel of each image.
    spatial = range(3, grouped.rank)
    total, projection = grad.sum(spatial), (grad * normal).sum(spatial)
    share = rstd / grouped.count(range(2, grouped.rank))
    offset, slope = (_affine(part, weight).sum([2]) * share for part in (total, projection))
    grad_x = grad * _affine(rstd, weight) - offset - normal * slope
    return _wanted(mask, grad_x.reshape(x.shape), projection.sum([0]), total.sum([0]))


def _across_batch(x: Term) -> list[int]:
    return [0, *range(2, x.rank)]


def _per_channel(x: Term, *parameters: MaybeTerm) -> list[Any]:
    return [None if parameter is None else parameter.along(1, x.rank) for parameter in parameters]


def by_batch(x: Term, mean: Term, rstd: Term, weight: MaybeTerm, bias: MaybeTerm) -> Term:
    return _scaled(x, *_per_channel(x, mean, rstd, weight, bias))


def _empty(x: Term, position: int) -> Term:
    """A result that only the library's backward reads, where that needs nothing from it."""
    shape = x.b.result_shape(position)
    if 0 not in shape:
        raise Unsupported("it returns the library's own workspace")
    return x.like(0).expand(shape)


@formula("_native_batch_norm_legit_functional")
def batch_norm(
    x: Term,
    weight: MaybeTerm,
    bias: MaybeTerm,
    running_mean: MaybeTerm,
    running_var: MaybeTerm,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    """The output, the mean and the inverse deviation that it used, and the new running statistics."""
    weight, bias, old_mean, old_var = _per_channel(x, weight, bias, running_mean, running_var)
    if training and 0 in x.shape:
        raise Unsupported("an empty batch has no statistics")
    mean, variance = _batch_moments(x) if training else (old_mean, old_var)
    mean, rstd = x.like(mean), x.like(rsqrt(variance + variance.like(eps)))
    y = _scaled(x, mean, rstd, weight, bias)
    if training and old_mean is not None:
        count = variance.like(x.count(_across_batch(x)))
        running_mean = mean * momentum + old_mean * (1 - momentum)
        running_var = x.like(variance * (count / (count - 1)) * variance.like(momentum)) + old_var * (1 - momentum)
    saved = (_empty(x, 1), _empty(x, 2)) if 0 in x.b.result_shape(1) else (mean, rstd)
    return y, *saved, running_mean, running_var


@formula("native_batch_norm")
def batch_norm_in_place(
    x: Term, weight: MaybeTerm, bias: MaybeTerm, mean: MaybeTerm, variance: MaybeTerm, training: bool, *rates: Scalar
) -> Results:
    if training and (mean is not None or variance is not None):
        raise Unsupported("it writes to the running statistics")
    return batch_norm(x, weight, bias, mean, variance, training, *rates)[:3]


@formula("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(x: Term, weight: MaybeTerm, bias: MaybeTerm, training: bool, *rates: Scalar) -> Results:
    return batch_norm(x, weight, bias, None, None, training, *rates)[:3]


@formula("_native_batch_norm_legit_no_training")
def batch_norm_frozen(
    x: Term, weight: MaybeTerm, bias: MaybeTerm, mean: Term, variance: Term, *rates: Scalar
) -> Results:
    return batch_norm(x, weight, bias, mean, variance, False, *rates)[:3]


@formula("_batch_norm_no_update")
def batch_norm_frozen_with_workspace(x: Term, *args: Any) -> Results:
    return *batch_norm_frozen(x, *args), _empty(x, 3)


@formula("_batch_norm_with_update_functional")
def batch_norm_with_workspace(
    x: Term, weight: MaybeTerm, bias: MaybeTerm, mean: Term, variance: Term, *rates: Scalar
) -> Results:
    computed = batch_norm(x, weight, bias, mean, variance, True, *rates)
    return *computed[:3], _empty(x, 3), *computed[3:]


@formula("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    grad: Term,
    x: Term,
    weight: MaybeTerm,
    running_mean: MaybeTerm,
    running_var: MaybeTerm,
    saved_mean: MaybeTerm,
    saved_rstd: MaybeTerm,
    training: bool,
    eps: Scalar,
    mask: Sequence[bool],
    workspace: MaybeTerm = None,
) -> Results:
    statistics = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    weight, mean, spread = _per_channel(x, weight, *statistics)
    rstd, axes = spread if training else rsqrt(spread + eps), _across_batch(x)
    grad_weight, grad_bias = (grad * (x - mean)).sum(axes) * rstd, grad.sum(axes)
    if training:
        grad = grad - grad_bias / x.count(axes) - (x - mean) * (grad_weight * rstd / x.count(axes))
    return _wanted(mask, grad * _affine(rstd, weight), grad_weight, grad_bias)
