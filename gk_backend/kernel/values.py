"""The Kernel IR: a scalar DAG over named axes. No block, thread or loop appears here.

Values are float32, float64, int32, int64 or bool; narrower types exist only in memory and in `Narrow`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import sympy
import torch

from gk_backend.ir.dtypes import Number
from gk_backend.ir.ops import Cut, SlabProduct
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import Elementwise
from gk_backend.kernel.scalar_ops import Access, Check, Const, Load, Negative, Reduction, Running, ScalarOp
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Atom, Axis, Index, Loaded
from gk_backend.symbolic.sizes import Size

FEW_STACKED = 32
#: A plain accumulator takes at most this many terms, which bounds the rounding error of a sum of any length.
SUM_TERMS = 512


@dataclass(eq=False, repr=False)
class Value:
    number: int  # operands have lower numbers
    op: ScalarOp | Elementwise
    dtype: torch.dtype
    args: tuple[Value, ...]
    operands: tuple[Value, ...]  # the args, and the values inside its indices
    axes: frozenset[Axis]  # those it varies along

    @property
    def cost(self) -> int:
        return self.op.cost

    @property
    def constant(self) -> Number | None:
        return self.op.number if isinstance(self.op, Const) else None

    @property
    def access(self) -> Access:
        assert isinstance(self.op, Load)
        return self.op.access

    @property
    def combiner(self) -> Combiner:
        assert isinstance(self.op, (Reduction, Running))
        return self.op.combiner

    @property
    def reduced(self) -> tuple[Axis, ...]:
        """The axes that it reduces, if any."""
        return self.op.axes if isinstance(self.op, Reduction) else ()

    def __repr__(self) -> str:
        return f"v{self.number}"


@dataclass(frozen=True, eq=False)
class Store:
    """Writes a value at each point of the nest's owner axes and of its own, where the guard holds.

    With a combiner it updates what is there; with REPLACE, the last update along its own axes wins. Only an atomic
    store may meet another owner's address. `runs` says that equal addresses probably follow each other, so that
    combining them first saves atomics.
    """

    access: Access
    value: Value
    axes: tuple[Axis, ...] = ()
    guard: Value | None = None
    combiner: Combiner | None = None
    atomic: bool = False
    runs: bool = False

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        guard = () if self.guard is None else (self.guard,)
        return self.value, *guard, *loaded_in([self.access.address, *limits_of(self.axes)])


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores that share owner axes. The points of those axes are independent: they go to programs or threads."""

    values: tuple[Value, ...]  # in topological order
    owner: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @staticmethod
    def of(owner: Iterable[Axis], stores: Iterable[Store]) -> Nest:
        stores = tuple(stores)
        return Nest(reachable(operand for store in stores for operand in store.operands), tuple(owner), stores)

    @cached_property
    def inner(self) -> tuple[Axis, ...]:
        """The axes that one owner sees whole."""
        return tuple(sorted({axis for axes in self.binders() for axis in axes}, key=lambda axis: axis.number))

    @property
    def may_fail(self) -> bool:
        return any(isinstance(value.op, Check) for value in self.values)

    def binders(self) -> list[tuple[Axis, ...]]:
        """The axes that each store and each reduction runs over."""
        return [store.axes for store in self.stores] + [v.reduced for v in self.values if isinstance(v.op, Reduction)]

    def loads(self) -> list[Access]:
        return [value.op.access for value in self.values if isinstance(value.op, Load)]

    def indices(self) -> Iterator[Index]:
        for value in self.values:
            yield from indices_of(value.op)
        for store in self.stores:
            yield store.access.address
            yield from limits_of(store.axes)


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: torch.dtype
    written: bool = False
    on_host: bool = False  # a one-element CPU tensor in a GPU kernel, to be passed by value
    aliased: bool = False  # an output that some launch writes over an input, or that input
    #: Of a buffer that holds only one tile or slab, and so is no argument: the elements of a row.
    within_tile: Size | None = None


@dataclass(frozen=True)
class Product(sizes.Record):
    """`result = left @ right` on a tile; or, `across` its rows, `result[strip] += left.T @ right`, from zero."""

    left: int  # a slot, as are the next two
    right: int
    result: int
    depth: Size  # the columns of `left`
    width: Size  # and of `right`
    right_steps: sizes.Shape
    across: bool
    after: int  # how many nests run before it
    #: If each row has matrices of its own: the rows of the left one. Steps then begin with that to the next matrix.
    height: Size | None = None
    left_steps: sizes.Shape = ()

    def text(self, buffers: Sequence[Buffer]) -> str:
        left, right, result = (buffers[slot].name for slot in (self.left, self.right, self.result))
        if self.height is not None:
            return f"{result}[row] = {left}[row] @ {right}[row]"
        return f"{result} += {left}.T @ {right}" if self.across else f"{result} = {left} @ {right}"


