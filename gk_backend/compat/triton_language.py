"""A private view of Triton's language, in which a `@triton.jit` function runs as ordinary Python.

Triton's interpreter rewires `triton.language` for the whole process, which breaks any thread that compiles meanwhile.
Here a function is copied instead, and each name that the copy sees is translated.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

#: Calls a device function, given its translated copy and its arguments.
Call = Callable[..., Any]


class _Tensor(tl.tensor):
    """Its handle holds a NumPy array."""

    def __init__(self, handle: Any, dtype: Any) -> None:
        super().__init__(handle, dtype)
        # Triton's IR has no unsigned integers, so the builder is only ever asked for signed ones.
        if self.dtype.name.startswith("uint") and handle.data.dtype.kind == "i":
            self.handle = TensorHandle(handle.data.view(f"u{handle.data.itemsize}"), self.dtype)

    def __bool__(self) -> bool:
        return bool(self.handle.data) if self.handle.data.size == 1 else True

    def __index__(self) -> int:
        return self.handle.data.item()

    def __str__(self) -> str:
        return str(self.handle.data)

    @property
    def T(self) -> Any:
        return self.permute(*range(len(self.shape) - 2), len(self.shape) - 1, len(self.shape) - 2)


class Language:
    def __init__(self, builder: Any, stand_ins: Mapping[Any, Callable[..., Any]], call: Call) -> None:
        """`builder` computes what Triton's builtins ask for, except for those that have a stand-in."""
        self._stand_ins = {id(original): stand_in for original, stand_in in {**_PLAIN_PYTHON, **stand_ins}.items()}
        self._call, self._module = call, cache(lambda module: _Module(module, self.translated))
        self._semantic = TritonSemantic(builder)
        self.tensor = self._semantic.tensor = self._with_methods_translated(_Tensor)
        descriptor = self._with_methods_translated(tl.tensor_descriptor)
        #: Some builtins make their results without asking the semantic for a class.
        self._own_classes = {tl.tensor: self.tensor, tl.tensor_descriptor: descriptor}

    def translated(self, item: Any) -> Any:
        if id(item) in self._stand_ins:
            return self._stand_ins[id(item)]
        if isinstance(item, ModuleType):
            return self._module(item)
        if isinstance(item, tl.constexpr) and callable(item.value):
            return self.translated(item.value)
        if isinstance(item, triton.JITFunction | InterpretedFunction):
            copy = cache(lambda: self.copied(item))  # not yet, since functions of one module all see each other
            return lambda *args, **kwargs: self._call(copy(), *args, **kwargs)
        return self._bound(item) if isinstance(item, FunctionType) and tl.core.is_builtin(item) else item

    def copied(self, function: Any) -> FunctionType:
        """The Python function inside a `@triton.jit` one."""
        names = {name: self.translated(item) for name, item in function.fn.__globals__.items()}
        cells = tuple(CellType(self.translated(cell.cell_contents)) for cell in function.fn.__closure__ or ())
        copy = with_globals(function.fn, names, cells)
        copy.__defaults__ = tuple(map(self.translated, copy.__defaults__ or ()))
        copy.__kwdefaults__ = {name: self.translated(item) for name, item in (copy.__kwdefaults__ or {}).items()}
        return copy

    def _bound(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        def bound(*args: Any, **kwargs: Any) -> Any:
            result = builtin(*args, **{**kwargs, "_semantic": self._semantic})
            if own := self._own_classes.get(type(result)):
                result.__class__ = own
            return result

        return bound

    def _with_methods_translated(self, base: type) -> type:
        methods = {name: new for name, old in inspect.getmembers(base) if (new := self.translated(old)) is not old}
        return type(base.__name__, (base,), {**methods, "__hash__": base.__hash__})


class _Module:
    """Translates each name of a module when it is first asked for."""

    def __init__(self, module: ModuleType, translated: Callable[[Any], Any]) -> None:
        self.__module, self.__translated = module, translated

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = self.__translated(getattr(self.__module, name))
        return found


def with_globals(function: Any, names: dict[str, Any], cells: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, stop, 1 if step is None else step)


def _static_assert(cond: Any, msg: str = "") -> None:
    assert cond, msg


def _unhinted(input: Any, values: Any) -> Any:
    return input


#: What only a compiler has a use for. The parameters have Triton's names.
_PLAIN_PYTHON: dict[Any, Callable[..., Any]] = {
    tl.range: _range,
    tl.static_range: _range,
    tl.static_assert: _static_assert,
    tl.static_print: print,
    **dict.fromkeys((tl.multiple_of, tl.max_contiguous, tl.max_constancy), _unhinted),
}
