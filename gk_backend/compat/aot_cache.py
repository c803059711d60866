"""Keep compiled graphs in AOTAutograd's cache, which takes only Inductor's kinds of compiler and of result."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes


class _Entry(OutputCode):
    """A boxed callable. One that refuses to be pickled is left out of the cache, silently."""

    def __init__(self, compiled: Any) -> None:
        self.compiled, self.pickled, self._boxed_call = compiled, b"", True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.compiled(inputs)

    def prepare_for_serialization(self) -> None:
        """Called on a copy."""
        try:
            with _disable_current_modes():  # constants are real tensors
                self.compiled, self.pickled = None, pickle.dumps(self.compiled)
        except Exception as error:
            raise autograd_cache.BypassAOTAutogradCache(str(error)) from error

    def post_compile(self, *_: Any, **__: Any) -> None:
        with _disable_current_modes():
            self.compiled, self.pickled = pickle.loads(self.pickled), b""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def would_go_stale(module: torch.fx.GraphModule) -> bool:
    """An entry lacks the guard on a symbolic float that tracing made a constant, so a hit would keep its old value."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(value, torch.SymFloat) for value in values)


def cacheable(compiler: Callable[..., Any]) -> Callable[..., Any]:
    return SerializableAOTDispatchCompiler(_Entry, lambda graph, inputs: _Entry(compiler(graph, inputs)))


@contextmanager
def keyed_by(key: str) -> Iterator[None]:
    """AOTAutograd's own key covers the graph, its inputs and PyTorch's settings, but nothing of the backend."""
    tag = torch.compiler.config.cache_key_tag + key
    with (
        config.patch(bundled_autograd_cache=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        patch.object(autograd_cache, "autograd_cache_key", partial(_quick_key, autograd_cache.autograd_cache_key)),
    ):
        yield


def _quick_key(full_key: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The full key imports Inductor's code generators and hashes the files of PyTorch and Triton, for over a second."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_initialized() else None
    with (
        patch.object(codecache, "init_backend_registration", lambda: None),
        patch.object(codecache, "torch_key", lambda: f"{torch.__version__} {torch.version.git_version}".encode()),
        patch.object(codecache.CacheBase, "get_system", lambda: {"device": gpu}),
    ):
        return full_key(*args, **kwargs)
