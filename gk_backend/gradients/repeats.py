"""A value that is computed twice must have the same bits both times, wherever a gradient branches on it.

Two graphs may fuse one sum differently, and so add its terms in another order. The gradient of `amax` finds its
winner by `==`, and would then find none. Such a sum is saved. A norm or a softmax is as large as its operand, and
saving it would undo a checkpoint, so both graphs leave it to the same library kernel. So they do a matrix product
or a convolution, unless only the kink of a ReLU hangs on it: within a rounding of its kink, either slope is as right
as eager's.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import fx

from gk_backend.base.causes import Library
from gk_backend.frontend.externs import leave_to_library
from gk_backend.gradients.joint import is_inexact, packet, tensors

aten = torch.ops.aten

SUMS = {
    *(aten.sum, aten.nansum, aten.mean, aten.prod, aten.var, aten.std, aten.var_mean, aten.std_mean, aten.trace),
    *(aten.cumsum, aten.cumprod, aten.norm, aten.linalg_vector_norm, aten.logsumexp),
    *(aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
    *(aten.mse_loss, aten.huber_loss, aten.smooth_l1_loss, aten.soft_margin_loss, aten.nll_loss_forward),
    *(aten.nll_loss2d_forward, aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_reduce, aten.index_put),
    *(aten.put, aten.segment_reduce, aten._embedding_bag, torch.ops.prims.sum, torch.ops.prims.var),
}
NORMS = {
    *(aten._softmax, aten._safe_softmax, aten._log_softmax, aten.native_layer_norm, aten.native_group_norm),
    *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional),
    *(aten._batch_norm_with_update_functional, aten._fused_rms_norm, aten._weight_norm_interface),
}

PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
#: A library gives these the same bits in every graph.
PINNED = {*PRODUCTS, *NORMS, aten.convolution}

#: The slopes of functions that have no jump themselves.
KINKS = {aten.threshold_backward, aten.leaky_relu_backward, aten.elu_backward, aten._prelu_kernel_backward}
#: Their results are floats, but jump with an operand.
JUMPS = {
    *KINKS,
    *(aten.hardtanh_backward, aten.hardswish_backward, aten.hardsigmoid_backward, aten.rrelu_with_noise_backward),
    *(aten.hardshrink_backward, aten.softshrink_backward, aten._segment_reduce_backward, aten._cdist_backward),
    *(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, aten.threshold, aten.hardshrink),
    *(aten.sign, aten.sgn, aten.copysign, aten.heaviside, aten.floor, aten.ceil, aten.round, aten.trunc, aten.frac),
    *(aten.fmod, aten.remainder, aten.floor_divide),
}


def factors(product: fx.Node) -> list[torch.Tensor]:
    """An addend may come before them, and a result's dtype after."""
    return [tensor for each in product.args if isinstance(each, fx.Node) for tensor in tensors(each)][-2:]


def rounds_by_order(node: fx.Node) -> bool:
    return (packet(node) in SUMS or packet(node) in NORMS) and is_inexact(node)


def branches(node: fx.Node) -> bool:
    """Whether the last bit of an operand can change a result outright, as in a comparison or a sort."""
    is_discrete = any(not (tensor.is_floating_point() or tensor.is_complex()) for tensor in tensors(node))
    return is_discrete or packet(node) in JUMPS or node.kwargs.get("rounding_mode") is not None


def needs_exact_operands(node: fx.Node) -> bool:
    """A threshold other than a ReLU's has a jump."""
    is_kink = packet(node) in KINKS and (packet(node) is not aten.threshold_backward or node.args[2] == 0)
    return branches(node) and not is_kink


def compared_exactly(
    nodes: Sequence[fx.Node], comparing: Iterable[fx.Node], is_repeated: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """The values whose last bit one of `comparing` branches on, back to the first that are not repeated."""
    exact = {operand for node in filter(needs_exact_operands, comparing) for operand in node.all_input_nodes}
    for node in reversed(nodes):
        if node in exact and is_repeated(node):
            exact.update(node.all_input_nodes)
    return exact


def pin_repeats(computed: Sequence[fx.Node], repeated: Container[fx.Node]) -> set[fx.Node]:
    """Of a graph's nodes, in order, leave to the library the repeated products and norms that must be exact."""
    exact = compared_exactly(computed, computed, repeated.__contains__)
    pinned = {node for node in computed if node in exact and node in repeated and packet(node) in PINNED}
    for node in pinned:
        leave_to_library(node, Library.SAME_BITS)
    return pinned


def pin_originals(forward: Iterable[fx.Node], pinned: Iterable[fx.Node]) -> None:
    """A custom backward repeats an op with a node of its own. Any of forward's with those sizes may be the one."""

    def sizes(node: fx.Node) -> str:
        operands = factors(node) if packet(node) in PRODUCTS else tensors(node.all_input_nodes[0])
        return str([operand.shape for operand in operands])

    wanted = set(map(sizes, pinned))
    for node in forward:
        if packet(node) in PINNED and sizes(node) in wanted:
            leave_to_library(node, Library.SAME_BITS)


def repeat_exactly(node: fx.Node) -> bool:
    """Make an op give the same bits in every graph. False if only saving its results can."""
    if packet(node) in NORMS:
        leave_to_library(node, Library.SAME_BITS)
    return packet(node) in NORMS or not rounds_by_order(node)
