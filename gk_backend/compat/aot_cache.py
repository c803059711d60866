"""Keep compiled graphs in AOTAutograd's cache, which takes only Inductor's kinds of compiler and of result.

Import this module only if `patches.GRAPH_CACHE` is available.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.symbol import SymT, symbol_is_type

from gk_backend.compat import patches
from gk_backend.compat.operators import calls_foreign_code
from gk_backend.compat.store import MOST_ENTRIES, Store


class _Entry(OutputCode):
    """A boxed callable. One that refuses to be pickled is left out of the cache, silently."""

    def __init__(self, compiled: Any, reusable: bool) -> None:
        self.compiled, self.reusable, self.pickled, self._boxed_call = compiled, reusable, b"", True

    __call__ = property(attrgetter("compiled"))  # spares each call a Python frame

    def prepare_for_serialization(self) -> None:
        """Called on a copy."""
        if not self.reusable or _guards_a_float():
            raise BypassAOTAutogradCache("the graph depends on something that its key lacks")
        try:
            with _disable_current_modes():  # constants are real tensors
                self.compiled, self.pickled = None, pickle.dumps(self.compiled)
        except Exception as error:
            raise BypassAOTAutogradCache(str(error)) from error

    def post_compile(self, *_: Any, **__: Any) -> None:
        with _disable_current_modes():
            self.compiled, self.pickled = pickle.loads(self.pickled), b""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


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
    with ExitStack() as undo:
        undo.enter_context(patches.BUNDLE_ENTRIES.set_to(True))
        undo.enter_context(patches.KEY_TAG.set_to(patches.KEY_TAG.get() + key))
        undo.enter_context(patches.FIND_ENTRY.replaced(partial(_find, store, note_key)))
        undo.enter_context(patches.ADD_ENTRY.replaced(partial(_add, store, note_key)))
        undo.enter_context(patches.ENTRY_GUARDS.replaced(_all_guards))
        if patches.QUICK_KEY.is_available():
            undo.enter_context(patches.CACHE_KEY.replaced(_quick_key))
        yield


def _all_guards(_original: Any, _cache: Any, entry: Any) -> str | None:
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


def _add(store: Store, note_key: Callable[[str], None], _original: Any, key: str, content: bytes) -> None:
    note_key(key)
    store.write(key, pickle.dumps([content, *_entries(store, key)][:MOST_ENTRIES]))


def _find(
    store: Store,
    note_key: Callable[[str], None],
    _original: Any,
    _cache: Any,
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
        patches.REGISTER_GENERATORS.replaced(lambda _: None),
        patches.DESCRIBE_GRAPH.replaced(_without_generators),
        patches.HASH_TORCH.replaced(lambda _: f"{torch.__version__} {torch.version.git_version}".encode()),
        patches.DESCRIBE_SYSTEM.replaced(lambda _: {"device": gpu}),
        patches.DESCRIBE_CHOICES.replaced(lambda _, config: None),
    ):
        return full_key(*args, **kwargs)


def _without_generators(describe: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor's code generators are listed once it has run, which would give that process keys of its own."""
    describe(details, *args, **kwargs)
    details.custom_backend_passes = details.custom_backend_codegen_configs = None
