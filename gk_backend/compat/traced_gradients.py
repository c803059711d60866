"""When a `torch.autograd.grad` in Dynamo's graph gives what eager's does: it cannot see beyond the graph's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._pytree import tree_leaves

from gk_backend.compat import patches, traced

#: A trace of this many nodes takes too long to be repeated twice, as Dynamo does if it meets a freed graph's results.
LONG_TRACE = 400
_CALLS = "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"
_FREES_THE_GRAPH = "`torch.autograd.grad` frees the graph of a large model, whose results may outlive it"


class GradientRefused(Exception):
    """A backend's answer to a graph whose `torch.autograd.grad` must run in eager."""


@contextmanager
def tracing() -> Iterator[None]:
    with (
        patches.TRACE_GRADIENTS.set_to(True),
        patches.TRACE_METHOD.replaced(_without_backward),
        patches.CHECKPOINT.replaced(_checkpoint),
    ):
        yield


def _without_backward(call_method: Any, tensor: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """A traced `Tensor.backward` would call no hook of a parameter."""
    with patches.TRACE_GRADIENTS.set_to(False) if name == "backward" else nullcontext():
        return call_method(tensor, tx, name, *args, **kwargs)


def _checkpoint(speculate: Any, tx: Any) -> Any:
    """Dynamo breaks the graph before a call that has failed in an earlier attempt. This one need not be tried."""
    entry = speculate(tx)
    may_break = len(tx.output.graph.nodes) > LONG_TRACE and tx.current_instruction.opname in _CALLS
    if may_break and _frees_the_graph(tx) and tx.should_compile_partial_graph() and not tx.maybe_has_backedge():
        entry._failed, entry.error_on_graph_break = True, False
        entry.reason = entry.reason or GraphCompileReason(_FREES_THE_GRAPH, [tx.frame_summary()])
    return entry


def _frees_the_graph(tx: Any) -> bool:
    """Whether the next call is of `torch.autograd.grad`, and surely does not ask to keep the graph."""
    call = tx.current_instruction
    has_names_on_top = call.opname.endswith("_KW")
    given = tx.stack[: len(tx.stack) - has_names_on_top]
    callee, arguments = given[: len(given) - call.arg][-2:], given[len(given) - call.arg :]
    if not any(vars(each.realize()).get("value") is torch.autograd.grad for each in callee):
        return False
    names = tx.stack[-1] if has_names_on_top else tx.kw_names
    named = dict(zip(reversed(names.as_python_constant() if names else ()), reversed(arguments), strict=False))
    flags = [*arguments[3 : len(arguments) - len(named)], *map(named.get, ("retain_graph", "create_graph"))]
    return all(flag is None or (flag.is_python_constant() and not flag.as_python_constant()) for flag in flags)


def calls_in(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="call_function", target=torch.autograd.grad)


def guard_or_refuse(module: fx.GraphModule, must_be_cut: bool) -> None:
    if must_be_cut:
        raise GradientRefused("the graph must be cut, and `torch.autograd.grad` needs the whole of it")
    if InstructionTranslator.current_tx().output.side_effects.tensor_hooks:  # Dynamo adds them after the graph
        raise GradientRefused("the function registers a hook that `torch.autograd.grad` may have to call")
    inputs = {node for node in module.graph.find_nodes(op="placeholder") if traced.has_gradient(node)}
    for call in calls_in(module):
        asked = traced.storages_of(*tree_leaves(call.args[1] if len(call.args) > 1 else call.kwargs["inputs"]))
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
