"""Run convolutions on channels-last images, and on a CPU in its own kernels.

    y = convolution(x, w, b)   ->   y = slab_convolution(store(x, channels-last), w) + b
                               ->   y = slab_planes(x, w) + b                             with few channels in a filter
                               ->   y = convolution(store(x, channels-last), ...)         where a library keeps it

The values between two convolutions have no layout, so whatever makes one's image writes it channels-last, and reads
the other's result so. Only what the program can see is stored with eager's strides.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.convolution_places import Convolution, convolution_places
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import CHANNELS_LAST
from gk_backend.ir.spec import NO_TENSOR, Declaration
from gk_backend.passes.calls import Replacement, replace_calls, value_of
from gk_backend.passes.convolution_form import ConvolutionForm
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape

IMAGE, FILTERS, BIAS = range(3)  # the gradients that backward gives
#: Threads share out the gradient of filters if each gets this many elements. Otherwise they share out the pixels, in
#: strips of at least this many, and each sums all of it.
SHARE_OF_FILTERS, SHORT_STRIP = 1 << 16, 64


def place_convolutions(graph: LiteGraph, context: Context) -> LiteGraph:
    forms = {node: form for node in graph.ordered_nodes() if (form := ConvolutionForm.of(node))}
    if not forms or context.options.opt_level < 2:
        return graph
    users, replacements = graph.users(), dict[Node, Replacement]()
    for (node, form), place in zip(forms.items(), _places(graph, list(forms.values()), context), strict=True):
        if place is Verdict.LIBRARY:
            continue
        cause = Motive.NO_REORDERING if place is Verdict.CHANNELS_LAST else Motive.EPILOGUE_IN_CACHE
        context.record(Decision(Rule.PLACE_CONVOLUTIONS, (node.name,), place, cause))
        if form.seeds is None:
            replacements[node] = partial(_forward, call=node, form=form, place=place)
        for item in (item for item in users[node] if form.seeds and not item.opaque):
            replacements[item] = partial(
                _gradient, call=node, form=form, item=item, place=place, machine=context.machine(item.device)
            )
    return replace_calls(graph, replacements) if replacements else graph


def _places(graph: LiteGraph, forms: list[ConvolutionForm], context: Context) -> list[Verdict]:
    def described(form: ConvolutionForm) -> Convolution:
        inputs, outputs = graph.hint(form.image.shape[1]), graph.hint(form.result[1])
        count = graph.hint(sizes.product([*form.result, *form.filters.shape[1:]]))
        layout = form.image.rank == 3, inputs > 1 and (form.image.strides or ())[1] == 1
        line, *taps = map(graph.hint, (form.result[-1], *form.window.taps))
        steps = form.window.stride, form.window.dilation
        return Convolution(inputs, outputs, form.groups, count, form.image.dtype, *layout, line, taps, *steps)

    places: dict[ConvolutionForm, Verdict] = {}
    for device in dict.fromkeys(form.image.device for form in forms):
        own = [form for form in forms if form.image.device == device]
        places.update(zip(own, convolution_places(list(map(described, own)), context.machine(device)), strict=True))
    return [places[form] for form in forms]


def _forward(b: Composer, call: Node, form: ConvolutionForm, place: Verdict) -> Node:
    if place is Verdict.CHANNELS_LAST:
        return _by_library(b, call, form)
    total = _convolved(b, form.image, form.filters, form.window, form.result, place)
    if form.bias is not None:
        total = b.add(total, b.along(b.widen(value_of(b, b.rebuilt[form.bias])), 1, total.rank))
    return b.cast(total, form.image.dtype)


def _convolved(b: Composer, image: Node, filters: Node, window: ops.Window, shape: Shape, place: Verdict) -> Node:
    """Takes the old graph's nodes."""
    filters = _with_four_axes(b, filters)
    if place is Verdict.IN_PLANES:
        return b.reshape(b.node(ops.SlabPlanes(window), [_with_four_axes(b, image), filters]), shape)
    pixels = _channels_last(b, image, widens=True)
    is_pointwise = window.taps == window.stride == (1, 1) and window.padding == (0, 0) and not window.depthwise
    if is_pointwise and pixels.dtype == filters.dtype and pixels.shape[2:] == window.outputs:
        turn = slice(None, None, 1 if window.transposed else -1)
        weights = _view(b, filters, filters.shape[:2][turn], (filters.strides or ())[:2][turn])
        total = b.node(ops.SlabProduct(), [_as_rows(b, pixels), weights])
    else:
        total = b.node(ops.SlabConvolution(window), [pixels, filters])
    return b.reshape(b.transpose(b.reshape(total, (shape[0], *window.outputs, shape[1])), (0, 3, 1, 2)), shape)


