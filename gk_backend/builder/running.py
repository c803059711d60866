"""The entry points for hand-built graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch

from gk_backend.base.context import Context
from gk_backend.base.options import Options
from gk_backend.builder.expand import expand, own_outputs
from gk_backend.builder.library_calls import copies_as_calls, forbidden_ops_as_calls
from gk_backend.builder.parsing import parse_size
from gk_backend.builder.parts import as_declared, as_stored
from gk_backend.builder.signature import Signature
from gk_backend.builder.written import Written
from gk_backend.compat.ambient import allows_tf32
from gk_backend.compat.aot import Boxed
from gk_backend.ir.graph import CPU, LiteGraph
from gk_backend.pipeline.driver import compile_program
from gk_backend.pipeline.replanning import by_sizes


def compile_graph(graph: LiteGraph[Written], options: Mapping[str, Any] | None = None) -> GraphFunction:
    """A function from the graph's inputs to a tuple of its outputs. It compiles at its first call on each device."""
    return GraphFunction(graph, Options.parse(options))


def infer_shapes(graph: LiteGraph[Written], jit: bool = True) -> ShapeInference:
    """A function from the shapes of the inputs to those of the outputs: generated code, or else an interpreter."""
    return ShapeInference(graph, jit)


class ShapeInference:
    """Takes one shape for each input, as separate arguments or as one list."""

    def __init__(self, graph: LiteGraph[Written], jit: bool) -> None:
        shapes = [node.shape for node in getattr(graph, "outputs", ())]
        self._signature = Signature(graph, [parse_size(extent) for shape in shapes for extent in shape], jit)
        self._cuts = [slice(*ends) for ends in pairwise(accumulate(map(len, shapes), initial=0))]
        self._has_inputs = bool(graph.inputs)

    def __call__(self, *shapes: Any) -> tuple[tuple[int, ...], ...]:
        if len(shapes) == 1 and isinstance(shapes[0], (list, tuple)):
            is_list = hasattr(shapes[0][0], "__len__") if shapes[0] else not self._has_inputs
            shapes = tuple(shapes[0]) if is_list else shapes
        return tuple(map(self._signature(shapes).__getitem__, self._cuts))


class GraphFunction:
    """Gives the compiled program what it assumes: contiguous tensors of the right types, and no hidden aliases."""

    def __init__(self, graph: LiteGraph[Written], options: Options) -> None:
        self._signature = Signature(graph)
        self.graph, self.options = graph, options
        self._assigned = [graph.inputs.index(parameter) for parameter, _ in graph.writes]
        self._compiled: dict[tuple[torch.device, bool, bool], Boxed] = {}

    def __call__(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        device = self._checked_device(arguments)
        symbols = self._signature([argument.shape for argument in arguments])
        key = device, torch.are_deterministic_algorithms_enabled(), allows_tf32()
        if key not in self._compiled:
            self._compiled[key] = self._compile(device, symbols)
        autocast = torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else None
        with torch.no_grad(), autocast or nullcontext():
            tensors = [argument.resolve_conj().resolve_neg().contiguous() for argument in arguments]
            for position in [position for position in self._assigned if _overlaps_another(tensors, position)]:
                tensors[position] = tensors[position].clone()
            results = self._compiled[key]([*symbols, *map(as_stored, tensors)])
            for position in self._assigned:
                if tensors[position] is arguments[position]:
                    torch.autograd.graph.increment_version(arguments[position])
                else:
                    arguments[position].copy_(tensors[position])
        return tuple(as_declared(x, node.dtype) for x, node in zip(results, self.graph.outputs, strict=True))

    def _checked_device(self, arguments: Sequence[Any]) -> torch.device:
        self._signature.check_count(len(arguments))
        error = self._signature.error
        for position, (argument, parameter) in enumerate(zip(arguments, self.graph.inputs, strict=True)):
            if not isinstance(argument, torch.Tensor):
                raise error(position, f"is a {type(argument).__name__}, not a tensor")
            if argument.dtype != parameter.dtype:
                raise error(position, f"has dtype {argument.dtype}, but it must be {parameter.type}")
            if argument.layout != torch.strided or argument.is_nested:
                raise error(position, "is not a dense tensor")
            if not (argument.is_cpu or argument.is_cuda):
                raise error(position, f"is on the device {argument.device}, which is neither a CPU nor a CUDA device")
            if argument.device != arguments[0].device:
                first = f"{self.graph.inputs[0].name!r} is on {arguments[0].device}"
                raise error(position, f"is on the device {argument.device}, but {first}")
        for position in self._assigned:
            steps = zip(arguments[position].shape, arguments[position].stride(), strict=True)
            if arguments[position].numel() and any(extent > 1 and stride == 0 for extent, stride in steps):
                raise error(position, "is assigned to, but several of its elements share one address")
        return arguments[0].device if arguments else CPU

    def _compile(self, device: torch.device, symbols: Sequence[int]) -> Boxed:
        hints = dict(zip(self._signature.symbols, symbols, strict=True))
        graph = expand(self.graph, device, hints, self._signature.equalities)
        return by_sizes(graph, self._planned(graph), self._planned)

    def _planned(self, expanded: LiteGraph) -> Boxed:
        def source(context: Context) -> LiteGraph:
            graph = own_outputs(forbidden_ops_as_calls(expanded, context.options))
            return graph if context.options.opt_level else copies_as_calls(graph)

        return compile_program(source, "inference", Context(self.options))


def _overlaps_another(tensors: Sequence[torch.Tensor], position: int) -> bool:
    start = tensors[position].data_ptr()
    stop = start + tensors[position].nbytes
    return sum(start - other.nbytes < other.data_ptr() < stop for other in tensors) > 1
