"""Make a norm's result an elementwise function of its input and statistics, so that backward can repeat it.

    y, mean, rstd = norm(x, w, b)      ->      _, mean, rstd = norm(x, w, b)
                                               y = normalised(x, mean, rstd, w, b)

Every pass then computes y by that one op, which has no sum in it, and so finds the same bits.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.frontend.expanders.normalised import NORMALISED
from gk_backend.gradients.joint import is_tensor, maker, packet
from gk_backend.gradients.names import add_names, names_of
from gk_backend.ir import dtypes

aten = torch.ops.aten


class _Norm(NamedTuple):
    kind: str
    weight: int  # its place among the arguments; the bias follows
    is_centred: bool = True


_NORMS = {
    aten.native_layer_norm: _Norm("layer", 2),
    aten._fused_rms_norm: _Norm("layer", 2, is_centred=False),
    aten.native_group_norm: _Norm("group", 1),
    aten.native_batch_norm: _Norm("batch", 1),
    aten._native_batch_norm_legit: _Norm("batch", 1),
    aten._native_batch_norm_legit_functional: _Norm("batch", 1),
    aten._batch_norm_with_update_functional: _Norm("batch", 1),
}


class Operands(NamedTuple):
    x: fx.Node
    mean: fx.Node | None
    rstd: fx.Node
    weight: Any
    bias: Any

    def nodes(self) -> list[fx.Node]:
        return [each for each in self if each is not None]


def operands_of(result: fx.Node) -> Operands | None:
    """None unless the node is the result of a norm whose statistics determine it."""
    op = maker(result)
    if op is result or result.args[1] != 0 or (norm := _NORMS.get(packet(op))) is None:
        return None
    items = {user.args[1]: user for user in op.users if user.target is operator.getitem and is_tensor(user)}
    if not items.keys() >= ({1, 2} if norm.is_centred else {1}) or _uses_running_statistics(op):
        return None
    weight, bias = (*op.args, None, None)[norm.weight : norm.weight + 2]
    mean, rstd, bias = (items[1], items[2], bias) if norm.is_centred else (None, items[1], None)
    x = op.all_input_nodes[0]
    given, made = x.meta["val"], result.meta["val"]
    # A CPU rounds the statistics of a half type, unless the weight is wider.
    is_exact = made.dtype in dtypes.FLOATS and rstd.meta["val"].dtype == dtypes.wide(made.dtype)
    is_alike = str((given.dtype, given.stride())) == str((made.dtype, made.stride()))
    is_plain = norm.kind != "group" or str(tuple(given.shape[:2])) == str(_values(op.args[3:5]))
    return Operands(x, mean, rstd, weight, bias) if is_exact and is_alike and is_plain else None


def _uses_running_statistics(op: fx.Node) -> bool:
    """Its only flag is `training`."""
    return any(argument is False for argument in op.args)


def _values(arguments: tuple[Any, ...]) -> Any:
    return fx.map_arg(arguments, lambda node: node.meta["val"])


def make_elementwise(result: fx.Node) -> None:
    """The node keeps its names. The statistics get one more, by which another trace learns of the change."""
    operands, norm = operands_of(result), _NORMS[packet(maker(result))]
    assert operands is not None
    add_names(operands.rstd, *_marks(result))
    for statistic in filter(None, (operands.rstd, operands.mean)):
        maker(result).append(statistic)
    result.target, result.args = NORMALISED, (*operands, norm.kind)


def follow_forward(graph: fx.Graph, saved: Container[str]) -> None:
    """In another trace of a program, change the norms that forward changed. `saved` holds the names of its values."""
    for result in graph.find_nodes(op="call_function", target=operator.getitem):
        if any(mark in saved for mark in _marks(result)):
            make_elementwise(result)


def _marks(result: fx.Node) -> list[str]:
    return [f"scale of {name}" for name in names_of(result)]
