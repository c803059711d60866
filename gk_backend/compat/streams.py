"""How Dynamo records a program's streams: as notes on nodes, and as numbers in a table of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import graph_bytecode_inputs as table
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing, to_fake_tensor
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._pytree import tree_map_only

from gk_backend.compat import traced
from gk_backend.compat.eager_strides import as_in_eager
from gk_backend.compat.operators import graphs_in
from gk_backend.compat.patch_kinds import swapped


def stream_number(node: fx.Node) -> int | None:
    """Of the innermost `with stream:` around a node."""
    return node.meta.get("custom", {}).get("stream")


def without_stream_notes(module: fx.GraphModule) -> fx.GraphModule:
    """Changes the module and its subgraphs. AOTAutograd would answer the notes with synchronisation of its own."""
    for node in (node for graph in graphs_in(module) for node in graph.nodes if "custom" in node.meta):
        node.meta["custom"] = {key: note for key, note in node.meta["custom"].items() if key != "stream"}
    return module


def stream_numbered(number: int) -> torch.Stream:
    return table.get_external_object_by_index(number)


def handles_a_stream(node: fx.Node) -> bool:
    """Whether a node gives or takes a stream or an event."""
    values = map(traced.value, (node, *node.all_input_nodes))
    is_stream_op = str(node.target).startswith("streams.") and node.op == "call_function"
    return is_stream_op or any(isinstance(value, (torch.Stream, torch.Event)) for value in values)


def as_fake(value: Any) -> Any:
    """With the symbols that Dynamo gave it, in the mode that the backend traces in."""
    return tree_map_only(torch.Tensor, lambda tensor: to_fake_tensor(tensor, _fake_mode()), value)


def run_on_fakes(module: fx.GraphModule, operands: Sequence[Any]) -> Sequence[Any]:
    """A checkpoint around the program must not count what this saves."""
    mode, unhooked = _fake_mode(), _disable_saved_tensors_hooks_during_tracing()
    lenient = swapped(mode, "allow_non_fake_inputs", True)
    with mode, lenient, enable_python_dispatcher(), unhooked, as_in_eager():
        results = PropagateUnbackedSymInts(module).run(*operands)
    mode.shape_env.pending_fresh_unbacked_symbols.clear()  # or the next trace would have to account for them
    return results


def _fake_mode() -> Any:
    return TracingContext.get().fake_mode
