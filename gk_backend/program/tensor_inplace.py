"""Write a kernel's output over an input that dies there, and an input's new value straight into it.

    h = matmul(x, w)              h = matmul(x, w)
    y = fused(h, bias)     ->     fused(h, bias, out=h)

A copy whose source is dead disappears, which is how a scatter takes over its base. Backward also writes over what
forward saved for itself, in each call that finds no other holder of it.
"""

from __future__ import annotations

from dataclasses import replace

from gk_backend.base.causes import Hazard, Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.ir.writes import errors_are_caught, may_check_an_index
from gk_backend.kernel.scalar_ops import Load, Reduction
from gk_backend.kernel.values import Nest, Store, Value
from gk_backend.program.steps import Alloc, Call, Copy, Launch, Program, Reuse, Step, Unit, View
from gk_backend.symbolic import sizes

#: A smaller saved tensor is not worth the look at who holds it.
LEAST_LENT_BYTES = 1 << 16


def tensor_inplace(program: Program, context: Context) -> Program:
    planner = _Planner(program)
    reuses: dict[str, Reuse] = {}
    aliased: dict[Unit, set[int]] = {}
    for number, launch in enumerate(program.steps):
        if isinstance(launch, Launch):
            for output in (name for name in launch.writes if name not in launch.reads):
                for source in planner.candidates(launch, output):
                    hazard = planner.hazard(number, launch, output, source)
                    is_lent = planner.storage[source] in planner.lent
                    motive = Motive.SAVED_DIES_THERE if is_lent else Motive.DIES_THERE
                    verdict, cause = (Verdict.REFUSED, hazard) if hazard else (Verdict.IN_PLACE, motive)
                    reader = planner.last_read[planner.storage[source]][1] if hazard is Hazard.READ_LATER else ""
                    context.record(Decision(Rule.REUSE, (output, source), verdict, cause, obstacle=reader))
                    if not hazard:
                        planner.taken.add(planner.storage[source])
                        reuses[output] = Reuse(planner.values[output], source, _is_copy_of(launch, source), is_lent)
                        if source in launch.buffers and not reuses[output].as_is:
                            aliased.setdefault(launch.unit, set()).update(map(launch.buffers.index, (source, output)))
                        break
    units = {unit: _with_aliased(unit, slots) for unit, slots in aliased.items()}
    steps: list[Step] = []
    for step in program.steps:
        match step:
            case Alloc(value) if value.name in reuses:
                steps.append(reuses[value.name])
            case Launch() if any(
                name in reuses and reuses[name].as_is for name in step.writes if name not in step.reads
            ):
                pass
            case Launch(unit) if unit in units:
                steps.append(replace(step, unit=units[unit]))
            case Copy(destination, source) if _first_of(source, reuses) == destination:
                pass
            case _:
                steps.append(step)
    return replace(program, steps=steps)


def _first_of(name: str, reuses: dict[str, Reuse]) -> str | None:
    """The value whose memory another has come to hold, if it holds any."""
    return (_first_of(reuses[name].base, reuses) or reuses[name].base) if name in reuses else None


def _with_aliased(unit: Unit, slots: set[int]) -> Unit:
    buffers = tuple(replace(buffer, aliased=slot in slots) for slot, buffer in enumerate(unit.kernel.buffers))
    return replace(unit, kernel=replace(unit.kernel, buffers=buffers))


