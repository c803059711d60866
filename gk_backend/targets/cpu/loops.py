"""Print the loops of one nest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gk_backend.ir import dtypes
from gk_backend.ir.primitives import COMBINERS
from gk_backend.kernel.sweeps import Phase, Task
from gk_backend.kernel.values import SUM_TERMS, Check, Kernel, Nest, Store, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.expressions import (
    Lanes,
    Statements,
    Table,
    compute_type,
    counts_in_int32,
    interleaved,
    literal,
)
from gk_backend.targets.cpu.schedule import COSTLY, Schedule

#: Tables up to this size live on the stack, where small ones become registers; the rest live in scratch memory.
STACK_BYTES = 1 << 14
#: The longest row whose costly values are kept for the next sweep.
LONGEST_KEPT = 1 << 16
#: The most copies that unrolling makes of a statement: in one loop, and in all the loops around it.
MOST_UNROLLED, MOST_UNROLLED_IN_ALL = 8, 64
#: Copies of a loop body take time to build, so only bodies of these costs get them, on at least this many elements.
COPIED_COSTS, LONG_RUNNING = range(COSTLY, 97), 1 << 18
NARROWING_COST = 5


class LoopPrinter(Statements):
    def __init__(self, nest: Nest, kernel: Kernel, schedule: Schedule, vector_bytes: int, checks: list[Check]) -> None:
        super().__init__(nest, kernel.buffers, checks)
        self.nest, self.kernel, self.schedule, self.sweeps = nest, kernel, schedule, schedule.sweeps
        self.vector_bytes = vector_bytes
        self.scratch_bytes: Size = 0  # for each thread
        self.results: dict[Value, str | Table] = {}  # of the reductions and tables being filled
        self.partial: dict[Value, str] = {}  # a vector of partial results, in a loop along a reduced axis
        self.keeping: dict[Value, Table] = {}
        self.unrolled = 1  # the most copies of any statement in the loop being printed

    def task(self) -> None:
        """The body of the loop over tasks."""
        digits = self.schedule.counts()
        axes = [*self.schedule.outer, *self.schedule.blocks]
        for position, (axis, step) in enumerate(zip(axes, sizes.dense_strides(digits), strict=True)):
            digit = "task" if step == 1 else f"task / ({size_text(step)})"
            digit += f" % ({size_text(digits[position])})" if position else ""
            if axis in self.schedule.blocks:
                block = self.schedule.blocks[axis]
                whole = sizes.exact_div(axis.extent, block) is not None
                stop = (
                    f"{axis}_start + {block}" if whole else f"least({axis}_start + {block}, {sizes.code(axis.extent)})"
                )
                self.line(f"i64 {axis}_start = {digit} * {block}, {axis}_stop = {stop};")
            else:
                self.line(f"i64 {axis} = {digit};")
        self.body()

    def body(self) -> None:
        for load, across in self.schedule.transposed.items():
            self._transpose(load, across)
        for total in (value for value in self.nest.values if value.op == "running"):
            self.start(total, tuple(axis for axis in self.sweeps.order if not axis.ragged))
        tasks = self.sweeps.stores(self.nest.stores, self.nest.owner)
        if self.schedule.outer:
            self.look_ahead(self.schedule.outer[-1], tasks)
        self.scope(tasks)

    def scope(self, tasks: Sequence[Task]) -> None:
        phases = self.sweeps.phases(tasks, self.known)
        kept = self._worth_keeping(phases)
        enclosing = dict(self.results)  # an enclosing scope may be filling a table of the same value
        for number, phase in enumerate(phases):
            for task in phase.tasks:
                if isinstance(task.sink, Value) and task.sink in phase.started and task not in tasks:
                    self.start(task.sink, task.loops)
            tables = {value: self.table(value, axes) for value, (first, axes) in kept.items() if first == number}
            self.keeping.update(tables)
            for sink in phase.here():
                for operand in sink.operands:
                    self.name(operand)
            for axis, inner in phase.loops().items():
                for value in self.sweeps.invariants(axis, inner, self.known):
                    self.name(value)
                self.loop(axis, inner)
            for sink in phase.here():
                self._feed(sink)
            self.known.update({value: self.results.pop(value) for value in phase.started})
            self.results.update(enclosing)
            for value in (value for value in phase.started if value in self.keeping):
                self.write_table(self.keeping[value], self.name(value))
            self.known.update({value: self.keeping.pop(value) for value in tables})

    def _compute(self, value: Value) -> str:
        if value.op == "running":
            self.accumulate(value, self.spread(value.args[0]))
            total = self.results[value]
            return self.let(self.read_table(total) if isinstance(total, Table) else total)
        name = super()._compute(value)
        if value in self.keeping:
            self.write_table(self.keeping[value], name)
        return name

    def _worth_keeping(self, phases: list[Phase]) -> dict[Value, tuple[int, tuple[Axis, ...]]]:
        """Costly values that several sweeps of a row need, each with the first of those sweeps."""
        first: dict[Value, tuple[int, tuple[Axis, ...]]] = {}
        uses: Counter[Value] = Counter()
        taken = {*self.keeping, *(value for phase in phases for value in phase.started)}
        for number, phase in enumerate(phases if len(phases) > 1 else ()):
            seen = {}
            for task in phase.tasks:
                extent = self.kernel.hint(sizes.product(axis.extent for axis in task.loops))
                if task.loops and extent <= LONGEST_KEPT and not any(axis.ragged for axis in task.loops):
                    costly = [
                        v
                        for v in self.computed([task])
                        if v.cost >= COSTLY or (v.op == "reduce" and len(task.loops) == 1)
                    ]
                    seen.update({value: task.loops for value in costly if value.axes.issuperset(task.loops)})
            uses.update(seen.keys())
            first = {value: (number, loops) for value, loops in seen.items()} | first
        return {value: place for value, place in first.items() if uses[value] > 1 and value not in taken}

    def computed(self, tasks: Sequence[Task]) -> list[Value]:
        """The values that tasks need and that are not at hand, down to the results of other sweeps."""
        found: dict[Value, None] = {}
        pending = [operand for task in tasks for operand in task.sink.operands]
        while pending:
            value = pending.pop()
            if value not in found and value not in self.known and value not in self.sweeps.staged:
                found[value] = None
                pending += value.operands if value.op != "reduce" else ()
        return list(found)

    def start(self, value: Value, loops: tuple[Axis, ...]) -> None:
        free = tuple(axis for axis in loops if axis in value.axes)
        self.results[value] = self.table(value, free) if free else self.fresh("total")
        if value.op in ("reduce", "running"):
            self.reset(value, self.results[value], free)

    def reset(self, value: Value, result: str | Table, free: Sequence[Axis]) -> None:
        identity = literal(dtypes.identity(value.combiner, value.dtype), value.dtype)
        if isinstance(result, str):
            return self.line(f"{compute_type(value.dtype)} {result} = {identity};")
        width, length = self.table_width(value, free[-1]), self.table_length(value, free)
        self._unroll(sizes.exact_div(length, width))
        fill = f"store<{width}>({result.name} + i, splat<{width}>({identity}));"
        return self.line(f"for (i64 i = 0; i < {size_text(length)}; i += {width}) {fill}")

    def _span(self, axis: Axis) -> Size:
        return self.schedule.blocks.get(axis, axis.extent)

    def table_width(self, value: Value, last: Axis) -> int:
        return _fitted(self.vector_bytes // max(4, value.dtype.itemsize), self._span(last))

    def _table_shape(self, value: Value, axes: Sequence[Axis]) -> list[Size]:
        width = self.table_width(value, axes[-1])
        # Rows of a transposed tile a power of two apart would evict each other from the cache.
        vectors = sizes.add(sizes.ceil_div(self._span(axes[-1]), width), int(value in self.schedule.transposed))
        return [*map(self._span, axes[:-1]), sizes.mul(vectors, width)]

    def table_length(self, value: Value, axes: Sequence[Axis]) -> Size:
        return sizes.product(self._table_shape(value, axes))

    def table(self, value: Value, axes: Sequence[Axis]) -> Table:
        name, kind = self.fresh("table"), compute_type(value.dtype)
        length = self.table_length(value, axes)
        nbytes = sizes.mul(length, max(4, value.dtype.itemsize))
        if isinstance(nbytes, int) and nbytes <= STACK_BYTES:
            self.line(f"alignas(64) {kind} {name}[{max(length, 1)}];")
        else:
            self.line(f"{kind}* {name} = ({kind}*)(scratch + {self.reserve(nbytes)});")
        steps = {}
        for axis, step in zip(axes, sizes.dense_strides(self._table_shape(value, axes)), strict=True):
            steps[axis] = step if isinstance(step, int) else sizes.symbol(self.let(size_text(step)))
        offsets = {axis: f"({axis} - {axis}_start)" if axis in self.schedule.blocks else str(axis) for axis in axes}
        return Table(name, steps, " + ".join(f"{offsets[axis]}*{sizes.code(step)}" for axis, step in steps.items()))

    def reserve(self, nbytes: Size) -> str:
        """The offset of some more scratch memory."""
        offset = size_text(self.scratch_bytes)
        self.scratch_bytes = sizes.add(self.scratch_bytes, sizes.mul(sizes.ceil_div(nbytes, 64), 64))
        return offset

    def _transpose(self, load: Value, across: Axis) -> None:
        along, address = self.sweeps.order[-1], load.attr.address
        table = self.known[load] = self.table(load, (across, along))
        with self.block():
            self.line(f"i64 {across} = {across}_start, {along} = {along}_start;")
            source = f"{self.buffers[load.attr.slot].name} + {self.index(address)}, {sizes.code(address.stride(along))}"
            extents = f"{along}_stop - {along}, {across}_stop - {across}"
            width = self.table_width(load, along)
            self.line(f"load_transposed<{width}>({table.name}, {table.steps[across]}, {source}, {extents});")

    def _feed(self, sink: Store | Value) -> None:
        if isinstance(sink, Store):
            return self.store(sink)
        result = self.results[sink]
        if sink.op != "reduce":
            assert isinstance(result, Table)
            return self.write_table(result, self._compute(sink))
        if sink not in self.partial:
            return self.accumulate(sink, self.spread(sink.args[0]))
        text, live = self.spread(sink.args[0]), self.live(None, True)
        text = f"select({live}, {text}, {self._identities(sink)})" if live else text
        return self.line(f"{self.partial[sink]} = gk::{COMBINERS[sink.attr.combiner]}({self.partial[sink]}, {text});")

    def accumulate(self, reduction: Value, text: str) -> None:
        result, combine = self.results[reduction], COMBINERS[reduction.combiner]
        if isinstance(result, Table):
            self.write_table(result, f"gk::{combine}({self.read_table(result)}, {text})")
        else:
            self.line(f"{result} = gk::{combine}({result}, {text});")

    def _identities(self, reduction: Value, width: int | None = None) -> str:
        identity = literal(dtypes.identity(reduction.attr.combiner, reduction.dtype), reduction.dtype)
        return f"splat<{width}>({identity})" if width else self.splat(identity)

    def limits(self, axis: Axis) -> tuple[str, str]:
        if axis in self.schedule.blocks:
            return f"{axis}_start", f"{axis}_stop"
        if axis.ragged:
            start, stop = map(self.index, axis.limits)
            return start, self.let(f"least({stop}, {sizes.code(axis.extent)})")
        return "0", sizes.code(axis.extent)

    def loop(self, axis: Axis, tasks: Sequence[Task]) -> None:
        self.sweep(axis, tasks, *self.limits(axis))

    def sweep(self, axis: Axis, tasks: Sequence[Task], start: str, stop: str) -> None:
        width = self._width(axis, tasks)
        along = [task.sink for task in tasks if isinstance(task.sink, Value) and axis not in task.sink.axes]
        sums = [v for v in along if v.op == "reduce" and v.combiner == "sum" and v.dtype.is_floating_point]
        copies = self._copies(Lanes(axis, width), tasks) if width > 1 else 1
        # Only the last run may end within a step: the loop has no tail unless the whole axis needs one.
        run = math.ceil(self._run_length(axis, tasks, sums, width) / (width * copies)) * width * copies
        with self._in_runs(sums, run, start, stop) as limits:
            if width > 1:
                return self._vector_loop(Lanes(axis, width), copies, tasks, along, *limits)
            trips = None if axis.ragged or axis in self.schedule.blocks else axis.extent
            head = f"for (i64 {axis} = {limits[0]}; {axis} < {limits[1]}; ++{axis})"
            with self._unrolled_if_small(trips), self.block(head):
                self.look_ahead(axis, tasks)
                return self.scope(tasks)

    def _run_length(self, axis: Axis, tasks: Sequence[Task], sums: list[Value], width: int) -> int:
        """The steps of a loop after which its sums are set aside; 0 if it never gets that far."""
        if not sums or (axis in self.schedule.members and width == 1):  # eager adds up a segment one by one too
            return 0
        within = frozenset(a for t in tasks if t.sink in sums for a in t.loops[:-1] if a not in t.sink.axes)
        run = max(1, SUM_TERMS * width // max(1, self.kernel.hint(points(within))))
        length = axis.longest
        return 0 if isinstance(length, int) and length <= run else run

    @contextmanager
    def _in_runs(self, sums: list[Value], length: int, start: str, stop: str) -> Iterator[tuple[str, str]]:
        """After each run, a sum moves to a second accumulator, and only what that cannot hold stays behind."""
        if not length:
            yield start, stop
            return
        pairs = []
        for value in sums:
            result = self.results[value]
            free = list(result.steps) if isinstance(result, Table) else []
            high = self.table(value, free) if free else self.fresh("total")
            self.reset(value, high, free)
            pairs.append((pointer(high), pointer(result), *self.flat_shape(value)))

        def each(function: str) -> None:
            for high, low, count, width in pairs:
                self._unroll(sizes.exact_div(count, width))
                step = f"{function}<{width}>({high} + i, {low} + i);"
                self.line(f"for (i64 i = 0; i < {size_text(count)}; i += {width}) {step}")

        run = self.fresh("run")
        with self.block(f"for (i64 {run} = {start}; {run} < {stop}; {run} += {length})"):
            yield run, self.let(f"least({run} + {length}, {stop})")
            each("set_aside")
        each("take_back")

    def flat_shape(self, reduction: Value) -> tuple[Size, int]:
        """The length of a reduction's accumulator, and a width that divides it."""
        result = self.results[reduction]
        axes = list(result.steps) if isinstance(result, Table) else []
        return (self.table_length(reduction, axes), self.table_width(reduction, axes[-1])) if axes else (1, 1)

    def look_ahead(self, axis: Axis, tasks: Sequence[Task]) -> None:
        """Called at the top of the body of each loop."""

    def _vector_loop(
        self, lanes: Lanes, copies: int, tasks: Sequence[Task], along: list[Value], start: str, stop: str
    ) -> None:
        axis, width = lanes.axis, lanes.width
        self.partial = {value: self.let(self._identities(value, width)) for value in along}
        fixed = axis.extent if isinstance(axis.extent, int) and not axis.ragged and start == "0" else None
        step = width * copies
        with self.block():
            self.line(f"i64 {axis} = {start};")
            if fixed is None or fixed >= step:
                self._unroll(fixed and fixed // step, MOST_UNROLLED if len(self.computed(tasks)) <= 8 else 1)
                with self.block(f"for (; {axis} + {step} <= {stop}; {axis} += {step})", lanes):
                    first = len(self.lines)
                    self.look_ahead(axis, tasks)
                    self.scope(tasks)
                    self.lines[first:] = interleaved(self.lines[first:], lanes, copies)
            if axis.ragged or sizes.exact_div(axis.extent, step) is None or self.schedule.blocks.get(axis, 0) % step:
                count = str(fixed % width) if fixed and copies == 1 else f"least({stop} - {axis}, {width})"
                head = f"if ({axis} < {stop})" if copies == 1 else f"for (; {axis} < {stop}; {axis} += {width})"
                with self.block(head, Lanes(axis, width, count)):
                    self.scope(tasks)
        partial, self.partial = self.partial, {}
        for value, name in partial.items():
            self.accumulate(value, f"reduce_{value.attr.combiner}({name})")

    def _copies(self, lanes: Lanes, tasks: Sequence[Task]) -> int:
        """How many vectors to work on side by side. One long chain of operations leaves most of a core waiting."""
        body = self.computed(tasks)
        if any(isinstance(task.sink, Store) and task.sink.access.address.stride(lanes.axis) != 1 for task in tasks):
            return 1
        cost = sum(NARROWING_COST if value.op == "narrow" else value.cost for value in body if value.op != "load")
        elements = self.kernel.hint(points(frozenset([lanes.axis]).union(*(value.axes for value in body))))
        copies = 4 if self.vector_bytes == 64 else 2  # AVX-512 has twice the registers
        has_room = self.kernel.hint(self._span(lanes.axis)) >= 2 * copies * lanes.width
        return copies if has_room and cost in COPIED_COSTS and elements >= LONG_RUNNING else 1

    def _unroll(self, trips: Size | None, most: int = MOST_UNROLLED) -> None:
        if isinstance(trips, int) and 1 < trips <= most:
            self.line(f"#pragma GCC unroll {trips}")
            self.unrolled = max(self.unrolled, trips)

    @contextmanager
    def _unrolled_if_small(self, trips: Size | None) -> Iterator[None]:
        """Decided once the loop is printed: the loops inside it gain more, and the counts multiply."""
        outside, self.unrolled, first = self.unrolled, 1, len(self.lines)
        yield
        if isinstance(trips, int) and 1 < trips <= min(4, MOST_UNROLLED_IN_ALL // self.unrolled):
            self.line(f"#pragma GCC unroll {trips}")
            self.lines.insert(first, self.lines.pop())
            self.unrolled *= trips
        self.unrolled = max(outside, self.unrolled)

    def _width(self, axis: Axis, tasks: Sequence[Task]) -> int:
        """The lanes of a loop; only an innermost loop has more than one."""
        if any(task.loops for task in tasks) or len(self.sweeps.phases(tasks, self.known)) > 1:
            return 1
        body = [value for value in self.computed(tasks) if value.op != "reduce"]
        if axis.ragged and any(value.op == "running" for value in body):
            return 1
        stores = [task.sink for task in tasks if isinstance(task.sink, Store)]
        results = [task.sink for task in tasks if isinstance(task.sink, Value)]
        users = [*body, *results]
        addresses = [value.attr.address for value in users if value.op == "load"] + [s.access.address for s in stores]
        indirect = any(address.stride(axis) is None for address in addresses)
        meets = any(not store.access.address.stride(axis) for store in stores)
        # Lanes also keep a long sum accurate.
        sums = any(axis not in value.axes for value in results) and axis not in self.schedule.members
        short = isinstance(axis.extent, int) and axis.extent < 4
        if (short or meets or (indirect and not sums)) and all(value.cost < COSTLY for value in users):
            return 1
        on_lanes = [*results, *(store.value for store in stores)]
        on_lanes += [a for v in users if axis in v.axes and not counts_in_int32(v, axis) for a in v.args]
        wide = indirect or meets or any(value.dtype.itemsize == 8 for value in on_lanes)
        wide |= any(value.op == "negative" and axis in value.axes for value in users)
        return _fitted(self.vector_bytes // (8 if wide else 4), self._span(axis))


def pointer(accumulator: str | Table) -> str:
    return accumulator.name if isinstance(accumulator, Table) else f"&{accumulator}"


def _fitted(width: int, extent: Size) -> int:
    """The narrowest vector that holds a short row."""
    return min(width, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else width


def size_text(size: Size) -> str:
    """A size in C++. Only sizes that are not negative are divided."""
    return sizes.code(size).replace("//", "/")
