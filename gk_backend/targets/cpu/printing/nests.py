"""Print the tasks of one nest, step by step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gk_backend.kernel.scalar_ops import Access, Check
from gk_backend.kernel.values import Buffer, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.printing.expressions import Expressions, Lanes, Variable, compute_type
from gk_backend.targets.cpu.printing.prefetches import Prefetches
from gk_backend.targets.cpu.printing.temporaries import declare, for_each_vector, identity
from gk_backend.targets.cpu.schedule import (
    Compute,
    Feed,
    Finish,
    Hubs,
    Loop,
    NestSchedule,
    Role,
    Step,
    Temporary,
    Write,
    WriteTransposed,
)


class NestPrinter:
    """Prints the body of a function that runs the tasks from `begin` to `end`.

    A nest with hubs is printed twice. The first function leaves them out. If it meets any, the second,
    `for_hubs`, runs on one thread, takes only them, and shares each loop over their members among all threads.
    """

    def __init__(
        self, code: Code, schedule: NestSchedule, buffers: tuple[Buffer, ...], checks: list[Check], for_hubs: bool
    ) -> None:
        self.code, self.schedule, self.blocks, self.for_hubs = code, schedule, schedule.blocks, for_hubs
        self.values = Expressions(code, schedule.nest, schedule.blocks, buffers, checks)
        self.prefetches = Prefetches(self.values)
        self.variables: dict[str, Variable] = {}  # by the names of their temporaries
        self.partial: dict[str, str] = {}  # a vector of partial results, in a loop along a reduced axis

    def print(self) -> None:
        with self._block("for (i64 task = begin; task < end; ++task)"):
            self._locate_task()
            if self.schedule.hubs:
                self._sort_out(self.schedule.hubs)
            self._steps(self.schedule.steps)
        if self.values.has_streamed:
            self.code.line("finish_streams();")

    def _steps(self, steps: Iterable[Step]) -> None:
        hubs = self.schedule.hubs
        for step in steps:
            match step:
                case Temporary():
                    self._temporary(step)
                case Compute(values):
                    for value in values:
                        self.values.name(value)
                case Loop(axis) if self.for_hubs and hubs and axis in hubs.axes:
                    self._loop_in_pieces(step, hubs)
                case Loop(axis):
                    self._loop(step, *self._limits(axis))
                case Feed(name):
                    self._feed(self.variables[name])
                case Finish(name):
                    self._finish(self.variables[name])
                case Write(store, overflow):
                    self.values.store(store, overflow)
                case WriteTransposed():
                    self._write_transposed(step)
                case _:
                    self.prefetches.print(step)

    @contextmanager
    def _block(self, head: str = "", lanes: Lanes | None = None, end: str = "}") -> Iterator[None]:
        with self.code.braces(head, end), self.values.scope(lanes):
            yield

    def _locate_task(self) -> None:
        """From a task's number to its point and its blocks."""
        size, digits = self.code.size, self.schedule.task_digits()
        axes = [*self.schedule.outer, *self.blocks]
        for position, (axis, step) in enumerate(zip(axes, sizes.dense_strides(digits), strict=True)):
            digit = "task" if step == 1 else f"task / ({size(step)})"
            digit += f" % ({size(digits[position])})" if position else ""
            if axis in self.blocks:
                block = self.blocks[axis]
                whole = sizes.exact_div(axis.extent, block) is not None
                stop = f"{axis}_start + {block}" if whole else f"least({axis}_start + {block}, {size(axis.extent)})"
                self.code.line(f"i64 {axis}_start = {digit} * {block}, {axis}_stop = {stop};")
            else:
                self.code.line(f"i64 {axis} = {digit};")

    # Temporaries

    def _temporary(self, temporary: Temporary) -> None:
        variable = self.variables[temporary.name] = declare(self.code, temporary, self.blocks)
        match temporary.role:
            case Role.RUNNING:
                self.values.running[temporary.value] = variable
            case Role.KEPT:
                self.values.keeping[temporary.value] = variable
            case Role.TRANSPOSED:
                self._transpose(variable)

    def _transpose(self, table: Variable) -> None:
        load, (across, along) = table.temporary.value, table.temporary.axes
        self._copy_transposed(f"{table.name}, {table.steps[across]}", load, across, along, table.temporary.width)
        self.values.known[load] = table

    def _write_transposed(self, step: WriteTransposed) -> None:
        target = self._block_of(step.store.access, step.across)
        self._copy_transposed(target, step.store.value, step.across, step.along, step.lanes)

    def _copy_transposed(self, target: str, load: Value, across: Axis, along: Axis, lanes: int) -> None:
        with self._block():
            self.code.line(f"i64 {across} = {across}_start, {along} = {along}_start;")
            extents = ", ".join(map(self._length_of_block, (along, across)))
            self.code.line(f"load_transposed<{lanes}>({target}, {self._block_of(load.access, along)}, {extents});")

    def _block_of(self, access: Access, rows: Axis) -> str:
        """Its start, and the step from one of its rows to the next."""
        start = f"{self.values.pointer(access.slot)} + {self.values.index(access.address)}"
        return f"{start}, {self.code.size(access.address.coefficient(rows))}"

    def _length_of_block(self, axis: Axis) -> str:
        """A constant where it can be, so that only one way of copying is built."""
        is_whole = isinstance(axis.extent, int) and axis.extent <= self.blocks[axis]
        return str(axis.extent) if is_whole else f"{axis}_stop - {axis}"

    def _feed(self, variable: Variable) -> None:
        values, value = self.values, variable.temporary.value
        if variable.temporary.role is Role.STAGED:
            return values.write(variable, values.compute(value))
        term, partial = values.spread(value.args[0]), self.partial.get(variable.temporary.name)
        if partial is None:
            return values.accumulate(variable, term)
        if live := values.live(None, True):
            term = f"select({live}, {term}, {values.splat(identity(value))})"
        return self.code.line(f"{partial} = gk::{value.combiner.primitive.name}({partial}, {term});")

    def _finish(self, variable: Variable) -> None:
        values, value = self.values, variable.temporary.value
        values.known[value] = variable if variable.steps else variable.name
        if variable.temporary.role is Role.KEPT:
            del values.keeping[value]
        elif value in values.keeping:
            values.write(values.keeping[value], values.name(value))

    # Loops

    def _limits(self, axis: Axis) -> tuple[str, str]:
        if axis in self.blocks:
            return f"{axis}_start", f"{axis}_stop"
        if axis.ragged:
            start, stop = map(self.values.index, axis.limits)
            return start, self.code.let(f"least({stop}, {self.code.size(axis.extent)})")
        return "0", self.code.size(axis.extent)

    def _loop(self, loop: Loop, start: str, stop: str) -> None:
        print_loop = self._vector_loop if loop.lanes > 1 else self._scalar_loop
        if not loop.run:
            return print_loop(loop, start, stop)
        # After each run, a sum moves to a second accumulator, and only what that cannot hold stays behind.
        lows = [self.variables[name] for name in loop.sums]
        pairs = [(declare(self.code, low.temporary, self.blocks), low) for low in lows]
        run, length = self.code.fresh("run"), loop.run * loop.lanes * loop.copies
        with self._block(f"for (i64 {run} = {start}; {run} < {stop}; {run} += {length})"):
            print_loop(loop, run, self.code.let(f"least({run} + {length}, {stop})"))
            self._move_sums("set_aside", pairs)
        return self._move_sums("take_back", pairs)

    def _move_sums(self, function: str, pairs: list[tuple[Variable, Variable]]) -> None:
        for high, low in pairs:
            self.code.unroll(low.temporary.unroll)
            call = f"{function}<{low.temporary.width}>({high.pointer} + i, {low.pointer} + i);"
            for_each_vector(self.code, low, call)

    def _scalar_loop(self, loop: Loop, start: str, stop: str) -> None:
        self.code.unroll(loop.unroll)
        with self._block(f"for (i64 {loop.axis} = {start}; {loop.axis} < {stop}; ++{loop.axis})"):
            self._steps((*loop.prefetches, *loop.body))

    def _vector_loop(self, loop: Loop, start: str, stop: str) -> None:
        code, axis, width, step = self.code, loop.axis, loop.lanes, loop.lanes * loop.copies
        fed = {name: self.variables[name].temporary.value for name in loop.feeds}
        reduced = {name: value for name, value in fed.items() if axis not in value.axes}
        self.partial = {name: code.let(f"splat<{width}>({identity(value)})") for name, value in reduced.items()}
        is_whole = not (axis.ragged or axis in self.blocks or loop.run)
        length = axis.extent if is_whole and isinstance(axis.extent, int) else None

        def print_copy(number: int) -> None:
            with self.values.scope(Lanes(axis, width, offset=number * width)):
                self._steps((*loop.prefetches, *loop.body))

        with code.braces():
            code.line(f"i64 {axis} = {start};")
            if length is None or length >= step:
                code.unroll(loop.unroll)
                with code.braces(f"for (; {axis} + {step} <= {stop}; {axis} += {step})"):
                    code.side_by_side(loop.copies, print_copy)
            # A run is whole steps, so it needs no tail unless the axis does.
            if axis.ragged or sizes.exact_div(axis.extent, step) is None or self.blocks.get(axis, 0) % step:
                count = str(length % width) if length and loop.copies == 1 else f"least({stop} - {axis}, {width})"
                head = f"if ({axis} < {stop})" if loop.copies == 1 else f"for (; {axis} < {stop}; {axis} += {width})"
                with self._block(head, Lanes(axis, width, count)):
                    self._steps(loop.body)
        for name, value in reduced.items():
            self.values.accumulate(self.variables[name], f"reduce_{value.combiner}({self.partial.pop(name)})")

    # Hubs

    def _sort_out(self, hubs: Hubs) -> None:
        """Skip the tasks that belong to the other function."""
        spans = [(*self._limits(axis), self.code.size(axis.extent)) for axis in hubs.axes]
        is_hub = " || ".join(f"is_hub({stop} - {start}, {edges})" for start, stop, edges in spans)
        if self.for_hubs:
            self.code.line(f"if (!({is_hub})) continue;")
        else:
            self.code.line(f"if ({is_hub}) {{ raise_flag({self.code.parameter('has_hubs')}); continue; }}")

    def _loop_in_pieces(self, loop: Loop, hubs: Hubs) -> None:
        """Scratch memory comes in slices of `pitch` bytes: one for the nest, then one for each piece."""
        code, (start, stop) = self.code, self._limits(loop.axis)
        members = code.let(f"most({stop} - {start}, 0)")
        totals = {name: self.variables[name] for name in loop.feeds}
        call = f"parallel({hubs.pieces}, 0, {members} * {hubs.member_work}, {code.parameter('threads')}"
        with (
            self._block(f"{call}, [&](i64 first_piece, i64 last_piece, i64)", end="});"),
            self._block("for (i64 piece = first_piece; piece < last_piece; ++piece)"),
        ):
            code.line("char *slice = scratch + (piece + 1) * pitch, *scratch = slice;")
            self.variables |= {name: declare(code, total.temporary, self.blocks) for name, total in totals.items()}
            limits = [code.let(f"{start} + {members} * ({piece}) / {hubs.pieces}") for piece in ("piece", "piece + 1")]
            self._loop(loop, *limits)
            offsets = [self._hand_over(self.variables[name]) for name in totals]
        self.variables |= totals
        with self._block(f"for (i64 piece = 0; piece < {hubs.pieces}; ++piece)"):
            for total, offset in zip(totals.values(), offsets, strict=True):
                value, width = total.temporary.value, total.temporary.width
                piece = f"({compute_type(value.dtype)}*)(scratch + (piece + 1) * pitch + {code.size(offset)})"
                terms = f"load<{width}>({total.pointer} + i), load<{width}>({piece} + i)"
                combined = f"gk::{value.combiner.primitive.name}({terms})"
                for_each_vector(code, total, f"store<{width}>({total.pointer} + i, {combined});")

    def _hand_over(self, result: Variable) -> Size:
        """Copy a piece's result to its slice, and give the offset there."""
        nbytes = sizes.mul(result.length, result.temporary.value.dtype.itemsize)
        offset, size = self.code.reserve(nbytes), self.code.size
        self.code.line(f"__builtin_memcpy(scratch + {size(offset)}, {result.pointer}, {size(nbytes)});")
        return offset
