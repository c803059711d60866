"""Save the values between convolutions channels-last, which is how both forward and backward will hold them.

    forward:  save y          ->     save y.clone(channels_last)
    backward: y               ->     y.clone(contiguous_format)

Values have no layout until they are stored, so neither copy is ever made.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import cast

import torch
from torch import fx

from gk_backend.base.context import Context
from gk_backend.base.convolution_places import Convolution, convolution_places
from gk_backend.base.decisions import Rule, Verdict
from gk_backend.base.options import Options
from gk_backend.compat import miniature, operators, partitioner
from gk_backend.frontend.externs import LEFT_TO_LIBRARY
from gk_backend.frontend.registry import expander_for
from gk_backend.gradients.joint import is_tensor, is_view, maker, outputs_of, tensors

aten = torch.ops.aten


def save_channels_last(forward: fx.Graph, backward: fx.Graph, result_count: int, options: Options) -> None:
    """Changes only what is private to the graph, since eager's backward would check the version of all else."""
    if not (convolutions := _turned_convolutions(forward, options)):
        return
    images, outputs = _around(convolutions), outputs_of(forward)
    visible = [*forward.find_nodes(op="placeholder"), *outputs[:result_count]]
    shared = {storage for node in visible if isinstance(node, fx.Node) for storage in partitioner.storages(node)}
    received = {node.name: node for node in backward.find_nodes(op="placeholder")}
    after_inputs = next(node for node in backward.nodes if node.op != "placeholder")
    for position, node in enumerate(outputs[result_count:], result_count):
        if node in images and node.name in received and _may_turn(node, received[node.name], shared):
            with forward.inserting_before(forward.output_node()):
                outputs[position] = _cloned(forward, node, torch.channels_last)
            saved, readers = received[node.name], list(received[node.name].users)
            with backward.inserting_before(after_inputs):
                as_traced = _cloned(backward, saved, torch.contiguous_format)
            saved.meta = {**saved.meta, "val": outputs[position].meta["val"]}
            for reader in readers:
                reader.replace_input_with(saved, as_traced)
    forward.output_node().args = (tuple(outputs),)


def _turned_convolutions(graph: fx.Graph, options: Options) -> list[fx.Node]:
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    nodes = [node for node in nodes if tensors(node)[0].dim() == 4 and LEFT_TO_LIBRARY not in node.meta]
    if not nodes or not options.runs(Rule.PLACE_CONVOLUTIONS.value) or options.opt_level < 2:
        return []
    places = convolution_places(list(map(_described, nodes)), Context(options).machine(tensors(nodes[0])[0].device))
    return [
        node for node, place in zip(nodes, places, strict=True) if place in (Verdict.IN_SLABS, Verdict.CHANNELS_LAST)
    ]


def _described(node: fx.Node) -> Convolution:
    image, filters, result = (tensors(each)[0] for each in (node.args[0], node.args[1], node))  # type: ignore[arg-type]
    groups = node.args[8] if isinstance(node.args[8], int) else 0
    inputs, outputs = (partitioner.generous_hint(each.shape[1]) for each in (image, result))
    count = math.prod(map(partitioner.generous_hint, (*result.shape, *filters.shape[1:])))
    line, *taps = map(partitioner.generous_hint, (result.shape[-1], *filters.shape[2:]))
    stride, dilation = ([n if isinstance(n, int) else 0 for n in cast(list[object], node.args[at])] for at in (3, 5))
    return Convolution(inputs, outputs, groups, count, result.dtype, False, False, line, taps, stride, dilation)


def _around(convolutions: list[fx.Node]) -> set[fx.Node]:
    """The images that kernels compute from their results, or for their operands."""
    found, pending = set(convolutions), list(convolutions)
    for node in pending:
        neighbours = [*(node.all_input_nodes[:1] if node in convolutions else node.all_input_nodes), *node.users]
        fresh = [each for each in neighbours if each not in found and _is_computed_image(each)]
        found.update(fresh)
        pending += fresh
    return found


def _is_computed_image(node: fx.Node) -> bool:
    has_image = any(tensor.dim() == 4 for tensor in tensors(node))
    return has_image and not is_view(node) and bool(expander_for(operators.operator_name(maker(node).target) or ""))


def _may_turn(node: fx.Node, saved: fx.Node, shared: Container[object]) -> bool:
    if not is_tensor(node) or any(storage in shared for storage in partitioner.storages(node)):
        return False
    is_written = any(operators.written_arguments(user.target) for user in saved.users)
    value = node.meta["val"]
    return value.dim() == 4 and not is_written and miniature.is_row_major(value) and miniature.is_dense(value)


def _cloned(graph: fx.Graph, node: fx.Node, layout: torch.memory_format) -> fx.Node:
    return partitioner.traced_call(graph, aten.clone.default, node, like=node, memory_format=layout)
