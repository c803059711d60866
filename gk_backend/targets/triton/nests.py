"""Print one nest: its values as tiles, and its statements in their order."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gk_backend.base.errors import CompileError
from gk_backend.ir.primitives import Combiner
from gk_backend.kernel.scalar_ops import (
    Access,
    After,
    Const,
    Divisor,
    InRange,
    Load,
    Negative,
    Position,
    Reduction,
    Running,
)
from gk_backend.kernel.values import Buffer, Store, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.assertions import OUT_OF_RANGE, Assertions
from gk_backend.targets.triton.online import About, Lanes
from gk_backend.targets.triton.schedule import NestSchedule, Role
from gk_backend.targets.triton.statements import (
    Accumulate,
    Carry,
    Compute,
    Finish,
    Loop,
    Start,
    Statement,
    Write,
    spanned,
)
from gk_backend.targets.triton.tiles import Tile, Tiles, grouped, joined


class NestPrinter:
    def __init__(self, schedule: NestSchedule, tiles: Tiles, buffers: Sequence[Buffer]) -> None:
        self.schedule, self.tiles, self.code, self.buffers = schedule, tiles, tiles.code, buffers
        self.accumulators: dict[Value, Tile] = {}
        self.rounding_errors: dict[Value, str] = {}  # of compensated sums
        self.assertions = Assertions(tiles)

    @property
    def known(self) -> dict[Value, Tile]:
        return self.tiles.scope.values

    def program_counts(self) -> dict[Axis, str]:
        """How many programs share each axis of the grid, outermost first."""
        return {
            axis: f"tl.cdiv({self.tiles.size(axis.extent)}, {self.tiles.blocks[axis]})"
            for axis in self.schedule.axes_with(Role.GRID)
        }

    def print(self, program: str) -> None:
        """`program` counts from 0 within this nest."""
        counts = self.program_counts()
        for axis, dimension in reversed(self.schedule.axes.items()):
            if dimension.role is Role.WHOLE:
                self.tiles.place(axis, None, padded=axis.extent != dimension.block)
            elif dimension.role is Role.GRID and axis is next(iter(counts)):
                self.tiles.place(axis, f"{program} * {self.tiles.blocks[axis]}")
            elif dimension.role is Role.GRID:
                self.tiles.place(axis, f"{program} % {counts[axis]} * {self.tiles.blocks[axis]}")
                program = self.code.assign("program", f"{program} // {counts[axis]}")
        self._statements(self.schedule.statements(self.buffers))
        self.assertions.finish()

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Compute(value, waits):
                    self.known[value] = self._load(value, waits) if isinstance(value.op, Load) else self._value(value)
                case Carry(total):
                    self._carry(total)
                case Start(reduction, compensated):
                    self._start(reduction, compensated)
                case Accumulate(reduction, compensated):
                    self._accumulate(reduction, compensated)
                case Finish(reduction):
                    lanes, is_online = self.accumulators.pop(reduction), isinstance(reduction.op, Lanes)
                    self.known[reduction] = (
                        lanes if is_online else self._collapsed(reduction.combiner, reduction.reduced, lanes)
                    )
                case Write(store, runs, waits):
                    self._store(store, runs, waits)
                case Loop(axis, body, waits):
                    with self.assertions.loop(), self.tiles.loop(axis):
                        self._statements(body)
                        self._barrier(waits)

    def _barrier(self, waits: bool) -> None:
        if waits:
            self.code.line("tl.debug_barrier()  # other warps may still be using the memory that comes next")

    def _value(self, value: Value) -> Tile:
        args = [self.known[arg] for arg in value.args]
        match value.op:
            case Const(number):
                return Tile(formulas.constant(number, value.dtype))
            case After():
                return args[0]
            case Position(index):
                position = self.tiles.index(index)
                return self._define(f"{grouped(position.text)}.to(tl.int64)", position)
            case Negative(index):
                position = self.tiles.index(index)
                return self._define(f"{position.text} < 0", position)
            case InRange() as check:
                return self._checked(value, check, args[0])
            case Divisor(label):
                self._verified(value, "check_divisor", args[0], [], f"{label}: ZeroDivisionError")
                return args[0]
            case Running():
                return self._running(value, args[0])
            case Reduction(combiner, axes):
                return self._collapsed(combiner, axes, self._padded_with_identity(value))
            case About(summand):
                moved = joined(f"gk.{summand}_about({args[0].text}, {args[1].text})", *args)
                return self._collapsed(Combiner.SUM, value.args[0].reduced, moved)
        return self._define(formulas.elementwise(value, [arg.text for arg in args]), *args)

    def _carry(self, total: Value) -> None:
        rows = frozenset(axis for axis in total.axes if not axis.ragged)
        identity = formulas.literal(total.combiner.identity(total.dtype))
        start = f"tl.full({self.tiles.shape(rows)}, {identity}, {formulas.type_name(total.dtype)})"
        self.accumulators[total] = Tile(self.code.assign("carry", start), rows)

    def _running(self, total: Value, term: Tile) -> Tile:
        """Padded lanes come last, so they spoil only a carry that nothing reads."""
        carry, term = self.accumulators[total], self.tiles.named("v", self.tiles.spread(term, total.axes))
        dim = next(dim for dim, axis in enumerate(self.tiles.order) if axis.ragged)
        within = formulas.scanned(total.combiner, term.text, dim)
        result = self._define(formulas.combined(total.combiner, carry.text, within), term)
        whole = formulas.reduced(total.combiner, term.text, dim if carry.axes else None)
        self.code.line(f"{carry.text} = {formulas.combined(total.combiner, carry.text, whole)}")
        return result

    def _define(self, text: str, *parts: Tile | None) -> Tile:
        return joined(self.code.assign("v", text), *parts)

    def _pointer(self, access: Access, axes: frozenset[Axis]) -> Tile:
        offset = self.tiles.named("at", self.tiles.index(access.address))
        name = self.buffers[access.slot].name
        return self.tiles.spread(joined(name if offset.text == "0" else f"{name} + {offset.text}", offset), axes)

    def _load(self, value: Value, waits: bool) -> Tile:
        buffer, guard = self.buffers[value.access.slot], next(iter(value.args), None)
        mask = self.tiles.mask(self.tiles.conditions(value.axes, guard, value.access.address))
        if buffer.on_host:
            text = buffer.name if mask is None else f"tl.where({mask.text}, {buffer.name}, 0)"
            return self._define(f"{text} != 0" if buffer.dtype == torch.bool else text, mask)
        pointer = self._pointer(value.access, mask.axes if mask else frozenset())
        self._barrier(waits)
        text = f"tl.load({pointer.text})" if mask is None else f"tl.load({pointer.text}, {mask.text}, 0)"
        stored = torch.int8 if buffer.dtype == torch.bool else buffer.dtype
        return self._define(formulas.cast(text, stored, value.dtype), pointer)

    def _verified(self, check: Value, function: str, operand: Tile, limits: Sequence[str], message: str) -> Tile:
        """The lanes that pass a check. The others fail the kernel, unless they are padding or their guard is false."""
        live = self.tiles.mask(self.tiles.conditions(check.axes, next(iter(check.args[1:]), None)))
        arguments = ", ".join([operand.text, *limits, live.text if live else "None", repr(message)])
        valid = joined(self.code.assign("valid", f"gk.{function}({arguments})"), operand)
        self.assertions.require(valid, live, message)
        return valid

    def _checked(self, value: Value, check: InRange, index: Tile) -> Tile:
        """Unlike other values, the result is held in the index type."""
        index_type = self.tiles.index_type
        compared = torch.promote_types(value.args[0].dtype, index_type)
        index = self.tiles.named("v", joined(formulas.cast(index.text, value.args[0].dtype, compared), index))
        size = self.tiles.size(check.extent)
        low = self.tiles.size(sizes.mul(-1, check.extent)) if check.wraps else "0"
        self.tiles.scope.masks[value] = self._verified(
            value, "check_index", index, [low, size], check.label + OUT_OF_RANGE
        )
        index = self.tiles.named("i", joined(formulas.cast(index.text, compared, index_type), index))
        wrapped = f"tl.where({index.text} < 0, {index.text} + {size}, {index.text})"
        return self.tiles.named("i", joined(wrapped, index)) if check.wraps else index

    def _padded_with_identity(self, reduction: Value) -> Tile:
        operand = self.known[reduction.args[0]]
        mask = self.tiles.mask(self.tiles.conditions(frozenset(reduction.reduced)))
        if mask is None:
            return operand
        identity = formulas.beside_tensor(reduction.combiner.identity(reduction.dtype), reduction.dtype)
        return joined(f"tl.where({mask.text}, {operand.text}, {identity})", mask, operand)

    def _start(self, reduction: Value, compensated: bool) -> None:
        """Each lane accumulates by itself, so that lanes meet only once, after the loop."""
        axes = spanned(reduction, self.schedule.nest)
        shape, dtype = self.tiles.shape(axes), formulas.type_name(reduction.dtype)
        if isinstance(reduction.op, Lanes):
            start = reduction.op.state.start
        else:
            start = ((str(reduction.combiner), reduction.combiner.identity(reduction.dtype)),)
        names = [self.code.assign(stem, f"tl.full({shape}, {formulas.literal(x)}, {dtype})") for stem, x in start]
        self.accumulators[reduction] = Tile(", ".join(names), axes)
        if compensated:
            self.rounding_errors[reduction] = self.code.assign("lost", f"tl.zeros({shape}, {dtype})")

    def _accumulate(self, reduction: Value, compensated: bool) -> None:
        state = self.accumulators[reduction].text
        if isinstance(reduction.op, Lanes):
            live = self.tiles.mask(self.tiles.conditions(frozenset(reduction.reduced)))
            assert live, "a looped axis has a mask"
            update = f"gk.{reduction.op.state.step}({state}, {self.known[reduction.args[0]].text}, {live.text})"
        elif compensated:
            state = f"{state}, {self.rounding_errors[reduction]}"
            update = f"gk.compensated_step({state}, {self._padded_with_identity(reduction).text})"
        else:
            update = formulas.combined(reduction.combiner, state, self._padded_with_identity(reduction).text)
        self.code.line(f"{state} = {update}")

    def _collapsed(self, combiner: Combiner, reduced: Sequence[Axis], tile: Tile) -> Tile:
        axes = frozenset(reduced)
        text, kept = self.tiles.spread(tile, axes).text, tile.axes - axes
        dims: list[int | None] = [dim for dim, axis in enumerate(self.tiles.order) if axis in axes]
        for dim in reversed(dims) if kept else [None]:
            text = formulas.reduced(combiner, text, dim)
        return Tile(self.code.assign("v", text), kept)

    def _store(self, store: Store, runs: Axis | None, waits: bool) -> None:
        buffer, axes = self.buffers[store.access.slot], spanned(store, self.schedule.nest)
        value = self.known[store.value]
        conditions = self.tiles.conditions(axes, store.guard, store.access.address)
        if runs is not None:
            value, ends = self._combined_runs(store, runs, self.tiles.spread(value, axes), conditions)
            conditions.append(ends)
        pointer, mask = self._pointer(store.access, axes), self.tiles.mask(conditions)
        self._barrier(waits)
        if store.atomic and store.combiner in (Combiner.SUM, Combiner.MAX, Combiner.MIN):
            contiguous = any(store.access.address.stride(axis) == 1 for axis in axes)
            operands = pointer.text, value.text, mask.text if mask else "None"
            self.code.line(formulas.atomic(store.combiner, buffer.dtype, *operands, contiguous * len(self.tiles.order)))
        elif store.combiner in (None, Combiner.REPLACE):
            text = formulas.cast(value.text, store.value.dtype, buffer.dtype)
            self.code.line(f"tl.store({pointer.text}, {text}{f', {mask.text}' if mask else ''})")
        else:
            raise CompileError(
                f"the Triton target has no {'' if store.atomic else 'non-'}atomic {store.combiner} store"
            )

    def _combined_runs(self, store: Store, axis: Axis, value: Tile, conditions: Sequence[Tile]) -> tuple[Tile, Tile]:
        """The running total of each run of equal addresses, and the lanes that end a run."""
        # Leaving out what is constant along the axis keeps the mask uniform along a row, and the atomics vectors.
        key = self.tiles.index(Index(tuple(term for term in store.access.address.terms if axis in term[0].axes)))
        live = self.tiles.mask([condition for condition in conditions if axis in condition.axes])
        if live is not None:
            nowhere = formulas.constant(torch.iinfo(self.tiles.index_type).min, self.tiles.index_type)
            key = joined(f"tl.where({live.text}, {key.text}, {nowhere})", live, key)
        dim, key_axes = self.tiles.order.index(axis), key.axes | {axis}
        starts, ends, total = self.code.name("starts"), self.code.name("ends"), self.code.name("v")
        self.code.line(f"{starts}, {ends} = gk.find_runs({key.text}, {self.tiles.lanes(axis)}, {dim})")
        flags = self.tiles.spread(Tile(starts, key_axes), value.axes).text
        scan = f"tl.associative_scan(({value.text}, {flags}), {dim}, gk.run_{store.combiner})"
        self.code.line(f"{total} = {scan}[0]")
        return Tile(total, value.axes), Tile(ends, key_axes)
