"""The entry point of `torch.compile(model, backend="graphkernel")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx

from gk_backend.base.decisions import Decision
from gk_backend.base.errors import warn_once
from gk_backend.base.options import Options
from gk_backend.compat import ambient, aot, operators, patches, places, reliance, restart
from gk_backend.compat.aot_node import AotNode, Calling
from gk_backend.compat.call_site import trim_call
from gk_backend.compat.collector import collector_paused
from gk_backend.compat.eager_strides import require_corrections
from gk_backend.compat.patch_kinds import Misfit
from gk_backend.compat.traced import ancestors
from gk_backend.frontend.costly_calls import warn_of_costly_calls
from gk_backend.frontend.decompositions import decompositions
from gk_backend.frontend.refusals import leave_refused_to_library
from gk_backend.gradients import first_order
from gk_backend.gradients.dropout import seed_dropouts
from gk_backend.gradients.joint import outputs_of
from gk_backend.gradients.split import partition
from gk_backend.gradients.stages import Compiler
from gk_backend.gradients.summary import summarise
from gk_backend.pipeline import progress
from gk_backend.pipeline.cache_key import cache_key
from gk_backend.pipeline.cuts import must_be_cut, uses_streams
from gk_backend.pipeline.driver import compile_fx, deferred_backward, excuse
from gk_backend.pipeline.inputs import Inputs
from gk_backend.pipeline.pieces import as_dynamo_gave_it, compiled_in_pieces
from gk_backend.pipeline.pruning import is_asked_for_a_part
from gk_backend.pipeline.trace import listeners, publish_uncompiled
from gk_backend.pipeline.tuning import Finish
from gk_backend.products.rewrite import rewrite_products
from gk_backend.runtime import cache

#: Compiles a Dynamo graph that needs no cut.
Trace = Callable[[fx.GraphModule, Sequence[Any], Options], Callable[..., Any]]


def graphkernel(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    return compile_with(module, inputs, parse_options(options, mode))


def compile_with(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    ambient.add_guard(module)
    compiled = compile_module(module, inputs, options, _cached)
    trim_call(module)
    return compiled


def compile_module(module: fx.GraphModule, inputs: Sequence[Any], options: Options, trace: Trace) -> Callable[..., Any]:
    """Have `trace` compile a Dynamo graph, or each of its pieces."""
    if listeners:
        places.note_modules(module)
    attempt = restart.current_attempt()
    if isinstance(attempt, restart.InEager):
        return _in_eager(module, attempt.reason)
    reads_strides = attempt is None and reliance.is_from_python()
    if misfit := _misfit_of(require_corrections, options):
        return _in_python(module, misfit) if reads_strides else _in_eager(module, misfit)
    if attempt is None:
        found = reliance.reliance_of(module, reads_strides)
    else:
        found = reliance.remaining_reliance_of(module, attempt.read)
    if found.needs_eager_strides:
        if misfit := _misfit_of(patches.RESTART.require, options):
            return _in_python(module, misfit) if reads_strides else _in_eager(module, misfit)
        if_refused = restart.InEager(reliance.PATHS_DIFFER, reads_strides) if found.may_be_refused else None
        restart.trace_again(restart.WithEagerStrides(if_refused))
    if found.obstacle:
        return _in_python(module, found.obstacle) if found.has_misread else _in_eager(module, found.obstacle)
    return _whole_or_cut(module, inputs, options, trace)


def _whole_or_cut(module: fx.GraphModule, inputs: Sequence[Any], options: Options, trace: Trace) -> Callable[..., Any]:
    if must_be_cut(module):
        # Replays share their memory, so two of them must not run at once.
        options = options.without_replay() if uses_streams(module) else options
        return compiled_in_pieces(module, inputs, partial(_whole_or_cut, options=options, trace=trace), options)
    try:
        return trace(module, inputs, options)
    except Misfit as misfit:
        if options.strict:
            raise
        return _in_eager(module, misfit)
    except RuntimeError as error:
        if (obstacle := reliance.obstacle_behind(error)) is None:
            raise
        return _in_eager(module, obstacle)


def _misfit_of(require: Callable[[], None], options: Options) -> Misfit | None:
    try:
        require()
    except Misfit as misfit:
        if options.strict:
            raise
        return misfit
    return None


def _in_eager(module: fx.GraphModule, reason: str | Misfit) -> Callable[..., Any]:
    _announce(module, reason)
    return as_dynamo_gave_it(module)


def _in_python(module: fx.GraphModule, reason: str | Misfit) -> NoReturn:
    """For a graph that has Dynamo's wrong answers in it."""
    if patches.RESTART.is_available():
        restart.trace_again(restart.InEager(reason, runs_python=True))
    _announce(module, reason)
    restart.give_up_on_function(str(reason))


