"""Reductions, and the softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from gk_backend.base.causes import Library
from gk_backend.frontend.expanders.arithmetic import clamped
from gk_backend.frontend.expanders.promotion import formula, is_number, operand, results, term
from gk_backend.frontend.expanders.terms import Scalar, Term, positions, where
from gk_backend.frontend.registry import Expansion, Unsupported, expander, require_valid
from gk_backend.ir import primitives
from gk_backend.ir.graph import Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.symbolic import sizes

Dims: TypeAlias = "int | Sequence[int] | None"


def axes_of(x: Term, dims: Dims) -> list[int]:
    """No dimensions means all of them, and a 0-d tensor accepts 0 and -1."""
    listed = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in listed) if listed and x.rank else list(range(x.rank))


def _any_or_all(combiner: Combiner, truth: Term, axes: Sequence[int]) -> Term:
    """An empty maximum is the least integer, which a cast would call true."""
    return truth.to(torch.int32).reduce(combiner, axes) > 0


def _reduction(combiner: Combiner) -> Callable[..., Node]:
    def expand(b: Expansion, x: Node, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Node:
        values = operand(b, x, b.result_dtype())
        axes = axes_of(values, dims)
        if b.result_dtype() == torch.bool:
            return results(b, _any_or_all(combiner.on_booleans, values, axes))
        return results(b, values.reduce(combiner, axes))

    return expand


def _quantifier(combiner: Combiner) -> Callable[..., Node]:
    def expand(b: Expansion, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
        truth = term(b, x, torch.bool)
        axes = [] if isinstance(dims, Sequence) and not dims else axes_of(truth, dims)
        return results(b, _any_or_all(combiner, truth, axes))

    return expand


def _extreme_and_position(b: Expansion, combiner: Combiner, x: Node, dim: int | None) -> tuple[Term, Term]:
    """The first of equal extremes wins, and NaN is more extreme than any number."""
    values = operand(b, x, x.dtype)
    values = values.reshape([x.numel]) if dim is None or not x.rank else values
    axis = (dim or 0) % values.rank
    extreme = values.reduce(combiner, [axis])
    position = positions(b, values.shape[axis], axis, values.rank)
    wins = values.eq(extreme) | values.is_nan() if values.floating else values.eq(extreme)
    return extreme, where(wins, position, torch.iinfo(position.dtype).max).reduce(Combiner.MIN, [axis])


def _register_extreme(combiner: Combiner) -> None:
    expander(f"a{combiner}", f"{combiner}.default")(_reduction(combiner))

    @expander(f"{combiner}.dim")
    def with_position(b: Expansion, x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
        return results(b, _extreme_and_position(b, combiner, x, dim))

    @expander(f"arg{combiner}")
    def position(b: Expansion, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
        return results(b, _extreme_and_position(b, combiner, x, dim)[1])


expander("sum")(_reduction(Combiner.SUM))
expander("prod")(_reduction(Combiner.PROD))
expander("any")(_quantifier(Combiner.MAX))
expander("all")(_quantifier(Combiner.MIN))
_register_extreme(Combiner.MAX)
_register_extreme(Combiner.MIN)


@formula("aminmax")
def aminmax(x: Term, *, dim: int | None = None, keepdim: bool = False) -> tuple[Term, Term]:
    return x.reduce(Combiner.MIN, axes_of(x, dim)), x.reduce(Combiner.MAX, axes_of(x, dim))


@formula("mean")
def mean(x: Term, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
    return x.mean(axes_of(x, dims))


@expander("nansum")
def nansum(b: Expansion, x: Node, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    return _reduction(Combiner.SUM)(b, where(Term(b, x).is_nan(), 0, Term(b, x)).node, dims)


@expander("count_nonzero")
def count_nonzero(b: Expansion, x: Node, dims: Dims = None) -> Node:
    return _reduction(Combiner.SUM)(b, b.cast(x, torch.bool), dims)


@expander("trace")
def trace(b: Expansion, x: Node) -> Node:
    require_valid(x.dtype != torch.bool)
    steps = b.iota(sizes.minimum(*x.shape))
    diagonal = b.take(x, [steps, steps], [None, None], steps.shape, Policy.REJECT, "trace", computed=True)
    return _reduction(Combiner.SUM)(b, diagonal)


def mean_and_squares(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    """The mean, and the sum of squares about it. The second pass also measures the rounding error of the first."""
    centre = x.mean(axes)
    offset = x - centre
    residue = offset.sum(axes)
    drift = residue / x.count(axes)
    excess = residue * drift
    squares = (offset * offset).sum(axes) - where(excess < math.inf, excess, 0)
    return centre + where(drift.abs() < math.inf, drift, 0), clamped(squares, 0)


def mean_and_squares_at_any_scale(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    """In float64, where no narrower float's square overflows or vanishes.

    Its spare digits also allow one pass: about any element, the squares are at most `count` times the wanted ones.
    """
    if x.dtype != torch.float64:
        pivot = x = x.to(torch.float64)
        for axis in axes:
            pivot = pivot.narrow(axis, 0, 1) if x.b.proves_le(1, x.shape[axis]) else pivot.mean([axis])
        pivot = where(pivot.abs() < math.inf, pivot, 0)
        offset = x - pivot
        drift = offset.mean(axes)
        return pivot + drift, clamped((offset * offset).sum(axes) - offset.sum(axes) * drift, 0)
    # From here on, even the rounding error of a mean has no square.
    top = x.reduce(Combiner.MAX, axes)
    level = where((top.abs() > 1e150) & (top.abs() < math.inf), top, 0)
    mean, squares = mean_and_squares(x - level, axes)
    return mean + level, squares


@formula("var_mean.correction")
def var_mean(
    x: Term, dims: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Term, Term]:
    axes = axes_of(x, dims)
    mean, squares = mean_and_squares_at_any_scale(x, axes)
    freedom = clamped(squares.like(x.count(axes)) - squares.like(1 if correction is None else correction), 0)
    return squares / freedom, mean


@formula("std_mean.correction")
def std_mean(x: Term, *args: Any, **kwargs: Any) -> tuple[Term, Term]:
    variance, centre = var_mean(x, *args, **kwargs)
    return variance.sqrt(), centre


formula("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
formula("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


def _norm_of_any_order(x: Term, order: Scalar, axes: Sequence[int]) -> Term:
    """For an integer order that is known only at run time. Every element pays for a power, whatever the order."""
    if isinstance(order, Term) or x.b.traced(order) in (None, 0, 1, 2):
        raise Unsupported(Library.RUN_TIME_ARGUMENT, "the order of the norm, which may well need no powers,")
    if not x.b.proves_le(1, x.count(axes)):
        raise Unsupported("not every norm of nothing is defined")
    given = x.like(order)
    power = where(given.eq(0) | x.like(x.count(axes)).eq(1), 1, given)
    size = where(given.eq(0), x.like(x.ne(0)), x.abs())
    total = where(power.eq(1), size, where(power.eq(2), size * size, size.map(primitives.POW, power))).sum(axes)
    return where(power.eq(1), total, where(power.eq(2), total.sqrt(), total.map(primitives.POW, 1 / power)))


@formula("linalg_vector_norm")
def vector_norm(x: Term, order: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Term:
    axes = axes_of(x, dims)
    if not is_number(order):
        return _norm_of_any_order(x, order, axes)
    if order == 0:
        return x.like(x.ne(0)).sum(axes)
    if order == 1 or x.count(axes) == 1:
        return x.abs().sum(axes)
    if math.isinf(order):
        return x.abs().reduce(Combiner.MAX if order > 0 else Combiner.MIN, axes)
    norm = (
        (x * x).sum(axes).sqrt()
        if order == 2
        else x.abs().map(primitives.POW, order).sum(axes).map(primitives.POW, 1 / order)
    )
    count = x.count(axes)
    if x.b.traced(count) is not None or x.b.proves_le(2, count):
        return norm
    return where(Term(x.b, x.b.constant(count, torch.int64)).eq(1), x.abs().sum(axes), norm)  # it may have no square


@formula("logsumexp")
def logsumexp(x: Term, dims: Dims, keepdim: bool = False) -> Term:
    axes = axes_of(x, dims)
    top = x.reduce(Combiner.MAX, axes)
    shift = where(top.abs().eq(math.inf), 0, top)
    return (x - shift).exp().sum(axes).log() + shift


@formula("_softmax")
def softmax(x: Term, dim: int, half_to_float: bool) -> Term:
    axes = axes_of(x, dim)
    weight = (x - x.reduce(Combiner.MAX, axes)).exp()
    return weight * (1 / weight.sum(axes))


@formula("_safe_softmax")
def safe_softmax(x: Term, dim: int, dtype: Any = None) -> Term:
    """A row that is all -inf gives zeros."""
    axes = axes_of(x, dim)
    x = x if dtype is None else x.rounded(dtype)
    top = x.reduce(Combiner.MAX, axes)
    masked = top.eq(-math.inf)
    weight = (x - where(masked, 0, top)).exp()
    return weight * where(masked, 0, 1 / weight.sum(axes))


@formula("_log_softmax")
def log_softmax(x: Term, dim: int, half_to_float: bool) -> Term:
    axes = axes_of(x, dim)
    shifted = x - x.reduce(Combiner.MAX, axes)
    return shifted - shifted.exp().sum(axes).log()


@formula("_softmax_backward_data")
def softmax_backward(grad: Term, y: Term, dim: int, input_dtype: torch.dtype) -> Term:
    return y * (grad - (grad * y).sum(axes_of(y, dim)))


@formula("_log_softmax_backward_data")
def log_softmax_backward(grad: Term, y: Term, dim: int, input_dtype: torch.dtype) -> Term:
    return grad - y.exp() * grad.sum(axes_of(y, dim))
