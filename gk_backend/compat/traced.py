"""What Dynamo notes of the values in its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

_VALUE = "example_value"


def value(node: Any) -> Any:
    """As it was when tracing ended. Anything but a node stands for itself."""
    return node.meta.get(_VALUE) if isinstance(node, fx.Node) else node


def has_value(node: fx.Node) -> bool:
    return _VALUE in node.meta


def placeholder_for(graph: fx.Graph, name: str, node: fx.Node) -> fx.Node:
    made = graph.placeholder(name)
    made.meta[_VALUE] = value(node)
    return made


def tensors(nodes: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in tree_leaves(list(map(value, nodes))) if isinstance(each, torch.Tensor)]


def has_gradient(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors([node]))


def storages(values: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [torch.func.debug_unwrap(each).untyped_storage() for each in values if each.layout == torch.strided]


def storages_of(*nodes: Any) -> set[torch.UntypedStorage]:
    return {*storages(tensors(nodes))}


def results(graph: fx.Graph) -> list[fx.Node]:
    return graph.output_node().all_input_nodes


def ancestors(nodes: Iterable[Any], is_followed: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """With the nodes themselves. The search ends before any that is not followed."""
    found: set[fx.Node] = set()
    pending = [node for node in nodes if isinstance(node, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found and is_followed(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def aliased(node: fx.Node) -> fx.Node | None:
    """The operand that a node is a view of, or writes and returns."""
    out = node.kwargs.get("out")
    first = out if isinstance(out, fx.Node) else next(iter(node.all_input_nodes), None)
    return first if storages_of(node) & storages_of(first) else None


def is_view(node: Any) -> bool:
    return any(tensor._is_view() for tensor in tensors([node]))


def versions(nodes: Iterable[Any]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors(nodes)]


def is_written(tensor: torch.Tensor) -> bool:
    return any(versions([tensor]))


def is_plain(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (is_traceable_wrapper_subclass(tensor) or is_lazy)
