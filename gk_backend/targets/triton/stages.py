"""Print a nest as a stage on one tile: what earlier stages have stored, it takes from their registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gk_backend.base.placement import lanes
from gk_backend.kernel.registers import Columns, WholeTile
from gk_backend.kernel.values import Buffer, Store, Value
from gk_backend.symbolic.index import Axis
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.nests import NestPrinter
from gk_backend.targets.triton.schedule import NestSchedule, Schedule
from gk_backend.targets.triton.statements import Compute
from gk_backend.targets.triton.tiles import Code, Scope, Tile, Tiles

#: The second dimension of a stage that has only rows.
_ONE_COLUMN = Axis(-1, 1)


class Held(NamedTuple):
    """The tile's rows of a buffer, as a matrix in the buffer's dtype. Its padding may hold anything."""

    name: str
    width: int
    block: int

    def with_block(self, block: int) -> str:
        if block == self.block:
            return self.name
        return f"gk.{'widened' if block > self.block else 'narrowed'}({self.name}, {block})"


@dataclass
class Handover:
    """What the stages of a tile share."""

    buffers: Sequence[Buffer]
    tile: WholeTile
    is_padded: bool  # whether the last tile may be short
    held: dict[int, Held] = field(default_factory=dict)  # by slot
    #: For each rank of tiles, the values that vary only from row to row, such as a checked index.
    scopes: dict[int, Scope] = field(default_factory=lambda: defaultdict(Scope))


class StagePrinter(NestPrinter):
    def __init__(self, nest: NestSchedule, schedule: Schedule, code: Code, handover: Handover) -> None:
        blocks = {axis: str(dimension.block) for axis, dimension in nest.axes.items()}
        blocks |= {_ONE_COLUMN: "1"} if len(blocks) == 1 else {}
        super().__init__(nest, Tiles(code, blocks, schedule.index_type, {}), handover.buffers)
        self.handover, self.row = handover, handover.tile.row

    def print_stage(self) -> None:
        """Its assertions are left for after the strip."""
        tiles, scopes = self.tiles, self.handover.scopes
        tiles.scope = scopes[len(tiles.order)]
        for axis, dimension in self.schedule.axes.items():
            if axis not in tiles.scope.positions:
                tiles.place(axis, None, self.handover.is_padded if axis is self.row else axis.extent != dimension.block)
        statements = self.schedule.statements(self.buffers)
        self._statements([each for each in statements if not (isinstance(each, Compute) and each.value in self.known)])
        for axis in tiles.order[1:]:
            tiles.scope = tiles.scope.without(axis)
        scopes[len(tiles.order)] = tiles.scope

    def _load(self, value: Value, waits: bool) -> Tile:
        buffer, held = self.buffers[value.access.slot], self.handover.held.get(value.access.slot)
        columns = self.handover.tile.whole_rows(value.access.address)
        if held is None or columns is None or columns.width != held.width:
            assert buffer.within_tile is None
            return super()._load(value, waits or buffer.written)  # a result whose rows are not dense in memory
        text = formulas.cast(self._from_matrix(held, columns), buffer.dtype, value.dtype)
        tile = Tile(text, value.access.address.axes)
        if not value.args:
            return self.tiles.named("v", tile)
        guard = self.known[value.args[0]]
        return self._define(f"gk.zero_unless({guard.text}, {text})", tile, guard)

    def _store(self, store: Store, runs: Axis | None, waits: bool) -> None:
        buffer, columns = self.buffers[store.access.slot], self.handover.tile.whole_rows(store.access.address)
        if buffer.within_tile is None:
            super()._store(store, runs, waits)
        if columns is not None and store.combiner is None:
            value = self.tiles.spread(self.known[store.value], store.access.address.axes)
            text = self._to_matrix(formulas.cast(value.text, store.value.dtype, buffer.dtype), columns)
            name = self.tiles.named("held", Tile(text)).text
            self.handover.held[store.access.slot] = Held(name, columns.width, lanes(columns.width))

    def _from_matrix(self, held: Held, columns: Columns) -> str:
        text, axes = held.with_block(lanes(held.width)), [self.row, *columns.axes]
        if len(self.tiles.order) == 2:
            return text
        text = self._permuted(text, axes, sorted(axes, key=self.tiles.order.index))
        return f"tl.reshape({text}, {self.tiles.shape(frozenset(axes))})"

    def _to_matrix(self, text: str, columns: Columns) -> str:
        axes = [self.row, *columns.axes]
        if len(self.tiles.order) == 2:
            return text
        text = self._permuted(text, sorted(axes, key=self.tiles.order.index), axes)
        return f"tl.reshape({text}, [{self.tiles.blocks[self.row]}, {lanes(columns.width)}])"

    def _permuted(self, text: str, old: list[Axis], new: list[Axis]) -> str:
        shape = ", ".join(self.tiles.blocks[axis] for axis in old)
        return text if old == new else f"tl.permute(tl.reshape({text}, [{shape}]), {list(map(old.index, new))})"
