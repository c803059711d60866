"""A joint graph holds forward and backward together. These are the facts that its split rests on."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from gk_backend.compat import partitioner, symbols
from gk_backend.compat.traced import ancestors


class Joint:
    def __init__(self, graph: fx.Graph, result_count: int) -> None:
        self.graph = graph
        outputs = outputs_of(graph)
        self.results: list[fx.Node] = [node for node in outputs[:result_count] if isinstance(node, fx.Node)]
        self.gradients: list[Any] = outputs[result_count:]
        self.seeds = [node for node in graph.find_nodes(op="placeholder") if partitioner.is_tangent(node)]
        self.inputs = [node for node in graph.find_nodes(op="placeholder") if partitioner.is_primal(node)]
        self.backward_writes = [node for node in graph.nodes if partitioner.writes_in_backward(node)]
        #: The values of the program itself, also those that only backward reads.
        self.forward = ancestors([*self.results, *filter(partitioner.is_traced_in_forward, graph.nodes)])
        self.backward = ancestors([*self.gradients, *self.backward_writes]) - self.forward
        #: For each value that depends on seeds, a bit for each of them.
        self.seeded: dict[fx.Node, int] = {seed: 1 << position for position, seed in enumerate(self.seeds)}
        for node in graph.nodes:
            for operand in node.all_input_nodes if node in self.backward else ():
                if operand in self.seeded:
                    self.seeded[node] = self.seeded.get(node, 0) | self.seeded[operand]
        written = partitioner.mutated_inputs(graph)
        self.overwritten = {node for node in graph.nodes if base_of(node) in written} if written else set()


def outputs_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def maker(node: fx.Node) -> fx.Node:
    """The op that computes a value, which may be one of several."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: fx.Node) -> bool:
    """As autograd sees it: the result of `_unsafe_view` has a version counter of its own."""
    return getattr(maker(node).target, "is_view", False)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(item, torch.Tensor)]


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def reads_a_size(node: fx.Node) -> bool:
    """From a tensor's shape or its contents, and not from other sizes."""
    return symbols.is_size(node.meta.get("val")) and any(map(tensors, node.all_input_nodes))


def is_inexact(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors(node))


def elements(node: fx.Node) -> int:
    """How many elements a value occupies, so that an expanded axis counts once."""
    tensor = tensors(node)[0]
    strides = tensor.stride() if tensor.layout == torch.strided else (1,) * tensor.dim()
    extents = [size for size, step in zip(tensor.shape, strides, strict=True) if not isinstance(step, int) or step]
    return math.prod(map(partitioner.generous_hint, extents))


def occupied_bytes(node: fx.Node) -> int:
    return elements(node) * tensors(node)[0].element_size()
