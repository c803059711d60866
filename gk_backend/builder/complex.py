"""Complex arithmetic, written in real arithmetic so that it fuses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gk_backend.builder.parts import Parts, partwise
from gk_backend.ir import primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import Node


def product(b: Composer, x: Parts, y: Parts, times: Callable[[Node, Node], Node] | None = None) -> Parts:
    (p, q), (r, s), times = x.nodes, y.nodes, times or b.mul
    return Parts(x.dtype, (b.sub(times(p, r), times(q, s)), b.add(times(p, s), times(q, r))))


def quotient(b: Composer, x: Parts, y: Parts) -> Parts:
    """Smith's method, which squares nothing and so does not overflow early."""
    (p, q), (r, s) = x.nodes, y.nodes
    real_leads = b.greater_equal(b.abs(r), b.abs(s))
    large, small = b.select(real_leads, r, s), b.select(real_leads, s, r)
    by_zero = b.bit_and(real_leads, b.equal(large, 0))
    ratio = b.div(small, large)
    scale = b.add(large, b.mul(small, ratio))
    real = b.select(real_leads, b.add(p, b.mul(q, ratio)), b.add(b.mul(p, ratio), q))
    imag = b.select(real_leads, b.sub(q, b.mul(p, ratio)), b.sub(b.mul(q, ratio), p))
    divisor = b.select(by_zero, 0, scale)
    return Parts(x.dtype, (b.div(b.select(by_zero, p, real), divisor), b.div(b.select(by_zero, q, imag), divisor)))


#: The elementwise ops that take complex operands.
ARITHMETIC: dict[str, Callable[..., Parts]] = {
    "add": lambda b, x, y: partwise(b.add, x, y),
    "sub": lambda b, x, y: partwise(b.sub, x, y),
    "mul": product,
    "div": quotient,
    "neg": lambda b, x: partwise(b.neg, x),
    "abs": lambda b, x: Parts.of(b.map(primitives.HYPOT, *x.nodes)),
    "equal": lambda b, x, y: Parts.of(b.bit_and(*map(b.equal, x.nodes, y.nodes))),
    "is_nan": lambda b, x: Parts.of(b.bit_or(*map(partial(b.map, primitives.IS_NAN), x.nodes))),
    "is_inf": lambda b, x: Parts.of(b.bit_or(*(b.equal(b.abs(part), float("inf")) for part in x.nodes))),
}
