"""`gk_backend.compile`: `torch.compile`, with the tracing that keeps a model in few graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from gk_backend.backend import graphkernel
from gk_backend.compat import fuller_tracing, traced_gradients, unknown_sizes
from gk_backend.pipeline.cuts import must_be_cut
from gk_backend.pipeline.driver import is_raised_on_request

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compile(model: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Takes the arguments of `torch.compile` but `backend`, and gives what that gives.

    Sizes that depend on data and `torch.autograd.grad` stay in the graph, and a break cuts it only where it stands.
    """
    if "backend" in kwargs:
        raise TypeError("gk_backend.compile takes no backend; for another one, call torch.compile")
    if model is None:
        return partial(compile, **kwargs)
    with fuller_tracing.for_new_wrappers():
        return torch.compile(model, backend=graphkernel_whole, **kwargs)


def graphkernel_whole(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Dynamo keeps the graphs of two backends apart."""
    return for_fuller_tracing(partial(graphkernel, options=options, mode=mode), module, inputs)


def for_fuller_tracing(backend: Backend, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    unknown_sizes.refuse_doubtful_copies(module)
    if traced_gradients.calls_in(module):
        traced_gradients.guard_or_refuse(module, must_be_cut(module))
    try:
        return backend(module, inputs)
    except Exception as error:
        if is_raised_on_request(error):
            fuller_tracing.make_final(error)
        raise
