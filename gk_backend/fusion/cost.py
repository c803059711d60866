"""A kernel's estimated time: a launch, plus its traffic or its arithmetic over the share of the machine it fills."""

from __future__ import annotations

from collections.abc import Iterable

from gk_backend.base.machine import Machine
from gk_backend.fusion.space import Space
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.ops import kind
from gk_backend.kernel.lowering import domain
from gk_backend.symbolic import sizes

#: Elements that one GPU program handles at a time.
PROGRAM_LANES = 2048
#: Slowdown when an owner's elements are not next to each other.
STRIDED = 1.5


def traffic(graph: LiteGraph, space: Space, stored: Iterable[Node]) -> int:
    touched: dict[Node, int] = {}
    for node, _, count in space.reads:
        if node not in space.positions:
            touched[node] = min(graph.hint(node.numel), touched.get(node, 0) + graph.hint(count))
    touched.update({node: graph.hint(sizes.product(domain(node))) for node in stored})
    return sum(count * node.dtype.itemsize for node, count in touched.items())


def seconds(graph: LiteGraph, machine: Machine, space: Space, stored: Iterable[Node], operations: float) -> float:
    owners = max(1, graph.hint(sizes.product(axis.extent for axis in space.owner)))
    moved = traffic(graph, space, stored) * (STRIDED if _is_strided(graph, space) else 1)
    if machine.is_gpu:
        largest = max(
            graph.hint(node.inputs[0].numel if kind(node) == "reduce" else sizes.product(domain(node)))
            for node in space.positions
        )
        filled = min(max(1, largest), owners * PROGRAM_LANES) / (machine.workers * PROGRAM_LANES)
    else:
        filled = owners / machine.workers
    busy = max(moved / machine.bytes_per_second, operations / machine.ops_per_second)
    return machine.launch_seconds + busy / min(1, filled)


def _is_strided(graph: LiteGraph, space: Space) -> bool:
    """Whether an elementwise root has an inner axis outside an owner axis."""
    owned = {*space.owner, *(space.strip[:1] if space.strip else ())}
    for node, position in space.positions.items():
        steps = [(graph.hint(step), atom in owned) for atom, step in position.terms]
        inner, outer = [step for step, own in steps if not own], [step for step, own in steps if own]
        if kind(node) not in ("reduce", "scatter") and inner and outer and max(inner) > min(outer):
            return True
    return False
