"""Compile each piece of a Dynamo graph by itself. `cuts.py` says what the pieces are.

y = x + 1                           y = piece_0(x)
side.wait_stream(main)       ->     side.wait_stream(main)
with side: z = softmax(y * 2)       with side: z = piece_1(y)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from gk_backend.base.errors import warn_once
from gk_backend.base.options import Options
from gk_backend.compat import custom_functions, streams, traced
from gk_backend.compat.as_written import as_written
from gk_backend.compat.layouts import layouts_hold
from gk_backend.pipeline import aliases, cuts
from gk_backend.pipeline.driver import excuse

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any] | None]
_SHARED = "It comes after a cut, and writes one of several views of a tensor."


def compiled_in_pieces(
    module: fx.GraphModule, inputs: Sequence[Any], backend: Backend, options: Options
) -> fx.GraphModule:
    custom_functions.mend(module)
    for second, first in aliases.renamed_views(module).items():
        module.graph.output_node().replace_input_with(second, first)
    if cuts.spans_pieces(module):
        cause = "Its streams or its results need it cut, but it has hooks or derivatives of its own, which cannot be."
        warn_once(cause, f"a graph runs without generated kernels. {cause}")
        return _in_pieces(module)

    def compiled(piece: fx.GraphModule, operands: Sequence[Any]) -> Callable[..., Any] | None:
        try:
            return backend(piece, operands)
        except Exception as error:  # AOTAutograd refuses some inputs that share memory, as a cut can make them
            excuse(error, options)
        return None

    return _in_pieces(module, inputs, compiled)


def as_dynamo_gave_it(module: fx.GraphModule) -> fx.GraphModule:
    """The graph as Dynamo gave it, on the streams that the program chose."""
    custom_functions.mend(module)
    return _in_pieces(module) if cuts.uses_streams(module) else as_written(module)


def _in_pieces(module: fx.GraphModule, inputs: Sequence[Any] = (), backend: Backend | None = None) -> fx.GraphModule:
    """With no backend, the pieces run as they were traced."""
    graph, parts = fx.Graph(), dict[str, Any]()
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    # A piece needs the symbols themselves to make sense of a size such as `n // 2`.
    symbols = [node for node in copies if isinstance(traced.value(node), torch.SymInt)] if backend else []
    fakes = dict(zip(copies, map(streams.as_fake, inputs), strict=False))

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node], parts[node.name] = graph.get_attr(node.name), _attribute(node)
        return copies[node]

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        for number, job, nodes in cuts.pieces(module):
            piece, operands, results = _extracted(module, nodes, symbols)
            in_eager = as_written(piece)
            run: Callable[..., Any] = in_eager
            if backend and job == "steer":
                fakes.update({node: streams.as_fake(traced.value(node)) for node in results})
            elif backend:
                given = [fakes[node] for node in operands]
                compiled = backend(streams.without_stream_notes(piece), given) if job == "compute" else None
                before = traced.versions(given)
                fakes.update(zip(results, streams.run_on_fakes(piece, given), strict=True))
                if compiled and _writes_shared_memory(given, before):
                    warn_once(_SHARED, f"a part of a graph runs without generated kernels. {_SHARED}")
                elif compiled:
                    made = [at for at, node in enumerate(operands) if node.op != "placeholder"]
                    run = _guarded(compiled, in_eager, layouts_hold(given, made))
            name = f"piece_{len(parts)}"
            parts[name], call = _OnStream(run, number), graph.call_module(name, tuple(map(copied, operands)))
            copies.update({node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(results)})
    graph.call_function(_keep_alive, tuple(copies.values()))
    graph.node_copy(module.graph.output_node(), copied)
    return fx.GraphModule(parts, graph)


def _guarded(compiled: Callable[..., Any], in_eager: Callable[..., Any], holds: Callable[..., bool]) -> Any:
    """Dynamo checks only the inputs of the whole graph. An earlier piece may give other strides than were traced."""
    return lambda *operands: (compiled if holds(operands) else in_eager)(*operands)


def _writes_shared_memory(operands: Sequence[Any], versions: Sequence[int]) -> bool:
    """Views share a version counter. AOTAutograd writes an input last, which would outdate a view that it saved."""
    changed = zip(traced.tensors(operands), versions, traced.versions(operands), strict=True)
    written = [tensor for tensor, before, after in changed if before != after]
    return any(x.requires_grad for x in written) and len({*traced.storages(written)}) < len(written)


def _keep_alive(*values: Any) -> None:
    """The program may hold a tensor until another stream has read it. Freed at its last use, it could be reused."""


class _OnStream(torch.nn.Module):
    def __init__(self, piece: Callable[..., Any], number: int | None) -> None:
        super().__init__()
        self.piece, self.number = piece, number

    def forward(self, *operands: Any) -> Any:
        with nullcontext() if self.number is None else streams.stream_numbered(self.number):
            return self.piece(*operands)


def _attribute(node: fx.Node) -> Any:
    """A subgraph, such as the body of a checkpoint, has its own streams honoured."""
    value = cuts.held_by(node)
    return _in_pieces(value) if any(cuts.has_streams_of_its_own(value, user) for user in node.users) else value


def _is_held(node: fx.Node) -> bool:
    return node.op == "get_attr"


def _extracted(
    module: fx.GraphModule, nodes: Sequence[fx.Node], always: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module of their own, with what it takes, which begins with `always`, and what it gives."""
    graph, inside = fx.Graph(), set(nodes)
    outside = list(dict.fromkeys([*always, *(o for node in nodes for o in node.all_input_nodes if o not in inside)]))
    seconds = aliases.second_names(outside)
    operands = [node for node in outside if not _is_held(node) and node not in seconds]
    copies = {node: traced.placeholder_for(graph, f"operand_{at}", node) for at, node in enumerate(operands)}
    copies.update({second: copies[first] for second, first in seconds.items()})
    held = {node: _attribute(node) for node in outside if _is_held(node)}
    copies.update({node: graph.get_attr(node.name) for node in held})
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if not any(user.op == "output" for user in node.users):
            copies[node].meta[cuts.PRIVATE] = True
    results = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in results))
    called = {str(node.target): module.get_submodule(str(node.target)) for node in nodes if node.op == "call_module"}
    return fx.GraphModule({node.name: value for node, value in held.items()} | called, graph), operands, results
