"""Check the arguments that a user gives to GraphBuilder, and put them in normal form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch

from gk_backend.base.errors import GraphError
from gk_backend.builder.parsing import parse_size
from gk_backend.builder.parts import PUBLIC_DTYPES, held
from gk_backend.builder.written import Written
from gk_backend.ir import dtypes
from gk_backend.ir.spec import Equate, require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size


class Reader:
    def __init__(self, equate: Equate, spellings: dict[sympy.Expr, Size]) -> None:
        """`spellings` collects the user's own SymPy symbol for each of ours."""
        self._equate, self._spellings = equate, spellings

    def attrs(self, op: str, given: Mapping[str, Any]) -> dict[str, Any]:
        readers: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("axis", "batch_dims", "i", "num_warps"), _integer),
            **dict.fromkeys(("keep_dims", "transpose_a", "transpose_b"), bool),
            **dict.fromkeys(("perm", "strides"), _each(_integer)),
            **dict.fromkeys(("begin", "end"), _each(_optional(self.size))),
            **dict.fromkeys(("num_segments", "grid"), self.size),
            "axes": lambda axes: () if axes is None else _each(_integer)([axes] if isinstance(axes, int) else axes),
            "shape": lambda shape: self.shape(shape, may_be_open=op == "reshape"),
            "dtype": _optional(_dtype) if op == "matmul" else _dtype,
            "inplace_input": _optional(_integer),
            "sizes": _each(self.size),
            "flags": _each(str),
            "attrs": lambda settings: self.attrs("settings", settings or {}),
        }
        if op == "custom" and isinstance(given["dtype"], (list, tuple)):
            readers.update(shape=_each(self.shape), dtype=_each(_dtype))
        if op == "tensor":
            readers["value"] = lambda value: _tensor(value, _dtype(given["dtype"]))
        elif op in ("scalar", "tuple"):
            readers["value"] = _each(lambda item: item) if op == "tuple" else self._scalar
        return {key: readers[key](value) if key in readers else value for key, value in given.items()}

    def size(self, value: Any) -> Size:
        for symbol in value.free_symbols if isinstance(value, sympy.Expr) else ():
            self._spellings.setdefault(parse_size(symbol), symbol)
        return parse_size(_constant(value), self._equate)

    def shape(self, shape: Any, may_be_open: bool = False) -> Shape:
        if isinstance(shape, Written) and shape.op == "shape":
            shape = shape.inputs[0].shape
        extents = _each(self.size)(shape)
        require(not any(sizes.known_le(extent, -1 - may_be_open) for extent in extents), "a size is negative")
        return extents

    def number(self, value: Any) -> Any:
        if isinstance(value, sympy.Expr):
            return float(value) if value.is_number and not value.is_Integer else self.size(value)
        return _number(value)

    def _scalar(self, value: Any) -> Any:
        return self.size(value) if isinstance(value, str) else self.number(value)


def _constant(value: Any) -> Any:
    """What a constant node holds; anything else as it is."""
    if not isinstance(value, Written):
        return value
    require(value.is_constant, f"{value.name} is not a constant")
    return value.attrs["value"].tolist() if value.op == "tensor" else value.attrs["value"]


def _each(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(items: Any) -> tuple[Any, ...]:
        items = _constant(items)
        require(isinstance(items, Iterable) and not isinstance(items, str), f"{items!r} is not a list")
        return tuple(map(read, items))

    return read_all


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else read(value)


def _integer(value: Any) -> int:
    try:
        return operator.index(_constant(value))
    except TypeError:
        raise GraphError(f"{value!r} is not an integer") from None


def _number(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0 and not isinstance(value, torch.Tensor):
        value = value.item()  # one of NumPy's scalars
    require(isinstance(value, (int, float, complex)), f"a {type(value).__name__} is neither a node nor a number")
    return value


def _dtype(dtype: Any) -> torch.dtype:
    require(isinstance(dtype, torch.dtype), f"{dtype!r} is not a torch.dtype")
    require(dtype in PUBLIC_DTYPES, f"the dtype {dtype} is not supported")
    return dtype


def _tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """A private, contiguous copy. Floats round; any other change of a value is an error."""

    def numbers(item: Any) -> Any:
        return list(map(numbers, item)) if isinstance(item, (list, tuple, range)) else held(_number(item), dtype)

    try:
        if not hasattr(value, "shape"):
            return torch.tensor(numbers(value), dtype=dtype, device="cpu")
        given = value.detach() if isinstance(value, torch.Tensor) else torch.as_tensor(value.copy())
    except (TypeError, ValueError) as error:
        raise GraphError(str(error)) from None
    complaint = f"{dtypes.name(dtype)} cannot hold all of the {dtypes.name(given.dtype)} values"
    require(dtype.is_complex or not given.is_complex(), complaint)
    copy = torch.empty(given.shape, dtype=dtype, device="cpu").copy_(given)
    if dtype.is_floating_point or dtype.is_complex:
        require(copy.isinf().sum().item() == given.isinf().sum().item(), complaint)
    else:
        require(given.dtype == dtype or copy.tolist() == given.tolist(), complaint)
    return copy