def _with_four_axes(b: Composer, old: Node) -> Node:
    x = b.rebuilt[old]
    if x.rank == 4:
        return x
    (first, second, last), strides = x.shape, x.strides or ()
    return _view(b, x, (first, second, 1, last), (*strides[:2], 0, strides[2]))


def _channels_last(b: Composer, old: Node, widens: bool = False) -> Node:
    x = value_of(b, b.rebuilt[old])
    x = b.reshape(b.widen(x) if widens else x, (*x.shape[:2], *(1, *x.shape[2:])[-2:]))
    return b.store(x, sizes.dense_strides(x.shape, CHANNELS_LAST))


def _view(b: Composer, x: Node, shape: Shape, strides: Shape) -> Node:
    return b.node(ops.AsStrided(Declaration(shape, x.dtype, strides), 0), [x])


def _as_rows(b: Composer, image: Node) -> Node:
    count, channels, height, width = image.shape
    return _view(b, image, (sizes.product([count, height, width]), channels), (channels, 1))


def _gradient(b: Composer, call: Node, form: ConvolutionForm, item: Node, place: Verdict, machine: Machine) -> Node:
    assert form.seeds
    which, window, in_slabs = item.op_as(ops.TupleGetItem).index, form.window, place is Verdict.IN_SLABS
    if which == BIAS:
        seeds = b.rebuilt[form.seeds] if place is Verdict.IN_PLANES else _channels_last(b, form.seeds, in_slabs)
        return b.reduce_sum(b.reshape(seeds, form.result), [0, *range(2, len(form.result))])
    if which == IMAGE and place is not Verdict.CHANNELS_LAST:
        back = replace(window, outputs=(1, *form.image.shape[2:])[-2:], transposed=not window.transposed)
        return b.cast(_convolved(b, form.seeds, form.filters, back, item.shape, place), item.dtype)
    # Our kernel has a lane for each filter, so the library is faster for a single one.
    if in_slabs or (place is Verdict.IN_PLANES and form.filters.shape[0] != 1):
        return b.cast(b.reshape(_filter_gradient(b, form, machine), item.shape), item.dtype)
    return _by_library(b, call, form, item, turns=place is Verdict.CHANNELS_LAST)


def _filter_gradient(b: Composer, form: ConvolutionForm, machine: Machine) -> Node:
    assert form.seeds
    image, seeds = (_channels_last(b, x, widens=True) for x in (form.image, form.seeds))
    image, seeds = (seeds, image) if form.window.transposed else (image, seeds)
    window = replace(form.window, outputs=seeds.shape[2:], transposed=False)
    lines, width = b.hint(sizes.mul(seeds.shape[0], seeds.shape[2])), b.hint(seeds.shape[3])
    wanted = machine.workers * SHARE_OF_FILTERS // max(1, b.hint(form.filters.numel))
    strips = max(1, min(lines, lines * width // SHORT_STRIP, wanted, machine.workers))
    totals = b.transpose(b.node(ops.SlabFilterGradient(window, strips), [image, seeds]), (1, 0))
    return b.reduce_sum(b.reshape(totals, (totals.shape[0], strips, -1)), [1]) if strips > 1 else totals


def _by_library(b: Composer, call: Node, form: ConvolutionForm, item: Node | None = None, turns: bool = True) -> Node:
    """The same call, on channels-last images if it `turns`. In backward, it gives only one item."""
    wanted, op = item or call, call.op_as(ops.Extern)
    turned = (form.image, form.filters, form.seeds) if turns else ()
    operands = [_channels_last(b, x) if x in turned else b.rebuilt[x] for x in call.inputs]
    strides = sizes.dense_strides(wanted.shape, CHANNELS_LAST) if turns else wanted.strides
    result = Declaration(wanted.shape, wanted.dtype, strides)
    if item is None:
        return b.node(replace(op, result=result), operands, call.name)
    which = item.op_as(ops.TupleGetItem).index
    mask = [index == which for index in (IMAGE, FILTERS, BIAS)]
    results = b.node(replace(op, result=NO_TENSOR, args=(*op.args[:-1], mask)), operands, call.name)
    return b.node(ops.TupleGetItem(result, which), [results], call.name)
