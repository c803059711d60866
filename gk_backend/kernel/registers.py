"""The stages of a kernel as a GPU runs them: each holds a whole tile at once, and hands it on in registers."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from gk_backend.base.placement import dot_lanes, lanes
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.tiles import COUNT, TILE, row_axis
from gk_backend.kernel.values import Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Index, flatten
from gk_backend.symbolic.sizes import Size

#: The values of its own that a stage is taken to have at once.
WORKING_TILES = 3
#: A value is repeated in the threads along each axis that it lacks, so with more the estimate fails.
MOST_COLUMN_AXES = 3


class Columns(NamedTuple):
    axes: tuple[Axis, ...]  # outermost first

    @property
    def width(self) -> int:
        return math.prod(axis.extent for axis in self.axes)


class Needs(NamedTuple):
    """The registers of one stage, in words of four bytes."""

    reads: Collection[Hashable]
    writes: Mapping[Hashable, int]  # for each row
    working: int  # for each row, while it runs
    lasting: int = 0  # throughout the strip


class WholeTile:
    """Makes nests that cover the `COUNT` rows of tile `TILE`. They share that axis, and the values along it."""

    def __init__(self, rows: Size, tile: int) -> None:
        self.dag, self.rows = Dag(), rows
        self.row = self.dag.axis(COUNT)
        self.position = Index.of(self.row) + sizes.mul(TILE, tile)

    def nest(self, nest: Nest) -> Nest:
        axis = row_axis(nest)
        per_row = sizes.exact_div(axis.extent, self.rows)
        assert per_row is not None
        axes = {axis: self.position * per_row + Index.of(self.dag.axis(per_row))}
        return Rewriter(self.dag, axes | dict.fromkeys(axis.axes - {axis}, ZERO + TILE)).nest(nest)

    def can_hold(self, nest: Nest) -> bool:
        axes = set(nest.owner + nest.inner) - {self.row}
        return len(axes) <= MOST_COLUMN_AXES and all(isinstance(axis.extent, int) and not axis.ragged for axis in axes)

    def whole_rows(self, address: Index) -> Columns | None:
        """The axes of a row, if an address runs over all of the tile's dense rows."""
        terms = {atom: step for atom, step in address.terms if atom is not self.row}
        axes = [atom for atom in terms if isinstance(atom, Axis) and isinstance(atom.extent, int)]
        if len(axes) < len(terms) or not all(isinstance(step, int) for step in terms.values()):
            return None
        columns = Columns(tuple(sorted(axes, key=terms.__getitem__, reverse=True)))
        extents = [axis.extent for axis in columns.axes]
        dense = flatten([self.position, *map(Index.of, columns.axes)], sizes.dense_strides([self.rows, *extents]))
        # Padding inside a row would move the columns that follow it.
        return columns if address == dense and all(extent == lanes(extent) for extent in extents[1:]) else None

    def nest_needs(self, nest: Nest, names: Sequence[Hashable]) -> Needs:
        """`names` has one for each slot."""
        spans = [(value.axes, value.dtype) for value in nest.values if value.dtype.is_floating_point]
        spans += [(frozenset((*nest.owner, *store.axes)), store.value.dtype) for store in nest.stores]
        stored = {names[s.access.slot]: self._words(s.access.address.axes, s.value.dtype) for s in nest.stores}
        working = WORKING_TILES * max(self._words(*span) for span in spans)
        return Needs({names[load.slot] for load in nest.loads()}, stored, working)

    def _words(self, axes: frozenset[Axis], dtype: torch.dtype) -> int:
        return math.prod(lanes(axis.extent) for axis in axes - {self.row}) * _words(dtype)


def product_needs(names: Sequence[Hashable], depth: int, width: int, across: bool, dtype: torch.dtype) -> Needs:
    """`names` are those of its operands and its result."""
    *operands, result = names
    left, right = (dot_lanes(extent) * _words(dtype) for extent in (depth, width))
    return Needs(operands, {result: right}, left + right, across * left * dot_lanes(width))


def most_words(stages: Sequence[Needs], tile: int) -> int:
    """An estimate of the registers that a program fills with tiles and running products."""
    last_read = {name: place for place, stage in enumerate(stages) for name in stage.reads}
    waiting: dict[Hashable, int] = {}
    per_row = 0
    for place, stage in enumerate(stages):
        waiting = {name: words for name, words in waiting.items() if last_read.get(name, 0) > place}
        per_row = max(per_row, stage.working + sum(waiting.values()))
        waiting |= stage.writes
    return tile * per_row + sum(stage.lasting for stage in stages)


def _words(dtype: torch.dtype) -> int:
    return max(1, dtype.itemsize // 4)
