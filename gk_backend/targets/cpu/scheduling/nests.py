"""Schedule each nest: its steps in order, its temporaries, and how threads share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gk_backend.kernel.scalar_ops import Const, Reduction, Running
from gk_backend.kernel.sweeps import Phase, Sweeps, Task
from gk_backend.kernel.values import Kernel, Nest, Store, Value, limits_of, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, points
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.cpu.schedule import (
    Chunks,
    Compute,
    Feed,
    Finish,
    Hubs,
    Loop,
    NestSchedule,
    Role,
    Schedule,
    Step,
    Temporary,
    Write,
    WriteTransposed,
    element_bytes,
    span,
)
from gk_backend.targets.cpu.scheduling import loops
from gk_backend.targets.cpu.scheduling.abreast import abreast
from gk_backend.targets.cpu.scheduling.prefetch import Prefetcher
from gk_backend.targets.cpu.scheduling.streaming import streamed_stores
from gk_backend.targets.cpu.scheduling.tiles import choose_homes, choose_streams
from gk_backend.targets.cpu.scheduling.tiling import COSTLY, ENOUGH_TASKS, Tiling, choose_tiling, is_copy

#: Tables up to this size live on the stack, where small ones become registers; the rest live in scratch memory.
STACK_BYTES = 1 << 14
#: The longest row whose costly values are kept for the next sweep.
LONGEST_KEPT = 1 << 16
#: Segments that a thread takes at a time.
SEGMENTS_PER_CHUNK = 64
#: No segment among fewer edges is a hub; see `is_hub` in parallel.h.
FEWEST_HUB_EDGES = 4096
HUB_PIECES, HUB_MEMBER_WORK = 32, 64


def schedule_kernel(kernel: Kernel, vector_bytes: int) -> Schedule:
    """The kernel must be specialised."""
    parts = kernel.nests if kernel.staged else [part for nest in kernel.nests for part in abreast(nest, kernel)]
    nests = (schedule_nest(nest, kernel, choose_tiling(nest, kernel), vector_bytes) for nest in parts)
    return Schedule(kernel, tuple(nests), choose_homes(kernel), choose_streams(kernel))


def schedule_nest(nest: Nest, kernel: Kernel, tiling: Tiling, vector_bytes: int) -> NestSchedule:
    may_have_hubs = any(not sizes.known_le(axis.extent, FEWEST_HUB_EDGES) for axis in tiling.members)
    hubs = Hubs(tiling.members, HUB_PIECES, HUB_MEMBER_WORK) if may_have_hubs else None
    chunks = Chunks(SEGMENTS_PER_CHUNK, ENOUGH_TASKS) if tiling.members else None
    steps = _Steps(nest, kernel, tiling, vector_bytes).of_a_task(hubs)
    return NestSchedule(nest, tiling.outer, steps, tiling.blocks, _work(nest), chunks, hubs)


def _work(nest: Nest) -> Size:
    total: Size = 0
    computed = [(value.axes.union(a for a in value.reduced if not a.ragged), value.cost) for value in nest.values]
    for axes, cost in computed + [(store.access.address.axes, 2) for store in nest.stores]:
        total = sizes.add(total, sizes.mul(cost, points(axes)))
    return total


class _Steps:
    """Walks through a task in the order in which it will run, and tracks what is at hand on the way."""

    def __init__(self, nest: Nest, kernel: Kernel, tiling: Tiling, vector_bytes: int) -> None:
        self.nest, self.kernel, self.tiling, self.vector_bytes = nest, kernel, tiling, vector_bytes
        self.sweeps = Sweeps(tiling.loops, True, tiling.staged)
        self.streamed = streamed_stores(nest, kernel, tiling)
        self.prefetcher = Prefetcher(nest, kernel, tiling, self.streamed)
        self.known: set[Value] = set()
        self.keeping: set[Value] = set()  # those whose kept tables are being filled
        self.temporaries: dict[str, Temporary] = {}

    def of_a_task(self, hubs: Hubs | None) -> tuple[Step, ...]:
        if self.tiling.transposed and is_copy(self.nest, self.tiling.loops[-1]):
            ((load, across),) = self.tiling.transposed.items()
            lanes = self.vector_bytes // element_bytes(load)
            return (WriteTransposed(self.nest.stores[0], across, self.tiling.loops[-1], lanes),)
        steps: list[Step] = []
        if hubs:
            self._learn(loaded_in(limits_of(hubs.axes)))  # the test for a hub comes first
        for load, across in self.tiling.transposed.items():
            steps.append(self._temporary(Role.TRANSPOSED, load, (across, self.tiling.loops[-1])))
            self.known.add(load)
        for total in (value for value in self.nest.values if isinstance(value.op, Running)):
            steps.append(self._temporary(Role.RUNNING, total, [axis for axis in self.tiling.loops if not axis.ragged]))
        tasks = self.sweeps.stores(self.nest.stores, self.nest.owner)
        steps += self.prefetcher.for_task(tasks)
        return *steps, *self._scope(tasks, self.sweeps.phases(tasks, self.known), {})

    def _scope(self, tasks: Sequence[Task], phases: list[Phase], enclosing: dict[Value, str]) -> list[Step]:
        """The steps of a task or of a loop's body. `enclosing` names the temporaries that outer scopes are filling."""
        steps: list[Step] = []
        worth_keeping = self._worth_keeping(phases)
        for number, phase in enumerate(phases):
            started = [
                self._temporary(
                    Role.ACCUMULATOR if isinstance(task.sink.op, Reduction) else Role.STAGED, task.sink, task.loops
                )
                for task in phase.tasks
                if isinstance(task.sink, Value) and task.sink in phase.started and task not in tasks
            ]
            kept = {
                value: self._temporary(Role.KEPT, value, axes)
                for value, (first, axes) in worth_keeping.items()
                if first == number
            }
            filling = enclosing | {temporary.value: temporary.name for temporary in started}
            self.keeping.update(kept)
            steps += [*started, *kept.values(), *self._phase(phase, filling)]
            steps += [Finish(filling[value]) for value in phase.started]
            steps += [Finish(table.name) for table in kept.values()]
            self.keeping.difference_update(kept)
            self.known.update(phase.started, kept)
        return steps

    def _phase(self, phase: Phase, filling: dict[Value, str]) -> list[Step]:
        sinks = phase.here()
        steps = self._compute([operand for sink in sinks for operand in sink.operands])
        for axis, tasks in phase.loops().items():
            steps += self._compute(self.sweeps.invariants(axis, tasks, self.known))
            steps.append(self._loop(axis, tasks, filling))
        return steps + [Write(s, self.streamed.get(s)) if isinstance(s, Store) else Feed(filling[s]) for s in sinks]

    def _loop(self, axis: Axis, tasks: Sequence[Task], filling: dict[Value, str]) -> Loop:
        phases = self.sweeps.phases(tasks, self.known)
        is_innermost = len(phases) == 1 and not any(task.loops for task in tasks)
        sweep = loops.Sweep(axis, tasks, self._computed(tasks), is_innermost)
        lanes, most_lanes = loops.choose_lanes(sweep, self.tiling, self.vector_bytes)
        copies = loops.choose_copies(sweep, lanes, self.tiling, self.kernel, self.vector_bytes)
        run = loops.choose_run(sweep, lanes, copies, self.tiling, self.kernel)
        prefetches = self.prefetcher.for_loop(sweep, lanes)

        outside = set(self.known)
        body = tuple(self._scope(tasks, phases, filling))
        self.known = outside

        unroll = loops.choose_unroll(sweep, lanes * copies, run, self._most_unrolled(body), self.tiling)
        feeds, sums = (tuple(filling[value] for value in values) for values in (sweep.results, sweep.sums))
        return Loop(axis, body, feeds, sums, most_lanes, lanes, copies, unroll, run, prefetches)

    def _most_unrolled(self, steps: Iterable[Step]) -> int:
        """The most copies that unrolling makes of any statement in some steps."""
        counts = [1]
        for step in steps:
            if isinstance(step, Temporary):
                counts.append(step.unroll)
            elif isinstance(step, Loop):
                counts.append(step.unroll * self._most_unrolled(step.body))
                counts += [self.temporaries[name].unroll for name in step.sums if step.run]
        return max(counts)

    def _compute(self, values: Sequence[Value]) -> list[Step]:
        self._learn(values)
        return [Compute(tuple(values))] if values else []

    def _learn(self, values: Iterable[Value]) -> None:
        """Note that some values are at hand, and so is all that went into them."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in self.known and not isinstance(value.op, Const):
                self.known.add(value)
                pending += value.operands

    def _computed(self, tasks: Sequence[Task]) -> list[Value]:
        """The values that tasks need and that are not at hand, down to the results of other sweeps."""
        found: dict[Value, None] = {}
        pending = [operand for task in tasks for operand in task.sink.operands]
        while pending:
            value = pending.pop()
            if value not in found and value not in self.known and value not in self.tiling.staged:
                found[value] = None
                pending += value.operands if not isinstance(value.op, Reduction) else ()
        return list(found)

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
                        for v in self._computed([task])
                        if v.cost >= COSTLY or (isinstance(v.op, Reduction) and len(task.loops) == 1)
                    ]
                    seen.update({value: task.loops for value in costly if value.axes.issuperset(task.loops)})
            uses.update(seen.keys())
            first = {value: (number, axes) for value, axes in seen.items()} | first
        return {value: place for value, place in first.items() if uses[value] > 1 and value not in taken}

    def _temporary(self, role: Role, value: Value, pending_loops: Iterable[Axis]) -> Temporary:
        """It is a table over those of the loops, still to open, that the value varies along."""
        axes = tuple(axis for axis in pending_loops if axis in value.axes)
        temporary = Temporary(f"t{len(self.temporaries)}", role, value, axes)
        self.temporaries[temporary.name] = self._laid_out(temporary) if axes else temporary
        return self.temporaries[temporary.name]

    def _laid_out(self, table: Temporary) -> Temporary:
        itemsize = element_bytes(table.value)
        width = loops.fitted(self.vector_bytes // itemsize, span(table.axes[-1], self.tiling.blocks))
        # Rows of a transposed tile a power of two apart would evict each other from the cache.
        table = replace(table, width=width, padding=int(table.role is Role.TRANSPOSED))
        length = sizes.product(table.shape(self.tiling.blocks))
        is_small = isinstance(length, int) and length * itemsize <= STACK_BYTES
        unroll = loops.wholly_unrolled(sizes.exact_div(length, width), loops.MOST_UNROLLED)
        return replace(table, on_stack=is_small, unroll=unroll if table.role.accumulates else 1)
