"""Print the entry of a kernel that works in tiles: threads share out the strips, and take the stages in turn."""

from __future__ import annotations

from collections.abc import Sequence

from gk_backend.kernel.tiles import COUNT, STRIP, TILE
from gk_backend.kernel.values import Kernel, Product
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.schedule import Schedule

#: Bytes between a thread's buffers. Rows a multiple of 4096 bytes apart would be taken to overlap.
STAGGER = 192


class TilePrinter:
    def __init__(self, code: Code, schedule: Schedule) -> None:
        assert schedule.kernel.tiles
        self.code, self.schedule, self.kernel, self.tiles = code, schedule, schedule.kernel, schedule.kernel.tiles

    def print(self, calls: Sequence[tuple[str, Size]]) -> Size:
        """Takes the start of each nest's call with the scratch memory that it needs. Gives that of a thread."""
        code, tiles, size = self.code, self.tiles, self.code.size
        places = [code.reserve(scratch) for _, scratch in calls]
        with code.on_each_thread(tiles.strips, size(self._work()), self._lay_out()):
            for product in (each for each in tiles.products if not each.across and each.height is None):
                steps, shape = (
                    ", ".join(map(size, product.right_steps)),
                    f"{size(product.depth)}, {size(product.width)}",
                )
                code.line(f"pack({self._aside(product)}, {self.kernel.buffers[product.right].name}, {steps}, {shape});")
            with code.braces(f"for (i64 {STRIP} = begin; {STRIP} < end; ++{STRIP})"):
                self._strip([(call, f"own + {size(place)}") for (call, _), place in zip(calls, places, strict=True)])
        return code.scratch_bytes

    def _lay_out(self) -> list[str]:
        """Declarations of the buffers within a tile, and of each product's packed weights or running sum."""
        code, buffers = self.code, self.kernel.buffers
        offsets: dict[int, Size] = {}
        for slot, home in self.schedule.homes.items():
            nbytes = sizes.product([self.tiles.tile, buffers[slot].within_tile, buffers[slot].dtype.itemsize])
            offsets[slot] = offsets[home] if home != slot else code.reserve(sizes.add(nbytes, STAGGER))
        found = [(buffers[slot].dtype, buffers[slot].name, offset) for slot, offset in offsets.items()]
        for product in self.tiles.products:
            dtype = buffers[product.result].dtype
            nbytes = sizes.product([product.depth, product.width, dtype.itemsize])
            found.append((dtype, self._aside(product), code.reserve(nbytes)))
        return [f"auto {name} = ({STORAGE[dtype]}*)(own + {code.size(offset)});" for dtype, name, offset in found]

    def _aside(self, product: Product) -> str:
        return f"{'run' if product.across else 'weights'}{self.tiles.products.index(product)}"

    def _work(self) -> Size:
        work: Size = 0
        for nest in self.schedule.nests:
            work = sizes.add(work, sizes.substitute(nest.work, {COUNT: self.tiles.rows}))
        for product in self.tiles.products:
            work = sizes.add(work, sizes.product([self.tiles.rows, product.depth, product.width]))
        return work

    def _strip(self, calls: Sequence[tuple[str, str]]) -> None:
        code, tiles, size = self.code, self.tiles, self.code.size
        length, rows = size(sizes.exact_div(tiles.strip, tiles.tile)), size(tiles.rows)
        all_tiles = f"({rows} + {tiles.tile - 1}) / {tiles.tile}"
        code.line(f"i64 first = {STRIP} * {length}, steps = least({length}, {all_tiles} - first);")
        for product in (each for each in tiles.products if each.across):
            code.line(f"clear({self._total(product)}, {size(sizes.mul(product.depth, product.width))});")
        with code.braces("for (i64 step = 0; step < steps; ++step)"):
            code.line(f"i64 {TILE} = first + step, {COUNT} = least({tiles.tile}, {rows} - {TILE} * {tiles.tile});")
            self._ahead()
            for stage in tiles.stages(len(calls)):
                if isinstance(stage, Product):
                    code.line(self._product(stage))
                    continue
                nest, (call, scratch) = self.schedule.nests[stage], calls[stage]
                code.line(f"{call}{scratch}, failure, 0, {size(sizes.product(nest.task_digits()))});")
                if nest.nest.may_fail:
                    code.line("if (has_failed(failure)) return;")

    def _ahead(self) -> None:
        """The next tile's share of each stream. A prefetch never faults, so it may lie past the end."""
        stretches = []
        for slot, start, length in self.schedule.streams:
            first = f"{self.kernel.buffers[slot].name} + {self.code.size(sizes.add(start, length))}"
            stretches.append(f"{{{first}, {first} + {self.code.size(length)}}}")
        self.code.line(f"Ahead::Stretch stretches[] = {{{', '.join([*stretches, '{}'])}}};")
        self.code.line(f"Ahead ahead = {{stretches, stretches + {len(stretches)}}};")

    def _product(self, product: Product) -> str:
        depth, width = self.code.size(product.depth), self.code.size(product.width)
        left, aside = _rows(self.kernel, product.left, depth), self._aside(product)
        if product.height is not None:
            return self._product_for_each_row(product)
        if product.across:
            operands = f"{self._total(product)}, {aside}, {left}, {_rows(self.kernel, product.right, width)}"
            return f"product_across({operands}, {COUNT}, {depth}, {width}, step, steps, &ahead);"
        result = _rows(self.kernel, product.result, width)
        operands = f"{result}, {width}, {left}, {depth}, 1, {aside}, {width}"
        return f"product({operands}, {COUNT}, {depth}, {width}, false, &ahead);"

    def _product_for_each_row(self, product: Product) -> str:
        size, operands = self.code.size, []
        for slot, steps in (product.left, product.left_steps), (product.right, product.right_steps):
            operands.append(f"{{{_rows(self.kernel, slot, size(steps[0]))}, {', '.join(map(size, steps))}}}")
        result = _rows(self.kernel, product.result, size(sizes.mul(product.height, product.width)))
        shape = ", ".join(map(size, (COUNT, product.height, product.depth, product.width)))
        return f"product_for_each({result}, {', '.join(operands)}, {self._aside(product)}, {shape}, &ahead);"

    def _total(self, product: Product) -> str:
        step = self.code.size(sizes.mul(product.depth, product.width))
        return f"{self.kernel.buffers[product.result].name} + {STRIP} * {step}"


def _rows(kernel: Kernel, slot: int, width: str) -> str:
    """The address of the tile's first row."""
    assert kernel.tiles
    buffer = kernel.buffers[slot]
    return buffer.name if buffer.within_tile is not None else f"{buffer.name} + {TILE} * {kernel.tiles.tile} * {width}"
