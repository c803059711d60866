"""One way of running a workload, and what can be observed of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree) -> list[torch.Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]


def floats(tree) -> list[torch.Tensor]:
    return [t for t in tensors(tree) if t.is_floating_point()]


def with_noise(found: list[torch.Tensor], seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor with normal draws of its shape. A host would take seconds to draw them for a GPU's sizes."""
    generators = {t.device: torch.Generator(t.device).manual_seed(seed) for t in found}
    return ((t, torch.randn(t.shape, generator=generators[t.device], device=t.device)) for t in found)


def front(name: Any, target: str = "auto") -> Callable[..., Any]:
    """`gk` is `gk_backend.compile`. Any other name is a backend.

    `inductor+grad` also traces `autograd.grad`, and `inductor+frozen` takes the weights for constants.
    """
    if name == "inductor+frozen":
        freezing = torch._inductor.config.patch(freezing=True)  # Dynamo reads this too, and sees no options
        return lambda fn, **settings: freezing(torch.compile(fn, options={"freezing": True}, **settings))
    if name == "inductor+grad":
        return lambda fn, **settings: torch._dynamo.config.patch(trace_autograd_ops=True)(torch.compile(fn, **settings))
    options = {"strict": True, "target": target} if name in ("gk", "graphkernel") else None
    if name == "gk":
        import gk_backend

        return partial(gk_backend.compile, options=options)
    return partial(torch.compile, backend=name, options=options)


class Contender:
    """One backend with its own copy of a workload's weights and inputs."""

    def __init__(self, fn, args, train: bool, backend="eager", dynamic=False, target="auto", exact=False) -> None:
        def own(t: torch.Tensor) -> torch.Tensor:
            dtype = torch.float64 if exact and t.is_floating_point() else t.dtype
            return t.detach().to(dtype, copy=True).requires_grad_(t.requires_grad)

        self.args = tree_map_only(torch.Tensor, own, args)
        self.inputs = tensors(self.args)
        if isinstance(fn, torch.nn.Module):
            fn = copy.deepcopy(fn).double() if exact else copy.deepcopy(fn)
            self.inputs += [*fn.parameters(), *fn.buffers()]
        self.leaves = [t for t in self.inputs if t.requires_grad]
        self.fn = fn if backend == "eager" else front(backend, target)(fn, dynamic=dynamic)
        self.train, self.seeds = train, None

    def __call__(self) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self.train):
            outputs = floats(self.fn(*self.args))
        if not self.train:
            return outputs
        if self.seeds is None:
            self.seeds = [noise.bfloat16().to(t) for t, noise in with_noise(outputs, seed=1)]
        return outputs + floats(torch.autograd.grad(outputs, self.leaves, self.seeds, allow_unused=True))

    def observed(self) -> list[torch.Tensor]:
        """Outputs, gradients and inputs after one call: inputs show any write to them."""
        return [t.detach() for t in self()] + [t.detach().clone() for t in self.inputs]

    def observed_anew(self) -> list[torch.Tensor]:
        """The same on other contents, written through `.data` so that no address or version changes."""
        saved = [t.detach().clone() for t in self.inputs]
        for t, old in zip(self.inputs, saved, strict=True):
            t.data.copy_(old.max() - old if old.dtype == torch.int64 else old.roll(1))
        seen = self.observed()
        for t, old in zip(self.inputs, saved, strict=True):
            t.data.copy_(old)
        return seen


class ConstantIndexContender(Contender):
    """graphkernel, told that the indices are constant. That promise is renewed whenever they are rewritten."""

    def observed(self) -> list[torch.Tensor]:
        self._declare()
        return super().observed()

    def observed_anew(self) -> list[torch.Tensor]:
        seen = super().observed_anew()
        self._declare()
        return seen

    def _declare(self) -> None:
        from gk_backend import constant_index

        for t in tensors(self.args):
            if t.dtype in (torch.int32, torch.int64):
                constant_index(t)


class FrozenContender(Contender):
    """Frozen weights go stale by design, so eager answers for the call on other contents."""

    def __init__(self, fn, args, train: bool, *settings, **named) -> None:
        super().__init__(fn, args, train, *settings, **named)
        self.eager = partial(Contender, fn, args, train)

    def observed_anew(self) -> list[torch.Tensor]:
        eager = self.eager()
        eager()  # a call may write to its inputs
        return eager.observed_anew()


class PrebuiltContender(Contender):
    """A peer that may prepare from the inputs outside the timed call, as by building a sparse matrix."""

    def __init__(self, prepare, args, train: bool) -> None:
        super().__init__(None, args, train)
        self.prepare = prepare

    def observed(self) -> list[torch.Tensor]:
        self.fn = self.prepare(*self.args)
        return super().observed()

    def observed_anew(self) -> list[torch.Tensor]:
        seen = super().observed_anew()
        self.fn = self.prepare(*self.args)
        return seen
