"""Step 2: give each large product the elementwise work that follows it, to do while a slab of it is in the cache.

    convolution -> batch norm -> add -> relu

Each root becomes a stage whose two axes are the product's rows and columns. What only later stages read is never
stored whole. Products of one shape share a kernel if they share their left operand, or one stage reads them both.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from gk_backend.base.causes import Cause, Drawback, Hazard, Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.fusion.groups import Group, Stage, absorb, between
from gk_backend.fusion.rows import nest_of
from gk_backend.fusion.space import Space, new_axis
from gk_backend.ir import ops
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.kernel.dag import Dag, Rewriter
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Axis, Index, flatten
from gk_backend.symbolic.sizes import Shape

MOST_STAGES = 8
#: The weights of all its products must stay in the cache together, for a band of columns that is not too narrow.
MOST_JOINT_DEPTH = 1152


def slab_groups(graph: LiteGraph, groups: dict[Node, Group], layouts: Mapping[Node, Shape], context: Context) -> None:
    """Afterwards every such product is in a group that has stages."""
    if any(isinstance(node.op, ops.SlabProduct) for node in groups):
        _Slabs(graph, groups, layouts, context).run()


class _Slabs:
    def __init__(
        self, graph: LiteGraph, groups: dict[Node, Group], layouts: Mapping[Node, Shape], context: Context
    ) -> None:
        self.graph, self.groups, self.layouts, self.context = graph, groups, layouts, context
        self.axes: dict[Shape, tuple[Axis, ...]] = {}  # the row and the column, for products of each shape
        self.positions: dict[Node, Index] = {}  # of each stage's result, along those

    def run(self) -> None:
        siblings: dict[Hashable, Node] = {}
        merges = self.context.options.runs("merge")
        for node, group in list(self.groups.items()):
            if isinstance(node.op, ops.SlabProduct):
                group.stages = (Stage((node,), None),)
                if isinstance(node.op, ops.SlabFilterGradient):  # its slabs are stored transposed
                    continue
                row, column = self.axes.setdefault(node.shape, tuple(map(new_axis, node.shape)))
                self.positions[node] = Index.of(row) * column.extent + Index.of(column)
                left = node.inputs[0]
                first = siblings.setdefault((node.op, node.shape, left.beneath(ops.AsStrided), left.strides), node)
                if merges and first is not node:
                    self._join(self.groups[first], group, Motive.ONE_READ)
            elif merges and group.space:
                self._follow(node, group)

    def _follow(self, root: Node, group: Group) -> None:
        """Make a root a stage of the last product that it reads, and draw in the others."""
        assert group.space
        sources = {self.groups[node]: None for node in group.operands() if node in self.positions}
        for source in sorted(sources, key=lambda each: each.place, reverse=True):
            names, space = (source.name, group.name), self._as_a_stage(root, group, source)
            if isinstance(space, Cause):
                self.context.record(Decision(Rule.SLABS, names, Verdict.APART, space))
            elif group.stages:
                self._join(source, group, Motive.STAYS_IN_CACHE)
            elif self._join(source, group, Motive.STAYS_IN_CACHE, Stage((root,), space)):
                self.positions[root] = space.positions[root]

    def _as_a_stage(self, root: Node, group: Group, source: Group) -> Space | Cause:
        """The root's space along the rows and columns, if it then reads each element where that is made."""
        shape = source.stages[0].nodes[0].shape
        space = group.space or next(stage.space for stage in group.stages if stage.nodes == (root,))
        assert space
        is_elementwise = not isinstance(root.op, (ops.Spread, *ops.COMBINING)) and not group.may_fail
        if not is_elementwise or root.numel != sizes.product(shape) or min(map(self.graph.hint, shape)) < 2:
            return Hazard.OTHER_ELEMENTS
        row, column = self.axes[shape]
        passed = [read for read in space.reads if read.node in source.nodes]
        if not group.stages:
            node, at, _ = passed[0]
            if at is None or set(space.owner) != {atom for atom, _ in at.terms}:
                return Hazard.OTHER_ELEMENTS
            place = self.positions[node]
            digits = {axis: place // at.coefficient(axis) % axis.extent for axis in space.owner}
            moved = space.with_axes(digits)
            space = Space((row, column), moved.positions, moved.reads)
        if space.owner != (row, column) or any(
            at != self.positions[node] for node, at, _ in space.reads if node in source.nodes
        ):
            return Hazard.OTHER_ELEMENTS
        return Drawback.ACROSS_COLUMNS if self._is_strided(Stage((root,), space)) else space

    def _is_strided(self, stage: Stage) -> bool:
        """Whether it touches the rows of some value other than along them."""
        assert stage.space
        nest, touched = nest_of(stage.space, stage.operands())
        hinted = Rewriter(Dag(), {}, self.graph.hint)  # with numbers for its sizes, more divisions disappear
        hinted.nest(nest)
        row, column = hinted.axes(nest.owner)
        addresses = (hinted.index(flatten(at, self.layouts[node])) for node, each in touched.items() for at in each)
        return any(at.stride(column) not in (0, 1) and row in at.axes for at in addresses)

    def _join(self, first: Group, second: Group, motive: Motive, stage: Stage | None = None) -> bool:
        stages = first.stages + ((stage,) if stage else second.stages)
        moved = between(first, second)
        cause = Hazard.STEPS_BETWEEN if moved is None else self._obstacle(stages)
        verdict = Verdict.APART if cause else Verdict.FUSED
        self.context.record(Decision(Rule.SLABS, (first.name, second.name), verdict, cause or motive))
        if moved is not None and not cause:
            self.groups.update(dict.fromkeys(first.nodes, second))
            absorb(first, second, None, moved)
            second.stages = stages
        return not cause

    def _obstacle(self, stages: tuple[Stage, ...]) -> Cause | None:
        products = [stage.nodes[0] for stage in stages if stage.space is None]
        if len({product.dtype for product in products}) > 1:
            return Hazard.OTHER_PRECISION
        results = {node for stage in stages for node in stage.nodes}
        if any(operand in results for product in products for operand in product.inputs):
            return Hazard.OTHER_ELEMENTS
        reads = (read for stage in stages if stage.space for read in stage.space.reads if read.node in results)
        if any(node in self.positions and at != self.positions[node] for node, at, _ in reads):
            return Hazard.OTHER_ELEMENTS
        depths = [self.graph.hint(x.op_as(ops.SlabProduct).depth(*(y.shape for y in x.inputs))) for x in products]
        is_large = len(stages) > MOST_STAGES or (len(products) > 1 and sum(depths) > MOST_JOINT_DEPTH)
        return Drawback.TOO_LARGE if is_large else None
