"""Turn the ops of a hand-built graph that the options keep out of kernels into calls of the interpreter.

y = reduce_sum(transpose(exp(x)))     ->     y = extern(store(exp(x)))       the call takes in the views
"""

from __future__ import annotations

from dataclasses import replace

from gk_backend.base.causes import Library, Reason
from gk_backend.base.options import Options
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.interpreter import Interpreted
from gk_backend.ir.ops import Operand
from gk_backend.ir.permissions import forbidden
from gk_backend.ir.spec import NO_TENSOR, Declaration

_VIEW_OPS = ("reshape", "broadcast_to", "transpose", "strided_slice")
_ASSIGN = ops.Extern(
    NO_TENSOR,
    target="aten.copy_.default",
    args=(Operand(0), Operand(1)),
    reason=Reason(Library.NO_KERNELS),
    effect=True,
    final=True,
    aliases=True,
)


def forbidden_ops_as_calls(graph: LiteGraph, options: Options) -> LiteGraph:
    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        cause = _cause(node, options)
        return _call(b, replace(node, inputs=tuple(inputs)), cause) if cause else None

    return Composer().rebuild(graph, rule) if any(_cause(node, options) for node in graph.ops) else graph


def copies_as_calls(graph: LiteGraph) -> LiteGraph:
    """Do without the kernels that put values in memory, too."""

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Store):
            return None
        in_place = inputs[0].strides is not None and not node.op.private
        return inputs[0] if in_place else _call(b, replace(node, inputs=tuple(inputs)), Library.NO_KERNELS)

    b = Composer()
    graph = b.rebuild(graph, rule)
    # Every new value is copied first, since it may be the old value of another parameter.
    for parameter, value in [
        (parameter, _call(b, b.store(value), Library.NO_KERNELS)) for parameter, value in graph.writes
    ]:
        b.node(_ASSIGN, [parameter, value], "assign")
    b.writes = {}
    return b.get()


def _cause(node: Node, options: Options) -> Library | None:
    if isinstance(node.op, (ops.Leaf, ops.Call, ops.Store)):
        return None
    if node.origin.op in options.disable_ops and (not isinstance(node.op, ops.View) or node.origin.op in _VIEW_OPS):
        return Library.DISABLED_OP
    return (
        Library.NO_KERNELS
        if options.opt_level == 0 and not isinstance(node.op, ops.View)
        else forbidden(type(node.op), options)
    )


def _call(b: Composer, root: Node, cause: Library) -> Node:
    copies: dict[Node, Node] = {}
    operands: list[Node] = []

    def copied(node: Node) -> Node:
        if node not in copies:
            if node is root or isinstance(node.op, (ops.View, ops.Scalar, ops.Iota)):
                copies[node] = replace(node, inputs=tuple(map(copied, node.inputs)))
            else:
                parameter = ops.Parameter(Declaration(node.shape, node.dtype, None))
                copies[node] = replace(node, op=parameter, inputs=(), strides=None)
                operands.append(node if node.strides is not None else b.store(node))
        return copies[node]

    output, name = copied(root), root.origin.op or "copy"
    inputs = [node for node in copies.values() if isinstance(node.op, ops.Parameter)]
    function = Interpreted(LiteGraph(name, inputs, [node for node in copies.values() if node not in inputs], [output]))
    args = list(map(Operand, range(len(operands)))), function.symbols
    call = ops.Extern(Declaration.dense(root.shape, root.dtype), target=function, args=args, reason=Reason(cause))
    return b.node(call, operands, root.name)
