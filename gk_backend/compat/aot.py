"""Driving AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Protocol

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from gk_backend.compat import custom_functions, operators, patches, places, shared_inputs, single_hit
from gk_backend.compat.ambient import Ambient, Autocast, allows_tf32, keeping_tf32
from gk_backend.compat.aot_node import SUMMARY, AotNode, Calling, replay_views_from_their_bases
from gk_backend.compat.as_written import as_written
from gk_backend.compat.direct_calls import directly
from gk_backend.compat.eager_strides import as_in_eager
from gk_backend.compat.patch_kinds import Misfit
from gk_backend.compat.retrace import without_modes
from gk_backend.compat.store import Store

#: Takes the inputs as one list, and empties it so that each can be freed at its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


class Backend(Protocol):
    """What AOTAutograd asks of us. When it finds the graphs in its cache, it calls only `extend`."""

    decompositions: Mapping[Any, Any]

    def partition(
        self, joint: fx.GraphModule, inputs: Any, **settings: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]: ...

    def compile_graph(self, graph: fx.GraphModule, kind: str) -> Boxed: ...

    def summarise(self, forward: fx.GraphModule, calling: Calling) -> Any:
        """What `extend` is to find in its node, also in a later process."""

    def extend(self, node: AotNode, run: Callable[..., Any], cache_key: str | None) -> Callable[..., Any]:
        """Called once for a training graph, with the key of its entry in the cache. Gives what replaces `run`."""


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    backend: Backend,
    cache: tuple[Store, str] | None = None,
    backward_now: bool = False,
) -> Callable[..., Any]:
    """Hand the backend each ATen graph of a Dynamo graph.

    `cache` is a store for the results, and the backend's part of their key.
    The backward graph waits for the first backward pass, unless `backward_now` or the cache needs it at once.
    Raises `Misfit` if the graph cannot be traced rightly on this release of PyTorch.
    """
    if cache is not None and not _can_be_cached(module, inputs):
        cache = None
    custom_functions.mend(module)
    keys: list[str] = []
    may_restart = single_hit.may_restart(module)
    places.note_gradients(module)
    if cache is not None:  # it does not show in the graph
        cache = cache[0], f"{cache[1]} {may_restart}"
    with as_in_eager(), ExitStack() as settings:
        wrapped, adapted = settings.enter_context(_noting_wrapped()), lambda compiler: compiler
        if cache is not None:
            from gk_backend.compat import aot_cache

            settings.enter_context(aot_cache.kept_in(*cache, keys.append))
            adapted = aot_cache.cacheable
        if cache is not None or (backward_now and patches.EARLY_BACKWARD.is_available()):
            settings.enter_context(patches.COMPILE_BACKWARD_NOW.set_to(True))
        compiled = _with_first_state_that_works(module, _compiler(backend, adapted, may_restart), inputs)
    function, metadata = wrapped[-1]
    # Dynamo turns itself off around what a backend returns. Doing that twice would cost every call.
    run = innermost_fn(compiled)
    if isinstance(node := getattr(function, "__self__", None), type):
        run = backend.extend(AotNode(node, metadata), run, keys[-1] if keys else None)
    else:
        run = directly(function, metadata, module, inputs) or run
    run = single_hit.restarting(run, module) if may_restart else run
    written = [info.mutates_data for info in metadata.input_info]
    return _for_plain_tensors(run, module, inputs, written)


def compiles_backward_early() -> bool:
    """With forward, and not at the first backward pass."""
    return patches.EARLY_BACKWARD.is_available() and patches.COMPILE_BACKWARD_NOW.get()


def _can_be_cached(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    # The key has only the name of a library's op, not its formulas. A Triton kernel is a number of this process.
    if operators.calls_foreign_code(module):
        return False
    if any(getattr(value, "is_nested", False) for value in inputs):  # hashing one fails, and logs a traceback
        return False
    if shared_inputs.any_overlap(inputs):  # the key does not say how
        return False
    return patches.GRAPH_CACHE.is_available() and patches.EARLY_BACKWARD.is_available()


def _compiler(backend: Backend, adapted: Callable[[Any], Any], writes_last: bool) -> Callable[..., Any]:
    ambient = Ambient.now()  # AOTAutograd turns autocast off around a compiler
    tf32 = allows_tf32()  # and compiles backward when it first runs

    def compile_boxed(graph: fx.GraphModule, _: Sequence[Any], kind: str) -> Boxed:
        tracing = TracingContext.try_get()
        if kind == "forward" and tracing and (metadata := tracing.fw_metadata):
            # Saved tensors are never overwritten, so retain_graph works. A tensor subclass's metadata shares this list.
            (metadata.bw_donated_idxs or []).clear()
            replay_views_from_their_bases(metadata)
            with ambient.restored():
                setattr(metadata, SUMMARY, backend.summarise(graph, Calling.of(metadata)))
        with without_modes(), keeping_tf32(tf32):
            compiled: Any = backend.compile_graph(graph, kind)
        compiled._boxed_call = True
        return compiled

    def compiler(kind: str) -> Callable[..., Any]:
        return adapted(partial(compile_boxed, kind=kind))

    return aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        partition_fn=backend.partition,
        decompositions=dict(backend.decompositions),
        keep_inference_input_mutations=not writes_last,
    )


def _with_first_state_that_works(module: fx.GraphModule, compiler: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Backward belongs outside autocast. Traced inside, it would narrow what forward kept in full precision."""

    def under(state: Autocast) -> Any:
        with patches.BACKWARD_AUTOCAST.set_to([{"device_type": kind, "dtype": dtype} for kind, dtype in state]):
            return compiler(module, inputs)

    *likelier, last = custom_functions.backward_autocasts(module)
    for state in likelier:
        try:
            return under(state)
        except RestartAnalysis:
            raise
        except RuntimeError:  # such as a product of two dtypes
            continue
    return under(last)


@contextmanager
def _noting_wrapped() -> Iterator[list[tuple[Any, Any]]]:
    """Gives a list that comes to hold the function that AOTAutograd calls, with its metadata. Hits fill it too."""
    wrapped: list[tuple[Any, Any]] = []

    def note(wrap: Any, wrapper: Any, function: Any, *args: Any, runtime_metadata: Any, **rest: Any) -> Any:
        wrapped.append((function, runtime_metadata))
        return wrap(wrapper, function, *args, runtime_metadata=runtime_metadata, **rest)

    with patches.WRAP_COMPILED.replaced(note):
        yield wrapped
    if not wrapped:
        raise Misfit(patches.WRAP_COMPILED, "is not called")


def _for_plain_tensors(
    compiled: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any], written: Sequence[bool]
) -> Callable[..., Any]:
    """Dynamo's graph takes dual tensors, fake tensors, and written inputs that newly overlap. Kernels cannot."""
    tracing = TracingContext.try_get()
    # DDP traces on fake tensors too, and AOTAutograd itself answers its one call with them.
    may_be_fake = any(map(is_fake, inputs)) and not (tracing and tracing.fakify_first_call)
    overlap, in_eager = shared_inputs.new_overlap(inputs, written), cache(lambda: as_written(module))

    def run(*arguments: Any) -> Any:
        is_dual = forward_ad._current_level >= 0
        if is_dual or (may_be_fake and any(map(is_fake, arguments))) or (overlap and overlap(arguments)):
            return in_eager()(*arguments)
        return compiled(*arguments)

    return run
