"""What a backward function can learn from autograd's engine, and ask of it."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import compiled_autograd, config
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import _engine_run_backward

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_VIEW_TRACKING = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
_VMAP_MODE = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode"))
_is_legacy_batched, _is_vmapped = _C._functorch.is_legacy_batchedtensor, _C._functorch.is_batchedtensor
_MOST_LEVELS = 64
_HOOKED = "graphkernel: its tensor has a hook"


def untraced(function: Function) -> Function:
    """As `torch.compiler.disable`, at no cost to a call. Backward runs under Dynamo if compiled code asks for it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def handle(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor through which a gradient reaches `tensor`, and which keeps no memory alive that autograd would not."""
    if tensor.is_leaf or type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return tensor
    if tensor._backward_hooks:
        cast(Any, tensor.grad_fn).metadata[_HOOKED] = True
    was_enabled = torch.is_grad_enabled()
    _C._set_grad_enabled(True)
    with _C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):  # a view would hold its base
        alias = tensor[...]
    _C._set_grad_enabled(was_enabled)
    alias.data = alias.new_empty(0)
    return alias


def wanted(ctx: Any, positions: Sequence[int]) -> tuple[int, ...]:
    """Of the positions of a node's tensor inputs, those whose gradients this backward pass will use."""
    edges = zip(positions, ctx.next_functions, strict=True)
    return tuple(position for position, (node, _) in edges if node is not None and _will_run(node))


def names_inputs() -> bool:
    """Whether the running pass is for some tensors only, as that of `torch.autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def leaves_some_out(ctx: Any) -> bool:
    return not all(node is None or _will_run(node) for node, _ in ctx.next_functions)


def _will_run(node: Any) -> bool:
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that `autograd.grad` was asked for, or no engine at all
        return True


def is_compiled() -> bool:
    """Compiled autograd goes round our backward functions, straight to AOTAutograd's graph."""
    return config.compiled_autograd or compiled_autograd.compiled_autograd_enabled


def before_compiled_autograd(function: Any, prepare: Callable[[Any], object]) -> None:
    """Have `prepare` called on each node of a function's that compiled autograd is about to take over."""
    key = function._compiled_autograd_key
    function._compiled_autograd_key = staticmethod(lambda ctx: (prepare(ctx), key(ctx))[1])


class Watch:
    """Tells whether anyone reads a tensor's gradient in the running backward pass. It does not keep the tensor."""

    def __init__(self, tensor: Any) -> None:
        if tensor._backward_hooks is None:  # `register_hook` adds to these, and they outlive their tensor
            tensor._backward_hooks = OrderedDict()
            tensor.grad_fn._register_hook_dict(tensor)
        self._tensor, self._hooks = weakref.ref(tensor), tensor._backward_hooks
        self._node = tensor.grad_fn._sequence_nr()

    def tensor(self) -> torch.Tensor | None:
        """None once it is gone, or has been written and so has another gradient."""
        tensor = self._tensor()
        return tensor if tensor is not None and tensor.grad_fn and tensor.grad_fn._sequence_nr() == self._node else None

    def is_read(self) -> bool:
        if self._hooks or ((tensor := self._tensor()) is not None and tensor.retains_grad):
            return True
        if not names_inputs():
            return False
        nodes = (each.grad_fn if torch.is_tensor(each) else each.node for each in _named_inputs())
        return any(node is not None and node._sequence_nr() == self._node for node in nodes)


def _named_inputs() -> list[Any]:
    """The engine does not say whose gradients it was asked for. Its callers do, and on a GPU they are other threads."""
    found, frames = [], list(sys._current_frames().values())
    while frames:  # it ends empty: holding this very frame would keep all its callers' tensors alive
        frame = frames.pop()
        if frame.f_code is _engine_run_backward.__code__:
            found += frame.f_locals["args"][3]
        frames += [frame.f_back] if frame.f_back else []
    return found


def moved_view(view: Any, base: torch.Tensor, new_base: torch.Tensor) -> torch.Tensor:
    """The same view of `new_base`, if `view` is one of `base`."""
    with torch.enable_grad():
        return view._view_func(new_base) if view._base is base else view


running_pass = _C._current_graph_task_id
keeps_graph = _C._autograd._get_current_graph_task_keep_graph


def hooks_saved_tensors() -> bool:
    """Whether a saved tensor may be packed away, as by a checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def zeros_for(node: Any, position: int) -> torch.Tensor:
    """A seed for one result of a node."""
    like = node._input_metadata[position]
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def with_zeros_for_hooks(ctx: Any, positions: Sequence[int], gradients: Sequence[Any]) -> tuple[Any, ...]:
    """Eager has no edge to an input that gets no gradient. We have, so the engine would call its hooks with None."""
    found, cleared = list(gradients), set[Any]()
    for position, (node, result) in zip(positions, ctx.next_functions, strict=True):
        if found[position] is None and node is not None and _will_run(node) and _leads_to_a_hook(node, cleared):
            found[position] = zeros_for(node, result)
    return tuple(found)


def _leads_to_a_hook(start: Any, cleared: set[Any]) -> bool:
    pending, seen = [start], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or node in cleared:
            continue
        if node.variable._backward_hooks if hasattr(node, "variable") else _HOOKED in node.metadata:
            return True
        seen.add(node)
        pending += (each for each, _ in node.next_functions)
    cleared |= seen
    return False


def release_saved(ctx: Any) -> None:
    """Unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def any_fake(values: Sequence[Any]) -> bool:
    return any(map(is_fake, values))


def is_batched(seed: torch.Tensor | None) -> bool:
    """By `is_grads_batched`, as in `jacobian(vectorize=True)`, or by `torch.vmap`."""
    return seed is not None and (_is_legacy_batched(seed) or _is_vmapped(seed))


def for_each_in_batch(function: Callable[[list[Any]], list[Any]], seeds: list[Any]) -> list[Any]:
    """Call a function on each member of a batch, and batch its results. Kernels cannot read a batched tensor."""
    first = next(filter(is_batched, seeds))
    if _is_vmapped(first):
        level = max(_C._functorch.maybe_get_level(seed) for seed in seeds if is_batched(seed))
        whole: list[tuple[Any, int | None]]
        whole = [(None, None) if seed is None else _C._functorch._unwrap_batched(seed, level) for seed in seeds]
        batch = _C._functorch._add_batch_dim
    else:
        level = next(n for n in range(_MOST_LEVELS) if not is_batched(torch._remove_batch_dim(first, n, 1, 0)))
        whole = [
            (torch._remove_batch_dim(seed, level, 1, 0), 0) if is_batched(seed) else (seed, None) for seed in seeds
        ]
        batch = torch._add_batch_dim
    if any(is_batched(seed) for seed, _ in whole):
        raise RuntimeError("graphkernel cannot compute gradients under two levels of vmap")
    with temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(_VMAP_MODE):
        members = [None if axis is None else seed.unbind(axis) for seed, axis in whole]
        count = next(len(each) for each in members if each is not None)
        pairs = list(zip(seeds, members, strict=True))
        found = [function([seed if each is None else each[n] for seed, each in pairs]) for n in range(count)]
        stacked = [None if parts[0] is None else torch.stack(parts) for parts in zip(*found, strict=True)]
    return [None if gradient is None else batch(gradient, 0, level) for gradient in stacked]
