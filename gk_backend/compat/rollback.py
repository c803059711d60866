"""Undo whatever eager code does to the tensors and generators that existed before it ran."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators
from gk_backend.compat.profiler import AroundOps

#: Batch norm writes to these, though its schema does not say so.
_WRITTEN_IN_SECRET = ("running_mean", "running_var")


@contextmanager
def rolled_back() -> Iterator[Callable[[torch.Tensor], None]]:
    """A tensor is copied only when it is about to be written, or is passed to the function that this gives."""
    with ExitStack() as undo, AroundOps((journal := _Journal(undo)).run):
        yield partial(journal.save, may_stay=True)


class _Journal:
    def __init__(self, undo: ExitStack) -> None:
        self.undo = undo
        self.new_storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self.saved: set[int] = set()  # `undo` keeps these tensors alive, so their ids stay theirs
        self.leaves: set[int] = set()

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Generator):
                self.undo.callback(value.set_state, value.get_state())
            elif isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
                self._save_gradient(value)
        for tensor in _written(op, args, kwargs):
            self.save(tensor)
        results = op(*args, **kwargs)
        if (made := _strided(results)) and operators.returns_new_tensors(op):
            self.new_storages.update(tensor.untyped_storage() for tensor in made)
        return results

    def _save_gradient(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self.leaves:
            self.leaves.add(id(leaf))
            self.undo.callback(setattr, leaf, "grad", leaf.grad)

    def save(self, tensor: torch.Tensor, may_stay: bool = False) -> None:
        if id(tensor) not in self.saved and tensor.untyped_storage() not in self.new_storages:
            self.saved.add(id(tensor))
            whole = tensor if tensor._base is None else tensor._base
            if whole.grad_fn is None:
                self.undo.callback(_forget_history, whole)
            if not tensor.is_inference():
                self.undo.callback(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))
            self.undo.callback(_restore, tensor, tensor.detach(), tensor.clone(), may_stay)


def _restore(tensor: torch.Tensor, memory: torch.Tensor, contents: torch.Tensor, may_stay: bool) -> None:
    """One that has stayed as it was may be in memory that cannot be written."""
    with torch.inference_mode(memory.is_inference()), torch.no_grad():
        distinct = tuple(slice(None if step else 1) for step in memory.stride())  # an expanded axis has one element
        if not (may_stay and (memory.eq(contents) | (memory.isnan() & contents.isnan())).all()):
            memory[distinct].copy_(contents[distinct])
        if not tensor.is_set_to(memory):
            tensor.data = memory


def _forget_history(tensor: torch.Tensor) -> None:
    if tensor.grad_fn is not None:
        tensor.detach_()


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if operators.operator_name(op) == "higher_order.triton_kernel_wrapper_mutation":  # the user's own kernel
        return _strided(kwargs)
    declared = operators.written_arguments(op)
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
    secret = [(i, argument.name) for i, argument in enumerate(arguments) if argument.name in _WRITTEN_IN_SECRET]
    return _strided([args[i] if i < len(args) else kwargs.get(name) for i, name in declared + secret])


def _strided(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
