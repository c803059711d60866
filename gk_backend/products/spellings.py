"""Recognise products, concats, gathers and scatters in the many ways that programs write them.

Each function takes any node, and gives None unless it is sure. Products contract the last axis of their operand, so a
*row* is a run along that axis.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from gk_backend.compat import effects, miniature, traced
from gk_backend.compat.size_guards import surely
from gk_backend.ir import dtypes

_FUNCTIONS = (
    *("addmm", "matmul", "mm", "add", "mul", "multiply", "div"),
    *("cat", "concat", "concatenate", "hstack", "stack"),
    *("gather", "index_select", "index_add", "scatter_add", "scatter_reduce"),
    *("flatten", "reshape", "select", "squeeze", "unsqueeze", "narrow", "ones_like", "zeros_like"),
)
_NAMES: dict[Any, str] = {
    **{effects.native_function(name): name for name in _FUNCTIONS},
    torch.einsum: "einsum",
    torch.tensordot: "tensordot",
    torch.split: "split",
    operator.truediv: "div",
    **{getattr(operator, name): name for name in ("add", "getitem", "matmul", "mul")},
    torch.ops.aten.sym_size.int: "size",
    **{getattr(functional, name): name for name in ("embedding", "linear")},
}
_PRODUCTS = "linear", "matmul", "mm", "addmm", "einsum", "tensordot"
RESHAPES = "view", "reshape", "view_as", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten", "contiguous"
VIEWS = *RESHAPES, "getitem", "expand", "narrow", "select", "split", "chunk", "unbind"
#: These read only the shape and the type of their first operand, or of their second.
_LIKE_FIRST = "size", "dim", "numel", "new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like"
_LIKE_SECOND = "expand_as", "view_as", "reshape_as", "type_as", "to"
_ALL = slice(None)


class Product(NamedTuple):
    """`x @ weight + bias`, for a matrix and a vector."""

    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    is_transposed: bool  # the weight is given as `F.linear` takes it

    @property
    def operands(self) -> list[fx.Node]:
        return [each for each in (self.x, self.weight, self.bias) if each is not None]


class Gather(NamedTuple):
    """Reads whole rows of a table."""

    node: fx.Node
    op: str
    table: fx.Node
    dim: int
    index: fx.Node  # type: ignore[assignment]


class Scatter(NamedTuple):
    """Sums or averages whole rows into a base."""

    node: fx.Node
    op: str
    base: fx.Node
    dim: int
    index: fx.Node  # type: ignore[assignment]
    updates: fx.Node
    is_in_place: bool
    is_mean: bool
    includes_base: bool


class Einsum(NamedTuple):
    operands: list[fx.Node]
    labels: list[str]  # of each operand's axes
    result: str


def name_of(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    return _NAMES.get(effects.callee(node), "") if node.op == "call_function" else ""


def may_be_a_product(node: fx.Node) -> bool:
    return name_of(node) in _PRODUCTS


def _bound(node: fx.Node, names: str, **defaults: Any) -> list[Any] | None:
    """The arguments with these names, if the call has no others, and the optional ones have their `defaults`."""
    order = [*names.split(), *defaults]
    given = {**dict(zip(order, node.args, strict=False)), **node.kwargs}
    if len(node.args) > len(order) or not given.keys() <= {*order}:
        return None
    if any(given.get(name, default) != default for name, default in defaults.items()):
        return None
    return [given.get(name) for name in names.split()]


def _is_tensor(node: Any) -> bool:
    value = traced.value(node)
    return isinstance(node, fx.Node) and effects.is_ordinary(value) and value.device.type in ("cpu", "cuda")


def is_float(*nodes: Any) -> bool:
    return all(_is_tensor(node) and traced.value(node).dtype in dtypes.FLOATS for node in nodes)


def _is_index(node: Any) -> bool:
    return _is_tensor(node) and traced.value(node).dtype in dtypes.INDICES and traced.value(node).ndim > 0


def is_plain_reshape(node: fx.Node) -> bool:
    """With only sizes for arguments, and no keywords, so that a `view` can be renamed to `reshape`."""
    is_named_so = name_of(node) in ("view", "reshape", "unflatten") and not node.kwargs
    return is_named_so and not any(isinstance(each, torch.dtype) for each in node.args)


def is_contiguous(node: fx.Node) -> bool:
    value = traced.value(node)
    return miniature.is_row_major(value) and miniature.is_dense(value)


def _has_rows(node: fx.Node) -> bool:
    shape = traced.value(node).shape
    return len(shape) > 1 and not any(surely(size == 0) for size in shape)


def width(node: fx.Node) -> Any:
    return traced.value(node).shape[-1]


def has_shape(node: fx.Node, shape: Sequence[Any]) -> bool:
    own = traced.value(node).shape
    return len(own) == len(shape) and all(surely(a == b) for a, b in zip(own, shape, strict=True))


# Products


def product_of(node: fx.Node) -> Product | None:
    found = _product_arguments(node)
    if found is None or not is_float(node, *found.operands):
        return None
    if not (traced.value(found.weight).ndim == 2 and _has_rows(found.x) and _has_rows(node) and is_contiguous(node)):
        return None
    return found if found.bias is None or has_shape(found.bias, [width(node)]) else None


def _product_arguments(node: fx.Node) -> Product | None:
    name = name_of(node)
    if name == "linear" and (given := _bound(node, "input weight bias")):
        return Product(node, given[0], given[1], given[2], True)
    if name in ("matmul", "mm") and (given := _bound(node, "input other" if name == "matmul" else "input mat2")):
        return Product(node, given[0], given[1], None, False)
    if name == "addmm" and (given := _bound(node, "input mat1 mat2", beta=1, alpha=1)):
        return Product(node, given[1], given[2], given[0], False)
    if (einsum := einsum_of(node)) and len(einsum.operands) == 2:
        for x, weight in (0, 1), (1, 0):
            rows, matrix = einsum.labels[x], einsum.labels[weight]
            inner, outer = rows[-1:], einsum.result[-1:]
            if matrix in (inner + outer, outer + inner) and len(matrix) == 2 and einsum.result == rows[:-1] + outer:
                return Product(node, einsum.operands[x], einsum.operands[weight], None, matrix[0] == outer)
    return None


def einsum_of(node: fx.Node) -> Einsum | None:
    """With an explicit result, and without a diagonal or a broadcast. An ellipsis is spelled out in digits."""
    if name_of(node) == "tensordot":
        return _tensordot(node)
    if name_of(node) != "einsum" or node.kwargs or not isinstance(equation := node.args[0], str):
        return None
    operands: Any = node.args[1] if isinstance(node.args[1], (list, tuple)) else node.args[1:]
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or not is_float(node, *operands):
        return None
    *labels, result = map(_spelled_out, [*terms.split(","), result], [*operands, node])
    return _without_broadcasts(operands, labels, result)


def _tensordot(node: fx.Node) -> Einsum | None:
    a, b, dims = _bound(node, "a b dims", out=None) or [None] * 3
    if not is_float(node, a, b):
        return None
    left, right = [*ascii_lowercase[: traced.value(a).ndim]], [*ascii_uppercase[: traced.value(b).ndim]]
    dims = 2 if dims is None else dims
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    if not isinstance(pairs, Sequence) or not all(isinstance(each, Sequence) for each in pairs):
        return None
    for ours, theirs in zip(*pairs, strict=True):
        if not isinstance(ours, int) or not isinstance(theirs, int):
            return None
        right[theirs] = left[ours]
    result = "".join(label for label in left + right if (label in left) != (label in right))
    return _without_broadcasts([a, b], ["".join(left), "".join(right)], result)


def _without_broadcasts(operands: Sequence[fx.Node], labels: list[str], result: str) -> Einsum | None:
    sizes: dict[str, Any] = {}
    for each, operand in zip(labels, operands, strict=True):
        shape = [sizes.setdefault(*pair) for pair in zip(each, traced.value(operand).shape, strict=False)]
        if len({*each}) < len(each) or not has_shape(operand, shape):
            return None
    return Einsum(list(operands), labels, result)


def _spelled_out(labels: str, node: fx.Node) -> str:
    hidden = traced.value(node).ndim - len(labels.replace("...", ""))
    return labels.replace("...", "0123456789"[:hidden][::-1])


# What stands between a product and its gather or scatter


def concat_of(node: fx.Node) -> list[fx.Node] | None:
    """The parts of each row."""
    name = name_of(node)
    if name not in ("cat", "concat", "concatenate", "hstack") or not is_float(node):
        return None
    given = _bound(node, "tensors axis" if "axis" in node.kwargs else "tensors dim")
    if given is None or not isinstance(parts := given[0], (list, tuple)) or not is_float(*parts):
        return None
    rank, dim = traced.value(node).ndim, 1 if name == "hstack" else given[1] or 0
    are_alike = all(traced.value(part).ndim == rank and _has_rows(part) for part in parts)
    return list(parts) if are_alike and dim in (-1, rank - 1) else None


def reshaped_by(node: fx.Node) -> fx.Node | None:
    """An operand that has the same rows in the same order."""
    name, source = name_of(node), node.args[0] if node.args else None
    if name in ("cat", "stack") and isinstance(source, (list, tuple)) and len(source) == 1:
        source = source[0]
    elif name == "getitem":
        if not all(each in (None, ...) or isinstance(each, (int, slice)) for each in _subscripts(node)):
            return None
    elif name not in (*RESHAPES, "select"):
        return None
    if not isinstance(source, fx.Node) or "out" in node.kwargs or not is_float(node, source):
        return None
    old, new = traced.value(source), traced.value(node)
    if old.dtype != new.dtype or not (_has_rows(source) and _has_rows(node)):
        return None
    return source if surely(old.shape[-1] == new.shape[-1]) and surely(old.numel() == new.numel()) else None


def before_reshapes(node: fx.Node) -> list[fx.Node]:
    """The node, what it reshapes, and so on."""
    chain = [node]
    while (source := reshaped_by(chain[-1])) is not None:
        chain.append(source)
    return chain


def selection_of(node: fx.Node) -> tuple[fx.Node, int, int] | None:
    """The operand, axis and position of `x[:, t]`, if it leaves some rows out."""
    name, given = name_of(node), None
    if name == "getitem" and is_float(node.args[0]):
        given = _indexed_axis(node)
    elif name == "select":
        given = _bound(node, "input dim index")
    if not given or type(given[2]) is not int or not is_float(given[0]) or not _is_across_rows(*given[:2]):
        return None
    return None if reshaped_by(node) else (given[0], given[1] % traced.value(given[0]).ndim, given[2])


def scaled_by(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The operands of a product of rows and one number for each."""
    for rows, scale in _orders(node, ("mul", "multiply")):
        if has_shape(rows, traced.value(node).shape) and (traced.value(scale).ndim == 0 or surely(width(scale) == 1)):
            return rows, scale
    return None


