"""Sort real sizes into the few classes that get code of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import sympy

from gk_backend.kernel.axes import specialised
from gk_backend.kernel.scalar_ops import Access, InRange
from gk_backend.kernel.values import Kernel, Nest
from gk_backend.runtime.target import Fit
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Atom, Axis, Divided, Index, Loaded
from gk_backend.symbolic.shape_function import function_of
from gk_backend.symbolic.sizes import Size

#: Widths up to this become constants.
LARGEST_FIXED = 8
#: No row wider than this fits in registers, so wider ones need not be told apart...
LARGEST_BOUNDED = 8192
#: ... until their sums need more care.
LONG_ROW = 1 << 20
LOOSE_CEILINGS = 16, 128, LARGEST_BOUNDED, LONG_ROW
#: Row counts get another schedule when their product is this many times more, or less, than was hinted.
GROWTH_STEP = 32
#: Leaves room below 2**31 for the padded lanes of the last block.
LARGEST_32_BIT = 2**31 - 2**21


class Width(NamedTuple):
    symbol: sympy.Symbol
    ceiling: int | None  # the size is in [1, ceiling], and equals a ceiling of at most LARGEST_FIXED
    divisor: int


@dataclass(frozen=True)
class Bucket:
    widths: tuple[Width, ...]
    growth: int  # -1, 0 or 1: all row counts share one class, so that they cause at most three variants
    wide: bool  # whether an offset may reach 2**31
    #: Lengths and strides of rows, each with a divisor that the widths do not show.
    multiples: tuple[tuple[Size, int], ...] = ()

    @property
    def fixed(self) -> dict[sympy.Symbol, int]:
        return {symbol: ceiling for symbol, ceiling, _ in self.widths if ceiling and ceiling <= LARGEST_FIXED}

    def applied(self, kernel: Kernel) -> Kernel:
        """The kernel to print, with hints that are typical of the bucket."""
        hints = dict(zip(kernel.sizes, kernel.hints, strict=True))
        rows = _row_counts(kernel)
        # The top class has no upper end, so it is scheduled for large sizes however small the hints were.
        factor = max(GROWTH_STEP, sizes.UNKNOWN_HINT // max([1, *(hints[symbol] for symbol in rows)]))
        scale = {-1: 1 / GROWTH_STEP, 0: 1, 1: factor}[self.growth]
        hints |= {symbol: math.ceil(max(1, hints[symbol]) * scale) for symbol in rows}
        hints |= {width.symbol: min(width.ceiling or LONG_ROW, 4 * LARGEST_BOUNDED) for width in self.widths}
        return specialised(replace(kernel, hints=tuple(hints.values())), self.fixed)

    def ceiling(self, size: Size) -> int | None:
        """A bound that holds throughout the bucket, if there is one."""
        if isinstance(size, int):
            return size
        ceilings = {width.symbol: width.ceiling for width in self.widths if width.ceiling}
        if not sizes.symbols(size) <= ceilings.keys():
            return None
        return sum(max(0, sizes.evaluate(term, ceilings)) for term in sympy.Add.make_args(size))


def bucket_of(kernel: Kernel, actual: tuple[int, ...], fit: Fit = Fit.CLOSE) -> Bucket:
    growth, wide, holds, *classes = classifier_of(kernel)(*actual)
    widths = tuple(Width(symbol, *each) for symbol, each in zip(_widths(kernel), classes, strict=True))
    if fit is Fit.LOOSE:
        return Bucket(tuple(map(_loosened, widths)), 0, wide)
    if fit is Fit.SHARED:
        widths = tuple(_shared(width, kernel.hint(width.symbol)) for width in widths)
    # All or none, and only those that held at the hints, and they take the place of the smallest class of rows.
    multiples = _hidden_multiples(kernel)
    growth = max(growth, 0) if multiples else growth
    return Bucket(widths, growth, wide, multiples if holds and not growth else ())


def _loosened(width: Width) -> Width:
    return Width(width.symbol, width.ceiling and next(n for n in LOOSE_CEILINGS if width.ceiling <= n), 1)


def _shared(width: Width, hint: int) -> Width:
    has_changed = width[1:] != _width_class(hint)
    return _loosened(width) if has_changed and width.ceiling and width.ceiling <= LOOSE_CEILINGS[0] else width


@lru_cache(maxsize=1024)
def classifier_of(kernel: Kernel) -> Callable[..., tuple[Any, ...]]:
    """From sizes to all that decides their bucket. It runs at every new size, so it is one Python expression."""
    magnitudes = {symbol: sympy.Symbol(f"abs({symbol})") for symbol in kernel.sizes if not symbol.is_nonnegative}

    def magnitude(size: Size) -> str:
        return sizes.code(sizes.substitute(size, magnitudes))

    count = " * ".join(f"({magnitude(symbol)} or 1)" for symbol in _row_counts(kernel)) or "1"
    hinted = math.prod(max(1, kernel.hint(symbol)) for symbol in _row_counts(kernel))
    growth = f"({count} > {hinted * GROWTH_STEP}) - ({count} * {GROWTH_STEP} < {hinted})"
    wide = " or ".join(sorted(f"{magnitude(reach)} > {LARGEST_32_BIT}" for reach in _reaches(kernel)))
    holds = " and ".join(f"{sizes.code(size)} % {divisor} == 0" for size, divisor in _hidden_multiples(kernel))
    parts = [growth, wide or "False", holds or "True", *(f"width_class({symbol})" for symbol in _widths(kernel))]
    return function_of(kernel.sizes, ", ".join(parts), width_class=_width_class)


def _widths(kernel: Kernel) -> list[sympy.Symbol]:
    return [symbol for symbol in kernel.sizes if symbol in kernel.widths]


def power_of_two_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def range_of(atom: Loaded) -> Size | None:
    """What a loaded coordinate is below wherever it is used, if that is known."""
    return atom.value.op.extent if isinstance(atom.value.op, InRange) else atom.extent


def _largest_accesses(nest: Nest) -> list[Access]:
    accesses = [*nest.loads(), *(store.access for store in nest.stores)]
    return [access for access in accesses if not any(access.address.axes < other.address.axes for other in accesses)]


@lru_cache(maxsize=1024)
def _width_class(value: int) -> tuple[int | None, int]:
    """The ceiling and the divisor of a `Width`."""
    if 1 <= value <= LARGEST_FIXED:
        return value, 1
    ceiling = power_of_two_above(value) if value <= LARGEST_BOUNDED else LONG_ROW
    return ceiling if 1 <= value <= LONG_ROW else None, next(divisor for divisor in (16, 4, 1) if value % divisor == 0)


@lru_cache(maxsize=1024)
def _hidden_multiples(kernel: Kernel) -> tuple[tuple[Size, int], ...]:
    """Sizes such as (n + 1)**2, or the length of a flat tensor, without whose divisor no access is a vector."""
    if not kernel.sizes:
        return ()
    shown = dict.fromkeys(kernel.sizes, 1)
    for symbol in kernel.widths:
        hint = kernel.hint(symbol)
        shown[symbol] = hint if hint <= LARGEST_FIXED else _width_class(hint)[1]
    found: dict[Size, int] = {}
    for access in (access for nest in specialised(kernel, {}).nests for access in _largest_accesses(nest)):
        address, lanes = access.address, 2 if kernel.buffers[access.slot].dtype.itemsize == 8 else 4
        for row in (axis for axis in address.axes if not axis.ragged and address.stride(axis) == 1):
            steps = [row.extent, address.constant, *(scale for atom, scale in address.terms if atom is not row)]
            if all(kernel.hint(step) % lanes == 0 for step in steps):
                hidden = [
                    s
                    for s in steps
                    if any(sizes.evaluate(sizes.size(t), shown) % lanes for t in sympy.Add.make_args(s))
                ]
                found |= {step: math.gcd(kernel.hint(step), 16) for step in hidden}
    return tuple(sorted(found.items(), key=str))


@lru_cache(maxsize=1024)
def _row_counts(kernel: Kernel) -> list[sympy.Symbol]:
    extents = sizes.symbols_in([axis.extent for nest in kernel.nests for axis in nest.owner + nest.inner])
    return [symbol for symbol in kernel.sizes if symbol in extents - kernel.widths]


def _reaches(kernel: Kernel) -> set[Size]:
    """Bounds on the magnitude of every integer that the kernel computes in its index type."""
    found: set[Size] = set(kernel.sizes)
    for product in kernel.products:
        assert kernel.tiles
        found.add(sizes.mul(kernel.tiles.rows, max(product.depth, product.width)))
        if not product.across:
            found.add(_magnitude(sizes.add(*map(sizes.mul, (product.depth, product.width), product.right_steps))))
    for nest in kernel.nests:
        indices = list(nest.indices())
        indices += [atom.index for index in indices for atom in index.atoms() if isinstance(atom, Divided)]
        found.update(map(_reach, indices))
        found.update(_magnitude(value.op.extent) for value in nest.values if isinstance(value.op, InRange))
        # Axes that run together may be merged into one.
        found.update(_magnitude(sizes.product(axis.extent for axis in axes)) for axes in [nest.owner, *nest.binders()])
    return found


def _reach(index: Index) -> Size:
    total = _magnitude(index.constant)
    for atom, scale in index.terms:
        total = sizes.add(total, sizes.mul(_magnitude(scale), _atom_reach(atom)))
    return total


def _atom_reach(atom: Atom) -> Size:
    if isinstance(atom, Divided):
        return (
            _magnitude(atom.divisor)
            if atom.remainder
            else sizes.floor_div(_reach(atom.index), _magnitude(atom.divisor))
        )
    # A loaded value of unknown range is always widened, but its coefficient is not.
    extent = atom.extent if isinstance(atom, Axis) else range_of(atom)
    return 1 if extent is None else _magnitude(extent)


def _magnitude(size: Size) -> Size:
    if isinstance(size, int):
        return abs(size)
    return sizes.size(sympy.Add(*(-term if term.as_coeff_Mul()[0] < 0 else term for term in sympy.Add.make_args(size))))
