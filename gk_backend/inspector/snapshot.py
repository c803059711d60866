"""Put back the Python state that a call can reach: attributes, containers, closures, gradients and random state."""

from __future__ import annotations

import gc
import inspect
import random
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

#: A proxy may be dead, and then raises at any question.
_NOT_ENTERED = type, ModuleType, FrameType, *weakref.ProxyTypes
#: Bounds on the search for what a program holds: the references in a row, those of one object, and all objects.
DEEPEST, WIDEST, MOST_HELD = 8, 256, 50_000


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
def preserved(fn: Any, args: Sequence[Any], others: Iterable[Any]) -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as undo, torch.random.fork_rng(gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        for value in reachable(fn, args, others):
            if isinstance(value, (dict, list, set)):
                undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            elif isinstance(value, CellType):
                with suppress(ValueError):  # an empty cell
                    undo.callback(setattr, value, "cell_contents", value.cell_contents)
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                undo.callback(setattr, value, "grad", value.grad)
        yield


def reachable(fn: Any, args: Sequence[Any], others: Iterable[Any] = ()) -> list[Any]:
    """Any object that is passed in counts. Elsewhere only those with a state do, or a logger would lead to all."""
    found: dict[int, Any] = {}
    pending = [fn, *args]
    passed_in = {id(value) for value in (*pending, getattr(fn, "__self__", None))}
    pending[:0] = others
    while pending:
        value = pending.pop()
        if id(value) in found or issubclass(type(value), _NOT_ENTERED) or _is_lazy(value):
            continue
        found[id(value)] = value
        parts = _parts(value, getattr(fn, "__globals__", None))
        is_entered = id(value) in passed_in or has_state(value)
        if is_entered and hasattr(value, "__dict__"):
            parts.append(vars(value))
        if id(value) in passed_in and value is not fn and not isinstance(value, torch.nn.Module):
            passed_in.update(map(id, parts))
        pending += parts
    return list(found.values())


def has_state(value: Any) -> bool:
    """As modules, optimisers, schedulers and gradient scalers have."""
    return inspect.getattr_static(type(value), "load_state_dict", None) is not None


def held(nearest: Sequence[Any]) -> list[Any]:
    """These, and what they hold in objects of any class. No code of those runs."""
    found = level = {id(value): value for value in nearest}
    for _ in range(DEEPEST):
        holders = (value for value in level.values() if not issubclass(type(value), (*_NOT_ENTERED, FunctionType)))
        parts = (part for holder in holders for part in gc.get_referents(holder)[:WIDEST] if id(part) not in found)
        level = {id(part): part for part in islice(parts, max(0, MOST_HELD + len(nearest) - len(found)))}
        found = found | level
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
            return [
                *(value.__closure__ or ()),
                value.__defaults__,
                value.__kwdefaults__,
                *map(value.__globals__.get, names),
            ]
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
