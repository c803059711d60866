"""Runs an ordinary `@triton.jit` function in Triton's interpreter, so that one source serves both it and the GPU.

The stock interpreter needs an environment variable that breaks compiling. It also truncates to bfloat16, takes its
bits for integers in `tl.dot`, lacks libdevice, skips assertions and checks no address. This module corrects those, and
changes nothing in Triton. Ask `patches.INTERPRETER` before importing it.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from gk_backend.compat.triton_language import Language, with_globals

_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "nearbyint": torch.round,
    **{
        name: getattr(torch, name)
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "erf", "erfc", "lgamma"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
            *("trunc", "fmod", "copysign", "hypot", "nextafter"),
        )
    },
}
#: A device function of this name does nothing when it is compiled, and is `tl.device_assert` here.
EARLY_ASSERT = "assert_if_interpreted"


class DeviceAssertionError(RuntimeError):
    """A failed `tl.device_assert`. `seen` holds the asserting function's variables in the first lane that failed."""

    def __init__(self, message: str, seen: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.seen = seen


class StrayAccessError(RuntimeError):
    """A kernel was about to touch memory outside its tensors."""


class Watcher(Protocol):
    def order(self, programs: int) -> Sequence[int]:
        """The order in which to run the programs."""

    def barrier(self) -> None:
        """A program starts, or all its warps wait for each other."""

    def touch(
        self, program: int, function: str, verb: str, addresses: np.ndarray, width: int, values: np.ndarray | None
    ) -> None:
        """A program, in a device function or in "", "reads", "writes" or atomically "updates" `width` bytes each."""


_scalar_numpy_type = functools.cache(interpreter._get_np_dtype)


def _numpy_type(dtype: Any) -> np.dtype:
    """The stock function rebuilds its table on every call."""
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_numpy_type(dtype.scalar)


def _with_quick_types(builder: type) -> Any:
    """A subclass whose methods call `_numpy_type` in place of the stock function."""
    names = {**vars(interpreter), "_get_np_dtype": _numpy_type}
    methods = {name: method for name, method in vars(builder).items() if inspect.isfunction(method)}
    slow = {name: method for name, method in methods.items() if "_get_np_dtype" in method.__code__.co_names}
    return type(builder.__name__, (builder,), {name: with_globals(m, names, m.__closure__) for name, m in slow.items()})


_StockBuilder: Any = _with_quick_types(interpreter.InterpreterBuilder)


class _Builder(_StockBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = replace(self.options, debug=True, sanitize_overflow=False)
        self.storages: list[range] = []
        self.watcher: Watcher | None = None
        self.function = ""

    def cast_impl(self, source: Any, target: Any) -> Any:
        data = source.data
        if source.dtype.scalar.is_bf16():
            data = (data.astype(np.uint32) << 16).view(np.float32)
        if not target.scalar.is_bf16():
            return TensorHandle(data.astype(_numpy_type(target)), target.scalar)
        rounded = torch.from_numpy(data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_fp_to_ui(self, source: Any, target: Any) -> Any:
        """The target comes as the signed type of its width, which cannot hold the upper half."""
        return self.cast_impl(source, tl.core.get_int_dtype(target.scalar.int_bitwidth, signed=False))

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        """The stock result of a comparison claims its operands' type, which it then takes when it is broadcast."""
        result = super().binary_op(lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def create_fma(self, a: Any, b: Any, c: Any) -> Any:
        wider = np.float64 if c.data.dtype == np.float32 else np.longdouble
        return TensorHandle((a.data.astype(wider) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, input_precision: Any, *rest: Any) -> Any:
        """Sums in a wider type, so that an element does not depend on the order that BLAS picks for a tile's shape."""
        wider = np.longdouble if total.data.dtype == np.float64 else np.float64
        left, right = (self._factor(operand, input_precision).astype(wider) for operand in (a, b))
        return TensorHandle((np.matmul(left, right) + total.data).astype(total.data.dtype), total.dtype.scalar)

    def _factor(self, operand: Any, input_precision: Any) -> np.ndarray:
        """The values that a GPU multiplies."""
        if operand.dtype.scalar.is_bf16():
            return self.cast_impl(operand, tl.float32).data
        if operand.dtype.scalar.is_fp32() and input_precision.name == "TF32":
            return (operand.data.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return operand.data

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        self._touch("reads", pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._touch("writes", pointers, mask, value)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._touch("updates", pointers, mask)
        # The interpreter's atomics read raw memory, which a broadcast array does not have.
        pointers, value, mask = (replace(x, data=x.data.copy()) for x in (pointers, value, mask))
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)

    def create_barrier(self) -> None:
        if self.watcher is not None:
            self.watcher.barrier()

    def _touch(self, verb: str, pointers: Any, mask: Any, value: Any = None) -> None:
        lanes = np.asarray(mask.data, bool)  # for a descriptor, Triton 3.6 gives a bare array
        live = ... if lanes.all() else lanes
        touched, program = pointers.data[live], self.grid_idx[0]
        if not touched.size:
            return
        first, last = int(touched.min()), int(touched.max())
        if not any(first in storage and last in storage for storage in self.storages):
            raise StrayAccessError(f"program {program} reaches outside its tensors")
        if self.watcher is not None:
            values = None if value is None else np.broadcast_to(value.data, pointers.data.shape)[live].flatten()
            width = pointers.get_element_ty().primitive_bitwidth // 8
            self.watcher.touch(program, self.function, verb, touched.ravel(), width, values)


def _device_assert(condition: Any, message: str = "", mask: Any = None, depth: int = 1) -> None:
    failed = ~condition.handle.data if mask is None else ~condition.handle.data & mask.handle.data
    if failed.any():
        variables = inspect.stack(context=0)[depth].frame.f_locals
        raise DeviceAssertionError(message, {name: _first_where(failed, item) for name, item in variables.items()})


def _first_where(lanes: np.ndarray, item: Any) -> Any:
    if not isinstance(item, tl.tensor):
        return item
    data = item.handle.data
    fits = data.ndim <= lanes.ndim and all(n in (1, m) for n, m in zip(data.shape, lanes.shape, strict=False))
    return np.broadcast_to(data, lanes.shape)[lanes][0].item() if fits else None


def _tensor(data: np.ndarray, dtype: Any, scalar: bool = False) -> Any:
    if scalar:
        return _LANGUAGE.tensor(TensorHandle(data.reshape(1), dtype), dtype)
    return _LANGUAGE.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def stand_in(*operands: Any) -> Any:
        result = function(*(torch.from_numpy(operand.handle.data.copy()) for operand in operands))
        return _tensor(result.numpy(), operands[0].dtype, scalar=not any(operand.shape for operand in operands))

    return stand_in


def _reduce(block: Any, axis: int | None, combine: Any, keep_dims: bool = False) -> Any:
    """As a tree, like a GPU, with one call of `combine` a level; the stock form calls it for every element."""
    data, along = (block.handle.data.reshape(-1), 0) if axis is None else (block.handle.data, axis)
    while data.shape[along] > 1:
        data = combine(*(_tensor(half, block.dtype) for half in np.split(data, 2, along))).handle.data
    return _tensor(data, block.dtype) if keep_dims else _tensor(data.squeeze(along), block.dtype, data.ndim == 1)


def _scan(blocks: Any, axis: int, combine: Any, reverse: bool = False) -> Any:
    """By doubling distances, with one call of `combine` for each."""
    if not isinstance(blocks, (tuple, list)):
        return _scan((blocks,), axis, lambda a, b: (combine(a, b),), reverse)[0]
    axis %= len(blocks[0].shape)
    length, distance = blocks[0].handle.data.shape[axis], 1
    position = np.arange(length)[:: -1 if reverse else 1].reshape(-1, *[1] * (len(blocks[0].shape) - axis - 1))
    while distance < length:
        shift = -distance if reverse else distance
        earlier = [_tensor(np.roll(block.handle.data, shift, axis), block.dtype) for block in blocks]
        blocks = [
            _tensor(np.where(position < distance, old.handle.data, new.handle.data), old.dtype)
            for old, new in zip(blocks, combine(*earlier, *blocks), strict=True)
        ]
        distance *= 2
    return tuple(blocks)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == EARLY_ASSERT:
        condition, message, mask = args
        return _device_assert(condition, message, mask, depth=3)
    caller, _BUILDER.function = _BUILDER.function, function.__name__
    try:
        return function(*args, **kwargs)
    finally:
        _BUILDER.function = caller


_STAND_INS: dict[Any, Callable[..., Any]] = {
    tl.device_assert: _device_assert,
    tl.associative_scan: _scan,
    tl.reduce: _reduce,
    **{getattr(libdevice, name): _through_torch(function) for name, function in _LIBDEVICE.items()},
}
_BUILDER = _Builder()
_LANGUAGE = Language(_BUILDER, _STAND_INS, _call)
#: The builder knows one launch at a time.
_RUNNING = threading.RLock()


def _argument(value: Any, type_name: str) -> Any:
    dtype = tl.str_to_ty(type_name, None)
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return _tensor(np.array(number, _numpy_type(dtype)), dtype, scalar=True)


def _addresses(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def interpret(
    function: Any,
    programs: int,
    arguments: Sequence[Any],
    types: Sequence[str],
    constants: Mapping[str, Any],
    watcher: Watcher | None = None,
) -> None:
    """Run a one-dimensional grid on CPU tensors and numbers, which take the types of the compiled signature."""
    with _RUNNING, np.errstate(all="ignore"):
        _BUILDER.storages = [_addresses(argument) for argument in arguments if isinstance(argument, torch.Tensor)]
        _BUILDER.watcher = watcher
        _BUILDER.set_grid_dim(programs, 1, 1)
        typed = [_argument(argument, name) for argument, name in zip(arguments, types, strict=True)]
        run = _LANGUAGE.copied(function)
        constants = {name: _LANGUAGE.translated(item) for name, item in constants.items()}
        for program in watcher.order(programs) if watcher else range(programs):
            _BUILDER.set_grid_idx(program, 0, 0)
            _BUILDER.create_barrier()
            run(*typed, **constants)