def rescaled_by(node: fx.Node) -> fx.Node | None:
    """The operand that is multiplied or divided by a number, or by one number for each row."""
    if scaled := scaled_by(node):
        return scaled[0]
    given = _bound(node, "input other") if name_of(node) in ("mul", "multiply", "div") else None
    if given is None or not is_float(node):
        return None
    rows, scale = given if name_of(node) == "div" or is_float(given[0]) else given[::-1]
    is_scale = isinstance(scale, (int, float)) or (is_float(scale) and surely(traced.value(scale).numel() == 1))
    return rows if is_scale and is_float(rows) and has_shape(rows, traced.value(node).shape) else None


def biased_by(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The operands of a sum of rows and a vector."""
    for rows, bias in _orders(node, ("add",)):
        is_alike = traced.value(rows).dtype == traced.value(bias).dtype
        if is_alike and has_shape(rows, traced.value(node).shape) and has_shape(bias, [width(node)]):
            return rows, bias
    return None


def _orders(node: fx.Node, names: Sequence[str]) -> list[tuple[fx.Node, fx.Node]]:
    given = _bound(node, "input other") if name_of(node) in names else None
    if given is None or given[0] is given[1] or not is_float(node, *given) or not _has_rows(node):
        return []
    return [(given[0], given[1]), (given[1], given[0])]


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need more than its shape and type."""

    def reads(user: fx.Node) -> bool:
        name = name_of(user)
        is_first = bool(user.args) and user.args[0] is node
        return not (is_first if name in _LIKE_FIRST else not is_first and name in _LIKE_SECOND)

    return list(filter(reads, node.users))


# Gathers and scatters


def _subscripts(node: fx.Node) -> tuple[Any, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)


def gather_of(node: fx.Node) -> Gather | None:
    name, given = name_of(node), None
    if name == "getitem" and is_float(node.args[0]):
        name, given = "index", _indexed_axis(node)
    elif name == "index_select":
        given = _bound(node, "input dim index")
    elif name == "gather":
        given = _bound(node, "input dim index", sparse_grad=False)
    elif name == "embedding":
        plain = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False}
        given = (pair := _bound(node, "input weight", **plain)) and [pair[1], 0, pair[0]]
    if not given:
        return None
    table, dim, index = given
    if not (is_float(node, table) and _is_index(index) and _is_across_rows(table, dim) and _has_rows(node)):
        return None
    if name == "gather" and not _is_same_along_rows(index, table):
        return None
    return Gather(node, name, table, dim % traced.value(table).ndim, index)


