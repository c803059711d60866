"""Print the entry of a kernel that works in slabs: each thread takes its share of them, and the stages in turn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gk_backend.ir import ops
from gk_backend.kernel.slabs import HEIGHT, LEFT, TOP, WIDTH
from gk_backend.kernel.values import Factors
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.printing.expressions import STORAGE
from gk_backend.targets.cpu.schedule import Schedule

#: See slabs.h and filter_gradients.h.
COPIED_ROWS, WIDEST_PANEL, PACKED_PIXELS = 48, 32, 256
#: Multiply-adds that take as long as one of the simple operations by which threads are woken.
MULTIPLY_ADDS_PER_OPERATION = 4
#: The taps along a line whose weights fit in registers, beside the sums of a run of pixels.
MOST_SLIDING_TAPS = 7


def _slides(window: ops.Window) -> bool:
    """Whether it suits depthwise.h."""
    taps, stride = window.taps[1], window.stride[1]
    overlaps = stride < taps <= MOST_SLIDING_TAPS and window.dilation[1] == 1
    return window.depthwise and overlaps and stride <= (1 if window.transposed else 2)


class SlabPrinter:
    def __init__(self, code: Code, schedule: Schedule) -> None:
        assert schedule.kernel.slabs and schedule.slab
        self.code, self.schedule, self.slab = code, schedule, schedule.slab
        self.buffers, self.slabs = schedule.kernel.buffers, schedule.kernel.slabs
        self.dtype = self.buffers[self.slabs.products[0].result].dtype
        self.type = STORAGE[self.dtype]

    def print(self, calls: Sequence[tuple[str, Size]]) -> Size:
        """Takes the start of each nest's call with the scratch memory that it needs. Gives that of a thread."""
        code, slabs, slab = self.code, self.slabs, self.slab
        places = [code.reserve(scratch) for _, scratch in calls]
        code.line(f"const i64 work = {self._work()}, shares = threads_for(work, threads);")
        code.line("Claims claims[shares];")
        code.line("for (Claims& each : claims) each.taken = 0;")
        with code.on_each_thread("shares", "work", self._lay_out()):
            shape = self._listed([slabs.rows, slabs.columns, slab.height, slab.width])
            with code.braces(f"for (Slabs<{self.type}> slab({shape}, claims, begin, shares); slab.next();)"):
                code.line(f"i64 {TOP} = slab.top, {LEFT} = slab.left, {HEIGHT} = slab.rows, {WIDTH} = slab.columns;")
                for stage in slabs.stages(len(calls)):
                    if isinstance(stage, Factors):
                        call = self._product(stage)
                        code.line(f"if (!{call}) return decline(failure);" if stage.op.may_decline else f"{call};")
                    else:
                        tasks = code.size(sizes.product(self.schedule.nests[stage].task_digits()))
                        code.line(f"{calls[stage][0]}own + {code.size(places[stage])}, failure, 0, {tasks});")
        return code.scratch_bytes

    def _lay_out(self) -> list[str]:
        """Declarations of the buffers within a slab, and of the copies that each product makes."""
        slab = self.slab

        def reserved(count: Size, itemsize: int = self.dtype.itemsize) -> str:
            return f"(own + {self.code.size(self.code.reserve(sizes.mul(count, itemsize)))})"

        written = {store.access.slot for each in self.schedule.nests for store in each.nest.stores}
        written.update(product.result for product in self.slabs.products)
        lines = [
            f"auto {each.name} = ({STORAGE[each.dtype]}*){reserved(slab.height * slab.pitch, each.dtype.itemsize)};"
            for each in map(self.buffers.__getitem__, sorted(written))
            if each.within_tile is not None
        ]
        for number, product in enumerate(self.slabs.products):
            if isinstance(product.op, ops.SlabFilterGradient):
                lines.append(f"auto sums{number} = ({self.type}*){reserved(slab.height * slab.pitch)};")
                lines.append(f"auto seeds{number} = ({self.type}*){reserved(PACKED_PIXELS * slab.width)};")
            elif isinstance(product.op, ops.SlabPlanes):
                lines.append(f"auto offsets{number} = (i64*){reserved(product.depth, 8)};")
                lines.append(f"auto room{number} = ({self.type}*){reserved(self._room(product, product.op.window))};")
            else:
                panels = reserved(sizes.mul(self._slice(product), slab.width))
                lines.append(f"Packed<{self.type}> weights{number} = {{({self.type}*){panels}}};")
            if not isinstance(product.op, ops.SlabConvolution):
                count = sizes.mul(
                    COPIED_ROWS * product.copies_left(self.buffers), sizes.add(self._slice(product), 2 * WIDEST_PANEL)
                )
                lines.append(f"auto spare{number} = ({self.type}*){reserved(count)};")
        return lines

    def _room(self, product: Factors, window: ops.Window) -> Size:
        """For a filter, and the padded parts of the planes that it reads."""
        down, across = ((count - 1) * gap for count, gap in zip(window.taps, window.dilation, strict=True))
        area = (self.slab.height + down) * (self.slab.width + across + WIDEST_PANEL)
        return sizes.add(product.depth, sizes.mul(1 if window.depthwise else product.left_shape[1], area))

    def _slice(self, product: Factors) -> Size:
        return self.slab.slice or product.depth

    def _work(self) -> str:
        """Packing a weight counts as a few rows."""
        depth = sum(product.depth for product in self.slabs.products)
        count = sizes.product([sizes.add(self.slabs.rows, 16), self.slabs.columns, sizes.add(depth, 16)])
        return f"{self.code.size(count)} / {MULTIPLY_ADDS_PER_OPERATION}"

    def _product(self, product: Factors) -> str:
        op, number, size = product.op, self.slabs.products.index(product), self.code.size
        left, right, result = (self.buffers[slot] for slot in (product.left, product.right, product.result))
        pitch = size(self.slabs.columns)
        to = f"{result.name} + {TOP} * {pitch} + {LEFT}, {pitch}, slab"
        to = to if result.within_tile is None else f"{result.name}, {self.slab.pitch}, slab"
        if isinstance(op, ops.SlabConvolution):
            return self._convolution(product, op, number, to)
        a, b = (
            f"Matrix<{STORAGE[right.dtype]}>{{{buffer.name}, {self._listed(steps)}}}"
            for buffer, steps in ((left, product.left_steps), (right, product.right_steps))
        )
        depths = self._listed([product.depth, self._slice(product)])
        return f"multiply_slab({to}, {a}, {b}, {depths}, weights{number}, spare{number})"

    def _convolution(self, product: Factors, op: ops.SlabConvolution, number: int, to: str) -> str:
        left, right, result = (self.buffers[slot] for slot in (product.left, product.right, product.result))
        size = self.code.size
        window, (count, channels, *extents) = op.window, product.left_shape
        axes = zip(extents, window.outputs, window.taps, window.stride, window.padding, window.dilation, strict=True)
        slides = ", ".join(f"{{{self._listed(axis)}}}" for axis in axes)
        movement = f"{slides}, {int(window.transposed)}, {int(op.may_decline)}"
        windows = f"{{{left.name}, {size(channels)}, {movement}}}"
        kind = str(window.depthwise).lower()
        if isinstance(op, ops.SlabFilterGradient):
            seeds, room = (
                f"{{{right.name}, {size(count)}, {op.strips}}}",
                f"sums{number}, {self.slab.pitch}, seeds{number}",
            )
            return f"filter_gradient_slab<{kind}>({result.name}, slab, {windows}, {seeds}, {room})"
        first, second, *taps = product.right_steps
        steps = [second, first] if window.transposed and not window.depthwise else [first, second]
        filters = f"Filters<{STORAGE[right.dtype]}>{{{right.name}, {self._listed([*steps, *taps])}}}"
        if isinstance(op, ops.SlabPlanes):
            results = product.right_shape[window.transposed and not window.depthwise]
            planes = f"{{{left.name}, {self._listed([*product.left_steps, channels, results])}, {movement}}}"
            return f"convolve_planes<{kind}>({to}, {planes}, {filters}, offsets{number}, room{number})"
        function = f"convolve_slab<{kind}>"
        if _slides(window):
            function = f"slide_slab<{window.taps[1]}, {window.stride[1]}, {channels} % LANES<{self.type}> != 0>"
        return f"{function}({to}, {windows}, {filters}, weights{number})"

    def _listed(self, numbers: Iterable[Size]) -> str:
        return ", ".join(map(self.code.size, numbers))
