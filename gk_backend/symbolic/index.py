"""Index arithmetic: sums of `coefficient * atom`, with sizes as coefficients.

An atom is an axis, a floor division, a remainder or a value read at run time. A view maps coordinates to
coordinates, so composing views is substitution. Ranges let most divisions disappear.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

Bounds: TypeAlias = "tuple[Size, Size] | None"
Coordinates: TypeAlias = "tuple[Index, ...]"


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable in `[0, extent)`. A ragged one covers only `[start, min(stop, extent))`."""

    number: int
    extent: Size
    start: Index | None = None
    stop: Index | None = None
    typical: int = 0  # a likely length, for a ragged axis whose average would mislead

    @property
    def ragged(self) -> bool:
        return self.start is not None

    @property
    def limits(self) -> tuple[Index, ...]:
        return () if self.start is None or self.stop is None else (self.start, self.stop)

    @property
    def longest(self) -> Size:
        """The most steps of one loop over it: fewer than its extent, if its limits are a fixed distance apart."""
        span = self.limits[1] + self.limits[0] * -1 if self.ragged else None
        return self.extent if span is None or span.terms else span.constant

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """Itself, and the axes that its limits depend on."""
        return frozenset([self]).union(*(limit.axes for limit in self.limits))

    @cached_property
    def bounds(self) -> Bounds:
        return 0, sizes.sub(self.extent, 1)

    @property
    def key(self) -> tuple[Any, ...]:
        return 0, self.number

    def __repr__(self) -> str:
        return f"i{self.number}"


@dataclass(frozen=True)
class Loaded:
    """A value of the kernel used as a coordinate; in `[0, extent)` if an extent is given."""

    value: Any
    extent: Size | None

    @property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes

    @property
    def bounds(self) -> Bounds:
        return None if self.extent is None else (0, sizes.sub(self.extent, 1))

    @property
    def key(self) -> tuple[Any, ...]:
        return 1, self.value.number

    def __repr__(self) -> str:
        return f"v{self.value.number}"


@dataclass(frozen=True)
class Divided:
    """`index // divisor` or `index % divisor`. Wherever the result is used, the index is not negative."""

    index: Index
    divisor: Size
    remainder: bool

    @property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes

    @cached_property
    def bounds(self) -> Bounds:
        inner = self.index.bounds
        # Outside its guard an index may be negative, and C's remainder is then negative too.
        if inner is None or not sizes.known_le(0, inner[0]):
            return None
        if self.remainder:
            return 0, sizes.sub(self.divisor, 1)
        count = sizes.exact_div(sizes.add(inner[1], 1), self.divisor)
        return 0, sizes.floor_div(inner[1], self.divisor) if count is None else sizes.sub(count, 1)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return 2, repr(self)

    def __repr__(self) -> str:
        return f"({self.index}){'%' if self.remainder else '//'}{sizes.code(self.divisor)}"


Atom: TypeAlias = Axis | Loaded | Divided


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, Size], ...] = ()
    constant: Size = 0
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.terms, self.constant)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.constant)  # the hash differs from process to process

    @staticmethod
    def of(atom: Atom) -> Index:
        return ZERO if isinstance(atom, Axis) and atom.extent == 1 and not atom.ragged else Index(((atom, 1),))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.axes for atom, _ in self.terms))

    @cached_property
    def bounds(self) -> Bounds:
        """The least and the greatest value, both included."""
        low = high = self.constant
        for atom, coefficient in self.terms:
            limits = atom.bounds
            rising = sizes.known_le(0, coefficient)
            if limits is None or not (rising or sizes.known_le(coefficient, 0)):
                return None
            low = sizes.add(low, sizes.mul(coefficient, limits[not rising]))
            high = sizes.add(high, sizes.mul(coefficient, limits[rising]))
        return low, high

    def within(self, extent: Size) -> bool:
        """Whether `0 <= self < extent` can be proven."""
        bounds = self.bounds
        return bounds is not None and sizes.known_le(0, bounds[0]) and sizes.known_le(sizes.add(bounds[1], 1), extent)

    def coefficient(self, wanted: Atom) -> Size:
        return next((coefficient for atom, coefficient in self.terms if atom == wanted), 0)

    def stride(self, axis: Axis) -> Size | None:
        """The step along an axis, or None if the index is not linear in it."""
        if any(atom is not axis and axis in atom.axes for atom, _ in self.terms):
            return None
        return self.coefficient(axis)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside divisions included."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Divided):
                yield from atom.index.atoms()

    def rewritten(self, leaf: Callable[[Axis | Loaded], Index], resize: Callable[[Size], Size] = sizes.size) -> Index:
        """The index with each axis, loaded value and size replaced, simplified again."""

        def replaced(atom: Atom) -> Index:
            if not isinstance(atom, Divided):
                return leaf(atom)
            inner, divisor = atom.index.rewritten(leaf, resize), resize(atom.divisor)
            return inner % divisor if atom.remainder else inner // divisor

        return combine(((replaced(atom), resize(scale)) for atom, scale in self.terms), resize(self.constant))

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return combine([(self, 1), (other, 1)])
        return Index(self.terms, sizes.add(self.constant, other))

    def __sub__(self, other: Size) -> Index:
        return self + sizes.mul(-1, other)

    def __mul__(self, scale: Size) -> Index:
        return self if scale == 1 else combine([(self, scale)])

    def __floordiv__(self, divisor: Size) -> Index:
        return _divide(self, divisor, remainder=False)

    def __mod__(self, divisor: Size) -> Index:
        return _divide(self, divisor, remainder=True)

    def __repr__(self) -> str:
        parts = [repr(atom) if scale == 1 else f"{sizes.code(scale)}*{atom}" for atom, scale in self.terms]
        return " + ".join([*parts, sizes.code(self.constant)] if self.constant != 0 or not parts else parts)


