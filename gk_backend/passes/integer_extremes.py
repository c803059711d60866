"""Take an atomic maximum or minimum of floats on integers that are ordered as the floats are.

    y = scatter(store(base), x, max)   ->   y = to_float(scatter(store(to_key(base)), to_key(x), max))

A GPU has no such atomic for floats. On their own bits it takes one atomic for each sign, each with part of its lanes
idle, and a load that looks for a NaN. On keys it takes one full atomic.
"""

from __future__ import annotations

import math
import struct

import torch

from gk_backend.base.causes import Drawback, Motive
from gk_backend.base.context import Context
from gk_backend.base.cost import Work
from gk_backend.base.decisions import Decision, Estimates, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.base.strategy import Strategy
from gk_backend.ir import dtypes, ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.primitives import Combiner
from gk_backend.ir.views import coordinates_of, through_views

_KEY_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


def integer_extremes(graph: LiteGraph, context: Context) -> LiteGraph:
    nodes = graph.ordered_nodes()
    found = [node for node in nodes if _is_atomic_extreme(node)]
    if not found:
        return graph
    stored = (node.inputs[0] for node in nodes if isinstance(node.op, ops.Store))
    kept = set(map(_beneath_views, [*graph.results, *stored]))
    bases = {node.inputs[0] for node in found}
    keyed: set[Node] = set()
    for last in (node for node in found if node not in bases):
        chain = [last]  # scatters that share a buffer
        while isinstance(chain[-1].inputs[0].op, ops.Scatter):
            chain.append(chain[-1].inputs[0])
        estimates = _extra_seconds(graph, chain, last in kept, context.machine(last.device))
        pays = estimates[Verdict.ON_INTEGERS] <= estimates[Verdict.ON_FLOATS]
        verdict, cause = (Verdict.ON_INTEGERS, Motive.ONE_ATOMIC) if pays else (Verdict.ON_FLOATS, Drawback.CONVERSION)
        context.record(Decision(Rule.INTEGER_EXTREMES, (last.name,), verdict, cause, estimates=estimates))
        keyed.update(chain if pays else ())
    keys: dict[Node, Node] = {}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node not in keyed:
            return None
        (buffer, values, *rest), combiner = inputs, node.op_as(ops.Scatter).combiner
        buffer = keys.get(node.inputs[0]) or b.store(_to_key(b, buffer.inputs[0], combiner), buffer.strides, True)
        keys[node] = b.node(node.op, [buffer, _to_key(b, values, combiner), *rest])
        return b.bitcast(_mirrored(b, keys[node]), node.dtype)

    return Composer().rebuild(graph, rule)


def _is_atomic_extreme(node: Node) -> bool:
    match node.op:
        case ops.Scatter(combiner=Combiner.MAX | Combiner.MIN, strategy=Strategy.ATOMIC | Strategy.RUNS):
            return node.dtype in _KEY_TYPES
    return False


def _extra_seconds(graph: LiteGraph, chain: list[Node], is_kept: bool, machine: Machine) -> Estimates:
    """A conversion is free in a kernel that runs anyway. Otherwise it is a pass over the whole result."""
    result, base = chain[0], _beneath_views(chain[-1].inputs[0].inputs[0])
    takes_over_base = isinstance(base.op, (ops.Call, ops.Scatter)) or base in dict(graph.writes)
    passes, itemsize = takes_over_base + is_kept, result.dtype.itemsize
    conversions = Work(launches=passes, traffic=passes * 2 * graph.hint(result.numel) * itemsize)
    looks_for_nan = Work(traffic=sum(graph.hint(node.inputs[1].numel) for node in chain) * itemsize)
    return {Verdict.ON_INTEGERS: conversions.seconds(machine), Verdict.ON_FLOATS: looks_for_nan.seconds(machine)}


def _beneath_views(node: Node) -> Node:
    return through_views(node, coordinates_of(node.shape))[0]


def _to_key(b: Composer, x: Node, combiner: Combiner) -> Node:
    """Every NaN gets the key that wins, which is that of a NaN."""
    dtype, limits, fill = _KEY_TYPES[x.dtype], torch.iinfo(_KEY_TYPES[x.dtype]), fill_value(x)
    winner = limits.max if combiner is Combiner.MAX else limits.min
    if fill is None:
        return b.select(b.map(primitives.IS_NAN, x), winner, _mirrored(b, b.bitcast(x, dtype)))
    packed = struct.pack("<f" if x.dtype == torch.float32 else "<d", dtypes.converted(fill, x.dtype))
    bits = int.from_bytes(packed, "little", signed=True)  # known now, so that a fill stays a fill
    return b.constant(winner if math.isnan(fill) else bits ^ limits.max if bits < 0 else bits, dtype, x.shape)


def _mirrored(b: Composer, bits: Node) -> Node:
    """The bits of negative floats run backwards. This turns them round, and is its own inverse."""
    return b.select(b.less(bits, 0), b.map(primitives.BIT_XOR, bits, torch.iinfo(bits.dtype).max), bits)
