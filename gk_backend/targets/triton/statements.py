"""What a program does for one nest, in order: its sweeps, the values computed in each, and its barriers.

All of this follows from the choices of a schedule, so it is derived and cannot be replaced by itself.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gk_backend.kernel.scalar_ops import Load, Running
from gk_backend.kernel.sweeps import Sweeps, Task
from gk_backend.kernel.values import Buffer, Nest, Store, Value, loaded_in
from gk_backend.symbolic.index import Axis
from gk_backend.targets.triton.barriers import Barriers


@dataclass(frozen=True)
class Compute:
    """A value that needs no loop of its own. With `waits`, here and in `Write`, a barrier precedes the access."""

    value: Value
    waits: bool


@dataclass(frozen=True)
class Carry:
    """Sets up what a running total takes from one step of its loop to the next."""

    total: Value


@dataclass(frozen=True)
class Start:
    """Sets up the accumulators of a reduction, one for each lane."""

    reduction: Value
    compensated: bool


@dataclass(frozen=True)
class Accumulate:
    reduction: Value
    compensated: bool


@dataclass(frozen=True)
class Finish:
    """Makes a reduction's value of its accumulators."""

    reduction: Value


@dataclass(frozen=True)
class Write:
    store: Store
    runs: Axis | None  # along which updates to one address are combined first
    waits: bool


@dataclass(frozen=True)
class Loop:
    axis: Axis
    body: tuple[Statement, ...]
    waits: bool  # at the end of each step


Statement: TypeAlias = Compute | Carry | Start | Accumulate | Finish | Write | Loop


def statements_of(
    nest: Nest,
    buffers: Sequence[Buffer],
    looped: Sequence[Axis],
    compensated: Container[Value],
    runs: Mapping[Store, Axis],
) -> tuple[Statement, ...]:
    """Loops nest in the order of `looped`, except that ragged axes and those that bound them come first."""
    outermost = {parent for axis in looped if axis.ragged for parent in axis.axes}
    sweeps, barriers = Sweeps(sorted(looped, key=lambda axis: axis not in outermost)), Barriers(buffers)

    def scope(tasks: Sequence[Task], known: set[Value]) -> Iterator[Statement]:
        for phase in sweeps.phases(tasks, known):
            yield from (Start(reduction, reduction in compensated) for reduction in phase.started)
            for axis, inside in phase.loops().items():
                yield from computed([*loaded_in(axis.limits), *sweeps.invariants(axis, inside, known)], known)
                barriers.open_loop()
                body = tuple(scope(inside, {value for value in known if axis not in value.axes}))
                yield Loop(axis, body, barriers.close_loop())
            sinks = phase.here()
            yield from computed((operand for sink in sinks for operand in sink.operands), known)
            yield from (Accumulate(sink, sink in compensated) for sink in sinks if isinstance(sink, Value))
            for store in (sink for sink in sinks if isinstance(sink, Store)):
                yield Write(store, runs.get(store), barriers.waits_before(store))
            yield from map(Finish, phase.started)
            known.update(phase.started)

    def computed(wanted: Iterable[Value], known: set[Value]) -> Iterator[Compute]:
        for value in _missing(wanted, known):
            reads_memory = isinstance(value.op, Load) and not buffers[value.access.slot].on_host
            yield Compute(value, reads_memory and barriers.waits_before(value.access))
            known.add(value)

    carries = [Carry(value) for value in nest.values if isinstance(value.op, Running)]
    return *carries, *scope(sweeps.stores(nest.stores, ()), set())


def spanned(sink: Store | Value, nest: Nest) -> frozenset[Axis]:
    """The axes of the tile that a store writes or a reduction combines."""
    own = (*nest.owner, *sink.axes) if isinstance(sink, Store) else sink.reduced
    return frozenset().union(*(axis.axes for axis in own), *(operand.axes for operand in sink.operands))


def _missing(wanted: Iterable[Value], known: Container[Value]) -> list[Value]:
    """The values that must still be computed for these, operands first."""
    missing: set[Value] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value not in known and value not in missing:
            missing.add(value)
            pending += value.operands
    return sorted(missing, key=lambda value: value.number)
