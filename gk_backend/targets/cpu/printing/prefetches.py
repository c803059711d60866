"""Print prefetches."""

from __future__ import annotations

from gk_backend.kernel.scalar_ops import Access, InRange
from gk_backend.kernel.values import loaded_in, reachable
from gk_backend.symbolic.index import Axis, Index
from gk_backend.targets.cpu.printing.expressions import STORAGE, Expressions
from gk_backend.targets.cpu.schedule import Fetch, FetchRows, FetchWithinRow, Prefetch, Row

CACHE_LINE = 64


class Prefetches:
    def __init__(self, values: Expressions) -> None:
        self.values, self.code = values, values.code
        #: For each long row, the start of a later one, and the part of its address within the row.
        self._rows_ahead: dict[Access, tuple[str, Index]] = {}

    def print(self, prefetch: Prefetch) -> None:
        match prefetch:
            case Fetch(access):
                self._line(self.values.pointer(access.slot), access.address)
            case FetchWithinRow(access):
                if access not in self._rows_ahead:
                    raise ValueError("a prefetch within a row needs the FetchRows that finds that row")
                self._line(*self._rows_ahead[access])
            case FetchRows(axis, rows, distance):
                ahead = self.code.let(f"least({axis} + {distance}, {self.code.size(axis.extent)} - 1)")
                for row in rows:
                    self._row(row, axis, ahead)

    def _line(self, pointer: str, offset: Index) -> None:
        self.code.line(f"__builtin_prefetch({pointer} + {self.values.index(offset)}, 0, 2);")

    def _row(self, row: Row, stepping: Axis, ahead: str) -> None:
        """The address is worked out as usual, but under other values of its axes and without checks."""
        code, values, access = self.code, self.values, row.access
        start = code.fresh("row")
        code.line(f"const {STORAGE[values.buffers[access.slot].dtype]}* {start};")
        with code.braces(), values.scope():
            code.line(f"i64 {stepping} = {ahead};")
            for value in reachable(loaded_in([access.address])):
                if isinstance(value.op, InRange) and value not in values.known:
                    values.known[value] = code.let(f"i64({values.name(value.args[0])})")
            for axis in row.axes:
                from_block = row.nbytes is not None and axis in values.blocks
                code.line(f"i64 {axis} = {f'{axis}_start' if from_block else 0};")
            code.line(f"{start} = {values.pointer(access.slot)} + {values.index(access.address)};")
        if row.nbytes is None:
            self._rows_ahead[access] = start, row.within()
        else:
            offsets = range(0, row.nbytes, CACHE_LINE)
            code.line(" ".join(f"__builtin_prefetch((char*){start} + {offset});" for offset in offsets))
