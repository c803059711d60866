"""A size is an `int` or an expanded SymPy polynomial, so equal sizes compare equal.

SymPy is slow, but a graph has few distinct sizes: every operation is cached, and constants never reach it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar

import sympy

Size: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Hints: TypeAlias = Mapping[sympy.Symbol, int]

#: Taken for a size that depends on data. Such sizes are mostly edge counts, so the guess is large.
UNKNOWN_HINT = 1 << 16

_cached = lru_cache(maxsize=1 << 14)


class FloorDiv(sympy.Function):
    """Python's `//`."""

    is_integer = True

    @classmethod
    def eval(cls, top: sympy.Expr, bottom: sympy.Expr) -> sympy.Expr | None:
        if top.is_Integer and bottom.is_Integer:
            return sympy.Integer(int(top) // int(bottom))
        quotient = exact_div(size(top), size(bottom)) if bottom.is_Integer else None
        return None if quotient is None else sympy.sympify(quotient)

    def _eval_is_nonnegative(self) -> bool | None:
        return all(arg.is_nonnegative for arg in self.args) or None


class Max(sympy.Function):
    """The larger of two sizes; SymPy's own takes milliseconds to build."""

    is_integer = True

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return b if known_le(a, b) else a if known_le(b, a) else None

    def _eval_is_nonnegative(self) -> bool | None:
        return any(arg.is_nonnegative for arg in self.args) or None


class Min(sympy.Function):
    """The smaller of two sizes."""

    is_integer = True

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return a if known_le(a, b) else b if known_le(b, a) else None

    def _eval_is_nonnegative(self) -> bool | None:
        return all(arg.is_nonnegative for arg in self.args) or None


def symbol(name: str, signed: bool = False) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True) if signed else sympy.Symbol(name, integer=True, nonnegative=True)


def size(value: Size) -> Size:
    """The normal form of a size."""
    return value if isinstance(value, int) else _expanded(value)


@_cached
def _expanded(value: sympy.Expr) -> Size:
    value = sympy.expand(value)
    return int(value) if value.is_Integer else value


def add(a: Size, b: Size) -> Size:
    return a + b if isinstance(a, int) and isinstance(b, int) else _sum(a, b)


def mul(a: Size, b: Size) -> Size:
    return a * b if isinstance(a, int) and isinstance(b, int) else _product(a, b)


def sub(a: Size, b: Size) -> Size:
    return add(a, mul(-1, b))


@_cached
def _sum(a: Size, b: Size) -> Size:
    return size(a + b)


@_cached
def _product(a: Size, b: Size) -> Size:
    return size(a * b)


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, 1)


def exact_div(a: Size, b: Size) -> Size | None:
    """`a / b` if that is a whole number whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    return None if b == 0 else _quotient(a, b)


@_cached
def _quotient(a: Size, b: Size) -> Size | None:
    ratio = sympy.sympify(a) / b
    ratio = sympy.expand(sympy.cancel(ratio) if isinstance(b, sympy.Add) and symbols(b) <= symbols(a) else ratio)
    for term in sympy.Add.make_args(ratio):
        coefficient, factors = term.as_coeff_mul()
        if not coefficient.is_Integer or any(factor.is_Pow and factor.exp < 0 for factor in factors):
            return None
    return size(ratio)


def floor_div(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient = exact_div(a, b)
    return size(FloorDiv(a, b)) if quotient is None else quotient


def ceil_div(a: Size, b: Size) -> Size:
    quotient = exact_div(a, b)
    return floor_div(add(a, sub(b, 1)), b) if quotient is None else quotient


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else size(Max(a, b))


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else size(Min(a, b))


def known_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proven; False also means unknown."""
    gap = sub(b, a)
    return gap >= 0 if isinstance(gap, int) else _nonnegative(gap)


@_cached
def _nonnegative(value: sympy.Expr) -> bool:
    return all(term.is_nonnegative for term in sympy.Add.make_args(value))


def symbols(value: Size) -> frozenset[sympy.Symbol]:
    return frozenset() if isinstance(value, int) else _free_symbols(value)


@_cached
def _free_symbols(value: sympy.Expr) -> frozenset[sympy.Symbol]:
    return frozenset(value.free_symbols)


@_cached
def factors(value: Size) -> tuple[sympy.Expr, ...]:
    """The symbols and functions that a size is a polynomial in."""
    if isinstance(value, int) or value.is_Integer:
        return ()
    if value.is_Add or value.is_Mul or value.is_Pow:
        return tuple(dict.fromkeys(factor for arg in value.args for factor in factors(arg)))
    return (value,)


