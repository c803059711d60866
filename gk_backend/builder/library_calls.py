"""Turn the ops of a hand-built graph that the options keep out of kernels into calls of the interpreter.

y = reduce_sum(transpose(exp(x)))     ->     y = extern(store(exp(x)))       the call takes in the views
"""

from __future__ import annotations

from dataclasses import replace

from gk_backend.base.options import Options
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node, Operand
from gk_backend.ir.interpreter import Interpreted
from gk_backend.ir.ops import kind
from gk_backend.symbolic import sizes

_VIEW_OPS = ("reshape", "broadcast_to", "transpose", "strided_slice")
_NO_KERNELS = "opt_level is 0"


def forbidden_ops_as_calls(graph: LiteGraph, options: Options) -> LiteGraph:
    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        reason = _reason(node, options)
        return _call(b, replace(node, inputs=tuple(inputs)), reason) if reason else None

    return Composer().rebuild(graph, rule) if any(_reason(node, options) for node in graph.ops) else graph


def copies_as_calls(graph: LiteGraph) -> LiteGraph:
    """Do without the kernels that put values in memory, too."""

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != "store":
            return None
        in_place = inputs[0].strides is not None and not node.attrs["private"]
        return inputs[0] if in_place else _call(b, replace(node, inputs=tuple(inputs)), _NO_KERNELS)

    b = Composer()
    graph = b.rebuild(graph, rule)
    # Every new value is copied first, since it may be the old value of another parameter.
    for parameter, value in [(parameter, _call(b, b.store(value), _NO_KERNELS)) for parameter, value in graph.writes]:
        call = {"target": "aten.copy_.default", "args": (Operand(0), Operand(1)), "kwargs": {}, "reason": _NO_KERNELS}
        traits = dict.fromkeys(("effect", "final", "aliases"), True)
        b.node("extern", [parameter, value], "assign", shape=(), dtype=None, strides=None, **call, **traits)
    b.writes = {}
    return b.get()


def _reason(node: Node, options: Options) -> str | None:
    if kind(node) in ("leaf", "extern", "store"):
        return None
    if node.origin.op in options.disable_ops and (kind(node) != "view" or node.origin.op in _VIEW_OPS):
        return "it is listed in disable_ops"
    return _NO_KERNELS if options.opt_level == 0 and kind(node) != "view" else options.forbids(kind(node))


def _call(b: Composer, root: Node, reason: str) -> Node:
    copies: dict[Node, Node] = {}
    operands: list[Node] = []

    def copied(node: Node) -> Node:
        if node not in copies:
            if node is root or kind(node) == "view" or node.op in ("scalar", "iota"):
                copies[node] = replace(node, inputs=tuple(map(copied, node.inputs)))
            else:
                copies[node] = replace(node, op="parameter", inputs=(), attrs={}, strides=None)
                operands.append(node if node.strides is not None else b.store(node))
        return copies[node]

    output, name = copied(root), root.origin.op or "copy"
    inputs = [node for node in copies.values() if node.op == "parameter"]
    subgraph = LiteGraph(name, inputs, [node for node in copies.values() if node.op != "parameter"], [output])
    symbols = sorted(sizes.symbols_in([[node.shape, node.attrs] for node in copies.values()]), key=str)
    return b.node(
        "extern",
        operands,
        root.name,
        target=Interpreted(subgraph, symbols),
        args=(list(map(Operand, range(len(operands)))), symbols),
        kwargs={},
        reason=reason,
        shape=root.shape,
        dtype=root.dtype,
        strides=sizes.dense_strides(root.shape),
    )
