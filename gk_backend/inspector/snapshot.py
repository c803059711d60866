"""Put back the Python state that a call can reach: attributes, containers, closures, gradients and random state."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch


def trial_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments for a call that is to be taken back."""
    copies = {id(arg): _without_history(arg) for arg in (*args, *kwargs.values())}
    return [copies[id(arg)] for arg in args], {name: copies[id(arg)] for name, arg in kwargs.items()}


def _without_history(arg: Any) -> Any:
    """A write to the result of a differentiable op, or a backward pass through it, could not be undone."""
    if not isinstance(arg, torch.Tensor) or arg.grad_fn is None:
        return arg
    with torch.enable_grad():
        copy = arg.detach().requires_grad_().clone()
    vars(copy).update(vars(arg))  # holds the axes that are marked dynamic
    return copy


@contextmanager
def preserved(fn: Any, args: Sequence[Any]) -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as undo, torch.random.fork_rng(gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        for value in reachable(fn, args):
            if isinstance(value, (dict, list, set)):
                undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            elif isinstance(value, CellType):
                with suppress(ValueError):  # an empty cell
                    undo.callback(setattr, value, "cell_contents", value.cell_contents)
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                undo.callback(setattr, value, "grad", value.grad)
        yield


def reachable(fn: Any, args: Sequence[Any], enters_all: bool = False) -> list[Any]:
    """Any object that is passed in counts. Elsewhere only modules and optimisers do, or a logger would lead to all."""
    found: dict[int, Any] = {}
    pending = [fn, *args]
    passed_in = {id(value) for value in (*pending, getattr(fn, "__self__", None))}
    while pending:
        value = pending.pop()
        if id(value) in found or isinstance(value, (type, ModuleType)) or _is_lazy(value):
            continue
        found[id(value)] = value
        parts = _parts(value, getattr(fn, "__globals__", None))
        is_entered = id(value) in passed_in or isinstance(value, (torch.nn.Module, torch.optim.Optimizer))
        if (is_entered or enters_all) and hasattr(value, "__dict__"):
            parts.append(vars(value))
        if id(value) in passed_in and value is not fn and not isinstance(value, torch.nn.Module):
            passed_in.update(map(id, parts))
        pending += parts
    return list(found.values())


def _parts(value: Any, own_globals: dict[str, Any] | None) -> list[Any]:
    match value:
        case dict():
            return list(value.values())
        case list() | tuple() | set():
            return list(iter(value))  # a subclass may refuse to give its length
        case MethodType():
            return [value.__self__, value.__func__]
        case partial():
            return [value.func, value.args, value.keywords]
        case FunctionType():
            names = value.__code__.co_names if value.__globals__ is own_globals else ()
            return [*(value.__closure__ or ()), *map(value.__globals__.get, names)]
        case CellType():
            with suppress(ValueError):
                return [value.cell_contents]
    return []


def _is_lazy(value: Any) -> bool:
    """A lazy module makes its parameters in its first call, and that cannot be taken back."""
    return isinstance(value, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, value.parameters(recurse=False)))


def _refill(container: Any, contents: Any) -> None:
    """Only if it has changed, since some containers refuse writes."""
    if _identities(container) == _identities(contents):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():
            container[key] = item
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))
