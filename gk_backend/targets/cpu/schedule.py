"""How a kernel runs on a CPU, as plain records. `scheduling/` makes them, and `printing/` turns them into C++.

Threads share out tasks. A task is one point of a nest's outer axes and one block of its blocked axes, and it runs a
list of steps, of which loops hold further steps. For a softmax over rows:

    nest 0: a task for each i0 < 4096; equal shares
      t0 = accumulator of v1 (max)
      for i1 < 1000: 8 lanes
        feed t0
      t1 = accumulator of v5 (sum)
      t2 = kept v3 (exp): table over i1, on the stack
      for i1 < 1000: 8 lanes, 2 copies
        ...

The fields under "Choices" only affect speed and rounding: `dataclasses.replace` on them gives another correct kernel.
The others say what is computed. For another order of loops, give `scheduling.nests.schedule_nest` another `Tiling`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch

from gk_backend.ir import ops
from gk_backend.kernel.scalar_ops import Access, Position
from gk_backend.kernel.values import Kernel, Nest, Store, Value
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index
from gk_backend.symbolic.sizes import Size

#: The length of a task's block, for each blocked axis.
Blocks: TypeAlias = Mapping[Axis, int]


class Role(Enum):
    ACCUMULATOR = "accumulator of"  # a reduction, which starts at its identity
    RUNNING = "running total of"  # a scan, which advances wherever its value is computed
    STAGED = "staged"  # computed by a loop of its own
    KEPT = "kept"  # written by the first sweep that computes it, for the later ones
    TRANSPOSED = "transposed"  # a load, copied in squares so that it can be read along the last axis

    @property
    def accumulates(self) -> bool:
        return self in (Role.ACCUMULATOR, Role.RUNNING)


@dataclass(frozen=True)
class Temporary:
    """Declares a variable for a value or, with axes, a table of it for each of their points in a task."""

    name: str
    role: Role
    value: Value
    axes: tuple[Axis, ...] = ()
    width: int = 1  # a row is whole vectors of this many lanes, so a last step needs no mask
    # Choices
    padding: int = 0  # further vectors in each row
    on_stack: bool = True  # or in the thread's scratch memory, as a table of a symbolic size must be
    unroll: int = 1  # of the loops that treat all its elements alike, such as to reset them

    def shape(self, blocks: Blocks) -> list[Size]:
        shape = [span(axis, blocks) for axis in self.axes]
        if shape:
            shape[-1] = sizes.mul(sizes.add(sizes.ceil_div(shape[-1], self.width), self.padding), self.width)
        return shape


@dataclass(frozen=True)
class Compute:
    """Computes values here, with whatever they need: outside the loops that follow, and before any store."""

    values: tuple[Value, ...]


@dataclass(frozen=True)
class Feed:
    """Combines this point's term into an accumulator, or computes this point of a staged table."""

    temporary: str


@dataclass(frozen=True)
class Finish:
    """From here on, a temporary's value is read from it."""

    temporary: str


@dataclass(frozen=True)
class Write:
    store: Store
    # Choices
    overflow: Size | None = None  # whole vectors go around the cache in the calls where this is not negative


@dataclass(frozen=True)
class WriteTransposed:
    """Copies the task's block of a load, which is contiguous `across`, to a store that is contiguous `along`."""

    store: Store
    across: Axis
    along: Axis
    lanes: int


@dataclass(frozen=True)
class Row:
    """What an access touches for one value of the index that it loads."""

    access: Access
    axes: tuple[Axis, ...]  # those that run within it
    # Choices
    nbytes: int | None  # fetched at once; None leaves a long row to `FetchWithinRow`

    def within(self) -> Index:
        """The part of the address that moves within the row."""
        return Index(tuple((axis, self.access.address.coefficient(axis)) for axis in self.axes))


@dataclass(frozen=True)
class FetchRows:
    """Prefetches the rows that a later step of an axis will pick."""

    axis: Axis
    rows: tuple[Row, ...]
    # Choices
    distance: int  # in steps

    def __post_init__(self) -> None:
        if self.distance < 0:  # unlike the prefetch, the load of the index can fault
            raise ValueError("rows are fetched ahead, so the distance cannot be negative")