class _Planner:
    def __init__(self, program: Program) -> None:
        self.values = program.values()
        self.destinations = {value: parameter for parameter, value in program.writes.items()}
        self.storage = {name: name for name in self.values}  # a view lives as long as its base
        self.ours: set[str] = set()
        self.lent = {value.name for value in program.inputs if _is_worth_borrowing(value, program)}
        self.escaped: set[str] = set()
        self.taken: set[str] = set()
        self.last_read: dict[str, tuple[int, str]] = {}
        self.end = len(program.steps)  # when the caller reads the outputs
        self.last_error = -1  # the last step that may raise one
        for number, step in enumerate(program.steps):
            self._note(number, step)
            self.last_error = number if program.writes and self._may_raise(step) else self.last_error
        for name in program.outputs:
            if self.storage[name] not in program.writes:  # a written input is returned with its new value
                self.last_read[self.storage[name]] = self.end, ""
        self.copied: dict[str, str] = {}  # each buffer on the way to an input's new value, and the one before it
        for number, step in reversed(list(enumerate(program.steps))):
            if isinstance(step, Launch) and len(step.reads) == 1 and step.writes[0] in self.destinations:
                self._extend_chain(number, step, step.writes[0], step.reads[0])

    def _extend_chain(self, number: int, launch: Launch, output: str, source: str) -> None:
        """Several scatters into one input can all work on its memory."""
        is_free = source in self.ours and source not in self.destinations and _is_copy_of(launch, source)
        old, new = self.values[source], self.values[output]
        if (
            is_free
            and (old.shape, old.strides) == (new.shape, new.strides)
            and not self.hazard(number, launch, output, source)
        ):
            self.copied[output], self.destinations[source] = source, self.destinations[output]

    def _note(self, number: int, step: Step) -> None:
        read: list[str] = []
        reader = ""
        match step:
            case Alloc(value):
                self.ours.add(value.name)
            case View(value, base):
                self.storage[value.name] = self.storage[base]
            case Launch(unit):
                read, reader = step.reads, unit.kernel.name
            case Copy(destination, source):
                read, reader = [source], destination
            case Call(value, operands) if isinstance(value.op, ops.TupleGetItem):
                self.ours.update([value.name] if operands[0] in self.ours else [])
                self.last_read[value.name] = number, value.name
            case Call(value, operands):
                read, reader = list(operands), value.name
                if value.aliases:
                    self.escaped.update(self.storage[name] for name in operands)
                elif isinstance(value.op, ops.Extern):
                    self.ours.add(value.name)
        self.last_read.update({self.storage[name]: (number, reader) for name in read})

    def _may_raise(self, step: Step) -> bool:
        if isinstance(step, Call):
            return may_check_an_index(step.value, [self.values[name] for name in step.operands])
        return isinstance(step, Launch) and step.unit.kernel.may_fail

    def candidates(self, launch: Launch, output: str) -> list[str]:
        if output not in self.ours:  # a piece has its place already
            return []
        if output in self.destinations:
            return [self.copied.get(output) or self.destinations[output]]
        fitting = [name for name in launch.reads if _same_size(self.values[name], self.values[output])]
        # A copy would disappear, but is needed when its source turns out to be held.
        lent = [name for name in fitting if self.storage[name] in self.lent and not _is_copy_of(launch, name)]
        return [name for name in fitting if self.storage[name] in self.ours] + lent

    def hazard(self, number: int, launch: Launch, output: str, source: str) -> Hazard | None:
        storage = self.storage[source]
        last, _ = self.last_read.get(storage, (-1, ""))
        if last > number:
            return Hazard.RETURNED if last == self.end else Hazard.READ_LATER
        if storage in self.escaped:
            return Hazard.ESCAPED
        if storage in self.taken or any(self.storage[name] == storage for name in launch.writes):
            return Hazard.TAKEN
        if not _same_size(self.values[storage], self.values[output]):
            return Hazard.PART_OF_BUFFER
        if any(self.storage[name] == storage and name != source for name in launch.reads):
            return Hazard.OTHER_VIEW
        if output in self.destinations and launch.unit.kernel.may_fail:
            return Hazard.KERNEL_MAY_RAISE
        # A value may be computed long before the program writes it. Scatters wait for their checks instead.
        is_early = errors_are_caught(launch.unit.kernel.device) and number < self.last_error
        if output in self.destinations and is_early and not _is_copy_of(launch, source):
            return Hazard.LATER_STEP_MAY_RAISE
        if source not in launch.buffers:
            return None
        if launch.unit.kernel.staged:  # one that declines a call also needs its operands again
            return Hazard.IN_TILES
        slots = launch.buffers.index(source), launch.buffers.index(output)
        return _overlap(launch.unit.kernel.nests[0], *slots, tabulates=not launch.unit.machine.is_gpu)


def _is_worth_borrowing(value: Node, program: Program) -> bool:
    """A replay keeps its inputs for the next call."""
    if not value.is_lent or value.strides is None or value.name in program.writes or program.options.replays:
        return False
    return sizes.hint(value.numel, program.hints) * value.dtype.itemsize >= LEAST_LENT_BYTES


def _same_size(a: Node, b: Node) -> bool:
    if a.strides is None or b.strides is None or a.device != b.device:
        return False
    return a.dtype.itemsize == b.dtype.itemsize and sizes.span(a.shape, a.strides) == sizes.span(b.shape, b.strides)


def _overlap(nest: Nest, source: int, output: int, tabulates: bool) -> Hazard | None:
    """Why a kernel could read an element of the source after it has stored over it, if it could."""
    (store,) = (store for store in nest.stores if store.access.slot == output)
    if any(load.slot == source and load.address != store.access.address for load in nest.loads()):
        return Hazard.OTHER_ADDRESS
    tainted: set[Value] = set()
    for value in nest.values:
        if (isinstance(value.op, Load) and value.access.slot == source) or not tainted.isdisjoint(value.operands):
            tainted.add(value)
    if any(not value.axes <= store.access.address.axes for value in tainted):
        return Hazard.BROADCAST
    if any(_sweeps_apart(store, other) and not tainted.isdisjoint(other.operands) for other in nest.stores):
        return Hazard.OTHER_SWEEP
    if not tabulates and any(_crosses(store, value, nest) for value in tainted):
        return Hazard.REPEATED_REDUCTION
    return None


def _crosses(store: Store, value: Value, nest: Nest) -> bool:
    """Whether a reduction over an axis of a store may run inside the loop over it. Ragged loops are outermost."""
    if not isinstance(value.op, Reduction) or set(value.reduced).isdisjoint(store.axes):
        return False
    return any(not axis.ragged for axis in value.axes.difference(nest.owner))


def _sweeps_apart(store: Store, other: Store) -> bool:
    return bool(other.axes) and set(other.axes) != set(store.axes)


def _is_copy_of(launch: Launch, source: str) -> bool:
    kernel = launch.unit.kernel
    if kernel.staged:
        return False
    store, *others = kernel.nests[0].stores
    if others or not isinstance(store.value.op, Load) or store.value.args:
        return False
    slot = store.value.access.slot
    return launch.buffers[slot] == source and kernel.buffers[slot].dtype == kernel.buffers[store.access.slot].dtype
