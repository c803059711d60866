"""When a `torch.autograd.grad` in Dynamo's graph gives what eager's does: it cannot see beyond the graph's inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import install_guard

from gk_backend.compat import traced
from gk_backend.compat.fuller_tracing import GradientRefused


def calls_in(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="call_function", target=torch.autograd.grad)


def guard_or_refuse(module: fx.GraphModule, must_be_cut: bool) -> None:
    if must_be_cut:
        raise GradientRefused("the graph must be cut, and `torch.autograd.grad` needs the whole of it")
    inputs = {node for node in module.graph.find_nodes(op="placeholder") if traced.has_gradient(node)}
    for call in calls_in(module):
        asked = traced.storages_of(call.args[1] if len(call.args) > 1 else call.kwargs["inputs"])
        targets = {node for node in inputs if traced.storages_of(node) & asked}
        for node in targets:
            _require(node, _is_unwatched, "an input of `torch.autograd.grad` has a hook or retains its gradient")
        # The history of any other input may lead to a target too.
        for node in (node for node in inputs & traced.ancestors([call]) if targets - {node}):
            _require(node, _is_leaf, "`torch.autograd.grad` goes back beyond an input of the graph")


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf


def _is_unwatched(tensor: torch.Tensor) -> bool:
    return not (tensor._backward_hooks or tensor.retains_grad)


def _require(node: fx.Node, holds: Callable[[torch.Tensor], bool], otherwise: str) -> None:
    argument = node.meta["grapharg"]
    if not holds(argument.example):
        raise GradientRefused(otherwise)

    def traced_gradient(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [otherwise], None)

    install_guard(argument.source.make_guard(traced_gradient))
