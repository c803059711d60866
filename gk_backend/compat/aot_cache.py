"""Keep compiled graphs in AOTAutograd's cache, which takes only Inductor's kinds of compiler and of result."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.symbol import SymT, symbol_is_type

from gk_backend.compat.operators import graphs_in, is_foreign
from gk_backend.compat.store import Store

#: Entries under one key, which differ in their guards on sizes.
MOST_ENTRIES = 8


class _Entry(OutputCode):
    """A boxed callable. One that refuses to be pickled is left out of the cache, silently."""

    def __init__(self, compiled: Any, reusable: bool) -> None:
        self.compiled, self.reusable, self.pickled, self._boxed_call = compiled, reusable, b"", True

    __call__ = property(attrgetter("compiled"))  # spares each call a Python frame

    def prepare_for_serialization(self) -> None:
        """Called on a copy."""
        if not self.reusable or _guards_a_float():
            raise autograd_cache.BypassAOTAutogradCache("the graph depends on something that its key lacks")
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


def calls_foreign_code(module: fx.GraphModule) -> bool:
    """The key has only the name of a library's op, not its formulas. A Triton kernel is a number of this process."""
    return any(is_foreign(node.target) for graph in graphs_in(module) for node in graph.nodes)


def _guards_a_float() -> bool:
    """An entry keeps only its guards on sizes. If tracing looked at a float's value, a hit would assume that value."""
    fake_mode = TracingContext.get().fake_mode
    guards = fake_mode.shape_env.guards if fake_mode and fake_mode.shape_env else ()
    return any(symbol_is_type(symbol, SymT.FLOAT) for guard in guards for symbol in guard.expr.free_symbols)


def cacheable(compiler: Callable[..., Any]) -> Callable[..., Any]:
    def compile_entry(graph: fx.GraphModule, inputs: Sequence[Any]) -> _Entry:
        return _Entry(compiler(graph, inputs), reusable=not calls_foreign_code(graph))

    return SerializableAOTDispatchCompiler(_Entry, compile_entry)


@contextmanager
def kept_in(store: Store, key: str, note_key: Callable[[str], None]) -> Iterator[None]:
    """AOTAutograd's own key covers the graph, its inputs and PyTorch's settings, but nothing of the backend.

    `note_key` is given the whole key, if an entry is found or added.
    """
    tag, cache = torch.compiler.config.cache_key_tag + key, autograd_cache.AOTAutogradCache
    with (
        config.patch(bundled_autograd_cache=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        patch.object(autograd_cache, "autograd_cache_key", partial(_quick_key, autograd_cache.autograd_cache_key)),
        patch.object(cache, "find_guarded_entry", staticmethod(partial(_find, store, note_key))),
        patch.object(cache, "generate_guards_expression", staticmethod(_all_guards)),
        patch.object(cache, "_write_to_local_cache", staticmethod(partial(_add, store, note_key))),
    ):
        yield


def _all_guards(entry: Any) -> str | None:
    """PyTorch's own text loses guards: it brackets no `or`, and skips each that names a size that was fixed later."""
    fake_mode, inputs = TracingContext.get().fake_mode, entry.forward_symints
    if not (fake_mode and (shape_env := fake_mode.shape_env)):
        return None
    known = {symbol for size in inputs for symbol in size.node.expr.free_symbols}
    guards = [guard for guard in shape_env.guards if shape_env.replace(guard.expr).free_symbols <= known]
    sources = [LocalSource(f"t{position}") for position in range(len(inputs))]
    return " and ".join(f"({text})" for text in shape_env.produce_guards(inputs, sources, guards=guards)) or None


def _entries(store: Store, key: str) -> list[bytes]:
    content = store.read(key)
    return pickle.loads(content) if content else []


def _add(store: Store, note_key: Callable[[str], None], key: str, content: bytes) -> None:
    note_key(key)
    store.write(key, pickle.dumps([content, *_entries(store, key)][:MOST_ENTRIES]))


def _find(
    store: Store,
    note_key: Callable[[str], None],
    key: str,
    local: bool,
    remote: Any,
    holds: Callable[[str, Any], bool],
    hints: Any,
) -> tuple[Any, bytes | None, dict[str, str]]:
    for content in _entries(store, key) if local else ():
        entry = pickle.loads(content)
        if not entry.guards_expr or holds(entry.guards_expr, hints):
            note_key(key)
            return entry, content, {"cache_status_detailed": "hit"}
    return None, None, {"cache_status_detailed": "full_miss"}


def _quick_key(full_key: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The full key imports Inductor's code generators and hashes the files of PyTorch and Triton, for over a second."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_initialized() else None
    with (
        patch.object(codecache, "init_backend_registration", lambda: None),
        patch.object(codecache, "torch_key", lambda: f"{torch.__version__} {torch.version.git_version}".encode()),
        patch.object(codecache.CacheBase, "get_system", lambda: {"device": gpu}),
        patch.dict(vars(codecache.config), _cache_config_serializer=None),
    ):
        return full_key(*args, **kwargs)