@dataclass(frozen=True)
class FetchWithinRow:
    """Prefetches the current position in a long row, whose start an earlier `FetchRows` has found."""

    access: Access


@dataclass(frozen=True)
class Fetch:
    """Prefetches an address that depends on axes alone."""

    access: Access


Prefetch: TypeAlias = FetchRows | FetchWithinRow | Fetch


@dataclass(frozen=True)
class Loop:
    """Runs its body along an axis, or along the task's block of it. A step covers `lanes * copies` points."""

    axis: Axis
    body: tuple[Step, ...]
    feeds: tuple[str, ...]  # the temporaries from outside that it fills
    sums: tuple[str, ...]  # those of them that add up floats along this axis
    most_lanes: int  # what its body and the padding of tables allow; 1 unless it is an innermost loop
    # Choices
    lanes: int = 1
    copies: int = 1  # vectors that are worked on side by side, statement by statement
    unroll: int = 1
    run: int = 0  # the steps after which its sums are set aside, to bound their rounding error; 0 for never
    prefetches: tuple[Prefetch, ...] = ()  # at the top of each whole step

    def __post_init__(self) -> None:
        if self.lanes < 1 or self.most_lanes % self.lanes:
            raise ValueError(f"the lanes of this loop over {self.axis} must divide {self.most_lanes}")
        if self.copies < 1 or (self.copies > 1 and self.lanes == 1):
            raise ValueError("a loop has one copy of its body, or several if it has lanes")
        if self.lanes > 1 and any(isinstance(prefetch, FetchRows) for prefetch in self.prefetches):
            raise ValueError("a loop with lanes cannot prefetch the rows that an index picks")


Step: TypeAlias = Temporary | Compute | Loop | Feed | Finish | Write | WriteTransposed | Prefetch


@dataclass(frozen=True)
class Chunks:
    """Threads take tasks on demand, because tasks differ in length."""

    # Choices
    most_tasks: int  # in one chunk
    per_thread: int  # chunks get shorter until there are this many for each thread


@dataclass(frozen=True)
class Hubs:
    """Segments so long that all threads must share them. They wait for a second pass over the tasks."""

    axes: tuple[Axis, ...]  # over the members of a segment
    # Choices
    pieces: int  # of each hub, whatever the number of threads, so that its result does not depend on that
    member_work: int  # the simple operations that one member is taken for


@dataclass(frozen=True)
class NestSchedule:
    nest: Nest = field(repr=False)
    outer: tuple[Axis, ...]
    steps: tuple[Step, ...]  # of one task
    # Choices
    blocks: Blocks  # their lengths; which axes are blocked belongs to the Tiling
    work: Size  # twice the simple operations of all tasks, roughly; decides at run time how many threads wake
    chunks: Chunks | None  # None gives each thread an equal share
    hubs: Hubs | None

    def task_digits(self) -> list[Size]:
        """The digits of a task's number, outermost first."""
        return [axis.extent for axis in self.outer] + [sizes.ceil_div(a.extent, n) for a, n in self.blocks.items()]


class Stream(NamedTuple):
    """The elements of a buffer that one tile reads or writes, where the next tile goes on with those that follow."""

    slot: int
    start: Size
    length: Size


class SlabSize(NamedTuple):
    """The largest slab of a kernel. All of these are choices."""

    height: int  # whole groups of rows
    width: int  # whole panels of columns
    pitch: int  # from one row of a buffer within the slab to the next
    slice: int | None  # how much of the depth is packed at a time; None for all of it


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel = field(repr=False)  # specialised
    nests: tuple[NestSchedule, ...]
    #: For each buffer within a tile, the slot of the first one in its memory.
    homes: Mapping[int, int] = field(default_factory=dict)
    streams: tuple[Stream, ...] = ()  # which the products prefetch for the next tile
    slab: SlabSize | None = None

    def dump(self) -> str:
        kernel, count = self.kernel, len(self.nests)
        lines = [f"{kernel.tiles.strips} strips; on each tile of {kernel.tiles.tile} rows:"] if kernel.tiles else []
        if self.slab:
            slices = f", with the depth in slices of {self.slab.slice}" if self.slab.slice else ""
            lines.append(f"on each slab of up to {self.slab.height} rows by {self.slab.width} columns{slices}:")
        for stage in kernel.staged.stages(count) if kernel.staged else range(count):
            if not isinstance(stage, int):
                lines.append(stage.text(kernel.buffers))
            else:
                nest = self.nests[stage]
                lines += [f"nest {stage}: {_tasks(nest)}", *_listed(nest.steps, kernel, nest.blocks, "  ")]
        return "".join(f"{line}\n" for line in lines)


