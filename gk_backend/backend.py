"""The entry point of `torch.compile(model, backend="graphkernel")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from gk_backend.base.options import Options
from gk_backend.compat import aot, operators
from gk_backend.compat.partitioner import default_partition, rename_size_inputs
from gk_backend.frontend.costly_calls import warn_of_costly_calls
from gk_backend.frontend.decompositions import decompositions
from gk_backend.frontend.recompute import partition
from gk_backend.pipeline import progress
from gk_backend.pipeline.cache_key import cache_key
from gk_backend.pipeline.driver import compile_fx, is_too_large
from gk_backend.pipeline.inputs import Inputs
from gk_backend.pipeline.streams import compiled_by_stream, uses_streams
from gk_backend.runtime import cache


def graphkernel(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    return _compiled(module, inputs, parse_options({**(options or {}), **({"mode": mode} if mode else {})}))


def _compiled(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    if uses_streams(module):
        # Replays share their memory, so two of them must not run at once.
        return compiled_by_stream(module, inputs, partial(_compiled, options=options.without_replay()), options)
    known = Inputs(inputs, options.target)
    warn_of_costly_calls(module)
    key = cache_key(options, {value.device for value in inputs if isinstance(value, torch.Tensor)}, known.declared)
    compile_graph = partial(compile_fx, options=options, inputs=known)
    with progress.showing("tracing"):
        kept_in = None if key is None else (cache, key)
        return aot.trace(module, inputs, compile_graph, _partition, decompositions(options.disables), kept_in)


def _partition(joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """A graph too large for a minimum cut saves what eager saves."""
    rename_size_inputs(joint.graph)
    return (default_partition if is_too_large(joint) else partition)(joint, inputs, **kwargs)


def parse_options(given: Mapping[str, Any] | None) -> Options:
    """In a PyTorch program, `disable_ops` names PyTorch's ops."""
    options = Options.parse(given)
    for name in options.disable_ops:
        try:
            operators.resolve(name if "." in name else f"aten.{name}")
        except AttributeError:
            raise ValueError(
                f"{name!r} is not a value of disable_ops; the values are the names of ops under torch.ops, "
                "such as 'aten.add.Tensor', 'aten.add' or 'add'"
            ) from None
    return options


def plan_only(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
    """Take forward and backward through the pipeline for its listeners' sake, and build nothing."""
    plan_graph = partial(compile_fx, options=options, inputs=Inputs(inputs, options.target), build=False)
    with progress.showing("tracing"):
        aot.trace(module, inputs, plan_graph, _partition, decompositions(options.disables), backward_now=True)
