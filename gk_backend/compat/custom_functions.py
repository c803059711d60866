"""Dynamo traces a custom `autograd.Function` into a pair of subgraphs, which differ from eager in a few ways."""

from __future__ import annotations

import ast
import linecache
import re
from functools import lru_cache
from operator import getitem
from typing import Any

import torch
from torch import fx

from gk_backend.compat import traced
from gk_backend.compat.ambient import Autocast, autocast_now
from gk_backend.compat.operators import graphs_in, operator_name
from gk_backend.compat.places import Frame, frames_in

_APPLY = "autograd_function_apply"
_ONCE = "trying to differentiate twice a function that was marked with @once_differentiable"


def _calls(module: fx.GraphModule, name: str) -> list[Any]:
    nodes = (node for graph in graphs_in(module) for node in graph.nodes)
    return [node for node in nodes if getattr(node.target, "__name__", "") == name]


def is_custom_function(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == _APPLY


def is_hook(node: fx.Node) -> bool:
    return operator_name(node.target) == "higher_order.register_hook"


def own_backward(call: Any) -> tuple[fx.GraphModule | None, int]:
    """The code that a custom function or a hook runs in backward, and how many gradients lead its inputs."""
    if is_hook(call):
        return _body(call, 1), 1
    return (_body(call, 1), len(_returned_by(call)[0])) if is_custom_function(call) else (None, 0)


def is_entered_once(call: fx.Node) -> bool:
    """Whether it is a custom function with one result, which its backward does not read. It writes no input."""
    if not is_custom_function(call):
        return False
    results, saved = _returned_by(call)
    used = [results[user.args[1]] for user in call.users if user.users]
    is_read = traced.storages_of(*used) & traced.storages_of(*saved)
    return len(used) == 1 and not is_read and not any(map(traced.is_written, traced.tensors(call.args[2:])))


def is_one_function(module: fx.GraphModule) -> bool:
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and node.target is not getitem]
    return len(calls) == 1 and is_entered_once(calls[0]) and len(traced.results(module.graph)) == 1


def _body(call: Any, position: int) -> fx.GraphModule:
    return call.graph.owning_module.get_submodule(call.args[position].target)


def _returned_by(call: fx.Node) -> Any:
    """A custom function's results, and what it saves."""
    return _body(call, 0).graph.output_node().args[0]


def has_custom_function(module: fx.GraphModule) -> bool:
    return bool(_calls(module, _APPLY))


def backward_autocasts(module: fx.GraphModule) -> list[Autocast]:
    """States under which to try tracing backward. A custom function may work only under the one of its forward."""
    if not has_custom_function(module):
        return [()]
    entered: list[Any] = [(*node.args, None, True)[:3] for node in _calls(module, "_enter_autocast")]
    inner = [((kind, dtype or torch.get_autocast_dtype(kind)),) for kind, dtype, is_on in entered if is_on]
    return list(dict.fromkeys([(), autocast_now(), *inner]))


def mend(module: fx.GraphModule) -> None:
    """Have each custom function behave as in eager. Doing it twice changes nothing more."""
    for call in _calls(module, _APPLY):
        forward, backward = _body(call, 0), _body(call, 1)
        _detach_by_products(forward.graph, backward.graph)
        _follow_grad_mode(backward.graph, call)
        forward.recompile()
        backward.recompile()


def _detach_by_products(forward: fx.Graph, backward: fx.Graph) -> None:
    """torch 2.11 returns intermediates too. One that is the result itself, as after `float()`, would take its seed."""
    output: Any = forward.output_node()
    results, saved = output.args[0]
    results, values = list(results), [traced.value(node) for node in results]
    for at, (value, seed) in enumerate(zip(values, backward.find_nodes(op="placeholder"), strict=False)):
        if seed.name.startswith("unused") and torch.is_tensor(value) and any(value is each for each in values[:at]):
            with forward.inserting_before(output):
                results[at] = forward.call_method("detach", (results[at],))
    output.args = ((tuple(results), saved),)


def _follow_grad_mode(backward: fx.Graph, call: fx.Node) -> None:
    """Under `create_graph`, a custom backward records a graph."""
    switches = backward.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not switches or switches[0].args != (False,):
        return
    for switch in switches[0], switches[-1]:
        backward.erase_node(switch)
    # Dynamo drops the function's own `no_grad`, since gradients are off already. Its source lines remain.
    for node in list(backward.nodes):
        inside = _frames(node)[len(_frames(call)) :]
        if node.op.startswith("call") and torch.is_tensor(traced.value(node)):
            if any(file.endswith("function.py") and name == "wrapper" for file, _, name in inside):
                _pass_through(node, _differentiable_once)
            elif any(name == "decorate_context" or _is_in_no_grad(file, line) for file, line, name in inside):
                _pass_through(node, _constant)


def _frames(node: fx.Node) -> list[Frame]:
    return frames_in(node.meta.get("stack_trace") or "")


def _pass_through(node: fx.Node, function: Any) -> None:
    with node.graph.inserting_after(node):
        after = node.graph.call_function(function, (node,))
    after.meta = dict(node.meta)
    node.replace_all_uses_with(after, lambda user: user is not after)


def _constant(value: torch.Tensor) -> torch.Tensor:
    return value.detach() if torch.is_grad_enabled() else value


def _differentiable_once(value: torch.Tensor) -> torch.Tensor:
    raising: Any = torch._C._functions.DelayedError
    return raising(_ONCE, 1)(value) if torch.is_grad_enabled() and value.requires_grad else value


@lru_cache(maxsize=256)
def _is_in_no_grad(file: str, line: int) -> bool:
    blocks = (each for each in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(each, ast.With))
    around = (item for each in blocks if each.lineno < line <= (each.end_lineno or 0) for item in each.items)
    return any(re.search(r"no_grad\(|set_grad_enabled\(False", ast.unparse(item)) for item in around)
