"""Turn updates of a tensor into scatters onto it, so that only the updated part is touched.

y = add(base, scatter(zeros, ...))      ->   y = scatter(base, ...)
x <- concat(x[:a], rows, x[b:])         ->   x <- scatter(x, rows, a + iota)
"""

from __future__ import annotations

from gk_backend.base.context import Context
from gk_backend.ir.composer import Composer
from gk_backend.ir.folding import fill_value
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import replaced
from gk_backend.symbolic import sizes


def absorb_updates(graph: LiteGraph, context: Context) -> LiteGraph:
    if context.options.forbids("scatter"):
        return graph
    users, results = graph.users(), set(graph.results)
    written: dict[Node, Node] = {}
    for parameter, value in graph.writes:
        _trace_write(parameter, value, written)

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        if node in written:
            return _as_scatter(b, node, inputs, written[node])
        for position, old in enumerate(node.inputs if node.op == "add" else ()):
            scatter, base = inputs[position], inputs[1 - position]
            lone = users[old] == [node] and old not in results and base is not scatter
            if (
                lone
                and scatter.op == "scatter"
                and scatter.attrs["combiner"] == "sum"
                and fill_value(scatter.inputs[0]) == 0
            ):
                context.decide("updates", scatter.name, "absorbs an add", f"it sums into {base.name} instead of zeros")
                return b.copy(scatter, [base, *scatter.inputs[1:]])
        return None

    return Composer().rebuild(graph, rule)


def _trace_write(parameter: Node, value: Node, written: dict[Node, Node]) -> None:
    """Note each concat in a chain of updates that starts at the parameter, with the part that it changes."""
    chain = {}
    while value.op == "concat" and (found := _update(value)) is not None:
        chain[value], value = found
    if value is parameter:
        written.update(chain)


def _update(concat: Node) -> tuple[Node, Node] | None:
    """The one new part of a concat whose other parts are slices of one base, left in place; and that base."""
    axis, start = concat.attrs["axis"], 0
    changed, bases = [], set()
    for part in concat.inputs:
        in_place = part.op == "slice" and part.attrs["starts"] == replaced((0,) * part.rank, axis, start)
        if in_place and set(part.attrs["steps"]) == {1} and part.inputs[0].shape == concat.shape:
            bases.add(part.inputs[0])
        else:
            changed.append(part)
        start = sizes.add(start, part.shape[axis])
    return (changed[0], bases.pop()) if len(changed) == len(bases) == 1 else None


def _as_scatter(b: Composer, concat: Node, parts: list[Node], changed: Node) -> Node | None:
    axis, position = concat.attrs["axis"], concat.inputs.index(changed)
    if parts[position - 1].op != "slice":
        return None
    rows, base = parts[position], parts[position - 1].inputs[0]
    start = sum(part.shape[axis] for part in parts[:position])
    index = b.narrow(b.iota(base.shape[axis]), 0, sizes.size(start), rows.shape[axis])
    axes = replaced(range(base.rank), axis, None)
    return b.scatter("replace", base, rows, [b.along(index, axis, base.rank)], axes, "reject", "slice", unique=True)
