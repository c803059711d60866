"""Groups of roots, and the dependences between them, which must stay free of cycles."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from gk_backend.fusion.inline import in_memory
from gk_backend.fusion.space import Space, space_of
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.writes import guarded_updates, may_check_an_index
from gk_backend.symbolic.index import points

#: The search for a cycle gives up, and refuses, after this many groups.
MOST_SEARCHED = 256
_shifts = count(1)


class Stage(NamedTuple):
    """Some roots of a kernel that works in tiles; or, with no space, one matrix product."""

    nodes: tuple[Node, ...]
    space: Space | None

    def operands(self) -> list[Node]:
        """The values in memory that it needs."""
        if self.space is None:
            return list(self.nodes[0].inputs)
        return list(dict.fromkeys(node for node, *_ in self.space.reads if node not in self.space.positions))


@dataclass(eq=False, repr=False)
class Group:
    """The roots of one kernel, which have a space or are in stages; or, with neither, one op that needs no kernel."""

    nodes: list[Node]
    place: tuple[int, ...]  # in an order that respects the dependences
    space: Space | None = None
    stages: tuple[Stage, ...] = ()
    operations: float = 0
    values: int = 0
    may_fail: bool = False
    # Dicts stand for ordered sets here, so that the result never depends on addresses.
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.nodes[-1].name

    def follow(self, earlier: Group) -> None:
        if earlier is not self:
            self.before[earlier] = earlier.after[self] = None

    def operands(self) -> list[Node]:
        """The values in memory that it needs."""
        if not self.stages:
            return Stage(tuple(self.nodes), self.space).operands()
        own = {node for stage in self.stages for node in stage.nodes}
        return list(dict.fromkeys(node for stage in self.stages for node in stage.operands() if node not in own))


def crossing(first: Group, second: Group) -> list[Node]:
    """The results of one kernel that a later one reads."""
    assert first.space
    return [node for node in second.operands() if node in first.space.positions]


def single_groups(graph: LiteGraph, roots: list[Node]) -> dict[Node, Group]:
    """A group for each root and for each op that needs no kernel."""
    nodes, is_root = graph.ordered_nodes(), set(roots)
    leaves = is_root | {operand for node in nodes for operand in node.inputs if in_memory(operand)}
    groups: dict[Node, Group] = {}
    effect = barrier = None
    updates, indexing_calls = guarded_updates(graph), list[Group]()
    for place, node in enumerate(nodes):
        if node not in is_root and not in_memory(node):
            continue
        group = groups[node] = Group([node], (place,))
        if node in is_root:
            group.space, nest = space_of(node, leaves)
            group.values, group.may_fail = len(nest.values), nest.may_fail
            group.operations = sum(value.cost * graph.hint(points(value.axes)) for value in nest.values)
        waits = [effect, *indexing_calls] if node in updates else [effect] if node.is_effect else []
        for earlier in [*map(groups.get, group.operands()), barrier, *waits]:
            if earlier is not None:
                group.follow(earlier)
        effect = group if node.is_effect and not node.is_final else effect
        indexing_calls += [group] if may_check_an_index(node, node.inputs) else []
        barrier = group if node.is_barrier else barrier
    return groups


def between(first: Group, second: Group) -> list[Group] | None:
    """What must move behind two groups if they merge; None if one of those also leads to the second."""
    found = [group for group in first.after if group.place < second.place]
    seen = set(found)
    for group in found:
        if second in group.after or len(found) > MOST_SEARCHED:
            return None
        found += [later for later in group.after if later.place < second.place and later not in seen]
        seen.update(group.after)
    return found


def absorb(first: Group, second: Group, space: Space | None, moved: list[Group]) -> None:
    """Merge the first group into the second."""
    shift = -next(_shifts)
    for rank, group in enumerate(sorted(moved, key=lambda group: group.place)):
        group.place = (*second.place, shift, rank)
    for earlier in first.before:
        del earlier.after[first]
        second.follow(earlier)
    for later in first.after:
        del later.before[first]
        later.follow(second)
    second.nodes, second.space = first.nodes + second.nodes, space
    second.operations += first.operations
    second.values += first.values
    second.may_fail |= first.may_fail
    first.nodes = []