def _announce(module: fx.GraphModule, reason: str | Misfit) -> None:
    if isinstance(reason, Misfit):
        reason.warn()
    else:
        warn_once(reason, f"a graph runs in eager, because of its strides. {reason}")
    publish_uncompiled(module, str(reason))


def _cached(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    warn_of_costly_calls(module)
    backend = Backend(module, inputs, options)
    with progress.showing("tracing"), collector_paused():
        return backend.trace(inputs, backend.cache_key())


class Backend:
    """Compiles the ATen graphs of one Dynamo graph."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: Options,
        build: bool = True,
        finish: Finish | None = None,
    ) -> None:
        self._module, self._options, self._inputs = module, options, Inputs(inputs, options.target)
        self._devices = {value.device for value in inputs if isinstance(value, torch.Tensor)}
        self._builds, self._finish = build, finish
        self._compile = partial(compile_fx, build=build, finish=finish)
        self.decompositions: Mapping[Any, Any] = decompositions(options.disables)
        self._decided: Sequence[Decision] = ()

    def trace(self, inputs: Sequence[Any], key: str | None = None, backward_now: bool = False) -> Callable[..., Any]:
        """The module's products are rewritten first, so that every order of derivative sees the same program."""
        try:
            self._decided = rewrite_products(self._module, self._options)
        except Exception as error:
            excuse(error, self._options, "keeps its matrix products as they were written")
        return aot.trace(self._module, inputs, self, None if key is None else (cache, key), backward_now)

    def cache_key(self) -> str | None:
        return cache_key(self._options, self._devices, self._inputs.declared)

    def partition(self, joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        return partition(joint, inputs, self._options, **settings)

    def compile_graph(self, graph: fx.GraphModule, kind: str) -> aot.Boxed:
        if kind == "inference" and seed_dropouts(graph.graph, self._options, ancestors(outputs_of(graph.graph))):
            graph.recompile()
        if kind == "backward":
            may_wait = self._builds and (aot.compiles_backward_early() or is_asked_for_a_part())
            deferred = deferred_backward(graph, self._options, self._inputs, self._finish) if may_wait else None
            return deferred or self._compile(graph, kind, self._options, self._inputs, has_parts=True)
        leave_refused_to_library(graph.graph)
        return self._compile(graph, kind, self._options, self._inputs, decided=self._decided)

    def summarise(self, forward: fx.GraphModule, calling: Calling) -> Any:
        return summarise(self._module, forward, calling)

    def extend(self, node: AotNode, run: Callable[..., Any], cache_key: str | None) -> Callable[..., Any]:
        def key_now() -> str | None:
            settings = self.cache_key()
            return settings and cache_key and settings + cache_key

        # A stage outlives the order of calls that replays rely on.
        compile_stage = partial(self._compile, kind="backward", options=self._options.without_replay())
        return first_order.extend(node, run, self._module, Compiler(compile_stage, key_now), self._options)


def parse_options(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """In a PyTorch program, `disable_ops` names PyTorch's ops."""
    options = Options.parse({**(given or {}), **({"mode": mode} if mode else {})})
    for name in options.disable_ops:
        try:
            operators.resolve(name if "." in name else f"aten.{name}")
        except AttributeError:
            raise ValueError(
                f"{name!r} is not a value of disable_ops; the values are the names of ops under torch.ops, "
                "such as 'aten.add.Tensor', 'aten.add' or 'add'"
            ) from None
    return options


def plan_only(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """Take forward and backward through the pipeline for its listeners' sake, and build nothing. Runs in eager."""
    with progress.showing("tracing"):
        Backend(module, inputs, options, build=False).trace(inputs, backward_now=True)
    return module.forward
