"""Losses and their gradients."""

from __future__ import annotations

import torch

from gk_backend.frontend.expanders.activations import log_sigmoid
from gk_backend.frontend.expanders.arithmetic import clamped
from gk_backend.frontend.expanders.promotion import formula, operand, results, term
from gk_backend.frontend.expanders.terms import Scalar, Term, positions, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.symbolic.sizes import Size

NONE, MEAN, SUM = range(3)


def _reduced(loss: Term, reduction: int) -> Term:
    axes = range(loss.rank)
    return loss if reduction == NONE else loss.mean(axes) if reduction == MEAN else loss.sum(axes)


def _spread(grad: Term, x: Term, reduction: int) -> Term:
    """The gradient of each element's loss."""
    return grad / x.node.numel if reduction == MEAN else grad


def _require_positive(width: Scalar) -> None:
    if not isinstance(width, (int, float)) or width <= 0:
        raise Unsupported("the quadratic part may have no width")


@formula("mse_loss")
def mse_loss(x: Term, target: Term, reduction: int = MEAN) -> Term:
    return _reduced((x - target) * (x - target), reduction)


@formula("mse_loss_backward")
def mse_loss_backward(grad: Term, x: Term, target: Term, reduction: int) -> Term:
    return (x - target) * (2 * _spread(grad, x, reduction))


@formula("smooth_l1_loss")
def smooth_l1_loss(x: Term, target: Term, reduction: int = MEAN, beta: Scalar = 1.0) -> Term:
    _require_positive(beta)
    gap = (x - target).abs()
    return _reduced(where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@formula("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Term, x: Term, target: Term, reduction: int, beta: Scalar) -> Term:
    _require_positive(beta)
    return clamped((x - target) / beta, -1, 1) * _spread(grad, x, reduction)


@formula("huber_loss")
def huber_loss(x: Term, target: Term, reduction: int = MEAN, delta: Scalar = 1.0) -> Term:
    _require_positive(delta)
    gap = (x - target).abs()
    return _reduced(where(gap < delta, 0.5 * gap * gap, (gap - 0.5 * delta) * delta), reduction)


@formula("huber_loss_backward")
def huber_loss_backward(grad: Term, x: Term, target: Term, reduction: int, delta: Scalar) -> Term:
    return clamped(x - target, -delta, delta) * _spread(grad, x, reduction)


@formula("soft_margin_loss")
def soft_margin_loss(x: Term, target: Term, reduction: int = MEAN) -> Term:
    return _reduced((-x * target).exp().log1p(), reduction)


@formula("soft_margin_loss_backward")
def soft_margin_loss_backward(grad: Term, x: Term, target: Term, reduction: int) -> Term:
    odds = (-x * target).exp()
    return -target * odds / (1 + odds) * _spread(grad, x, reduction)


@formula("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Term, target: Term, weight: Term | None = None, pos_weight: Term | None = None, reduction: int = MEAN
) -> Term:
    surprise = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * x - surprise
    return _reduced(loss if weight is None else loss * weight, reduction)


@formula("binary_cross_entropy")
def binary_cross_entropy(x: Term, target: Term, weight: Term | None = None, reduction: int = MEAN) -> Term:
    # A probability outside [0, 1] is an error in eager. Here it becomes an index that is out of range.
    valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    b, label = x.b, "binary_cross_entropy (a probability is outside [0, 1])"
    zero = b.take(b.iota(1), [(~valid).to(torch.int32).node], [None], valid.shape, Policy.REJECT, label)
    loss = (target - 1) * clamped((-x).log1p(), -100) - target * clamped(x.log(), -100) + term(b, zero, x.dtype)
    return _reduced(loss if weight is None else loss * weight, reduction)


@formula("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Term, x: Term, target: Term, weight: Term | None = None, reduction: int = MEAN
) -> Term:
    slope = _spread(grad, x, reduction) * (x - target) / clamped((1 - x) * x, 1e-12)
    return slope if weight is None else slope * weight


def _class_axis(x: Node) -> int:
    return min(1, x.rank - 1)


def _targets(b: Expansion, x: Node, target: Node, ignored: Size) -> tuple[Term, Term]:
    """Which samples count, and their classes with 0 for those that do not; both have x's rank."""
    if x.shape[_class_axis(x)] == 0:
        raise Unsupported("there are no classes")
    shape = [1 if axis == _class_axis(x) else extent for axis, extent in enumerate(x.shape)]
    classes = term(b, target, torch.int64).reshape(shape)
    return classes.ne(ignored), where(classes.ne(ignored), classes, 0)


def _at_class(b: Expansion, table: Node, axis: int, classes: Term) -> Term:
    axes = [None if position == axis else position for position in range(table.rank)]
    return operand(b, b.take(table, [classes.node], axes, classes.shape, Policy.REJECT, "nll_loss"), table.dtype)


@expander("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    b: Expansion, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Size
) -> tuple[Node, Node]:
    counts, classes = _targets(b, x, target, ignored)
    loss = -_at_class(b, x, _class_axis(x), classes)
    share = loss.like(1) if weight is None else _at_class(b, weight, 0, classes)
    loss, every = where(counts, loss * share, 0), range(x.rank)
    if reduction == NONE and x.rank > 1:
        return results(b, (loss, loss.like(0)))
    total_weight = where(counts, share, 0).sum(every)
    return results(b, (loss.sum(every) / total_weight if reduction == MEAN else loss.sum(every), total_weight))


@expander("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    b: Expansion, grad: Node, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Size, total: Node
) -> Node:
    """A comparison with each position instead of a scatter, so that it fuses with the softmax's backward."""
    counts, classes = _targets(b, x, target, ignored)
    slope = -operand(b, grad, x.dtype)
    slope = slope.reshape(classes.shape if reduction == NONE else ())
    slope = slope / operand(b, total, x.dtype) if reduction == MEAN else slope
    slope = slope if weight is None else slope * _at_class(b, weight, 0, classes)
    position = positions(b, x.shape[_class_axis(x)], _class_axis(x), x.rank)
    return where(position.eq(position.like(classes)), where(counts, slope, 0), 0).node