ZERO = Index()


def combine(parts: Iterable[tuple[Index, Size]], constant: Size = 0) -> Index:
    """The sum of `index * scale` over the parts."""
    total: dict[Atom, Size] = {}
    for index, scale in parts:
        constant = sizes.add(constant, sizes.mul(index.constant, scale))
        for atom, coefficient in index.terms:
            total[atom] = sizes.add(total.get(atom, 0), sizes.mul(coefficient, scale))
    terms = sorted(((atom, scale) for atom, scale in total.items() if scale != 0), key=lambda term: term[0].key)
    for atom, scale in terms:
        if isinstance(atom, Divided) and atom.remainder:
            # x // d * d + x % d is x.
            quotient = _divide(atom.index, atom.divisor, remainder=False)
            if len(quotient.terms) == 1 and quotient.constant == 0 and quotient.terms[0][1] == 1:
                partner = quotient.terms[0][0]
                if total.get(partner) == sizes.mul(scale, atom.divisor):
                    rest = Index(tuple(term for term in terms if term[0] not in (atom, partner)), constant)
                    return combine([(rest, 1), (atom.index, scale)])
    return Index(tuple(terms), constant)


def _separate(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == whole * divisor + rest`."""
    quotients = [(atom, scale, sizes.exact_div(scale, divisor)) for atom, scale in index.terms]
    if isinstance(index.constant, int) and isinstance(divisor, int):
        high, low = divmod(index.constant, divisor)
    else:
        exact = sizes.exact_div(index.constant, divisor)
        high, low = (0, index.constant) if exact is None else (exact, 0)
    whole = Index(tuple((atom, quotient) for atom, _, quotient in quotients if quotient is not None), high)
    return whole, Index(tuple((atom, scale) for atom, scale, quotient in quotients if quotient is None), low)


def _divide(index: Index, divisor: Size, remainder: bool) -> Index:
    if divisor == 0:  # the loop around it is empty
        return ZERO
    match index:
        case Index(terms=((Axis(start=Index() as start, stop=stop), 1),), constant=0) if not remainder:
            if stop == start + divisor and start % divisor == ZERO:  # a strip has one quotient
                return start // divisor
    whole, rest = _separate(index, divisor)
    if rest.within(divisor):
        return rest if remainder else whole
    if rest.bounds is None or not sizes.known_le(0, rest.bounds[0]):
        return Index.of(Divided(index, divisor, remainder))
    if remainder:
        whole = ZERO
    # Low digits, below a factor of the divisor, cannot carry into the quotient.
    for _, factor in rest.terms:
        smaller = sizes.exact_div(divisor, factor) if factor != 1 and sizes.known_le(0, factor) else None
        if smaller is not None:
            high, low = _separate(rest, factor)
            if low.within(factor):
                return (high % smaller) * factor + low if remainder else whole + high // smaller
    match rest:
        case Index(terms=((Divided(inner, first, False), 1),), constant=0) if not remainder:
            return whole + inner // sizes.mul(first, divisor)
        case Index(terms=((Divided(inner, first, True), 1),), constant=0):
            count = sizes.exact_div(first, divisor)
            if count is not None:
                return inner % divisor if remainder else whole + inner // divisor % count
    return whole + Index.of(Divided(rest, divisor, remainder))


def points(axes: frozenset[Axis]) -> Size:
    """How many points some axes span. A ragged axis covers its extent once over all the axes that bound it."""
    return sizes.product(axis.extent for axis in axes.difference(*(axis.axes - {axis} for axis in axes)))


def flatten(coordinates: Sequence[Index], strides: Sequence[Size]) -> Index:
    return combine(zip(coordinates, strides, strict=True))


def reshaped(coordinates: Sequence[Index], shape: Sequence[Size], source: Sequence[Size]) -> Coordinates:
    """Coordinates in `source` of an element of its reshape to `shape`. Unchanged axes pass straight through."""
    new = [axis for axis, extent in enumerate(shape) if extent != 1]
    old = [axis for axis, extent in enumerate(source) if extent != 1]
    result = [ZERO] * len(source)
    while old:
        taken, given = _next_block([shape[axis] for axis in new], [source[axis] for axis in old])
        flat = flatten([coordinates[a] for a in new[:taken]], sizes.dense_strides([shape[a] for a in new[:taken]]))
        steps = sizes.dense_strides([source[axis] for axis in old[:given]])
        for position, (axis, step) in enumerate(zip(old, steps, strict=False)):
            digit = flat if step == 1 else flat // step
            result[axis] = digit % source[axis] if position else digit
        new, old = new[taken:], old[given:]
    return tuple(result)


def _next_block(new: Sequence[Size], old: Sequence[Size]) -> tuple[int, int]:
    """The fewest leading axes of each shape that hold the same number of elements."""
    for taken in range(1, len(new)):
        count = sizes.product(new[:taken])
        for given in range(1, len(old)):
            if sizes.product(old[:given]) == count:
                return taken, given
    return len(new), len(old)