def substitute(value: Size, replacements: Mapping[sympy.Expr, Size]) -> Size:
    if isinstance(value, int) or not replacements:
        return value
    return _substituted(value, tuple(replacements.items()))


@_cached
def _substituted(value: sympy.Expr, replacements: tuple[tuple[sympy.Expr, Size], ...]) -> Size:
    return size(sympy.sympify(value.xreplace({old: sympy.sympify(new) for old, new in replacements})))


def evaluate(value: Size, known: Hints, default: int | None = None) -> int:
    """Interpret a size. Symbols that are not `known` take the default, if there is one."""
    if isinstance(value, int):
        return value
    if value.is_Symbol:
        return known[value] if default is None else known.get(value, default)
    if value.is_Integer:
        return int(value)
    parts = [evaluate(arg, known, default) for arg in value.args]
    return reduce(_INTERPRETERS[type(value)], parts)


_INTERPRETERS: dict[type, Any] = {
    sympy.Add: int.__add__,
    sympy.Mul: int.__mul__,
    sympy.Pow: pow,
    FloorDiv: lambda a, b: a // b if b else 0,
    Max: max,
    Min: min,
}


def hint(value: Size, hints: Hints) -> int:
    """A likely value, which may steer cost but never legality."""
    return evaluate(value, hints, UNKNOWN_HINT)


def code(value: Size) -> str:
    """A size as a Python expression; a polynomial is valid C++ and Triton too."""
    return str(value) if isinstance(value, int) else _code(value)


@_cached
def _code(value: sympy.Expr) -> str:
    if value.is_Symbol or value.is_Integer:
        return str(value)
    if value.is_Pow:
        return "*".join([_code(value.base)] * int(value.exp))
    if value.is_Mul:
        return "*".join(map(_code, value.args))
    parts = [_code(arg) for arg in value.args]
    if value.is_Add:
        return f"({' + '.join(sorted(parts, reverse=True))})"
    if isinstance(value, FloorDiv):
        quotient = f"({parts[0]}) // ({parts[1]})"
        return f"({quotient})" if value.args[1].is_Integer else f"({quotient} if {parts[1]} else 0)"
    return f"{'max' if isinstance(value, Max) else 'min'}({', '.join(parts)})"


def solve_linear(zero: Size, unknown: sympy.Symbol) -> tuple[Size, Size] | None:
    """`(top, bottom)` such that `zero == 0` means `unknown == top / bottom`."""
    rest, linear = sympy.sympify(zero).as_independent(unknown, as_Add=True)
    slope = exact_div(size(linear), unknown)
    if slope is None or slope == 0 or unknown in symbols(slope):
        return None
    return (size(rest), mul(-1, slope)) if known_le(slope, 0) else (mul(-1, size(rest)), slope)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the axes from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = mul(step, shape[axis] if shape[axis] != 0 else 1)
    return tuple(strides)


def same_layout(shape: Sequence[Size], a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two sets of strides put every element at the same address."""
    return all(extent == 1 or x == y for extent, x, y in zip(shape, a, b, strict=True))


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The number of elements from the first address to the last."""
    return 0 if 0 in shape else reduce(add, (mul(sub(n, 1), s) for n, s in zip(shape, strides, strict=True)), 1)


SomeRecord = TypeVar("SomeRecord", bound="Record")


class Record:
    """A dataclass whose fields may hold sizes."""

    def resized(self: SomeRecord, change: Callable[[Size], Size]) -> SomeRecord:
        return type(self)(**map_sizes(vars(self), change))


def map_sizes(tree: Any, change: Any) -> Any:
    """Apply `change` to each symbolic size in nested tuples, lists, dicts and records."""
    if isinstance(tree, sympy.Expr):
        return change(tree)
    if type(tree) in (tuple, list):
        return type(tree)(map_sizes(item, change) for item in tree)
    if type(tree) is dict:
        return {key: map_sizes(item, change) for key, item in tree.items()}
    return tree.resized(change) if isinstance(tree, Record) else tree


def sizes_in(tree: Any) -> list[sympy.Expr]:
    """The symbolic sizes that `map_sizes` would reach."""
    found, pending = [], [tree]
    for item in pending:
        if type(item) in (tuple, list):
            pending += item
        elif isinstance(item, sympy.Expr):
            found.append(item)
        elif type(item) is dict or isinstance(item, Record):
            pending += (item if type(item) is dict else vars(item)).values()
    return found


def symbols_in(tree: Any) -> set[sympy.Symbol]:
    return {symbol for value in sizes_in(tree) for symbol in symbols(value)}
