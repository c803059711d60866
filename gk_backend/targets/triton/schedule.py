"""A schedule: every choice that is made for one variant of a kernel, as plain records.

`scheduler.py` makes one and `printer.py` prints it. Records name axes and values by their numbers, so two schedules
of a kernel can be compared, and `dataclasses.replace` gives another way to compute the same results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import sympy
import torch

from gk_backend.base.words import Word
from gk_backend.ir import dtypes
from gk_backend.ir.centred_sums import CentredSum
from gk_backend.kernel.registers import WholeTile
from gk_backend.kernel.scalar_ops import Load, Reduction, Running
from gk_backend.kernel.values import Buffer, Kernel, Nest, Product, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis
from gk_backend.symbolic.sizes import Hints, Size
from gk_backend.targets.triton import online
from gk_backend.targets.triton.statements import Accumulate, Compute, Loop, Statement, Write, statements_of


class Role(Word):
    GRID = "grid"  # divided among programs
    WHOLE = "whole"  # held at once
    LOOP = "loop"  # walked block by block


@dataclass(frozen=True)
class Dimension:
    """An axis of a nest as a dimension of its tiles. A value has size 1 along the axes that it does not depend on."""

    axis: int
    role: Role
    length: Size  # of a ragged axis, the average
    block: int  # a power of two; a whole one must cover its axis at all sizes of the variant

    def steps(self, known: Hints) -> int:
        return 1 if self.role is Role.WHOLE else -(-sizes.evaluate(self.length, known) // self.block)


@dataclass(frozen=True)
class Runs:
    """An atomic store that first combines its neighbouring updates to one address."""

    store: int  # its position in the nest
    axis: int


@dataclass(frozen=True)
class NestSchedule:
    nest: Nest = field(compare=False, repr=False)
    dimensions: tuple[Dimension, ...]  # outermost first, in tiles, in the grid and among loops
    online: tuple[int, ...] = ()  # sums that share the sweep of their maximum or mean
    compensated: tuple[int, ...] = ()  # sums whose lanes keep their rounding errors
    runs: tuple[Runs, ...] = ()

    def __post_init__(self) -> None:
        """A choice that cannot be right is refused, since it might well compile."""
        for position, (axis, dimension) in enumerate(self.axes.items()):
            roles = [Role.GRID if axis in self.nest.owner else Role.LOOP, *([] if axis.ragged else [Role.WHOLE])]
            if dimension.role not in roles:
                raise ValueError(f"the role of {axis} must be {' or '.join(map(str, roles))}, not {dimension.role}")
            if dimension.role is Role.WHOLE and sizes.known_le(dimension.block + 1, axis.extent):
                raise ValueError(f"a block of {dimension.block} cannot hold the whole of {axis}")
            if not axis.axes <= set(list(self.axes)[: position + 1]):
                raise ValueError(f"{axis} must come after the axes that bound it")
        if self.online and not set(self.online) <= {total.number for total in self._online_candidates}:
            raise ValueError("only the looped sum of a softmax or a variance can be taken online")

    @cached_property
    def axes(self) -> dict[Axis, Dimension]:
        numbered = {axis.number: axis for axis in self.nest.owner + self.nest.inner}
        return {numbered[dimension.axis]: dimension for dimension in self.dimensions}

    def axes_with(self, role: Role) -> list[Axis]:
        return [axis for axis, dimension in self.axes.items() if dimension.role is role]

    def statements(self, buffers: Sequence[Buffer]) -> tuple[Statement, ...]:
        sums = {total: self._online_candidates[total] for total in self.nest.values if total.number in self.online}
        nest, copies = online.rewritten(self.nest, sums)
        compensated = {copies[value] for value in self.nest.values if value.number in self.compensated}
        runs = {nest.stores[each.store]: axis for each in self.runs for axis in self.axes if axis.number == each.axis}
        return statements_of(nest, buffers, self.axes_with(Role.LOOP), compensated, runs)

    @cached_property
    def _online_candidates(self) -> dict[Value, CentredSum[Value]]:
        return online.candidates(self.nest, self.axes_with(Role.LOOP))


@dataclass(frozen=True)
class Dot:
    """How a matrix product is taken."""

    precision: Literal["ieee", "tf32"]
    terms: int | None = None  # of each sum, that one `tl.dot` takes; None for all

    def __str__(self) -> str:
        return f"{self.precision}{f', {self.terms} terms at a time' if self.terms else ''}"


@dataclass(frozen=True)
class Strips:
    """Of a kernel that works in tiles. A program takes one strip, and the nests are its stages on one tile."""

    tile: WholeTile = field(compare=False, repr=False)
    dots: tuple[Dot, ...]  # for each product


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel = field(compare=False, repr=False)  # specialised for the variant
    nests: tuple[NestSchedule, ...]  # each takes the next range of a one-dimensional grid
    warps: int
    index_type: torch.dtype
    #: What the variant promises to divide its sizes, and its lengths and strides of rows. Vector accesses need these.
    divisors: tuple[tuple[sympy.Symbol, int], ...] = ()
    multiples: tuple[tuple[Size, int], ...] = ()
    strips: Strips | None = None

    def dump(self) -> str:
        lines = [f"{self.kernel.name}: num_warps={self.warps}, {dtypes.name(self.index_type)} indices"]
        lines += [f"{divisor} divides {sizes.code(size)}" for size, divisor in (*self.divisors, *self.multiples)]
        tiles = self.kernel.tiles
        dots = dict(zip(self.kernel.products, self.strips.dots if self.strips else (), strict=True))
        lines += [f"{tiles.strips} strips in tiles of {tiles.tile}"] if tiles else []
        for stage in tiles.stages(len(self.nests)) if tiles else range(len(self.nests)):
            if isinstance(stage, Product):
                lines.append(f"{stage.text(self.kernel.buffers)}: {dots[stage]}")
                continue
            nest = self.nests[stage]
            lines.append(f"nest {stage}:")
            for axis, each in nest.axes.items():
                length = f"{'about ' * axis.ragged}{sizes.code(each.length)}"
                lines.append(f"  {axis} of {length}: {each.role}, block {each.block}")
            lines += _outline(nest.statements(self.kernel.buffers), self.kernel.buffers, "  ")
        return "\n".join([*lines, ""])


def _outline(statements: Sequence[Statement], buffers: Sequence[Buffer], indent: str) -> Iterator[str]:
    """The loops, accesses, reductions and barriers; the arithmetic between them is left out."""
    for statement in statements:
        if isinstance(statement, Compute | Write) and statement.waits:
            yield f"{indent}barrier"
        match statement:
            case Loop(axis, body, waits):
                yield f"{indent}for {axis}:"
                yield from _outline(body, buffers, indent + "  ")
                yield from [f"{indent}  barrier"] * waits
            case Compute(Value(op=Load(access))):
                yield f"{indent}load {buffers[access.slot].name}"
            case Compute(Value(op=Reduction() as reduction)):
                yield f"{indent}{reduction.combiner} along {', '.join(map(str, reduction.axes))}"
            case Compute(Value(op=Running() as scan)):
                yield f"{indent}running {scan.combiner}"
            case Accumulate(Value(op=online.Lanes(state=state))):
                yield f"{indent}accumulate {state.name}"
            case Accumulate(reduction, compensated):
                yield f"{indent}accumulate {'compensated ' * compensated}{reduction.combiner}"
            case Write(store, runs):
                verb = f"atomic {store.combiner} into" if store.atomic else "store"
                yield f"{indent}{verb} {buffers[store.access.slot].name}{f', by runs along {runs}' if runs else ''}"
