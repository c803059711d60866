"""Print one nest: its values as tiles, its reductions as sweeps, and its stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from gk_backend.base.errors import CompileError
from gk_backend.ir import dtypes
from gk_backend.kernel.sweeps import Sweeps, Task
from gk_backend.kernel.values import Access, Buffer, Nest, Reduction, Store, Value, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index
from gk_backend.targets.triton import formulas, online
from gk_backend.targets.triton.assertions import OUT_OF_RANGE, Assertions
from gk_backend.targets.triton.barriers import Barriers
from gk_backend.targets.triton.buckets import Bucket
from gk_backend.targets.triton.tiles import Tile, Tiles, grouped, joined
from gk_backend.targets.triton.tiling import Tiling, long_sums, run_axis, spanned


class NestPrinter:
    def __init__(self, nest: Nest, tiling: Tiling, tiles: Tiles, buffers: Sequence[Buffer], bucket: Bucket) -> None:
        self.tiles, self.code, self.buffers = tiles, tiles.code, buffers
        self.dimensions = dict(zip(tiles.order, tiling.dimensions, strict=True))
        looped = [axis for axis, dimension in self.dimensions.items() if dimension.role == "loop"]
        self.nest = online.with_online_sums(nest, looped, long_sums(nest, self.dimensions, bucket))
        self.lost = dict.fromkeys(long_sums(self.nest, self.dimensions, bucket), "")  # the names of rounding errors
        outermost = {parent for axis in looped if axis.ragged for parent in axis.axes}
        self.sweeps = Sweeps(sorted(looped, key=lambda axis: axis not in outermost))
        self.accumulators: dict[Value, Tile] = {}
        self.barriers, self.assertions = Barriers(self.code, buffers), Assertions(tiles)

    @property
    def known(self) -> dict[Value, Tile]:
        return self.tiles.scope.values

    def program_counts(self) -> dict[Axis, str]:
        """How many programs share each axis of the grid, outermost first."""
        return {
            axis: f"tl.cdiv({self.tiles.size(axis.extent)}, {self.tiles.blocks[axis]})"
            for axis, dimension in self.dimensions.items()
            if dimension.role == "grid"
        }

    def print(self, program: str) -> None:
        """`program` counts from 0 within this nest."""
        counts = self.program_counts()
        for axis, dimension in reversed(self.dimensions.items()):
            if dimension.role == "whole":
                self.tiles.place(axis, None, padded=axis.extent != dimension.block)
            elif dimension.role == "grid" and axis is next(iter(counts)):
                self.tiles.place(axis, f"{program} * {self.tiles.blocks[axis]}")
            elif dimension.role == "grid":
                self.tiles.place(axis, f"{program} % {counts[axis]} * {self.tiles.blocks[axis]}")
                program = self.code.assign("program", f"{program} // {counts[axis]}")
        for total in (value for value in self.nest.values if value.op == "running"):
            rows = frozenset(axis for axis in total.axes if not axis.ragged)
            identity = formulas.literal(dtypes.identity(total.combiner, total.dtype))
            start = f"tl.full({self.tiles.shape(rows)}, {identity}, {formulas.type_name(total.dtype)})"
            self.accumulators[total] = Tile(self.code.assign("carry", start), rows)
        self._run(self.sweeps.stores(self.nest.stores, ()))
        self.assertions.finish()

    def _run(self, tasks: Sequence[Task]) -> None:
        for phase in self.sweeps.phases(tasks, self.known):
            for reduction in phase.started:
                self._start(reduction)
            for axis, body in phase.loops().items():
                self._compute([*loaded_in(axis.limits), *self.sweeps.invariants(axis, body, self.known)])
                with self.assertions.loop(), self.tiles.loop(axis), self.barriers.loop():
                    self._run(body)
            sinks = phase.here()
            self._compute(operand for sink in sinks for operand in sink.operands)
            for reduction in (sink for sink in sinks if isinstance(sink, Value)):
                self._accumulate(reduction)
            for store in (sink for sink in sinks if isinstance(sink, Store)):
                self._store(store)
            for reduction in phase.started:
                lanes, is_online = self.accumulators.pop(reduction), reduction.combiner in online.STATES
                self.known[reduction] = lanes if is_online else self._collapsed(reduction.attr, lanes)

    def _compute(self, wanted: Iterable[Value]) -> None:
        missing: set[Value] = set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            if value not in self.known and value not in missing:
                missing.add(value)
                pending += value.operands
        for value in sorted(missing, key=lambda value: value.number):
            self.known[value] = self._value(value)

    def _value(self, value: Value) -> Tile:
        args = [self.known[arg] for arg in value.args]
        match value.op:
            case "const":
                return Tile(formulas.constant(value.attr, value.dtype))
            case "after":
                return args[0]
            case "index":
                position = self.tiles.index(value.attr)
                return self._define(f"{grouped(position.text)}.to(tl.int64)", position)
            case "negative":
                position = self.tiles.index(value.attr)
                return self._define(f"{position.text} < 0", position)
            case "load":
                return self._load(value)
            case "checked":
                return self._checked(value, args[0])
            case "divisor":
                self._verified(value, "check_divisor", args[0], [], f"{value.attr.label}: ZeroDivisionError")
                return args[0]
            case "running":
                return self._running(value, args[0])
            case "reduce":
                return self._collapsed(value.attr, self._padded_with_identity(value))
            case "about":
                lanes = value.args[0].attr
                moved = joined(f"gk.{value.attr}({args[0].text}, {args[1].text})", *args)
                return self._collapsed(Reduction("sum", lanes.axes), moved)
        return self._define(formulas.elementwise(value, [arg.text for arg in args]), *args)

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

    def _load(self, value: Value) -> Tile:
        buffer, guard = self.buffers[value.attr.slot], next(iter(value.args), None)
        mask = self.tiles.mask(self.tiles.conditions(value.axes, guard, value.attr.address))
        if buffer.on_host:
            text = buffer.name if mask is None else f"tl.where({mask.text}, {buffer.name}, 0)"
            return self._define(f"{text} != 0" if buffer.dtype == torch.bool else text, mask)
        pointer = self._pointer(value.attr, mask.axes if mask else frozenset())
        self.barriers.before(value.attr)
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

    def _checked(self, value: Value, index: Tile) -> Tile:
        """Unlike other values, the result is held in the index type."""
        check, index_type = value.attr, self.tiles.index_type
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
        mask = self.tiles.mask(self.tiles.conditions(frozenset(reduction.attr.axes)))
        if mask is None:
            return operand
        identity = formulas.beside_tensor(dtypes.identity(reduction.attr.combiner, reduction.dtype), reduction.dtype)
        return joined(f"tl.where({mask.text}, {operand.text}, {identity})", mask, operand)

    def _start(self, reduction: Value) -> None:
        """Each lane accumulates by itself, so that lanes meet only once, after the loop."""
        axes, combiner = spanned(reduction, self.nest), reduction.combiner
        shape, dtype = self.tiles.shape(axes), formulas.type_name(reduction.dtype)
        state = online.STATES.get(combiner) or {combiner: dtypes.identity(combiner, reduction.dtype)}
        names = [
            self.code.assign(stem, f"tl.full({shape}, {formulas.literal(x)}, {dtype})") for stem, x in state.items()
        ]
        self.accumulators[reduction] = Tile(", ".join(names), axes)
        if reduction in self.lost:
            self.lost[reduction] = self.code.assign("lost", f"tl.zeros({shape}, {dtype})")

    def _accumulate(self, reduction: Value) -> None:
        state, combiner = self.accumulators[reduction].text, reduction.combiner
        if combiner in online.STATES:
            live = self.tiles.mask(self.tiles.conditions(frozenset(reduction.attr.axes)))
            assert live, "a looped axis has a mask"
            update = f"gk.{combiner}_step({state}, {self.known[reduction.args[0]].text}, {live.text})"
        elif reduction in self.lost:
            state = f"{state}, {self.lost[reduction]}"
            update = f"gk.compensated_step({state}, {self._padded_with_identity(reduction).text})"
        else:
            update = formulas.combined(combiner, state, self._padded_with_identity(reduction).text)
        self.code.line(f"{state} = {update}")

    def _collapsed(self, reduction: Reduction, tile: Tile) -> Tile:
        axes = frozenset(reduction.axes)
        text, kept = self.tiles.spread(tile, axes).text, tile.axes - axes
        dims: list[int | None] = [dim for dim, axis in enumerate(self.tiles.order) if axis in axes]
        for dim in reversed(dims) if kept else [None]:
            text = formulas.reduced(reduction.combiner, text, dim)
        return Tile(self.code.assign("v", text), kept)

    def _store(self, store: Store) -> None:
        buffer, axes = self.buffers[store.access.slot], spanned(store, self.nest)
        value = self.known[store.value]
        conditions = self.tiles.conditions(axes, store.guard, store.access.address)
        along = run_axis(store, self.tiles.order)
        if along is not None:
            value, ends = self._combined_runs(store, along, self.tiles.spread(value, axes), conditions)
            conditions.append(ends)
        pointer, mask = self._pointer(store.access, axes), self.tiles.mask(conditions)
        self.barriers.before(store)
        if store.atomic and store.combiner in ("sum", "max", "min"):
            contiguous = any(store.access.address.stride(axis) == 1 for axis in axes)
            operands = pointer.text, value.text, mask.text if mask else "None"
            self.code.line(formulas.atomic(store.combiner, buffer.dtype, *operands, contiguous * len(self.tiles.order)))
        elif store.combiner in (None, "replace"):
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
