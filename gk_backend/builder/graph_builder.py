"""GraphBuilder: the public way to write a LiteGraph.

Each call is one node, under the op and the name that the user wrote. Its type comes from trying out its
definition in primitives, which `expand.py` emits for good when the graph is compiled.
"""

from __future__ import annotations

import builtins
import inspect
import linecache
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

import sympy
import torch

from gk_backend.base.errors import GraphError
from gk_backend.builder.arguments import Reader
from gk_backend.builder.definitions import DEFINITIONS, define
from gk_backend.builder.parsing import parse_size
from gk_backend.builder.parts import Parts, natural_dtype
from gk_backend.builder.written import CONSTANTS, Written
from gk_backend.compat.places import Frame, Place
from gk_backend.ir.composer import Composer
from gk_backend.ir.emitter import Names
from gk_backend.ir.graph import LiteGraph, Origin
from gk_backend.ir.spec import require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

Dimension: TypeAlias = "int | str | sympy.Expr"
Value: TypeAlias = "Written | builtins.complex | sympy.Expr"


def _unary(op: str) -> Callable[..., Written]:
    def method(self: GraphBuilder, x: Value, name: str | None = None) -> Written:
        return self._add(op, [x], {}, name)

    return method


def _binary(op: str) -> Callable[..., Written]:
    def method(self: GraphBuilder, a: Value, b: Value, name: str | None = None) -> Written:
        return self._add(op, [a, b], {}, name)

    return method


def _reduction(op: str) -> Callable[..., Written]:
    def method(
        self: GraphBuilder, x: Written, axes: Sequence[int], keep_dims: bool = False, name: str | None = None
    ) -> Written:
        return self._add(op, [x], {"axes": axes, "keep_dims": keep_dims}, name)

    return method


