"""Trace a program and then its derivatives, one after the other, into one graph.

    y = program(x)
    first = grad(y, x, seeds, create_graph=True)
    second = grad(first, [x, seeds], more_seeds)

Autograd itself does this on the program as written, so `detach`, `no_grad` and custom functions hold at every order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.base.options import Options
from gk_backend.compat import operators, retrace
from gk_backend.compat.ambient import Ambient, Autocast, under_autocast
from gk_backend.compat.aot_node import Calling
from gk_backend.compat.eager_strides import as_in_eager
from gk_backend.compat.retrace import Symbols
from gk_backend.compat.traced import ancestors
from gk_backend.frontend.decompositions import decompositions
from gk_backend.gradients.dropout import seed_dropouts
from gk_backend.gradients.joint import outputs_of
from gk_backend.gradients.names import Namer, add_names
from gk_backend.gradients.signature import Signature


class Step(NamedTuple):
    """One backward pass. Its inputs are the program's inputs, its results, and the seeds of each step before.

    No gradient flows on past a result that is wanted.
    """

    seeded: tuple[int, ...]  # among the results of the step before
    wanted: tuple[int, ...]  # among the inputs
    tracked: tuple[bool, ...] | None  # which seeds require gradients; None without `create_graph`
    autocast: Autocast


@dataclass(frozen=True)
class Source:
    """A Dynamo graph, as AOTAutograd's node calls it."""

    module: fx.GraphModule
    calling: Calling
    signature: Signature
    ambient: Ambient
    options: Options


@dataclass
class Tape:
    """The fields describe the last step."""

    symbols: Symbols
    module: Any = None
    seeds: list[fx.Node] = field(default_factory=list)
    nodes: list[fx.Node] = field(default_factory=list)
    gradients: list[fx.Node] = field(default_factory=list)
    differentiable: list[bool | None] = field(default_factory=list)  # None for an input that gets no gradient


def record(source: Source, steps: Sequence[Step], values: Sequence[float]) -> Tape:
    with source.ambient.restored(), retrace.apart_from_the_caller(), as_in_eager():
        symbols, stand_ins = source.signature.stand_ins(values)
        tape, namer = Tape(symbols), Namer()

        def run(graph: fx.Graph, inputs: list[Any]) -> list[torch.Tensor]:
            for position, node in enumerate(graph.find_nodes(op="placeholder"), source.calling.tokens):
                add_names(node, f"input {position}")
            results = source.calling.run(source.module, inputs)
            inputs += results
            program.extend(filter(torch.is_tensor, retrace.frozen(results)))
            for order, step in enumerate(steps):
                namer.note_numbers(graph.nodes)
                ends = [results[position] for position in step.seeded]
                seeds = _seeds(graph, ends, step, order, tape)
                earlier = len(graph.nodes)
                with under_autocast(step.autocast):
                    results = retrace.gradients(
                        ends, [inputs[at] for at in step.wanted], seeds, step.tracked is not None
                    )
                inputs += seeds
            tape.nodes = list(graph.nodes)[earlier:]
            tape.differentiable = [None if result is None else result.requires_grad for result in results]
            return [*program, *retrace.frozen([result for result in results if result is not None])]

        program: list[torch.Tensor] = []
        tape.module = retrace.functional_graph(run, stand_ins, symbols, decompositions(source.options.disables))
    graph = tape.module.graph
    for node in filter(operators.takes_a_token, graph.nodes):
        node.update_arg(0, None)  # or each effect would need all those of the earlier steps
    seed_dropouts(graph, source.options, ancestors(outputs_of(graph)[: len(program)]))
    namer.name(list(graph.nodes), ancestors(outputs_of(graph)[: len(program)]))
    tape.gradients = outputs_of(graph)[len(program) :]
    return tape


def _seeds(graph: fx.Graph, ends: list[torch.Tensor], step: Step, order: int, tape: Tape) -> list[torch.Tensor]:
    """They are made inside the trace, because their sizes may depend on data."""
    seeds, tape.seeds = [], []
    for position, end in enumerate(ends):
        like = torch.empty(end.shape, dtype=end.dtype, device=end.device) if end.is_sparse else end  # seeds are dense
        seeds.append(torch.empty_like(like, requires_grad=bool(step.tracked and step.tracked[position])))
        tape.seeds.append(graph.find_nodes(op="call_function", target=torch.ops.aten.empty_like.default)[-1])
        add_names(tape.seeds[-1], f"seed {position} of step {order}")
    return seeds
