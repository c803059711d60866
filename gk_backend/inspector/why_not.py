"""One plain sentence for each thing that was not fused or not reused, and what the user could change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gk_backend.base.advice import Advice
from gk_backend.base.causes import Cause, Hazard, Library, Motive, Reason
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.inspector.flow import Block, Flow, Input, Mark, Op
from gk_backend.inspector.folding import Folding
from gk_backend.inspector.sites import Located, Site
from gk_backend.program.steps import Program, Reuse


@dataclass(frozen=True)
class WhyNot(Located):
    kind: str  # such as "boundary", "library call", "reuse", "graph break" or "recompile"
    sentence: str  # with names in backticks
    remedy: Advice | None = None
    sites: tuple[Site, ...] = ()
    count: int = 1
    step: str = ""  # the name of the one that it is about, if there is one

    @property
    def advice(self) -> str:
        return self.remedy.text if self.remedy else ""

    def __str__(self) -> str:
        return f"{self.sentence} {self.advice}".strip()


def counted(items: Iterable[WhyNot]) -> list[WhyNot]:
    """Those that say the same become one, with the sites of all."""
    alike: dict[str, list[WhyNot]] = {}
    for item in items:
        alike.setdefault(str(item), []).append(item)
    return [
        replace(group[0], count=len(group), sites=tuple(dict.fromkeys(site for item in group for site in item.sites)))
        for group in alike.values()
    ]


def because(kind: str, fact: str, reason: Reason, sites: Sequence[Site] = ()) -> WhyNot:
    return sentence(kind, fact, str(reason), reason.cause.advice, sites)


def sentence(kind: str, fact: str, clause: str, remedy: Advice | None, sites: Sequence[Site]) -> WhyNot:
    if remedy and remedy.edits_the_line and not (sites and all(site.can_be_edited for site in sites)):
        remedy = None
    return WhyNot(kind, f"{fact} because {clause.rstrip('.')}.", remedy, tuple(dict.fromkeys(sites)))


def of_call(op: str, reason: Reason, sites: Sequence[Site] = ()) -> WhyNot:
    fact = f"`{op}` is a library call, which nothing fuses across,"
    return replace(because("library call", fact, reason, sites), step=op)


class Reasons:
    """A repeated layer is described by the first of its kind, so that its sentences are counted, not listed."""

    def __init__(
        self, flow: Flow, folding: Folding, program: Program, site_of: Callable[[Op], Site], has_failed: bool
    ) -> None:
        self.flow, self.stand_in, self.program, self.site_of = flow, folding.stand_in, program, site_of
        self.boundaries = dict(self._boundaries())
        self.calls = {block: self._call(block, has_failed) for block in flow.blocks if block.kind != "kernel"}
        self.all = counted([*self.boundaries.values(), *self.calls.values(), *self._reuses()])

    def _decisions(self, rule: Rule, verdict: Verdict) -> list[Decision]:
        return [d for d in self.program.decisions if d.rule is rule and d.outcome is verdict]

    def _sites(self, block: Block) -> list[Site]:
        return list(dict.fromkeys(map(self.site_of, block.ops)))

    def _boundaries(self) -> Iterator[tuple[tuple[Block, Block], WhyNot]]:
        """Between kernels of which one reads the other's result, and between others that might have been one."""
        flow = self.flow
        refusals: dict[tuple[Block, ...], Cause] = {}
        for decision in (*self._decisions(Rule.MERGE, Verdict.APART), *self._decisions(Rule.TILE, Verdict.APART)):
            pair = [flow.block_of_node.get(name) for name in decision.nodes]
            refusals[tuple(filter(None, pair))] = decision.cause
        crossings = {
            (flow.block_of[source], block): (source, op)
            for block in flow.blocks
            for op in block.ops
            for source in op.reads
            if isinstance(source, Op) and flow.block_of[source] is not block
        }
        for (first, second), (producer, consumer) in crossings.items():
            if first.kind == second.kind == "kernel":
                cause = refusals.pop((first, second), None) or self._unjudged()
                sites = [self.site_of(producer), self.site_of(consumer)]
                if producer.name == consumer.name and Mark.IN_STRIPS in producer.marks:
                    cause = Motive.STRIPS
                elif sites[0] == sites[1]:  # the second finishes an op that the first began
                    earlier = self._sites(first)
                    sites += [site for site in self._sites(second) if site not in earlier][:1]
                yield (first, second), self._apart(first, second, "are not fused", cause, sites)
        for pair_of_blocks, cause in refusals.items():
            if len(pair_of_blocks) == 2 and pair_of_blocks[0].step is not pair_of_blocks[1].step:
                first, second = pair_of_blocks
                sites = [self.site_of(block.ops[-1]) for block in pair_of_blocks]
                yield (first, second), self._apart(first, second, "share an input, but are not fused", cause, sites)

    def _unjudged(self) -> Cause:
        return Hazard.READ_THROUGH_MEMORY if self.program.options.runs(Rule.MERGE.value) else Hazard.MERGE_DISABLED

    def _apart(self, first: Block, second: Block, fact: str, cause: Cause, sites: Sequence[Site]) -> WhyNot:
        a, b = self.stand_in[first].name, self.stand_in[second].name
        names = f"Two launches of `{a}`" if a == b else f"`{a}` and `{b}`"
        return because("boundary", f"{names} {fact}", Reason(cause), sites)

    def _call(self, block: Block, has_failed: bool) -> WhyNot:
        sites = self._sites(block)
        if block.name == "positions":
            return because("boundary", "`positions` runs before the kernel", Reason(Library.POSITIONS), sites)
        if block.reason is None:
            found = because("boundary", "A `plan` runs before the kernel", Reason(Library.GROUPING), sites)
        else:
            found = of_call(block.name, Reason(Library.FELL_BACK) if has_failed else block.reason, sites)
        # Only an index that is passed in can be declared.
        can_be_declared = all(isinstance(each, Input) and not each.is_declared for op in block.ops for each in op.reads)
        is_futile = found.remedy is Advice.CONSTANT_INDEX and not can_be_declared
        return replace(found, step=block.name, remedy=None if is_futile else found.remedy)

    def _reuses(self) -> Iterator[WhyNot]:
        placed = {step.value.name for step in self.program.steps if isinstance(step, Reuse)}
        for decision in self._decisions(Rule.REUSE, Verdict.REFUSED):
            output, source = decision.nodes
            writer = self.flow.writers.get(output)
            if output not in placed and writer:
                kernel = self.stand_in[self.flow.block_of[writer]].name
                fact = f"`{writer.name}` in `{kernel}` does not write over {self.flow.describe(source)}"
                yield because("reuse", fact, Reason(decision.cause), [self.site_of(writer)])