@dataclass(frozen=True)
class Tiles(Cut):
    """Strips of rows are independent. On each tile of a strip, the kernel's nests and these products run in turn."""

    products: tuple[Product, ...]

    def stages(self, nests: int) -> list[Product | int]:
        """The products and the numbers of the nests, in their order."""
        return sorted([*self.products, *range(nests)], key=_turn)


@dataclass(frozen=True)
class Factors(sizes.Record):
    """Where the operands of a product in slabs lie."""

    op: SlabProduct
    left: int  # a slot, as are the next two
    right: int
    result: int
    left_shape: sizes.Shape
    left_steps: sizes.Shape
    right_shape: sizes.Shape
    right_steps: sizes.Shape
    depth: Size
    after: int  # how many nests run before it

    def copies_left(self, buffers: Sequence[Buffer]) -> bool:
        """Whether a matrix product cannot read its left operand where that lies."""
        return self.left_steps[1] != 1 or buffers[self.left].dtype != buffers[self.result].dtype

    def text(self, buffers: Sequence[Buffer]) -> str:
        left, right, result = (buffers[slot].name for slot in (self.left, self.right, self.result))
        return f"{result} = {self.op.name}({', '.join([left, right, *map(str, self.op.shown().values())])})"


@dataclass(frozen=True)
class Slabs(sizes.Record):
    """Slabs of some rows by some columns are independent. On each, the kernel's nests and these products run in turn.

    The owner axes of each nest are the row and the column.
    """

    rows: Size
    columns: Size
    products: tuple[Factors, ...]

    def stages(self, nests: int) -> list[Factors | int]:
        return sorted([*self.products, *range(nests)], key=_turn)


def _turn(stage: Product | Factors | int) -> int:
    return stage if isinstance(stage, int) else stage.after


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Every size in it is a polynomial in `sizes`. Without stages, its nests are independent.

    Two `aliased` buffers may be the same memory, when a store overwrites a dead input. That input is then read only
    at the store's own address, so it is enough to emit the stores last: after the earlier sweeps, and after every
    load in their loop body, by whichever thread.
    """

    name: str
    buffers: tuple[Buffer, ...]
    nests: tuple[Nest, ...]
    sizes: tuple[sympy.Symbol, ...]
    hints: tuple[int, ...]  # a likely value of each size
    device: torch.device
    sources: tuple[str, ...] = ()  # the user's lines
    tiles: Tiles | None = None
    slabs: Slabs | None = None

    def hint(self, size: Size) -> int:
        return size if isinstance(size, int) else sizes.hint(size, dict(zip(self.sizes, self.hints, strict=True)))

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        """The buffers that a launch passes. They come first."""
        return tuple(buffer for buffer in self.buffers if buffer.within_tile is None)

    @property
    def staged(self) -> Tiles | Slabs | None:
        """How it is cut, if its nests and products are stages that run in turn."""
        return self.tiles or self.slabs

    @property
    def products(self) -> tuple[Product, ...]:
        return self.tiles.products if self.tiles else ()

    @property
    def may_fail(self) -> bool:
        return any(nest.may_fail for nest in self.nests)

    @cached_property
    def widths(self) -> frozenset[sympy.Symbol]:
        """The sizes that strides are made of, such as feature counts; the others only count rows."""
        indices = [index for nest in self.nests for index in nest.indices()]
        found = sizes.symbols_in([scale for index in indices for atom, scale in index.terms if not _few(atom)])
        seams = [value.op.index for nest in self.nests for value in nest.values if isinstance(value.op, Negative)]
        within_rows = [seam.constant for seam in seams if sizes.symbols_in([a.extent for a in seam.axes]) <= found]
        return frozenset(found | sizes.symbols_in([within_rows, self.products]))


def _few(atom: Atom) -> bool:
    """Whether an atom only picks one of a few tensors, such as the two rows of an edge list, or private copies."""
    return atom.bounds is not None and sizes.known_le(atom.bounds[1], FEW_STACKED - 1)


def limits_of(axes: Iterable[Axis]) -> list[Index]:
    return [limit for axis in axes for limit in axis.limits]


def indices_of(op: ScalarOp | Elementwise) -> list[Index]:
    return op.indices if isinstance(op, ScalarOp) else []


def loaded_in(indices: Iterable[Index]) -> list[Value]:
    return [atom.value for index in indices for atom in index.atoms() if isinstance(atom, Loaded)]


def reachable(roots: Iterable[Value]) -> tuple[Value, ...]:
    """The roots and all that they depend on, in topological order."""
    found: set[Value] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += value.operands
    return tuple(sorted(found, key=lambda value: value.number))
