"""Keep eager's strides for a gradient that a rewritten op hands straight to one of the graph's inputs.

Both ops give their operand back. Only their derivatives matter, and those take a copy, so other gradients go without.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from gk_backend.compat import effects, miniature, retrace, traced
from gk_backend.products import spellings
from gk_backend.products.formulas import composite
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.spellings import Product

#: Their derivatives may be the gradient itself, or a view of it.
_PASSING_ON = {*spellings.RESHAPES, "add", "clone", "expand", "permute", "to", "transpose", "t"}


def reaches_an_input(node: fx.Node) -> bool:
    """A value with several readers gets a sum of gradients, which is a new tensor."""
    if not traced.has_gradient(node) or len(spellings.readers(node)) != 1:
        return False
    passes_on = spellings.name_of(node) in _PASSING_ON
    return node.op == "placeholder" or (passes_on and any(map(reaches_an_input, node.all_input_nodes)))


def _orders_an_input(node: fx.Node) -> bool:
    """Sums and elementwise derivatives close the gaps of a gradient, but keep the order of its axes."""

    def keeps_order(each: fx.Node) -> bool:
        operands = traced.tensors(each.all_input_nodes)
        is_alike = spellings.is_float(each) and any(spellings.has_shape(each, x.shape) for x in operands)
        is_elementwise = is_alike and not spellings.may_be_a_product(each)
        return each.op == "placeholder" or spellings.name_of(each) in _PASSING_ON or is_elementwise

    passed = traced.ancestors([node], lambda each: traced.has_gradient(each) and keeps_order(each))
    return any(each.op == "placeholder" for each in passed)


@composite("(Tensor part, SymInt before, SymInt after) -> Tensor")
def as_part_of_a_concat(part: Tensor, before: int, after: int) -> Tensor:
    """Its gradient is some columns of a wider one."""
    left, right = (part.new_zeros((*part.shape[:-1], width)) for width in (before, after))
    return torch.cat([left, part, right], -1).narrow(-1, before, part.shape[-1]).clone()


@composite("(Tensor x, int[] inward) -> Tensor")
def with_gradient_order(x: Tensor, inward: list[int]) -> Tensor:
    """Its gradient is dense, with the axes in this order from the outermost."""
    ordered = x.permute(inward)
    return ordered.flatten().view(ordered.shape).permute([inward.index(axis) for axis in range(x.ndim)])


def einsum_operands(
    rewriter: Rewriter, node: fx.Node, operands: Sequence[fx.Node], steps: Sequence[fx.Node] = ()
) -> dict[fx.Node, fx.Node]:
    """Stand-ins for those operands that need one. `steps` are the einsums and reshapes between them and the node."""
    seen = list(filter(_orders_an_input, dict.fromkeys(operands))) if traced.has_gradient(node) else []
    if not seen:
        return {}
    layouts = {each: (rewriter.shape(each), rewriter.strides(each)) for each in operands}
    with retrace.without_modes(), retrace.apart_from_the_caller(), torch.enable_grad():
        values = {each: torch.empty_strided(*own, device="meta", requires_grad=True) for each, own in layouts.items()}
        for step in sorted({*steps, node}):
            if spellings.name_of(step) in spellings.RESHAPES:
                x = values[step.all_input_nodes[0]]
                values[step] = x.contiguous() if step.target == "contiguous" else x.reshape(rewriter.shape(step))
            else:
                args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = effects.callee(step)(*args, **kwargs)
        is_flattened = all(spellings.name_of(user) in ("flatten", "reshape") for user in spellings.readers(node))
        seed = values[node].new_empty(values[node].shape) if is_flattened else torch.empty_like(values[node])
        gradients = torch.autograd.grad(values[node], [values[each] for each in seen], seed)
    pairs = zip(seen, gradients, strict=True)
    return {each: rewriter.call(node, with_gradient_order, each, _inward(gradient)) for each, gradient in pairs}


def with_eagers_weight(rewriter: Rewriter, product: Product) -> Product:
    einsum = spellings.einsum_of(product.node)
    stand_in = einsum_operands(rewriter, product.node, einsum.operands).get(product.weight) if einsum else None
    return product._replace(weight=stand_in or as_a_factor(rewriter, product, product.weight))


def as_a_factor(rewriter: Rewriter, product: Product, factor: fx.Node) -> fx.Node:
    """Eager gives a column-major matrix a column-major gradient."""
    value = traced.value(factor)
    is_column_major = value.ndim == 2 and miniature.is_dense(value) and not miniature.is_row_major(value)
    if not (is_column_major and traced.has_gradient(factor) and traced.has_gradient(product.node)):
        return factor
    return rewriter.call(product.node, with_gradient_order, factor, [1, 0])


def _inward(x: Tensor) -> list[int]:
    return miniature.axes_outward(x)[::-1]
