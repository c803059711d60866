"""Reshape a kernel's axes for its targets: no division or branch that a split avoids, and as few axes as possible."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise, permutations
from typing import Any

import sympy

from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.kernel.scalar_ops import Access, Negative
from gk_backend.kernel.values import Kernel, Nest
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Divided, Index
from gk_backend.symbolic.sizes import Size

#: Cutting a nest at the seams of a concatenation copies its code, so it stops at this many pieces.
MOST_PIECES = 8
#: ... unless the code then grows by no more than this factor.
MOST_GROWTH = 2


def specialised(kernel: Kernel, fixed: Mapping[sympy.Symbol, int]) -> Kernel:
    """What a printer takes: the kernel with some sizes made constants, and its axes normalised."""
    nests = [
        Rewriter(Dag(), {}, lambda size: sizes.substitute(size, fixed)).nest(n) if fixed else n for n in kernel.nests
    ]
    # Splitting an axis would hide its seams.
    pieces = [_cut_at_seams(nest if _seams(nest) else without_divisions(nest)) for nest in nests]
    kernel = replace(kernel, nests=tuple(_merged(without_divisions(piece)) for each in pieces for piece in each))
    staged: Any = kernel.staged
    if staged is None:
        return kernel
    products = tuple(replace(product, after=sum(map(len, pieces[: product.after]))) for product in staged.products)
    cut = replace(staged, products=products).resized(lambda size: sizes.substitute(size, fixed))
    buffers = (replace(b, within_tile=b.within_tile and sizes.substitute(b.within_tile, fixed)) for b in kernel.buffers)
    return replace(kernel, tiles=kernel.tiles and cut, slabs=kernel.slabs and cut, buffers=tuple(buffers))


def without_divisions(nest: Nest) -> Nest:
    """Split each axis that a reshape divides by a factor of its extent."""
    while found := split_for_division(nest.indices()):
        axis, factor, count = found
        dag = Dag()
        nest = Rewriter(dag, {axis: Index.of(dag.axis(count)) * factor + Index.of(dag.axis(factor))}).nest(nest)
    return nest


def split_for_division(indices: Iterable[Index], whole: Container[Axis] = ()) -> tuple[Axis, Size, Size] | None:
    """An axis, not among those that must stay whole, with the extents of its inner and its outer part."""
    for division in (atom for index in indices for atom in index.atoms() if isinstance(atom, Divided)):
        for axis, scale in division.index.terms:
            if isinstance(axis, Axis) and not axis.ragged and axis not in whole and sizes.known_le(0, scale):
                factor = sizes.exact_div(division.divisor, scale)
                count = None if factor is None else sizes.exact_div(axis.extent, factor)
                if factor not in (None, 1) and count not in (None, 0, 1):
                    return axis, factor, count
    return None


def _seams(nest: Nest) -> list[tuple[Axis, Size]]:
    """The axes and positions at which a condition changes, where no reduction or ordered update runs along them."""
    found = []
    whole = {axis for value in nest.values for axis in value.reduced}
    whole |= {axis for store in nest.stores if store.combiner for axis in store.axes}
    for value in nest.values:
        if isinstance(value.op, Negative) and len(value.op.index.terms) == 1:
            (axis, scale), seam = value.op.index.terms[0], sizes.mul(-1, value.op.index.constant)
            if not isinstance(axis, Axis) or axis.ragged or axis in whole:
                continue
            if scale == 1 and sizes.known_le(0, seam) and sizes.known_le(seam, axis.extent):
                found.append((axis, seam))
    return found


def _cut_at_seams(nest: Nest, budget: int = MOST_PIECES) -> list[Nest]:
    """Give each part of a concatenation branch-free stores; unequal parts of an owner axis get a nest each."""
    seams = _seams(nest)
    if not seams or len(seams) >= budget:
        return (seams and budget == MOST_PIECES and _in_many_parts(nest, seams)) or [nest]
    axis, seam = seams[0]
    rest = sizes.sub(axis.extent, seam)
    if rest == seam or axis not in nest.owner:
        dag = Dag()
        shared = {a: Index.of(dag.axis(a.extent)) for a in nest.owner + nest.inner if not a.ragged}
        parts = {extent: Index.of(dag.axis(extent)) for extent in (seam, rest)}
        first, second = (Rewriter(dag, shared | {axis: parts[n] + start}) for start, n in ((0, seam), (seam, rest)))
        repeated = zip(second.stores(nest), nest.stores, strict=True)
        stores = first.stores(nest) + [new for new, old in repeated if axis in nest.owner + old.axes]
        return _cut_at_seams(Nest.of(first.axes(nest.owner), stores), budget // 2)
    pieces: list[Nest] = []
    for start, extent in ((0, seam), (seam, rest)):
        dag = Dag()
        piece = Rewriter(dag, {axis: Index.of(dag.axis(extent)) + start}).nest(nest)
        pieces += _cut_at_seams(piece, budget - max(1, len(pieces)))
    return pieces


def _in_many_parts(nest: Nest, seams: list[tuple[Axis, Size]]) -> list[Nest] | None:
    """A nest for each part of one long concatenation, unless each would repeat much code that they all share."""
    axis = seams[0][0]
    if axis not in nest.owner or any(other is not axis or not isinstance(seam, int) for other, seam in seams):
        return None
    bounds = [0, *sorted({seam for _, seam in seams} - {0, axis.extent}), axis.extent]
    pieces = []
    for start, stop in pairwise(bounds):
        dag = Dag()
        pieces.append(Rewriter(dag, {axis: Index.of(dag.axis(sizes.sub(stop, start))) + start}).nest(nest))
    return pieces if sum(len(piece.values) for piece in pieces) <= MOST_GROWTH * len(nest.values) else None


def _merged(nest: Nest) -> Nest:
    """Join axes across which every access is contiguous."""
    while (pair := _mergeable(nest)) is not None:
        outer, inner = pair
        dag = Dag()
        nest = Rewriter(dag, {outer: ZERO, inner: Index.of(dag.axis(sizes.mul(outer.extent, inner.extent)))}).nest(nest)
    return nest


def _mergeable(nest: Nest) -> tuple[Axis, Axis] | None:
    indices = set(nest.indices())
    indices |= {atom.index for index in indices for atom in index.atoms() if isinstance(atom, Divided)}
    binders = [nest.owner, *nest.binders()]
    for outer, inner in permutations([axis for axis in nest.owner + nest.inner if not axis.ragged], 2):
        if all((outer in axes) == (inner in axes) for axes in binders) and all(
            index.coefficient(outer) == sizes.mul(index.coefficient(inner), inner.extent) for index in indices
        ):
            return outer, inner
    return None


def step_along(address: Index, axis: Axis, kernel: Kernel) -> int:
    """Roughly how far an address moves along an axis; 0 if it does not."""
    steps = [abs(kernel.hint(scale)) + (atom is not axis) for atom, scale in address.terms if axis in atom.axes]
    return max(steps, default=0)


def memory_order(nest: Nest, kernel: Kernel) -> list[Axis]:
    """All axes of a nest from outermost to innermost, so that most of its traffic is contiguous."""

    def weight(access: Access) -> int:
        return kernel.hint(sizes.product(axis.extent for axis in access.address.axes if not axis.ragged))

    # On a tie the stores win: a strided store costs more than a strided load.
    traffic = [(access, 2 * weight(access)) for access in nest.loads()]
    traffic += [(store.access, 3 * weight(store.access)) for store in nest.stores]

    def outside(a: Axis, b: Axis) -> bool:
        votes = 0
        for access, count in traffic:
            first, second = step_along(access.address, a, kernel), step_along(access.address, b, kernel)
            votes += count * ((first > second) - (first < second)) if first and second else 0
        return votes > 0

    order: list[Axis] = []
    for axis in nest.owner + nest.inner:
        earliest = max((i + 1 for i, other in enumerate(order) if other in axis.axes), default=0)
        order.insert(next((i for i in range(earliest, len(order)) if outside(axis, order[i])), len(order)), axis)
    return order
