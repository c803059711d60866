"""The entry point of `torch.compile(model, backend="graphkernel")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from gk_backend.base.options import Options
from gk_backend.compat import aot
from gk_backend.frontend.decompositions import decompositions
from gk_backend.frontend.importer import import_graph
from gk_backend.frontend.recompute import partition
from gk_backend.pipeline.driver import compile_program


def graphkernel(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    parsed = Options.parse({**(options or {}), **({"mode": mode} if mode else {})})

    def compile_graph(graph: fx.GraphModule, kind: str) -> aot.Boxed:
        return compile_program(partial(import_graph, graph, kind), kind, parsed)

    return aot.trace(module, inputs, compile_graph, partition, decompositions(parsed.disables))
