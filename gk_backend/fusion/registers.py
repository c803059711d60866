"""Whether a GPU can run some stages as one kernel, in which all that they pass on stays in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gk_backend.base.causes import Cause, Drawback, Hazard
from gk_backend.base.placement import MOST_REGISTER_WORDS
from gk_backend.fusion.groups import Stage
from gk_backend.fusion.rows import nest_of
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.kernel.registers import Needs, WholeTile, most_words, product_needs


class _Form(NamedTuple):
    stage: Stage  # kept alive, since its identity is its key
    needs: Needs | None  # None if no program can hold its axes
    in_pieces: frozenset[Node] = frozenset()  # what it touches otherwise than as whole rows


class Registers:
    def __init__(self) -> None:
        self._forms: dict[tuple[int, ops.Cut], _Form] = {}

    def obstacle(self, stages: Sequence[Stage], cut: ops.Cut) -> Cause | None:
        for stage in stages:
            if (id(stage), cut) not in self._forms:
                self._forms[id(stage), cut] = _form(stage, cut)
        forms = [self._forms[id(stage), cut] for stage in stages]
        own = {node for stage in stages for node in stage.nodes}
        passed = own.intersection(node for stage in stages for node in stage.operands())
        needs = [form.needs for form in forms if form.needs and form.in_pieces.isdisjoint(passed)]
        if len(needs) < len(forms):
            return Hazard.NOT_IN_REGISTERS
        return Drawback.WOULD_SPILL if most_words(needs, cut.tile) > MOST_REGISTER_WORDS else None


def _form(stage: Stage, cut: ops.Cut) -> _Form:
    if stage.space is None:
        (node,) = stage.nodes
        depth, width = (operand.shape[1] for operand in node.inputs)
        across = node.op_as(ops.Contract).across
        return _Form(stage, product_needs([*node.inputs, node], depth, width, across, node.dtype))
    nest, touched = nest_of(stage.space, stage.operands())
    tile, nodes = WholeTile(cut.rows, cut.tile), list(touched)
    nest = tile.nest(nest)
    if not tile.can_hold(nest):
        return _Form(stage, None)
    accesses = [*nest.loads(), *(store.access for store in nest.stores)]
    in_pieces = frozenset(nodes[each.slot] for each in accesses if tile.whole_rows(each.address) is None)
    return _Form(stage, tile.nest_needs(nest, nodes), in_pieces)
