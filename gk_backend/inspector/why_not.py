"""One plain sentence for each thing that was not fused or not reused, and what the user could change."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gk_backend.base.causes import Cause, Hazard, Library, Motive, Reason
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.compat.dynamo_log import Event
from gk_backend.inspector.dynamo_wording import advice_on, plainer
from gk_backend.inspector.flow import Block, Flow, Mark, Op
from gk_backend.inspector.folding import Folding
from gk_backend.program.steps import Program, Reuse


@dataclass(frozen=True)
class WhyNot:
    kind: str  # "boundary", "library call", "reuse", "graph break" or "recompile"
    sentence: str  # with names in backticks
    advice: str = ""
    lines: tuple[str, ...] = ()  # of the user's program
    count: int = 1

    def __str__(self) -> str:
        return f"{self.sentence} {self.advice}".strip()


def counted(items: Sequence[WhyNot]) -> list[WhyNot]:
    """Those that say the same become one, with the lines of all."""
    alike: dict[str, list[WhyNot]] = {}
    for item in items:
        alike.setdefault(str(item), []).append(item)
    return [
        replace(group[0], count=len(group), lines=tuple(dict.fromkeys(line for item in group for line in item.lines)))
        for group in alike.values()
    ]


def because(kind: str, fact: str, reason: Reason, lines: Sequence[str] = ()) -> WhyNot:
    return _sentence(kind, fact, str(reason), reason.cause.advice, lines)


def _sentence(kind: str, fact: str, clause: str, advice: str, lines: Sequence[str]) -> WhyNot:
    return WhyNot(kind, f"{fact} because {clause.rstrip('.')}.", advice, tuple(dict.fromkeys(filter(None, lines))))


def of_event(event: Event, line: str) -> WhyNot:
    plain, advice = plainer(event.reason), advice_on(event.reason)
    if event.is_recompile:
        clause = plain or f"this check failed: `{event.reason}`"
        return _sentence("recompile", f"`{event.function}` was compiled again", clause, advice or "", [line])
    clause = plain or re.sub(r"^(?!Dynamo)[A-Z](?=[a-z]+ )", lambda m: m[0].lower(), event.reason)
    return _sentence("graph break", f"The graph breaks in `{event.function}`", clause, advice or event.hint, [line])


class Reasons:
    """A repeated layer is described by the first of its kind, so that its sentences are counted, not listed."""

    def __init__(self, flow: Flow, folding: Folding, program: Program, has_failed: bool) -> None:
        self.flow, self.stand_in, self.program = flow, folding.stand_in, program
        self.boundaries = dict(self._boundaries())
        self.calls = {block: self._call(block, has_failed) for block in flow.blocks if block.kind != "kernel"}
        self.all = counted([*self.boundaries.values(), *self.calls.values(), *self._reuses()])

    def _decisions(self, rule: Rule, verdict: Verdict) -> list[Decision]:
        return [d for d in self.program.decisions if d.rule is rule and d.outcome is verdict]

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
                lines = [producer.line, consumer.line]
                if producer.name == consumer.name and Mark.IN_STRIPS in producer.marks:
                    cause = Motive.STRIPS
                elif producer.line == consumer.line:  # the second finishes an op that the first began
                    lines += [line for line in second.lines if line not in first.lines][:1]
                yield (first, second), self._apart(first, second, "are not fused", cause, lines)
        for pair_of_blocks, cause in refusals.items():
            if len(pair_of_blocks) == 2 and pair_of_blocks[0].step is not pair_of_blocks[1].step:
                first, second = pair_of_blocks
                yield (first, second), self._apart(first, second, "share an input, but are not fused", cause, [])

    def _unjudged(self) -> Cause:
        return Hazard.READ_THROUGH_MEMORY if self.program.options.runs(Rule.MERGE.value) else Hazard.MERGE_DISABLED

    def _apart(self, first: Block, second: Block, fact: str, cause: Cause, lines: Sequence[str]) -> WhyNot:
        a, b = self.stand_in[first].name, self.stand_in[second].name
        names = f"Two launches of `{a}`" if a == b else f"`{a}` and `{b}`"
        return because("boundary", f"{names} {fact}", Reason(cause), lines or first.lines[-1:] + second.lines[-1:])

    def _call(self, block: Block, has_failed: bool) -> WhyNot:
        if block.name == "positions":
            return because("boundary", "`positions` runs before the kernel", Reason(Library.POSITIONS), block.lines)
        if block.reason is None:
            return because("boundary", "A `plan` runs before the kernel", Reason(Library.GROUPING), block.lines)
        return of_call(block.name, Reason(Library.FELL_BACK) if has_failed else block.reason, block.lines)

    def _reuses(self) -> Iterator[WhyNot]:
        placed = {step.value.name for step in self.program.steps if isinstance(step, Reuse)}
        for decision in self._decisions(Rule.REUSE, Verdict.REFUSED):
            output, source = decision.nodes
            writer = self.flow.writers.get(output)
            if output not in placed and writer:
                kernel = self.stand_in[self.flow.block_of[writer]].name
                fact = f"`{writer.name}` in `{kernel}` does not write over {self.flow.describe(source)}"
                yield because("reuse", fact, Reason(decision.cause), [writer.line])


def of_call(op: str, reason: Reason, lines: Sequence[str] = ()) -> WhyNot:
    return because("library call", f"`{op}` is a library call, which nothing fuses across,", reason, lines)
