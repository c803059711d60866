"""Print a kernel that works in tiles: a program takes one strip, and on each of its tiles the stages in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch

from gk_backend.base.placement import dot_lanes
from gk_backend.kernel.tiles import COUNT, STRIP, TILE
from gk_backend.kernel.values import Buffer, Product
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.schedule import Schedule
from gk_backend.targets.triton.stages import Handover, Held, StagePrinter
from gk_backend.targets.triton.tiles import Code, Tiles, grouped


class _Side(NamedTuple):
    """The rows or the columns of a matrix in memory."""

    positions: str
    step: Size
    limit: Size | None  # None if no position is padding


class _Piece(NamedTuple):
    """Every `step`-th term of a product's sums, from the variable `first` on."""

    first: str
    step: int

    def of(self, matrix: str, side: Literal["row", "column"]) -> str:
        halvings = self.step.bit_length() - 1
        return f"gk.every_nth_{side}({matrix}, {self.first}, {halvings})" if halvings else matrix


_WHOLE = _Piece("0", 1)


class StripPrinter:
    def __init__(self, schedule: Schedule, code: Code, buffers: Sequence[Buffer]) -> None:
        assert schedule.kernel.tiles and schedule.strips
        self.schedule, self.code, self.buffers, self.cut = schedule, code, buffers, schedule.kernel.tiles
        self.dots = dict(zip(self.cut.products, schedule.strips.dots, strict=True))
        is_padded = sizes.exact_div(self.cut.rows, self.cut.tile) is None
        self.handover = Handover(buffers, schedule.strips.tile, is_padded)
        self.totals: dict[Product, str] = {}  # of the products across the rows

    def print(self) -> None:
        code, cut = self.code, self.cut
        stages = [StagePrinter(nest, self.schedule, code, self.handover) for nest in self.schedule.nests]
        code.line(f"{STRIP} = {formulas.cast('tl.program_id(0)', torch.int32, self.schedule.index_type)}")
        for product in (each for each in cut.products if each.across):
            shape = [dot_lanes(product.depth), dot_lanes(product.width)]
            self.totals[product] = code.assign("total", f"tl.zeros({shape}, {self._result_type(product)})")
        with ExitStack() as loop:
            for stage in stages:
                loop.enter_context(stage.assertions.loop())
            loop.enter_context(self._each_tile())
            for each in cut.stages(len(stages)):
                if not isinstance(each, Product):
                    stages[each].print_stage()
                elif each.across:
                    self._across(each)
                else:
                    self._with_weights(each)
        for product, total in self.totals.items():
            sides = self._side(0, product.depth, product.width), self._side(1, product.width, 1)
            self._store(product.result, total, sides, f"{STRIP} * {product.depth * product.width}")
        for stage in stages:
            stage.assertions.finish()

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        code, tile, step = self.code, self.cut.tile, self.code.name("step")
        rows, length = self._size(self.cut.rows), self._size(sizes.exact_div(self.cut.strip, tile))
        steps = code.assign("steps", f"tl.minimum({length}, tl.cdiv({rows}, {tile}) - {STRIP} * {length})")
        # Addresses that are hoisted out of the loop would fill the registers.
        with code.block(f"for {step} in tl.range({steps}, disable_licm=True)"):
            code.line(f"{TILE} = {STRIP} * {length} + {step}")
            code.line(f"{COUNT} = tl.minimum({rows} - {TILE} * {tile}, {tile})")
            yield

    def _with_weights(self, product: Product) -> None:
        left = self._held(product, product.left) or self._from_memory(product, product.left, product.depth)
        result = self._fresh_sums(product, self.cut.tile)
        depth, (down, along) = dot_lanes(product.depth), product.right_steps
        with self._pieces(product, depth) as piece:
            rows = _Side(self._rows(depth, piece), down, None if depth == product.depth else product.depth)
            weights = self._rounded(product, self._load(product.right, (rows, self._side(1, product.width, along))))
            self._add_to(result, product, piece.of(left, "column"), self.code.assign("weights", weights))
        self.handover.held[product.result] = Held(result, product.width, dot_lanes(product.width))
        if self.buffers[product.result].within_tile is None:
            self._store(product.result, result, *self._tile_in_memory(product.width))

    def _across(self, product: Product) -> None:
        """Each tile's share is summed by itself, which bounds the rounding error of a long strip."""
        left, right = (self._held(product, slot) for slot in (product.left, product.right))
        share = self._fresh_sums(product, dot_lanes(product.depth))
        with self._pieces(product, self.cut.tile) as piece:
            if left is None:
                left = f"tl.trans({self._from_memory(product, product.left, product.depth, piece)})"
            else:
                left = piece.of(f"tl.trans({left})", "column")
            right = piece.of(right, "row") if right else self._from_memory(product, product.right, product.width, piece)
            self._add_to(share, product, left, right)
        self.code.line(f"{self.totals[product]} += {share}")

    @contextmanager
    def _pieces(self, product: Product, terms: int) -> Iterator[_Piece]:
        piece = _Piece(self.code.name("piece"), -(-terms // (self.dots[product].terms or terms)))
        head = f"for {piece.first} in range(gk.not_unrolled({piece.step}))"
        with self.code.block(head) if piece.step > 1 else nullcontext():
            yield piece

    def _fresh_sums(self, product: Product, rows: int) -> str:
        shape = f"{rows}, {dot_lanes(product.width)}"
        return self.code.assign("product", f"gk.fresh_sums({STRIP}, {shape}, {self._result_type(product)})")

    def _add_to(self, sums: str, product: Product, left: str, right: str) -> None:
        settings = f'input_precision="{self.dots[product].precision}", out_dtype={self._result_type(product)}'
        self.code.line(f"{sums} = tl.dot({left}, {right}, {sums}, {settings})")

    def _held(self, product: Product, slot: int) -> str | None:
        """An operand that an earlier stage made, with zeros in the padding that the product sums over."""
        if not self.buffers[slot].written:
            return None
        held = self.handover.held[slot]
        block = dot_lanes(held.width)
        text = held.with_block(block)
        if product.across and self.handover.is_padded:
            text = f"gk.zero_unless({self._lanes(0, self.cut.tile)} < {COUNT}, {text})"
        elif not product.across and held.width < block:
            text = f"gk.zero_unless({self._lanes(1, block)} < {held.width}, {text})"
        text = f"gk.without_history({text})" if self.buffers[slot].dtype == torch.float64 else text
        text = self._rounded(product, text)
        return text if text.isidentifier() else self.code.assign("rows", text)

    def _from_memory(self, product: Product, slot: int, width: int, piece: _Piece = _WHOLE) -> str:
        return self.code.assign("rows", self._rounded(product, self._load(slot, *self._tile_in_memory(width, piece))))

    def _rounded(self, product: Product, text: str) -> str:
        return f"gk.to_tf32({text})" if self.dots[product].precision == "tf32" else text

    def _result_type(self, product: Product) -> str:
        return formulas.type_name(self.buffers[product.result].dtype)

    def _tile_in_memory(self, width: int, piece: _Piece = _WHOLE) -> tuple[tuple[_Side, _Side], str]:
        """Its sides and its start."""
        rows = _Side(self._rows(self.cut.tile, piece), width, COUNT if self.handover.is_padded else None)
        return (rows, self._side(1, width, 1)), f"{TILE} * {self.cut.tile * width}"

    def _side(self, dim: int, extent: int, step: Size) -> _Side:
        return _Side(self._lanes(dim, dot_lanes(extent)), step, None if extent == dot_lanes(extent) else extent)

    def _load(self, slot: int, sides: Sequence[_Side], start: str = "") -> str:
        pointer, mask = self._place(slot, sides, start)
        return f"tl.load({pointer}, {mask}, 0)" if mask else f"tl.load({pointer})"

    def _store(self, slot: int, value: str, sides: Sequence[_Side], start: str) -> None:
        pointer, mask = self._place(slot, sides, start)
        self.code.line(f"tl.store({pointer}, {value}{f', {mask}' if mask else ''})")

    def _place(self, slot: int, sides: Sequence[_Side], start: str) -> tuple[str, str]:
        """The addresses of a matrix, and the lanes that are no padding."""
        offsets, conditions = [start] if start else [], []
        for positions, step, limit in sides:
            name = self.code.assign("i", positions)
            offsets.append(name if step == 1 else f"{name} * {self._size(step)}")
            conditions += [] if limit is None else [f"({name} < {limit})"]
        return f"{self.buffers[slot].name} + {self.code.assign('at', ' + '.join(offsets))}", " & ".join(conditions)

    def _rows(self, block: int, piece: _Piece) -> str:
        lanes = self._lanes(0, block // piece.step)
        return f"{lanes} * {piece.step} + {piece.first}" if piece.step > 1 else lanes

    def _lanes(self, dim: int, block: int) -> str:
        text = formulas.cast(f"tl.arange(0, {block})", torch.int32, self.schedule.index_type)
        return text + ("[:, None]", "[None, :]")[dim]

    def _size(self, size: Size) -> str:
        return grouped(Tiles(self.code, {}, self.schedule.index_type, {}).size(size))
