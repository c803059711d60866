"""The iteration space of a group of roots, and the rule for joining two of them.

A value may cross a fused edge only if the program that reads it is the one that computed it. So the axes of
the two groups are matched through the positions that they write and read, and only those that are owner axes
on both sides stay owner axes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from gk_backend.base.strategy import Strategy
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.kernel.axes import split_for_division
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.lowering import Frame, Lowering, domain
from gk_backend.kernel.scalar_ops import Access, Negative
from gk_backend.kernel.values import Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Coordinates, Index, Loaded, flatten, points, reshaped
from gk_backend.symbolic.sizes import Size

#: Along an axis with more, choosing a part for each element costs more than any merge saves.
FEW_SEAMS = 3
_numbers = count()


def new_axis(extent: Size) -> Axis:
    return Axis(next(_numbers), extent)


class Strip(NamedTuple):
    """Owner `number` covers `chunk` positions of `axis`."""

    axis: Axis
    number: Axis
    chunk: Size


class Read(NamedTuple):
    node: Node
    position: Index | None  # in the node's elements, counted row by row; None if it depends on data
    elements: Size = 0  # how many are read


@dataclass(frozen=True)
class Space:
    owner: tuple[Axis, ...]
    positions: Mapping[Node, Index]  # of each root, in its domain
    reads: tuple[Read, ...]
    strip: Strip | None = None

    def with_axes(self, new: Mapping[Axis, Index]) -> Space:
        if not new:
            return self
        owner = tuple(part for axis in self.owner for part in _digits(_mapped(Index.of(axis), new)).values())
        positions = {node: _mapped(index, new) for node, index in self.positions.items()}
        reads = tuple(Read(node, at and _mapped(at, new), count) for node, at, count in self.reads)
        return Space(owner, positions, reads, self.strip)

    def frame(self, roots: Mapping[Node, Node], resize: Callable[[Size], Size]) -> Frame:
        """The frame of some of the roots, under their new names, numbered alike for equal groups."""
        dag = Dag()
        axes = {axis: Index.of(dag.axis(resize(axis.extent))) for axis in self.owner}
        owner = Rewriter(dag, axes).axes(self.owner)
        if self.strip:
            along, chunk = self.strip.axis, resize(self.strip.chunk)
            start = axes[self.strip.number] * chunk
            axes[along] = Index.of(dag.axis(resize(along.extent), start, start + chunk))
        rewriter = Rewriter(dag, axes, resize)
        placed = {new: (rewriter.index(self.positions[old]), domain(new)) for old, new in roots.items()}
        return Frame(owner, {n: reshaped([at], [sizes.product(shape)], shape) for n, (at, shape) in placed.items()})


def space_of(root: Node, leaves: Container[Node], keeps_seams: bool = False) -> tuple[Space, Nest]:
    """The space of one root, and its values, from which costs are read.

    Axes are split where reshapes divide them, for the sake of merging. That hides the seams of a concatenation.
    """
    shape = domain(root)
    read: list[Node] = []

    def locate(node: Node, at: Coordinates) -> Access:
        read.append(node)
        return Access(len(read) - 1, flatten(at, sizes.dense_strides(node.shape)))

    lowering = Lowering(leaves, locate)
    axes = [lowering.dag.axis(extent) for extent in shape]
    owner, number, chunk = list(axes), None, 0
    match root.op:
        case ops.Scan(axis=walked):
            del owner[walked]
        case ops.Strips(axis=cut, chunk=chunk):
            number = axes[cut]
        case ops.Scatter(axes=carried, strategy=Strategy.SERIAL, chunks=chunks):
            owner = [axis for i, axis in enumerate(axes) if i in carried]
            if chunks:
                number, chunk = lowering.dag.axis(root.shape[0]), chunks.length
                start = Index.of(number) * chunk
                axes[chunks.axis] = lowering.dag.axis(shape[chunks.axis], start, start + chunk)
                owner.insert(0, number)
    at = tuple(map(Index.of, axes))
    nest = Nest.of(
        owner, lowering.stores(root, at, tuple(a for a in axes if a not in owner), lambda _: Access(-1, ZERO))
    )
    new = {axis: new_axis(axis.extent) for axis in (*axes, *nest.owner, *nest.inner)}
    ragged = [axis for axis in new if axis.ragged]
    strip = Strip(new[ragged[0]], new[number], chunk) if number and ragged else None
    renamed = {old: Index(((axis, 1),)) for old, axis in new.items()}

    def position(index: Index) -> Index | None:
        unknown = any(isinstance(atom, Loaded) or (atom in ragged and not strip) for atom in index.atoms())
        return None if unknown else _mapped(index, renamed)

    loads = [Read(read[load.slot], position(load.address), points(load.address.axes)) for load in nest.loads()]
    reads = tuple(dict.fromkeys(loads))
    reads += tuple(Read(node, None) for node in _operands(root, leaves) if all(node is not r.node for r in reads))
    own = {root: _mapped(flatten(at, sizes.dense_strides(shape)), renamed)}
    space = Space(tuple(new[axis] for axis in owner if axis.extent != 1 or axis is number), own, reads, strip)
    seams = Counter(axis for value in nest.values if isinstance(value.op, Negative) for axis in value.op.index.axes)
    whole = {*(strip[:2] if strip else ()), *(new[axis] for axis, n in seams.items() if keeps_seams or n > FEW_SEAMS)}
    while split := split_for_division((at for _, at, _ in space.reads if at), whole):
        axis, factor, times = split
        space = space.with_axes({axis: Index.of(new_axis(times)) * factor + Index.of(new_axis(factor))})
    return space, nest


def _operands(root: Node, leaves: Container[Node]) -> list[Node]:
    """The leaves beneath a root, even those that no load reads in the end."""
    found = dict.fromkeys(root.inputs)
    pending = list(found)
    for node in pending:
        if node not in leaves:
            pending += [operand for operand in node.inputs if operand not in found]
            found.update(dict.fromkeys(node.inputs))
    return [node for node in found if node in leaves]


def join(a: Space, b: Space, edges: Sequence[tuple[Index, Index]]) -> Space | None:
    """One space in which each pair of positions, from `a` and from `b`, belongs to the same owner."""
    if b.strip and not a.strip:
        a, b, edges = b, a, [(theirs, ours) for ours, theirs in edges]
    splits = _refine(edges)
    if splits is None or any(space.strip and space.strip.number in splits for space in (a, b)):
        return None
    a, b = a.with_axes(splits), b.with_axes(splits)
    matchings = [_matching(_mapped(ours, splits), _mapped(theirs, splits)) for ours, theirs in edges]
    if any(matching is None for matching in matchings):
        return None
    # The parts of a strip's axis are not axes of the joined space: they become its quotients and remainders.
    along = _digits(_mapped(Index.of(a.strip.axis), splits)) if a.strip else {}
    back = {part: Index.of(a.strip.axis) // step % part.extent for step, part in along.items() if a.strip}
    agreed = [_owned(a, b, matching or {}, back, splits) for matching in matchings]
    shared = {theirs: ours for theirs, ours in agreed[0].items() if all(m.get(theirs) is ours for m in agreed)}
    owner = tuple(axis for axis in a.owner if axis in shared.values())
    if a.strip:
        if set(back) <= set(shared.values()):
            owner = tuple(axis for axis in a.owner if axis in owner or axis is a.strip.number)
        elif set(back) & set(shared.values()):
            return None
        if a.strip.number not in owner or (b.strip and shared.get(b.strip.number) is not a.strip.number):
            return None
    b = replace(b, owner=()).with_axes({theirs: back.get(ours, Index.of(ours)) for theirs, ours in shared.items()})
    a = replace(a, owner=()).with_axes(back if len(back) > 1 else {})
    return Space(owner, {**a.positions, **b.positions}, tuple(dict.fromkeys(a.reads + b.reads)), a.strip)


def _owned(
    a: Space, b: Space, matching: dict[Axis, Axis], along: Container[Axis], splits: Mapping[Axis, Index]
) -> dict[Axis, Axis]:
    """The matched axes that are divided among programs in both spaces."""
    found = {t: o for t, o in matching.items() if t in b.owner and (o in a.owner or (o in along and not b.strip))}
    if a.strip and b.strip and (a.strip.chunk, a.strip.axis.extent) == (b.strip.chunk, b.strip.axis.extent):
        same = matching.get(b.strip.axis) is a.strip.axis or matching.get(b.strip.number) is a.strip.number
        return found | ({b.strip.axis: a.strip.axis, b.strip.number: a.strip.number} if same else {})
    return {} if b.strip else found


def _mapped(index: Index, new: Mapping[Axis, Index]) -> Index:
    return index.rewritten(lambda atom: new.get(atom) or Index(((atom, 1),))) if index.axes & new.keys() else index  # type: ignore[arg-type]


def _digits(index: Index) -> dict[Size, Axis]:
    return {step: atom for atom, step in index.terms if isinstance(atom, Axis)}


def _matching(ours: Index, theirs: Index) -> dict[Axis, Axis] | None:
    """Their axis for each of ours, if the two positions are then the same."""
    first, second = _digits(ours), _digits(theirs)
    if ours.constant != theirs.constant or first.keys() != second.keys():
        return None
    if any(axis.extent != second[step].extent for step, axis in first.items()):
        return None
    return {second[step]: axis for step, axis in first.items()}


def _refine(edges: Sequence[tuple[Index, Index]]) -> dict[Axis, Index] | None:
    """Split axes until both sides of each edge have their digits at the same steps."""
    if any(len(_digits(index)) != len(index.terms) for edge in edges for index in edge):
        return None
    splits: dict[Axis, Index] = {}
    while split := next(_splits((_mapped(a, splits), _mapped(b, splits)) for a, b in edges), None):
        splits = {axis: _mapped(index, split) for axis, index in splits.items()} | split
    return splits


def _splits(edges: Iterable[tuple[Index, Index]]) -> Iterator[dict[Axis, Index]]:
    for edge in edges:
        for ours, theirs in (edge, edge[::-1]):
            for step, axis in _digits(ours).items():
                for other in _digits(theirs):
                    factor = sizes.exact_div(other, step)
                    times = sizes.exact_div(axis.extent, factor) if factor and sizes.known_le(0, factor) else None
                    if factor != 1 and times not in (None, 0, 1):
                        yield {axis: Index.of(new_axis(times)) * factor + Index.of(new_axis(factor))}
