"""The ways to change PyTorch or Triton for the length of a `with` block. `patches.py` lists what is changed.

A patch names its target as "module:attribute", and looks it up only when it is used. So none can fail an import.
"""

from __future__ import annotations

import inspect
import pkgutil
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

from gk_backend.compat.warning import warn_once

#: Takes the function that it replaces, and then that function's arguments.
Replacement = Callable[..., Any]
_Install = Callable[[Callable[[Callable[..., Any]], Callable[..., Any]]], AbstractContextManager[None]]
_ABSENT: Any = object()


@dataclass(eq=False)
class Feature:
    """What is lost, as a whole, if one of its patches does not fit."""

    loss: str
    patches: list[Patch] = field(default_factory=list, repr=False)

    def require(self) -> None:
        for patch in self.patches:
            if problem := patch.problem():
                raise Misfit(patch, problem)

    def is_available(self) -> bool:
        """Warns once if it is not."""
        try:
            self.require()
        except Misfit as misfit:
            misfit.warn()
            return False
        return True


class Misfit(Exception):
    """A patch does not fit the installed release."""

    def __init__(self, patch: Patch, problem: str) -> None:
        release = f"this release of {patch.target.partition('.')[0]}"
        super().__init__(f"in {release}, {patch.name} {problem}. So {patch.feature.loss}.")
        self.feature = patch.feature

    def warn(self) -> None:
        warn_once(self.feature.loss, str(self))


@dataclass(eq=False)
class Patch:
    """By itself, a name that a replacement needs, and that is left as it is."""

    feature: Feature
    target: str
    #: Their names, with `*` for any that are passed on unread. None if they do not matter.
    parameters: str | None = None

    def __post_init__(self) -> None:
        self.feature.patches.append(self)

    @property
    def name(self) -> str:
        return self.target.replace(":", ".")

    def place(self) -> tuple[Any, str]:
        """The target's owner, and its name there."""
        owner, _, name = self.target.rpartition("." if "." in self.target.partition(":")[2] else ":")
        return pkgutil.resolve_name(owner), name

    def get(self) -> Any:
        return getattr(*self.place())

    def problem(self) -> str | None:
        """Why it does not fit, if it does not."""
        try:
            found = self.get()
        except (ImportError, AttributeError):
            return "is gone"
        if self.parameters is None:
            return None
        try:
            parameters = ", ".join(self._parameters_of(found))
        except (AttributeError, TypeError, ValueError):
            return "is another kind of object"
        return None if fnmatchcase(parameters, self.parameters) else f"takes ({parameters}), not ({self.parameters})"

    def _parameters_of(self, found: Any) -> list[str]:
        return list(inspect.signature(getattr(found, "__func__", found)).parameters)


@dataclass(eq=False)
class Function(Patch):
    """A function or a method. Other threads go on calling the original, and the innermost block's replacement wins."""

    #: Whether the releases that lack the target need no patch.
    may_be_absent: bool = False

    def problem(self) -> str | None:
        return None if self._is_needless() else super().problem()

    def replaced(self, replacement: Replacement) -> AbstractContextManager[None]:
        return nullcontext() if self._is_needless() else _in_this_thread(self, self._installed, replacement)

    def _is_needless(self) -> bool:
        return self.may_be_absent and Patch.problem(self) == "is gone"

    def _installed(self, routed: Callable[..., Any]) -> AbstractContextManager[None]:
        owner, name = self.place()
        original = inspect.getattr_static(owner, name)
        if isinstance(original, (staticmethod, classmethod)):
            return swapped(owner, name, type(original)(routed(original.__func__)))
        return swapped(owner, name, routed(original))


class Kernel(Patch):
    """What an ATen op runs in the Python dispatcher, which only tracing uses. It is replaced as a `Function` is."""

    def python_keys(self) -> set[Any]:
        return set(self.get().py_kernels)

    def replaced(self, key: Any, replacement: Replacement) -> AbstractContextManager[None]:
        return _in_this_thread((self, key), partial(self._installed, key), replacement)

    def _parameters_of(self, found: Any) -> list[str]:
        if not all(hasattr(found, name) for name in ("py_kernels", "_dispatch_cache", "_op_dk")):
            raise TypeError(found)
        return [argument.name for argument in found._schema.arguments]

    @contextmanager
    def _installed(self, key: Any, routed: Callable[..., Any]) -> Iterator[None]:
        op = self.get()
        original = op.py_kernels.get(key)
        op.py_kernels[key] = routed(original or partial(op._op_dk, key))
        op._dispatch_cache.clear()
        try:
            yield
        finally:
            if original is None:
                del op.py_kernels[key]
            else:
                op.py_kernels[key] = original
            op._dispatch_cache.clear()


class Setting(Patch):
    """An entry of a `config` module. Each thread has its own, except in torch 2.11: so hold Dynamo's lock."""

    def set_to(self, value: Any) -> AbstractContextManager[None]:
        config, name = self.place()
        return config.patch({name: value})


class Variable(Patch):
    """Any other attribute. All threads see the change, so hold the lock under which it is read."""

    def set_to(self, value: Any) -> AbstractContextManager[None]:
        return swapped(*self.place(), value)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name, _ABSENT)  # it may be inherited
    # A `config` module refuses to set what is not one of its entries.
    put = vars(owner).__setitem__ if inspect.ismodule(owner) else partial(setattr, owner)
    put(name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            put(name, original)


class _Switch:
    """Stands in a target's place while any thread replaces it."""

    def __init__(self, install: _Install) -> None:
        self.replacements: dict[int, list[Replacement]] = {}  # of each thread, from the outermost block inwards
        self.installed = ExitStack()
        self.installed.enter_context(install(self._routed))

    def _routed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            own = self.replacements.get(threading.get_ident())
            return own[-1](original, *args, **kwargs) if own else original(*args, **kwargs)

        return routed


_switches: dict[Hashable, _Switch] = {}
_switching = threading.RLock()


@contextmanager
def _in_this_thread(target: Hashable, install: _Install, replacement: Replacement) -> Iterator[None]:
    thread = threading.get_ident()
    with _switching:
        if target not in _switches:
            _switches[target] = _Switch(install)
        switch = _switches[target]
        switch.replacements.setdefault(thread, []).append(replacement)
    try:
        yield
    finally:
        with _switching:
            switch.replacements[thread].pop()
            if not any(switch.replacements.values()):
                _switches.pop(target).installed.close()
