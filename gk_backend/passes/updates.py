"""Turn updates of a tensor into scatters onto it, so that only the updated part is touched.

y = add(base, scatter(zeros, ...))      ->   y = scatter(base, ...)
x <- concat(x[:a], rows, x[b:])         ->   x <- scatter(x, rows, a + iota)

Small floats vanish one by one in a large base, so an add of them is absorbed only if autograd wrote it.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.cuts import cuts_of
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import Policy
from gk_backend.ir.permissions import forbidden
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.spec import replaced
from gk_backend.ir.views import coordinates_of, through_views
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import reshaped
from gk_backend.symbolic.sizes import Shape, Size


def absorb_updates(graph: LiteGraph, context: Context) -> LiteGraph:
    if forbidden(ops.Scatter, context.options):
        return graph
    users, results = graph.users(), set(graph.results)
    cuts = cuts_of(graph)
    written: dict[Node, tuple[Node, _Patch]] = {}
    for parameter, value in graph.writes:
        _trace_write(parameter, value, written)

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node in written:
            base, patch = written[node]
            return _as_scatter(b, b.rebuilt[base], b.rebuilt[patch.node], patch)
        for position, old in enumerate(node.inputs if _may_be_reordered(node) else ()):
            scatter, base = inputs[position], inputs[1 - position]
            lone = users[old] == [node] and old not in results and base is not scatter
            if (
                lone
                and isinstance(scatter.op, ops.Scatter)
                and scatter.op.combiner is Combiner.SUM
                and fill_value(scatter.inputs[0]) == 0
                and not (context.machine(node.device).is_gpu and _would_leave_its_tiles(scatter, base, cuts))
            ):
                context.record(Decision(Rule.ABSORB_UPDATES, (scatter.name,), Verdict.ABSORBS, Motive.NO_ZEROS))
                return b.copy(scatter, [base, *scatter.inputs[1:]])
        return None

    return Composer().rebuild(graph, rule)


def _may_be_reordered(node: Node) -> bool:
    return node.op is primitives.ADD and (node.origin.adds_gradients or node.dtype not in dtypes.FLOATS)


def _would_leave_its_tiles(scatter: Node, base: Node, cuts: Container[Size]) -> bool:
    """Atomics can follow a matrix product in its kernel, unless their base waits for another scatter of that kernel."""
    rows = scatter.inputs[1].shape[:1]
    if not rows or rows[0] not in cuts:
        return False
    while isinstance(base.op, ops.Scatter):
        base = base.inputs[0]
    seen, pending = {base}, [base]
    for node in pending:
        if isinstance(node.op, ops.Scatter) and node.inputs[1].shape[:1] == rows:
            return True
        pending += set(node.inputs) - seen
        seen.update(node.inputs)
    return False


class _Patch(NamedTuple):
    """A node that replaces a box of a tensor."""

    node: Node
    starts: tuple[Size, ...]
    shape: Shape


def _trace_write(parameter: Node, value: Node, written: dict[Node, tuple[Node, _Patch]]) -> None:
    """Note each concat in a chain of updates that starts at the parameter, with its base and its new part."""
    chain = {}
    while isinstance(value.op, (ops.Concat, ops.Scatter, ops.Cast)):
        if not isinstance(value.op, ops.Concat):
            value = value.inputs[0]
            continue
        sources = [through_views(part, coordinates_of(part.shape))[0] for part in value.inputs]
        base = next((source for source in sources if source.shape == value.shape), None)
        patches = _patches(_Patch(value, (0,) * value.rank, value.shape), base) if base else []
        if base is None or len(patches) != 1:
            return
        chain[value], value = (base, patches[0]), base
    if value is parameter:
        written.update(chain)


def _patches(box: _Patch, base: Node) -> list[_Patch]:
    """The parts of a box that are not simply the base's own elements."""
    node = box.node
    at = coordinates_of(box.shape)
    source, read = through_views(node, reshaped(at, box.shape, node.shape))
    if source is base and read == tuple(index + start for index, start in zip(at, box.starts, strict=True)):
        return []
    inner = node.beneath(ops.Reshape)
    real = [axis for axis, extent in enumerate(box.shape) if extent != 1]
    is_alike = [box.shape[axis] for axis in real] == [extent for extent in inner.shape if extent != 1]
    if not (isinstance(inner.op, ops.Concat) and is_alike):
        return [box]
    joined = inner.op.axis
    axis = real[sum(extent != 1 for extent in inner.shape[:joined])]
    found, start = [], box.starts[axis]
    for part in inner.inputs:
        length = part.shape[joined]
        found += _patches(_Patch(part, replaced(box.starts, axis, start), replaced(box.shape, axis, length)), base)
        start = sizes.add(start, length)
    return found


def _as_scatter(b: Composer, base: Node, rows: Node, patch: _Patch) -> Node:
    indices = [
        b.along(b.narrow(b.iota(extent), 0, start, length), axis, base.rank)
        for axis, (extent, start, length) in enumerate(zip(base.shape, patch.starts, patch.shape, strict=True))
    ]
    rows = b.reshape(rows, patch.shape)
    return b.scatter(Combiner.REPLACE, base, rows, indices, [None] * base.rank, Policy.REJECT, "slice", unique=True)
