"""Take an atomic maximum or minimum of floats on integers that are ordered as the floats are.

    y = scatter(store(base), x, max)   ->   y = to_float(scatter(store(to_key(base)), to_key(x), max))

A GPU has no such atomic for floats. On their own bits it takes one atomic for each sign, each with part of its lanes
idle, and a load that looks for a NaN. On keys it takes one full atomic.
"""

from __future__ import annotations

import math
import struct

import torch

from gk_backend.base.context import Context
from gk_backend.ir import dtypes
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import kind
from gk_backend.ir.views import coordinates_of, through_views

_KEY_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


def integer_extremes(graph: LiteGraph, context: Context) -> LiteGraph:
    nodes = graph.ordered_nodes()
    found = [node for node in nodes if _is_atomic_extreme(node)]
    if not found:
        return graph
    kept = set(map(_beneath_views, [*graph.results, *(node.inputs[0] for node in nodes if node.op == "store")]))
    bases = {node.inputs[0] for node in found}
    keyed: set[Node] = set()
    for last in (node for node in found if node not in bases):
        chain = [last]  # scatters that share a buffer
        while chain[-1].inputs[0].op == "scatter":
            chain.append(chain[-1].inputs[0])
        if _pays(graph, chain, last in kept, context):
            keyed.update(chain)
            context.decide("integer_extremes", last.name, "on integers", "that takes one atomic, and no load")
        else:
            context.decide("integer_extremes", last.name, "on floats", "converting the result would cost more")
    keys: dict[Node, Node] = {}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in keyed:
            return None
        (buffer, values, *rest), combiner = inputs, node.attrs["combiner"]
        buffer = keys.get(node.inputs[0]) or b.store(_to_key(b, buffer.inputs[0], combiner), buffer.strides, True)
        keys[node] = b.node("scatter", [buffer, _to_key(b, values, combiner), *rest], **node.attrs)
        return b.node("bitcast", [_mirrored(b, keys[node])], dtype=node.dtype)

    return Composer().rebuild(graph, rule)


def _is_atomic_extreme(node: Node) -> bool:
    is_atomic = node.op == "scatter" and node.attrs["strategy"] in ("atomic", "runs")
    return is_atomic and node.attrs["combiner"] in ("max", "min") and node.dtype in _KEY_TYPES


def _pays(graph: LiteGraph, chain: list[Node], is_kept: bool, context: Context) -> bool:
    """A conversion is free in a kernel that runs anyway. Otherwise it is a pass over the whole result."""
    result, machine = chain[0], context.machine(chain[0].device)
    base = _beneath_views(chain[-1].inputs[0].inputs[0])
    takes_over_base = kind(base) in ("extern", "scatter") or base in dict(graph.writes)
    passes = takes_over_base + is_kept
    one_pass = 2 * graph.hint(result.numel) * result.dtype.itemsize + machine.launch_seconds * machine.bytes_per_second
    saved = sum(graph.hint(node.inputs[1].numel) for node in chain) * result.dtype.itemsize
    return saved >= passes * one_pass


def _beneath_views(node: Node) -> Node:
    return through_views(node, coordinates_of(node.shape))[0]


def _to_key(b: Composer, x: Node, combiner: str) -> Node:
    """Every NaN gets the key that wins, which is that of a NaN."""
    dtype, limits, fill = _KEY_TYPES[x.dtype], torch.iinfo(_KEY_TYPES[x.dtype]), fill_value(x)
    winner = limits.max if combiner == "max" else limits.min
    if fill is None:
        return b.select(b.map("is_nan", x), winner, _mirrored(b, b.node("bitcast", [x], dtype=dtype)))
    packed = struct.pack("<f" if x.dtype == torch.float32 else "<d", dtypes.converted(fill, x.dtype))
    bits = int.from_bytes(packed, "little", signed=True)  # known now, so that a fill stays a fill
    return b.constant(winner if math.isnan(fill) else bits ^ limits.max if bits < 0 else bits, dtype, x.shape)


def _mirrored(b: Composer, bits: Node) -> Node:
    """The bits of negative floats run backwards. This turns them round, and is its own inverse."""
    return b.select(b.less(bits, 0), b.map("bit_xor", bits, torch.iinfo(bits.dtype).max), bits)
