"""Checks that a LiteGraph is well formed."""

from __future__ import annotations

from gk_backend.base.errors import GraphError
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.spec import require
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


def verify(graph: LiteGraph) -> None:
    """Raise a GraphError that names the first node at fault."""
    equal: dict[Size, set[Size]] = {}
    for a, b in graph.equalities:
        joined = equal.get(a, {a}) | equal.get(b, {b})
        equal.update(dict.fromkeys(joined, joined))

    def same(a: Size, b: Size) -> bool:
        return sizes.sub(a, b) == 0 or b in equal.get(a, ())

    def equate(a: Size, b: Size) -> None:
        require(same(a, b), f"the sizes {a} and {b} differ")

    defined: set[Node] = set()
    names: set[str] = set()
    for node in (*graph.inputs, *graph.ops):
        try:
            require(node.name not in names, "its name is taken")
            require(all(x in defined or x.is_constant for x in node.inputs), "an operand is not defined before it")
            result = node.op.infer(equate, *node.inputs)
            shape, dtype = result.shape, result.dtype
            fits = (len(shape), dtype) == (len(node.shape), node.dtype) and all(map(same, shape, node.shape))
            require(fits, f"its operands give {dtype}{list(shape)}")
            if isinstance(node.op, (ops.Call, ops.AsStrided)):
                require(all(x.strides is not None or x.opaque for x in node.inputs), "an operand is not in memory")
            else:
                require(not any(x.opaque for x in node.inputs), "it computes on an opaque value")
        except GraphError as error:
            raise GraphError(f"{graph.name}: {node!r} = {node.op.name}: {error}") from None
        defined.add(node)
        names.add(node.name)
    require(all(x in defined or x.is_constant for x in graph.results), f"{graph.name}: a result is not in the graph")
    for parameter, value in graph.writes:
        require(parameter in graph.inputs, f"{graph.name}: {parameter!r} is written, but is not a parameter")
        require(parameter.dtype == value.dtype, f"{graph.name}: {value!r} does not fit {parameter!r}")
