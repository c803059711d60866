"""Extend AOTAutograd's node, which knows one backward pass: every result seeded, no graph built, nothing batched."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx

from gk_backend.base.options import Options, self_checks
from gk_backend.compat import autograd
from gk_backend.compat.ambient import autocast_now
from gk_backend.compat.aot_node import AotNode
from gk_backend.gradients.check import check_saved
from gk_backend.gradients.links import Cut, Link, is_link, pass_through
from gk_backend.gradients.nodes import Gradients, Pass, Refusal, dense
from gk_backend.gradients.stages import Compiler, Stages
from gk_backend.gradients.summary import Summary
from gk_backend.gradients.tape import Source
from gk_backend.pipeline.driver import excuse
from gk_backend.pipeline.pruning import Part, asking_for
from gk_backend.runtime.handover import Handover

_NOT_LINEAR = "a custom backward or a hook is not linear in its gradient, and is in a checkpoint or beside a transform"


def extend(
    node: AotNode, run: Callable[..., Any], module: fx.GraphModule, compiler: Compiler, options: Options
) -> Callable[..., Any]:
    """`run` calls the node. Gives what is to be called in its place."""
    summary = node.summary or "it takes or returns tensor subclasses"
    if isinstance(summary, str):
        _Ordinary(node, summary).take_over()
        return run
    source = Source(module, node.calling, summary.signature, summary.ambient, options)
    staged = _WithStages(node, summary, Stages(source, compiler, (), summary.saved))
    staged.take_over()
    return (lambda *inputs: staged.linked(inputs, run(*inputs))) if summary.links else run


class _Ordinary:
    """For a graph that has no stages: its gradients raise when they are differentiated."""

    def __init__(self, node: AotNode, cause: str) -> None:
        self.node, self.cause = node, cause
        self.tracked = [position for position, flag in enumerate(node.calling.requires_grad) if flag]
        self.tensor_inputs: list[int] = []

    def take_over(self) -> None:
        with_plans = Handover(self.forward, self.backward)
        self.node.replace(with_plans.forward, autograd.untraced(with_plans.backward), _hand_over)

    def forward(self, ctx: Any, *inputs: Any) -> Any:
        self.hold_edges(ctx, inputs, ())
        return self.node.forward(ctx, *inputs)

    def hold_edges(self, ctx: Any, inputs: Sequence[Any], saved: Container[int]) -> None:
        """Autograd has the edge to each input, but only a tensor can pass an edge on.

        A leaf is found from its edge. An input that is `saved` lives on anyway, so its handle can wait.
        """
        if not self.tensor_inputs:
            self.tensor_inputs = [at for at, x in enumerate(inputs) if torch.is_tensor(x)]
        ctx.handles, ctx.held = handles, held = {}, {}
        for at in self.tracked:
            if inputs[at].is_leaf:
                continue
            if at in saved and not autograd.hooks_saved_tensors():
                held[at] = inputs[at]
            else:
                handles[at] = autograd.handle(inputs[at])

    def backward(self, ctx: Any, seeds: Gradients) -> Sequence[Any]:
        if any(map(autograd.is_batched, seeds)):
            raise RuntimeError(f"graphkernel cannot compute batched gradients of this graph: {self.cause}")
        return self.ordinary(ctx, seeds, self.cause)

    def ordinary(self, ctx: Any, seeds: Gradients, cause: str) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            return self.node.backward(ctx, seeds)
        ends = [
            *self.handles(ctx),
            *(autograd.handle(seed) for seed in seeds if seed is not None and seed.requires_grad),
        ]
        with torch.no_grad():
            found = list(self.node.backward(ctx, seeds))
        return Refusal.apply(cause, found, *ends)

    def handles(self, ctx: Any) -> Gradients:
        ctx.handles.update({at: autograd.handle(x) for at, x in ctx.held.items()})
        ctx.held.clear()
        edges = dict(zip(self.tensor_inputs, ctx.next_functions, strict=True))
        leaves = {at: getattr(edges[at][0], "variable", None) for at in self.tracked}
        return [ctx.handles.get(at, leaves.get(at)) for at in range(len(self.node.calling.requires_grad))]


class _WithStages(_Ordinary):
    def __init__(self, node: AotNode, summary: Summary, stages: Stages) -> None:
        super().__init__(node, "")
        self.summary, self.stages, self.read_variables = summary, stages, summary.signature.reader()
        self.checks = self_checks()
        self.prunes = summary.can_be_pruned and not stages.source.options.replays
        self.failures: dict[Any, str] = {}
        self.newest = threading.local()  # hands `linked` the node that forward made

    def forward(self, ctx: Any, *inputs: Any) -> Any:
        ctx.variables, ctx.watched, ctx.unpacked = self.read_variables(inputs), {}, None
        ctx.set_materialize_grads(False)
        self.hold_edges(ctx, inputs, self.summary.saved_inputs)
        results = self.node.forward(ctx, *inputs)
        if self.summary.links:
            self.newest.ctx = ctx
        ctx.saved_results = saved_results = {}
        for at in self.summary.saved_results:
            saved_results[at] = weakref.ref(results[at])
        if self.checks and not autograd.any_fake(inputs):
            self.checks = False
            check_saved(self.stages.source, ctx.variables, inputs, results, self.node.about_to_save(ctx))
        return results

    def backward(self, ctx: Any, seeds: Gradients) -> Sequence[Any]:
        if self._is_usual(ctx, seeds):
            if ctx.held and not autograd.keeps_graph():
                ctx.held.clear()
            return self.node.backward(ctx, seeds)
        self.handles(ctx)  # lets go of the held inputs
        seeds[:] = map(dense, seeds)
        return autograd.with_zeros_for_hooks(ctx, self.tensor_inputs, self._unusual(ctx, seeds))

    def _is_usual(self, ctx: Any, seeds: Gradients) -> bool:
        for position in self.node.calling.seeded:
            if (seed := seeds[position]) is None or seed.is_sparse or autograd.is_batched(seed):
                return False
        is_other = torch.is_grad_enabled() or ctx.unpacked or self._is_under_other_autocast()
        return not (is_other or self._is_for_some(ctx))

    def _is_for_some(self, ctx: Any) -> bool:
        """Whether the pass wants only some of the gradients, as one for forces wants none of the weights'."""
        return not self.summary.splits_a_gradient and autograd.names_inputs() and autograd.leaves_some_out(ctx)

    def _is_under_other_autocast(self) -> bool:
        return self.summary.autocast is not None and self.summary.autocast != autocast_now()

    def _unusual(self, ctx: Any, seeds: Gradients) -> Sequence[Any]:
        _forget_earlier_pass(ctx)
        seeded, reach = self.node.calling.seeded, self.summary.reach
        given = sum(1 << bit for bit, position in enumerate(seeded) if seeds[position] is not None)
        if not given:
            ctx.unpacked = None
            return (None,) * len(self.node.calling.requires_grad)
        is_batched, cause = any(map(autograd.is_batched, seeds)), ""
        is_other = torch.is_grad_enabled() or is_batched or self._is_under_other_autocast()
        is_partial = not self._takes_zeros(given) or self._is_for_some(ctx)
        part: AbstractContextManager[None] = nullcontext()
        if torch.is_grad_enabled() and self.summary.splits_a_gradient:
            if is_batched:
                raise RuntimeError(f"graphkernel cannot differentiate this graph's gradients: {_NOT_LINEAR}")
            cause = _NOT_LINEAR
        elif is_partial and self.prunes and reach.keeps_sparse_sums(given) and not (is_other or ctx.unpacked):
            part = asking_for(Part(given, autograd.wanted(ctx, self.tensor_inputs)))
        elif is_partial or is_other or ctx.unpacked:
            this = self._pass(ctx, autograd.wanted(ctx, self.tensor_inputs))
            if is_batched or not (cause := self._failure(lambda: this.stage(seeds), (given, this.wanted))):
                this.saved, ctx.unpacked = self._saved(ctx), None
                autograd.release_saved(ctx)
                return tuple(this.gradients(seeds)[: len(self.node.calling.requires_grad)])
        for position in (position for position in seeded if seeds[position] is None):
            seeds[position] = autograd.zeros_for(ctx, position)
        with part:
            found = list(self.ordinary(ctx, seeds, cause))
        for position in reach.unreached(given):
            found[position] = None
        return tuple(found)

    def _takes_zeros(self, given: int) -> bool:
        """A custom function may make anything of a zero."""
        is_whole = given + 1 == 1 << len(self.node.calling.seeded)
        return is_whole or (self.summary.autocast is None and self.summary.reach.takes_zeros(given))

    def _pass(self, ctx: Any, wanted: tuple[int, ...]) -> Pass:
        handles = [*self.handles(ctx), *(None for _ in range(self.node.calling.count))]
        watched = self._watched(ctx) if torch.is_grad_enabled() else {}
        for at, watch in watched.items():
            handles[at] = None if (result := watch.tensor()) is None else autograd.handle(result)
        return Pass(self.stages, ctx.variables, [], handles, watched, wanted)

    def _watched(self, ctx: Any) -> dict[int, autograd.Watch]:
        """The sources of links, and the saved results that still are as this node or a link returned them."""
        first, results = len(self.node.calling.requires_grad), ((at, ref()) for at, ref in ctx.saved_results.items())
        unchanged = ((at, x) for at, x in results if x is not None and (x.grad_fn is ctx or is_link(x.grad_fn)))
        return {first + at: autograd.Watch(result) for at, result in unchanged} | ctx.watched

    def _saved(self, ctx: Any) -> list[Any]:
        """Links read them too, and a checkpoint unpacks a tensor only once in a pass."""
        _forget_earlier_pass(ctx)
        if ctx.unpacked is None:
            # A saved result would keep this node alive.
            saved = [value.detach() if torch.is_tensor(value) else value for value in self.node.saved(ctx)]
            ctx.unpacked = autograd.running_pass(), saved
        return list(ctx.unpacked[1])

    def linked(self, inputs: Sequence[Any], returned: Sequence[Any]) -> Sequence[Any]:
        calling, links = self.node.calling, self.summary.links
        results = calling.all_results([inputs[at] if at < len(inputs) else None for at in calling.written], returned)
        if (ctx := vars(self.newest).pop("ctx", None)) is None:
            return returned
        handles = self.handles(ctx)
        for link in (link for link in links if all(results[at].grad_fn for at in link.targets)):
            cut = Cut(partial(_is_watched, ctx), partial(self._cut, ctx, link, handles))
            pass_through(link, results, len(calling.written), cut, handles)
        ctx.saved_results = {at: weakref.ref(results[at]) for at in ctx.saved_results}
        for at in {at for link in links for at in link.sources}:
            if results[at].grad_fn is not None:
                ctx.watched[len(handles) + at] = autograd.Watch(results[at])
        return tuple(results[len(calling.written) :][: len(returned)])

    def _cut(self, ctx: Any, link: Link, handles: Gradients, linked: Any, given: Gradients) -> Gradients:
        if self.summary.splits_a_gradient:
            raise RuntimeError(f"graphkernel cannot give the gradient of a result of this graph: {_NOT_LINEAR}")
        ends = [*(len(handles) + at for at in link.sources), *range(len(handles))]
        edges = [at for at in ends if at >= len(handles) or handles[at] is not None]
        wanted = autograd.wanted(linked, [-1] * len(given) + edges)
        this = self._pass(ctx, tuple(at for at in wanted if at >= 0))
        this.saved = self._saved(ctx)
        seeds = dict(zip(link.targets, given, strict=True))
        found = this.gradients(list(map(seeds.get, range(self.node.calling.count))))
        return [found[at] for at in ends]

    def _failure(self, compile_stage: Callable[[], object], case: Any) -> str:
        """Why there is no stage, if there is none. The ordinary pass then gives the first derivative."""
        key = case, torch.is_grad_enabled()
        if key not in self.failures:
            try:
                compile_stage()
            except Exception as error:
                self.failures[key] = excuse(error, self.stages.source.options, "has only its ordinary backward pass")
        return self.failures.get(key, "")


def _is_watched(ctx: Any) -> bool:
    return any(watch.is_read() for watch in ctx.watched.values())


def _forget_earlier_pass(ctx: Any) -> None:
    if ctx.unpacked and ctx.unpacked[0] != autograd.running_pass():
        ctx.unpacked = None


def _hand_over(ctx: Any) -> None:
    """Compiled autograd runs AOTAutograd's graph by itself, and needs zeros for an unused result."""
    ctx.set_materialize_grads(True)
    ctx.held.clear()