class GraphBuilder:
    """Writes a graph, one op a call. A mistake raises a GraphError there, and leaves the graph as it was."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self._nodes: dict[Written, None] = {}
        self._names = Names()
        self._outputs: list[Written] = []
        self._writes: dict[Written, Written] = {}
        self._known = Composer()  # holds what the ops imply about the sizes
        self._spellings: dict[sympy.Expr, Size] = {}
        self._declared: tuple[Any, Any] | None = None  # the type that `op` was given

    def parameter(self, shape: Sequence[Dimension], dtype: torch.dtype, name: str | None = None) -> Written:
        """The next input."""
        return self._add("parameter", [], {"shape": shape, "dtype": dtype}, name)

    def set_outputs(self, nodes: Iterable[Written] | Written) -> None:
        outputs = [nodes] if isinstance(nodes, Written) else list(nodes)
        for position, node in enumerate(outputs):
            require(isinstance(node, Written) and node in self._nodes, f"output {position} is not a node of this graph")
            require(node.dtype is not None, f"output {position} is a tuple; return its items with tuple_get_item")
        self._outputs = outputs

    def get(self) -> LiteGraph[Written]:
        inputs = [node for node in self._nodes if node.op == "parameter"]
        ops = [node for node in self._nodes if node.op not in ("parameter", *CONSTANTS)]
        writes, equalities = list(self._writes.items()), list(self._known.equalities)
        return LiteGraph(self.name, inputs, ops, list(self._outputs), writes=writes, equalities=equalities)

    def emit(
        self, op: str, inputs: Sequence[Value], attrs: Mapping[str, Any] | None = None, name: str | None = None
    ) -> Written:
        """Call the method named `op`; `attrs` holds its other arguments by name."""
        method = self._method(op)
        args = [inputs] if op in ("concat", "custom") else list(inputs)
        kwargs = {**(attrs or {}), **({} if name is None else {"name": name})}
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError as error:
            raise GraphError(f"{_call_text(op, inputs, attrs or {})}: {error}") from None
        return method(*args, **kwargs)

    def op(
        self,
        op: str,
        shape: Sequence[Dimension],
        dtype: torch.dtype,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Written:
        """`emit`, with the caller's shape and dtype. They must fit the op, and stand in for attrs of those names."""
        takes = inspect.signature(self._method(op)).parameters
        implied = {key: value for key, value in (("shape", shape), ("dtype", dtype)) if key in takes}
        self._declared = shape, dtype
        try:
            return self.emit(op, inputs, {**implied, **(attrs or {})}, name)
        finally:
            self._declared = None

    add, sub, mul, div = map(_binary, ("add", "sub", "mul", "div"))
    greater, less, greater_equal, less_equal = map(_binary, ("greater", "less", "greater_equal", "less_equal"))
    equal, logical_or = map(_binary, ("equal", "logical_or"))
    neg, exp, abs, log, sqrt = map(_unary, ("neg", "exp", "abs", "log", "sqrt"))
    reciprocal, tanh, is_inf, is_nan = map(_unary, ("reciprocal", "tanh", "is_inf", "is_nan"))
    real, imag, shape = map(_unary, ("real", "imag", "shape"))
    reduce_sum, reduce_max, reduce_min = map(_reduction, ("reduce_sum", "reduce_max", "reduce_min"))

    def select(self, cond: Written, a: Value, b: Value, name: str | None = None) -> Written:
        return self._add("select", [cond, a, b], {}, name)

    def cast(self, x: Value, dtype: torch.dtype, name: str | None = None) -> Written:
        return self._add("cast", [x], {"dtype": dtype}, name)

    def complex(self, re: Value, im: Value, name: str | None = None) -> Written:
        return self._add("complex", [re, im], {}, name)

    def assign(self, dst: Written, value: Value, name: str | None = None) -> Written:
        """Write into a parameter once the graph has run. `dst` still reads the old value; the result is the new."""
        require(
            getattr(dst, "op", None) == "parameter", f"{_call_text('assign', [dst, value], {})}: dst is not a parameter"
        )
        self._writes[dst] = node = self._add("assign", [dst, value], {}, name)
        return node

    def matmul(
        self,
        a: Written,
        b: Written,
        dtype: torch.dtype | None = None,
        transpose_a: bool = False,
        transpose_b: bool = False,
        name: str | None = None,
    ) -> Written:
        """Leading axes broadcast, and a flag swaps its operand's last two axes."""
        attrs = {"dtype": dtype, "transpose_a": transpose_a, "transpose_b": transpose_b}
        return self._add("matmul", [a, b], attrs, name)

    def reshape(self, x: Written, shape: Sequence[Dimension], name: str | None = None) -> Written:
        return self._add("reshape", [x], {"shape": shape}, name)

    def broadcast_to(self, x: Value, shape: Sequence[Dimension], name: str | None = None) -> Written:
        return self._add("broadcast_to", [x], {"shape": shape}, name)

    def transpose(self, x: Written, perm: Sequence[int], name: str | None = None) -> Written:
        return self._add("transpose", [x], {"perm": perm}, name)

    def concat(self, xs: Sequence[Written], axis: int, name: str | None = None) -> Written:
        return self._add("concat", xs, {"axis": axis}, name)

    def strided_slice(
        self,
        x: Written,
        begin: Sequence[Dimension | None],
        end: Sequence[Dimension | None],
        strides: Sequence[int],
        name: str | None = None,
    ) -> Written:
        """Python slicing along each leading axis."""
        return self._add("strided_slice", [x], {"begin": begin, "end": end, "strides": strides}, name)

    def gather(self, p: Written, idx: Written, axis: int, batch_dims: int = 0, name: str | None = None) -> Written:
        """TensorFlow's gather. An index out of range gives 0."""
        return self._add("gather", [p, idx], {"axis": axis, "batch_dims": batch_dims}, name)

    def tensor_scatter_add(self, x: Written, idx: Written, updates: Written, name: str | None = None) -> Written:
        """`x` plus the updates. The last axis of `idx` addresses the first axes of `x`; out of range is skipped."""
        return self._add("tensor_scatter_add", [x, idx, updates], {}, name)

    def unsorted_segment_sum(
        self, data: Written, ids: Written, num_segments: Dimension, name: str | None = None
    ) -> Written:
        """Row `n` is the sum of the data whose id is `n`. An id out of range is dropped."""
        return self._add("unsorted_segment_sum", [data, ids], {"num_segments": num_segments}, name)

    def custom(
        self,
        inputs: Sequence[Written],
        shape: Sequence[Any],
        dtype: torch.dtype | Sequence[torch.dtype],
        name: str,
        kind: str,
        source: str,
        inplace_input: int | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Written:
        """Call the function `name` of a Triton or C++ source as `name(*inputs, *results, *sizes)`."""
        kernel = {"name": name, "kind": kind, "source": source, "inplace_input": inplace_input, "attrs": attrs}
        return self._add("custom", inputs, {"shape": shape, "dtype": dtype, **kernel}, name)

    def tuple_get_item(self, x: Written, i: int, name: str | None = None) -> Written:
        """One result of an op with several, or one item of a tuple constant."""
        if getattr(x, "op", None) != "tuple":
            return self._add("tuple_get_item", [x], {"i": i}, name)
        items = x.attrs["value"]
        require(i in range(-len(items), len(items)), f"tuple_get_item(tuple, i={i}): there are {len(items)} items")
        if isinstance(items[i], Written):
            return items[i]
        return (self.tuple if isinstance(items[i], (list, builtins.tuple)) else self.scalar)(items[i], name)

    def tensor(self, value: Any, dtype: torch.dtype, name: str | None = None) -> Written:
        """A copy of a number, nested lists, an array or a tensor."""
        return self._add("tensor", [], {"value": value, "dtype": dtype}, name)

    def scalar(self, value: Any, name: str | None = None) -> Written:
        """A number or a size. Like a Python number, it takes the dtype of the tensor that it meets."""
        return self._add("scalar", [], {"value": value}, name)

    def tuple(self, values: Any, name: str | None = None) -> Written:
        """May stand wherever an op takes a list, such as a shape or axes."""
        return self._add("tuple", [], {"value": values}, name)

    def _method(self, op: str) -> Callable[..., Written]:
        ops = sorted({*DEFINITIONS, *CONSTANTS})
        require(op in ops, f"there is no op {op!r}; the ops are {', '.join(ops)}")
        return getattr(self, op)

    def _add(self, op: str, operands: Sequence[Value], given: dict[str, Any], name: str | None) -> Written:
        trial = self._known.fork()
        reader = Reader(trial.equate, self._spellings)
        try:
            require(name is None or isinstance(name, str), "the name is not a string")
            require(isinstance(operands, Sequence), "the operands are not a list")
            inputs = [x if isinstance(x, Written) else _scalar_node(reader.number(x)) for x in operands]
            require(all(x in self._nodes for x in operands if isinstance(x, Written)), "an operand is of another graph")
            attrs = reader.attrs(op, given)
            shape, dtype = _type_of(trial, op, inputs, attrs)
            if self._declared and dtype is not None:
                shape = _conformed(trial, shape, dtype, reader.shape(self._declared[0]), self._declared[1])
        except GraphError as error:
            complaint = str(error).rpartition("): ")[2]  # without the primitive that found it
            raise GraphError(f"{_call_text(op, operands, given)}: {complaint}") from None
        self._known = trial
        shape = [sizes.substitute(extent, self._spellings) for extent in shape]
        name = self._names.unique(name or op)
        node = Written((*shape,), dtype, op=op, inputs=(*inputs,), attrs=attrs, name=name, origin=_origin(op))
        self._nodes[node] = None
        return node


def _scalar_node(number: Any) -> Written:
    return Written((), natural_dtype(number), op="scalar", attrs={"value": number}, name="scalar")


def _type_of(trial: Composer, op: str, inputs: Sequence[Written], attrs: dict[str, Any]) -> tuple[Sequence[Size], Any]:
    if op in ("scalar", "tuple"):
        return (), natural_dtype(attrs["value"]) if op == "scalar" else None
    wants_tuple = op == "tuple_get_item"
    for operand in inputs:
        require((operand.dtype is None) == wants_tuple, f"{operand.name} is {'not ' * wants_tuple}a tuple")
    result = define(trial, op, [_stand_in(trial, operand) for operand in inputs], attrs)
    if op == "parameter":
        return attrs["shape"], attrs["dtype"]
    return (result.shape, result.dtype) if isinstance(result, Parts) else ((), None)


def _stand_in(trial: Composer, node: Written) -> Any:
    """A value of the node's type."""
    if node.op == "scalar":
        return node.attrs["value"]
    parameter = DEFINITIONS["parameter"]
    if node.dtype is None:
        return [parameter(trial, *pair) for pair in zip(node.attrs["shape"], node.attrs["dtype"], strict=True)]
    return parameter(trial, tuple(map(parse_size, node.shape)), node.dtype)


def _conformed(trial: Composer, shape: Sequence[Size], dtype: Any, wanted: Sequence[Size], wanted_dtype: Any) -> Any:
    complaint = f"it gives {dtype}{list(shape)}, not {wanted_dtype}{list(wanted)}"
    require(dtype == wanted_dtype and len(shape) == len(wanted), complaint)
    for extent, other in zip(shape, wanted, strict=True):
        trial.equate(extent, other)
    return wanted


def _call_text(op: str, operands: Any, attrs: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Written):
            return text(value.attrs["value"]) if value.op in ("scalar", "tuple") else value.type
        return str(value) if isinstance(value, (torch.dtype, sympy.Expr)) else reprlib.repr(value)

    shown = [f"{key}={text(value)}" for key, value in attrs.items() if value is not None and value is not False]
    return f"{op}({', '.join([*map(text, operands if isinstance(operands, Sequence) else [operands]), *shown])})"


def _origin(op: str) -> Origin:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    if frame is None:
        return Origin(op)
    path, line = frame.f_code.co_filename, frame.f_lineno
    place = Place((Frame(path, line, frame.f_code.co_name),))
    return Origin(op, f"{PurePath(path).name}:{line}: {linecache.getline(path, line).strip()}", place=place)