def _indexed_axis(node: fx.Node) -> list[Any] | None:
    """For a subscript with one index, which takes all of every other axis."""
    subscripts = list(_subscripts(node))
    if ... in subscripts:
        at = subscripts.index(...)
        subscripts[at : at + 1] = [_ALL] * (traced.value(node.args[0]).ndim - len(subscripts) + 1)
    others = [(axis, each) for axis, each in enumerate(subscripts) if each != _ALL]
    return [node.args[0], *others[0]] if len(others) == 1 else None


def _is_across_rows(node: fx.Node, dim: Any) -> bool:
    rank = traced.value(node).ndim
    return isinstance(dim, int) and _has_rows(node) and dim % rank != rank - 1


def _is_same_along_rows(index: fx.Node, rows: fx.Node) -> bool:
    is_expanded = surely(traced.value(index).stride(-1) == 0) or surely(width(index) == 1)
    return is_expanded and surely(width(index) == width(rows))


def scatter_of(node: fx.Node) -> Scatter | None:
    name = name_of(node)
    op, reduce, includes_base, given = name.removesuffix("_"), "sum", True, None
    if op == "index_add":
        given = _bound(node, "input dim index source", alpha=1)
    elif op == "scatter_add":
        given = _bound(node, "input dim index src")
    elif op == "scatter_reduce" and (given := _bound(node, "input dim index src reduce include_self")):
        *given, reduce, includes_base = given
    if not given or reduce not in ("sum", "mean") or isinstance(includes_base, fx.Node):
        return None
    base, dim, index, updates = given
    if not (is_float(node, base, updates) and _is_index(index) and _is_across_rows(base, dim) and _has_rows(updates)):
        return None
    if len({traced.value(each).dtype for each in (node, base, updates)}) > 1 or not is_contiguous(base):
        return None
    dim, shape = dim % traced.value(base).ndim, list(traced.value(base).shape)
    if op == "index_add":
        shape[dim] = traced.value(index).shape[0]
        fits = traced.value(index).ndim == 1 and has_shape(updates, shape)
    else:
        fits = _is_same_along_rows(index, base) and has_shape(updates, traced.value(index).shape)
    is_in_place, is_mean = name != op, reduce == "mean"
    return (
        Scatter(node, op, base, dim, index, updates, is_in_place, is_mean, includes_base is not False) if fits else None
    )
