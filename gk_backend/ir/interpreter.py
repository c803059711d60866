"""Runs a LiteGraph on its ops' references: the oracle for every pass, and the fallback for a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import bind


def interpret(graph: LiteGraph, inputs: Sequence[Any], known: Mapping[sympy.Symbol, int] | None = None) -> list[Any]:
    """The outputs. Written parameters change once everything has been computed."""
    symbols = dict(known or {})
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    _observe(values, symbols)

    def value_of(node: Node) -> Any:
        if node not in values:
            unknown = 0 if node.is_barrier else None  # its own sizes are known only once it has run
            op = node.op.resized(lambda size: sizes.evaluate(size, symbols, unknown))
            values[node] = op.reference(node.device, *map(value_of, node.inputs))
            if node.is_barrier:
                _observe({node: values[node]}, symbols)
        return values[node]

    for node in sorted(graph.ordered_nodes(), key=lambda node: node.is_final):
        value_of(node)
    outputs = [value_of(node) for node in graph.outputs]
    for parameter, value in [(parameter, value_of(node).clone()) for parameter, node in graph.writes]:
        values[parameter].copy_(value)
    values.clear()  # `value_of` refers to itself, so the tensors would wait for the garbage collector
    return outputs


class Interpreted:
    """Computes a subgraph's one output on PyTorch's ops, as a new contiguous tensor."""

    def __init__(self, graph: LiteGraph) -> None:
        nodes = {node for op in graph.ops for node in (op, *op.inputs)}.union(graph.inputs)
        self.graph, self.__name__ = graph, graph.name
        #: A call gives the value of each.
        self.symbols = sorted(sizes.symbols_in([[node.shape, node.op] for node in nodes]), key=str)

    def __call__(self, operands: Sequence[torch.Tensor], values: Sequence[int]) -> torch.Tensor:
        (result,) = interpret(self.graph, operands, dict(zip(self.symbols, values, strict=True)))
        borrowed = any(result.untyped_storage() is operand.untyped_storage() for operand in operands)
        return result.clone(memory_format=torch.contiguous_format) if borrowed else result.contiguous()

    def __repr__(self) -> str:
        return self.__name__


def _observe(values: Mapping[Node, Any], symbols: dict[sympy.Symbol, int]) -> None:
    pairs: list[tuple[sizes.Size, int]] = []
    for node, value in values.items():
        if node.size is not None:
            pairs.append((node.size, value))
        elif isinstance(value, torch.Tensor):
            pairs += zip(node.shape, value.shape, strict=False)
            pairs += zip(node.strides, value.stride(), strict=False) if node.strides else ()
    bind([expected for expected, _ in pairs], [actual for _, actual in pairs], symbols)
