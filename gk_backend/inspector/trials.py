"""A call that `explain` or `profile` makes, and takes back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn.parameter import Parameter
from torch.optim.lr_scheduler import LRScheduler

from gk_backend.backend import graphkernel, parse_options
from gk_backend.base.options import Options
from gk_backend.compat.dynamo import Given, eager_run, given_to, trial_run
from gk_backend.compat.rollback import rolled_back
from gk_backend.compat.running import is_module
from gk_backend.inspector.sites import as_the_program
from gk_backend.inspector.snapshot import has_state, held, preserved, reachable, trial_arguments
from gk_backend.whole import Backend, for_fuller_tracing, graphkernel_whole

Compile = Callable[[fx.GraphModule, Sequence[Any], Options], Callable[..., Any]]
_OURS = graphkernel, graphkernel_whole
#: A larger tensor that the first call does not write is taken for data that no call writes.
LARGEST_KEPT = 1 << 28


class Trial:
    """`options` and `dynamic` overrule those that a compiled object was given."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any] | None,
        dynamic: bool | None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"the first argument must be a function or a module, not a {type(fn).__name__}")
        parse_options(options)  # raises now, and not from within Dynamo
        self._fn, self._given, self._options, self._dynamic = fn, (args, kwargs), options or {}, dynamic
        self._held = held(reachable(fn, [*args, *kwargs.values()]))

    @property
    def modules(self) -> list[torch.nn.Module]:
        return list(filter(is_module, self._held))

    @property
    def is_compiled(self) -> bool:
        return given_to(self._fn) is not None

    def ways(self) -> list[bool]:
        """Whether to compile `fn`, at each attempt. A program that uses graphkernel already is first run as it is."""
        holds_ours = any(given and given.backend in _OURS for given in map(given_to, self._held))
        return [False, True] if holds_ours or self.is_compiled else [True]

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        args, kwargs = trial_arguments(*self._given)
        schedulers = [(each, dict(vars(each))) for each in self._held if issubclass(type(each), LRScheduler)]

        def call(fn: Callable[..., Any]) -> Any:
            for scheduler, state in schedulers:  # or its schedule could run out
                vars(scheduler).update(state)
            return as_the_program(partial(fn, *args, **kwargs))

        self._call, stateful = call, filter(has_state, self._held)
        with preserved(self._fn, [*args, *kwargs.values()], stateful), rolled_back() as self._keep:
            yield

    def prepare_for_unseen_writes(self) -> None:
        """For calls that no journal sees, after one that it has. They may write more, as every fourth step does.

        The weights of a model that is not trained are left out, since they may fill most of the memory.
        """
        tensors = list(filter(_is_plain, self._held))
        has_optimiser = any(issubclass(type(each), torch.optim.Optimizer) for each in self._held)
        trains = has_optimiser or any(each.grad is not None for each in tensors)
        for each in tensors:
            if trains if isinstance(each, Parameter) else each.nbytes <= LARGEST_KEPT:
                self._keep(each)

    def in_eager(self, watch: Callable[[Callable[[], Any]], Any] = lambda call: call()) -> Any:
        """`watch` makes the call, so that it can time nothing else."""
        with eager_run():
            return watch(partial(self._call, self._fn))

    def compiling_with(self, compile_graph: Compile) -> AbstractContextManager[None]:
        return trial_run(partial(self._backend, compile_graph), self._dynamic)

    def compiled(self, compile_graph: Compile, compiles_fn: bool) -> Callable[[], Any]:
        """The call, for use under `compiling_with`."""
        if not compiles_fn:
            return partial(self._call, self._fn)
        backend = self._backend(compile_graph, Given(None, {}))
        return partial(self._call, torch.compile(self._fn, backend=backend, dynamic=self._dynamic))

    def _backend(self, compile_graph: Compile, given: Given) -> Backend:
        own = given.keywords if given.backend in _OURS else {}
        options = parse_options({**own.get("options", {}), **self._options}, self._options.get("mode", own.get("mode")))

        def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_graph(module, inputs, options)

        return partial(for_fuller_tracing, backend) if given.backend is graphkernel_whole else backend


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in (torch.Tensor, Parameter) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.is_leaf and not (value.is_meta or value.is_quantized)
