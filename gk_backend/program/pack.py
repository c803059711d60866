"""Let independent kernels share a launch: a fill rides in an earlier one, and so do small neighbours."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.cost import Work
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir.writes import errors_are_caught
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.values import Buffer, Kernel, Nest
from gk_backend.program.gather_alike import are_alike, gather_alike, gather_updates
from gk_backend.program.steps import (
    Alloc,
    Call,
    Launch,
    Part,
    Piece,
    Program,
    Reuse,
    Step,
    Unit,
    View,
    is_idle_call,
    names_used,
)
from gk_backend.program.units import is_fill
from gk_backend.symbolic import sizes

MOST_PARTS, MOST_BUFFERS = 24, 128
#: A kernel is small if its new buffers could be written in this many launch times.
SMALL_LAUNCHES = 4


def pack(program: Program, context: Context) -> Program:
    values = program.values()
    storage: dict[str, str] = {}
    for step in program.steps:
        if isinstance(step, (View, Reuse)):
            storage[step.value.name] = storage.get(step.base, step.base)
    updates = {value for value in program.writes.values() if value in storage}  # of inputs, in place
    pieces = {step.value.name for step in program.steps if isinstance(step, Piece)}
    lasting = {storage.get(name, name) for name in _returned(program)}
    steps: list[Step | list[Launch]] = []
    bundle: list[Launch] = []  # the last launch, while only allocations and views have followed it

    def overlap(ours: Sequence[str], theirs: Sequence[str]) -> bool:
        def meet(a: Iterable[str], b: Iterable[str]) -> bool:
            return not {storage.get(name, name) for name in a}.isdisjoint(storage.get(name, name) for name in b)

        first, second = set(ours), set(theirs)
        return bool(first & second) or meet(first - pieces, second) or meet(first, second - pieces)

    def writes_input(launch: Launch) -> bool:
        return any(storage.get(name) in program.writes for name in launch.writes)

    def is_small(launch: Launch, free: Container[str] = ()) -> bool:
        machine = launch.unit.machine
        new = [values[name] for name in launch.writes if not (name in storage or name in launch.reads or name in free)]
        nbytes = sum(sizes.hint(value.numel, program.hints) * value.dtype.itemsize for value in new)
        return Work(traffic=nbytes).seconds(machine) <= Work(launches=SMALL_LAUNCHES).seconds(machine)

    def may_move(launch: Launch) -> bool:
        return is_small(launch, lasting) and not writes_input(launch) and not launch.unit.kernel.staged

    def is_update(launch: Launch) -> bool:
        """One that cannot fail, so that nobody can tell when it ran."""
        return bool(launch.writes) and updates.issuperset(launch.writes) and not launch.unit.kernel.may_fail

    def joins(launch: Launch) -> bool:
        kernel, machine = launch.unit.kernel, launch.unit.machine
        if not bundle or len(bundle) >= MOST_PARTS or bundle[0].unit.kernel.device != kernel.device:
            return False
        if kernel.staged or bundle[0].unit.kernel.staged:
            return False
        if sum(len(other.buffers) for other in (*bundle, launch)) > MOST_BUFFERS:
            return False
        if any(overlap(launch.writes, other.buffers) or overlap(other.writes, launch.buffers) for other in bundle):
            return False
        may_raise = errors_are_caught(kernel.device) and any(other.unit.kernel.may_fail for other in bundle)
        if may_raise and writes_input(launch):
            return False  # an error is raised only once the whole launch has run
        if is_fill(launch.unit.parts[0].graph) or updates.issuperset(launch.writes):
            return True
        if are_alike(launch, bundle[-1]) and may_move(launch):
            return True
        # A CPU saves little on a launch, and would build a kernel again for each of its neighbours.
        return is_small(launch) and (machine.is_gpu or kernel.sources[-1:] == bundle[-1].unit.kernel.sources[-1:])

    for step in gather_alike(gather_updates(program.steps, is_update, storage), may_move, overlap):
        if isinstance(step, Launch) and joins(step):
            steps.append(steps.pop(next(i for i in reversed(range(len(steps))) if steps[i] is bundle)))
            bundle.append(step)
            context.record(Decision(Rule.PACK, (step.unit.kernel.name,), Verdict.PACKED, Motive.INDEPENDENT))
        elif isinstance(step, Launch):
            bundle = [step]
            steps.append(bundle)
        else:
            bundle = bundle if isinstance(step, (Alloc, View)) or (isinstance(step, Reuse) and not step.as_is) else []
            steps.append(step)
    units: dict[tuple[Unit, ...], Unit] = {}
    packed = [_as_one(step, units, program.hints) if isinstance(step, list) else step for step in steps]
    return replace(program, steps=packed)


def _returned(program: Program) -> set[str]:
    """The outputs, and what they are views or wrappers of."""
    names = set(program.outputs)
    for step in reversed(program.steps):
        if (
            isinstance(step, (View, Call))
            and step.value.name in names
            and (isinstance(step, View) or is_idle_call(step))
        ):
            names.update(names_used(step))
    return names


def _as_one(launches: list[Launch], units: dict[tuple[Unit, ...], Unit], hints: sizes.Hints) -> Launch:
    if len(launches) == 1:
        return launches[0]
    members = tuple(launch.unit for launch in launches)
    values = tuple(size for launch in launches for size in launch.sizes)
    if members not in units:
        # Launches that share a unit may differ in their sizes, and its hints are those of the first.
        likely = tuple(sizes.hint(size, hints) for size in values)
        units[members] = _joined(members, f"{members[0].kernel.name}_pack{len(units)}", likely)
    buffers = tuple(name for launch in launches for name in launch.buffers)
    return Launch(units[members], buffers, values, tuple(root for launch in launches for root in launch.roots))


def _joined(units: Sequence[Unit], name: str, hints: tuple[int, ...]) -> Unit:
    buffers: list[Buffer] = []
    nests: list[Nest] = []
    parts: list[Part] = []
    symbols: list[sizes.Size] = []
    for number, unit in enumerate(units):
        kernel, (part,), first = unit.kernel, unit.parts, len(buffers)
        renamed = {s: sizes.symbol(f"n{len(symbols) + i}", not s.is_nonnegative) for i, s in enumerate(kernel.sizes)}
        rewriter = Rewriter(Dag(), {}, lambda size, renamed=renamed: sizes.substitute(size, renamed))  # type: ignore[misc]
        rewriter.slots = {slot: first + slot for slot in range(len(kernel.buffers))}
        nests += map(rewriter.nest, kernel.nests)
        inputs, outputs = (tuple(first + slot for slot in slots) for slots in (part.inputs, part.outputs))
        parts.append(Part(part.graph, inputs, outputs, tuple(len(symbols) + position for position in part.sizes)))
        buffers += [replace(buffer, name=f"{buffer.name}_{number}") for buffer in kernel.buffers]
        symbols += renamed.values()
    sources = tuple(dict.fromkeys(line for unit in units for line in unit.kernel.sources))
    kernel = Kernel(name, tuple(buffers), tuple(nests), tuple(symbols), hints, units[0].kernel.device, sources)
    return Unit(kernel, tuple(parts), units[0].machine)