def span(axis: Axis, blocks: Blocks) -> Size:
    """How much of an axis one task covers."""
    return blocks.get(axis, axis.extent)


def element_bytes(value: Value) -> int:
    """In a lane or a table, where a bool is a mask of 32 bits."""
    return max(4, value.dtype.itemsize)


def counts_in_int32(value: Value, axis: Axis) -> Index | None:
    """The index, if a value is a position along the axis as an int32, which needs no 64-bit lanes."""
    source = value.args[0].op if isinstance(value.op, ops.Cast) and value.dtype == torch.int32 else None
    return source.index if isinstance(source, Position) and source.index.stride(axis) == 1 else None


# The text of a schedule


def _tasks(nest: NestSchedule) -> str:
    parts = [*map(_range, nest.outer), *(f"block of {n} in {_range(axis)}" for axis, n in nest.blocks.items())]
    tasks = f"a task for each {' and '.join(parts)}" if parts else "one task"
    sharing = f"chunks of up to {nest.chunks.most_tasks} on demand" if nest.chunks else "equal shares"
    return f"{tasks}; {sharing}" + (f"; hubs in {nest.hubs.pieces} pieces" if nest.hubs else "")


def _listed(steps: Iterable[Step], kernel: Kernel, blocks: Blocks, indent: str) -> Iterator[str]:
    for step in steps:
        if text := _described(step, kernel, blocks):
            yield indent + text
        if isinstance(step, Loop):
            yield from _listed((*step.prefetches, *step.body), kernel, blocks, indent + "  ")


def _described(step: Step, kernel: Kernel, blocks: Blocks) -> str | None:
    def buffer(access: Access) -> str:
        return kernel.buffers[access.slot].name

    match step:
        case Temporary(name, role, value, axes):
            return _with_details(
                f"{name} = {role.value} {value} ({value.combiner if role.accumulates else value.op.name})",
                bool(axes) and f"table over {' x '.join(map(str, axes))}",
                bool(axes) and ("on the stack" if step.on_stack else "in scratch memory"),
                step.padding > 0 and f"rows padded by {step.padding * step.width}",
                step.unroll > 1 and f"unrolled {step.unroll} times",
            )
        case Loop(axis):
            return _with_details(
                f"for {axis} in the block" if axis in blocks else f"for {_range(axis)}",
                step.lanes > 1 and f"{step.lanes} lanes",
                step.copies > 1 and f"{step.copies} copies",
                step.unroll > 1 and f"unrolled {step.unroll} times",
                step.run > 0 and f"sets aside {' and '.join(step.sums)} every {step.run} steps",
            )
        case Feed(name):
            return f"feed {name}"
        case Write(store, overflow):
            return f"write {buffer(store.access)}" + " around the cache" * (overflow is not None)
        case WriteTransposed(store, across, along, lanes):
            return f"write {buffer(store.access)}, transposed from {across} to {along}: {lanes} lanes"
        case FetchRows(axis, rows, distance):
            amounts = ["by lines" if row.nbytes is None else f"{row.nbytes} bytes" for row in rows]
            named = [f"{buffer(row.access)} ({amount})" for row, amount in zip(rows, amounts, strict=True)]
            return f"prefetch rows at {axis} + {distance}: {', '.join(named) or 'none'}"
        case FetchWithinRow(access):
            return f"prefetch a line of the later row of {buffer(access)}"
        case Fetch(access):
            return f"prefetch {buffer(access)}[{access.address}]"
        case Compute() | Finish():  # their places follow from the other steps
            return None


def _range(axis: Axis) -> str:
    return f"{axis} in [{axis.start}, {axis.stop})" if axis.ragged else f"{axis} < {sizes.code(axis.extent)}"


def _with_details(head: str, *details: str | bool) -> str:
    given = [detail for detail in details if isinstance(detail, str)]
    return f"{head}: {', '.join(given)}" if given else head
