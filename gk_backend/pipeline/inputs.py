"""What is known of a graph's inputs beyond their types. Backward learns it from forward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gk_backend.base.context import Declared
from gk_backend.compat import cuda_graphs
from gk_backend.frontend.importer import view_chain
from gk_backend.ir.graph import LiteGraph
from gk_backend.runtime import plans
from gk_backend.symbolic import sizes

_PLAIN = torch.Tensor, torch.nn.Parameter


class Input(NamedTuple):
    static: bool = False  # its address never changes
    has_hubs: bool | None = None  # None unless the first call's tensor is a declared index


class Inputs:
    """Serves the graphs of one Dynamo graph, forward first."""

    def __init__(self, given: Sequence[Any] = (), target: str = "auto") -> None:
        on_gpu = (n for n, x in enumerate(given) if type(x) in _PLAIN and (x.is_cuda or target == "triton"))
        self._count, self.declared = len(given), plans.declared_among(given, list(on_gpu))
        #: Dynamo marks them as static, but its marks do not reach a piece of its graph.
        self._parameters = {n for n, x in enumerate(given) if isinstance(x, torch.nn.Parameter)}
        self._saved: dict[str, Input] = {}
        self.hints: sizes.Hints = {}  # of the sizes that forward hands on
        self.has_fallen_back = False
        self.replayed_on: int | None = None  # the GPU that replays forward

    def noted(self, graph: LiteGraph) -> LiteGraph:
        """Backward takes over forward's guesses at the sizes that depend on data."""
        if graph.name == "forward":
            self.hints = {s: graph.hint(s) for s in sizes.symbols_in([[n.shape, n.op] for n in graph.outputs])}
        return graph

    def of(self, module: fx.GraphModule, kind: str) -> tuple[tuple[int, ...], Declared]:
        """The positions of a graph's static inputs, and its declared indices."""
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        if kind == "backward":
            known = {node: self._saved.get(node.name, Input()) for node in placeholders}
        else:
            # AOTAutograd may have merged, split or added inputs. A wrong guess costs only a second program.
            is_as_given = len(placeholders) == self._count
            declared = dict(self.declared) if is_as_given else {}
            static = {*cuda_graphs.static_inputs(), *(self._parameters if is_as_given else ())}
            known = {node: Input(n in static, declared.get(n)) for n, node in enumerate(placeholders)}
            results = module.graph.output_node().all_input_nodes
            self._saved = {node.name: known.get(view_chain(node)[-1], Input()) for node in results}
        numbered = list(enumerate(known.values()))
        return (
            tuple(position for position, each in numbered if each.static),
            tuple((position, each.has_hubs) for position, each in numbered if each.has_hubs is not None),
        )
