"""Send each matrix product to a library, or into kernels.

    y = bmm(rotations, points)   ->   y = fma(r[..., 2], p[2], fma(...))          tiny matrices are plain arithmetic
    y = mm(messages, weights)    ->   y = contract(store(messages), weights)      many rows go through tiles
    y = mm(messages.T, seeds)    ->   y = reduce_sum(contract(store(messages), store(seeds), across), 0)
    y = bmm(bags, bags.mT)       ->   y = contract(store(bags), store(bags), transposed)   so do many small matrices
    y = addmm(bias, x, large)    ->   y = slab_product(x, large) + bias           a CPU takes large ones in slabs

The stores cost nothing once `fusion/tiles.py` has put them in one kernel with their product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gk_backend.base import placement
from gk_backend.base.causes import Drawback, Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Outcome, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.passes.calls import reads_memory, replace_calls, value_of
from gk_backend.passes.common_factors import MATRIX_TRANSPOSE, without_common_factors
from gk_backend.passes.product_form import ProductForm
from gk_backend.passes.vector_products import times_vectors
from gk_backend.symbolic import sizes

Users = Mapping[Node, Sequence[Node]]
#: All products on the same rows cut them alike, so that they can share a kernel.
Cutter = Callable[[sizes.Size, Machine], ops.Cut]

_CAUSES = {
    Verdict.LIBRARY: Drawback.LIBRARY_IS_FASTER,
    Verdict.ARITHMETIC: Motive.TINY_MATRICES,
    Verdict.IN_TILES: Motive.MANY_ROWS,
    Verdict.IN_SLABS: Motive.EPILOGUE_IN_CACHE,
}


def place_products(graph: LiteGraph, context: Context) -> LiteGraph:
    forms = {node: form for node in graph.ordered_nodes() if (form := ProductForm.of(node))}
    if not forms or context.options.opt_level < 2:
        return graph
    users = graph.users()
    places = {node: _place(graph, node, form, users, context) for node, form in forms.items()}
    taken = {node for node, place in places.items() if place is not Verdict.LIBRARY}
    batches = {forms[node].batch for node in taken if places[node] is Verdict.IN_TILES and _is_batch(graph, node)}

    def cut(rows: sizes.Size, machine: Machine) -> ops.Cut:
        tile = placement.SHORT_TILE if rows in batches else placement.tile_rows(machine)
        return ops.Cut.of(rows, placement.strip_count(graph.hint(rows), machine), tile)

    def computed(b: Composer, node: Node) -> Node:
        inputs, cutter = [b.rebuilt[x] for x in node.inputs], cut if places[node] is Verdict.IN_TILES else None
        if places[node] is Verdict.IN_SLABS:
            return _with_addends(b, node, b.node(ops.SlabProduct(), inputs[-2:]), inputs[:-2])
        return _with_addends(
            b, node, _computed(b, node, forms[node], inputs, cutter, context.machine(node.device)), inputs[:-2]
        )

    if not taken:
        return graph
    return without_common_factors(replace_calls(graph, {node: partial(computed, node=node) for node in taken}))


def _hinted(graph: LiteGraph | Composer, form: ProductForm) -> placement.Shape:
    return placement.Shape(*map(graph.hint, (form.batch, form.rows, form.depth, form.columns)))


def _place(graph: LiteGraph, node: Node, form: ProductForm, users: Users, context: Context) -> Outcome:
    shape = _hinted(graph, form)
    fusable = [x for x in node.inputs[-2:] if _is_computed(x.beneath(ops.AsStrided))]
    fusable += [node] if _may_feed_a_kernel(node, users) else []
    is_turned = (node.inputs[-2].strides or (1,))[-1] != 1
    count = sum(graph.hint(x.numel) for x in fusable)
    machine = context.machine(node.device)
    estimates = placement.estimates(shape, node.dtype, machine, count, node in fusable, is_turned)
    if machine.is_gpu and sizes.symbols_in([form.columns, form.rows if shape.is_across else form.depth]):
        estimates.pop(Verdict.IN_TILES, None)  # nothing says that wider rows would fit in registers
    if shape.batch > 1 and sizes.symbols_in([form.rows, form.depth, form.columns]):
        estimates.pop(Verdict.IN_TILES, None)  # nor that a tile of larger matrices would fit in the cache
    if placement.has_few_vectors(shape, machine) and sizes.symbols(min(form.rows, form.columns, key=graph.hint)):
        estimates.pop(Verdict.ARITHMETIC, None)  # each vector has its own registers, so their number must be known
    if any(x.rank != 2 for x in node.inputs[-2:]):
        estimates.pop(Verdict.IN_SLABS, None)
    place = placement.best_place(estimates)
    if len(estimates) > 1:
        assert isinstance(place, Verdict)
        decision = Decision(Rule.PLACE_PRODUCTS, (node.name,), place, _CAUSES[place], estimates=estimates)
        context.record(replace(decision, place=node.origin.place))
    return place


def _may_feed_a_kernel(node: Node, users: Users) -> bool:
    return any(
        _may_feed_a_kernel(user, users)
        if isinstance(user.op, ops.AsStrided)
        else not reads_memory(user) or ProductForm.of(user)
        for user in users[node]
    )


def _is_computed(node: Node) -> bool:
    return isinstance(node.op, ops.Store) or ProductForm.of(node) is not None


def _computed(
    b: Composer, node: Node, form: ProductForm, inputs: list[Node], cut: Cutter | None, machine: Machine
) -> Node:
    left, right = (value_of(b, operand) for operand in inputs[-2:])
    if cut and _is_batch(b, node):
        total = _batch_in_tiles(b, left, right, cut(form.batch, machine))
    elif cut:
        left, right = b.reshape(left, (form.rows, form.depth)), b.reshape(right, (form.depth, form.columns))
        total = _in_tiles(b, left, right, inputs[-1], cut, machine)
    elif placement.has_few_vectors(_hinted(b, form), machine):
        total = _with_few_vectors(b, form, left, right, inputs[-2:])
    else:
        left = b.reshape(b.widen(left), (form.batch, form.rows, form.depth, 1))
        total = _as_arithmetic(b, left, b.reshape(b.widen(right), (form.batch, 1, form.depth, form.columns)))
    return total


def _with_addends(b: Composer, node: Node, total: Node, addends: Sequence[Node]) -> Node:
    total = b.reshape(total, node.shape)
    for addend in addends:
        total = b.add(total, b.widen(value_of(b, addend)))
    return b.cast(total, node.dtype)


def _as_arithmetic(b: Composer, left: Node, right: Node) -> Node:
    """Both have the axes batch, rows, depth and columns."""
    depth = left.shape[2]
    if not (isinstance(depth, int) and depth <= placement.MOST_UNROLLED):
        return b.reduce_sum(b.mul(left, right), [2])
    first, *others = ((b.narrow(left, 2, step, 1), b.narrow(right, 2, step, 1)) for step in range(depth))
    total = b.mul(*first)
    for factors in others:
        total = b.map(primitives.FMA, *factors, total)
    return total


def _with_few_vectors(b: Composer, form: ProductForm, left: Node, right: Node, stored: Sequence[Node]) -> Node:
    left, right = b.reshape(left, (form.rows, form.depth)), b.reshape(right, (form.depth, form.columns))
    if b.hint(form.rows) <= b.hint(form.columns):
        return times_vectors(b, left, right, _steps_less(b, stored[1], -2, -1))
    turned = times_vectors(b, b.transpose(right, (1, 0)), b.transpose(left, (1, 0)), _steps_less(b, stored[0], -1, -2))
    return b.transpose(turned, (1, 0))


def _steps_less(b: Composer, matrix: Node, axis: int, other: int) -> bool:
    strides = matrix.strides or sizes.dense_strides(matrix.shape)
    return b.hint(strides[axis]) < b.hint(strides[other])


def _in_tiles(b: Composer, left: Node, right: Node, stored_right: Node, cut: Cutter, machine: Machine) -> Node:
    across = b.hint(left.shape[1]) > b.hint(left.shape[0])
    left = b.transpose(left, (1, 0)) if across else left
    if not machine.is_gpu:
        left, right = b.widen(left), b.widen(right)
    # A CPU packs the weights, whatever their strides. A GPU's threads would meet in the banks of shared memory.
    as_it_is = not (across or machine.is_gpu) and (stored_right.shape, stored_right.dtype) == (right.shape, right.dtype)
    total = b.node(
        ops.Contract(cut(left.shape[0], machine), across), [b.store(left), stored_right if as_it_is else b.store(right)]
    )
    return b.reduce_sum(total, [0]) if across else total


def _is_batch(graph: LiteGraph | Composer, product: Node) -> bool:
    return product.rank == 3 and graph.hint(product.shape[0]) > 1


def _batch_in_tiles(b: Composer, left: Node, right: Node, cut: ops.Cut) -> Node:
    """Vectors run along the columns. If the rows fill them better, it computes `(right.mT @ left.mT).mT`."""
    height, width = b.hint(left.shape[1]), b.hint(right.shape[2])
    turns = width * placement.whole_vectors(height) < height * placement.whole_vectors(width)
    operands, flags = [], []
    for x in (right, left) if turns else (left, right):
        is_transposed = x.op == MATRIX_TRANSPOSE
        wide = b.widen(x.inputs[0] if is_transposed else x)
        operands.append(wide if isinstance(wide.op, (ops.Parameter, ops.AsStrided)) else b.store(wide))
        flags.append(is_transposed != turns)
    total = b.node(ops.BatchContract(cut, transposed=(flags[0], flags[1])), operands)
    return b.node(MATRIX_TRANSPOSE, [total]) if turns else total
