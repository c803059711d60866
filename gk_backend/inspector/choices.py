"""What became of matrix products, and what backward saves or repeats, each with the planner's estimates."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gk_backend.base.causes import Reason
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.inspector.effort import Effort, Efforts
from gk_backend.inspector.flow import Op
from gk_backend.inspector.quantities import in_bytes, in_seconds
from gk_backend.inspector.sites import Site
from gk_backend.inspector.why_not import WhyNot, because, counted
from gk_backend.ir.graph import Node

_REWRITES = {
    Rule.SPLIT_PRODUCTS: "split over the parts of its concat",
    Rule.HOIST_PRODUCTS: "moved before its gather",
    Rule.SINK_PRODUCTS: "moved after its sum",
    Rule.MERGE_PRODUCTS: "merged with other products of its input",
    Rule.ORDER_CONTRACTIONS: "contracted in another order",
    Rule.TURN_CHANNELS: "given its channels last",
}
_PLACES = {
    Verdict.LIBRARY: "stays a library call",
    Verdict.ARITHMETIC: "is fused as plain arithmetic",
    Verdict.IN_TILES: "is fused, tile by tile,",
    Verdict.IN_SLABS: "is fused, slab by slab,",
}
MOST_NAMES = 4


def products(decisions: list[Decision], site_of: Callable[[Decision], Site]) -> list[WhyNot]:
    """Those that make the most difference come first."""
    found = [each for each in decisions if each.rule in _REWRITES or each.rule is Rule.PLACE_PRODUCTS]
    found.sort(key=lambda each: min(each.estimates.values()) - max(each.estimates.values()))
    return counted(_product(each, site_of(each)) for each in found)


def _product(decision: Decision, site: Site) -> WhyNot:
    if decision.rule is Rule.PLACE_PRODUCTS:
        fact = f"A product {_PLACES[decision.outcome]}"  # type: ignore[index]
    else:
        fact = f"`{decision.label}` is {'not ' * (decision.outcome is Verdict.AS_WRITTEN)}{_REWRITES[decision.rule]}"
    found = because("product", fact, Reason(decision.cause, decision.detail), [site])
    estimates = ", ".join(f"{each} {in_seconds(seconds)}" for each, seconds in decision.estimates.items())
    return WhyNot(found.kind, f"{found.sentence} Estimates: {estimates}.", found.remedy, found.sites)


def saved(efforts: Efforts, site_of: Callable[[Op], Site], about: Callable[[Node], str]) -> list[WhyNot]:
    """For a forward graph, the largest first. Inputs are left out, since they cost no memory."""
    found = []
    for op, value in sorted(efforts.flow.saved.items(), key=lambda pair: -efforts.bytes_of(pair[1])):
        fact = f"Forward saves the result of `{op.name}`, {about(value)}{in_bytes(efforts.bytes_of(value))}."
        estimates = f"to write and read it {_storing(efforts, value)}, `{op.name}` alone {_computing(efforts, [op])}"
        found.append(WhyNot("saved", f"{fact} Estimates: {estimates}.", sites=(site_of(op),)))
    return counted(found)


def repeated(efforts: Efforts, site_of: Callable[[Op], Site], about: Callable[[Node], str]) -> list[WhyNot]:
    """For a backward graph, each value of forward's that its own formulas read, the largest first."""
    own = (op for block in efforts.flow.blocks for op in block.ops if not op.origin.is_forward)
    read = {source: value for op in own for source, value in op.reads.items() if _is_repeated(source)}
    found = []
    for op, value in sorted(read.items(), key=lambda pair: -efforts.bytes_of(pair[1])):
        assert isinstance(op, Op)
        again = list(_with_repeated_operands(op))
        names = list(dict.fromkeys(f"`{each.name}`" for each in reversed(again)))
        listed = ", ".join(names if len(names) <= MOST_NAMES else [names[0], "...", names[-1]])
        size = about(value) + in_bytes(efforts.bytes_of(value))
        fact = f"Backward repeats {listed}, so that {size} need not be saved."
        estimates = f"to repeat {_computing(efforts, again)}, to write and read it {_storing(efforts, value)}"
        found.append(WhyNot("repeated", f"{fact} Estimates: {estimates}.", sites=(site_of(op),)))
    return counted(found)


def _is_repeated(source: object) -> bool:
    return isinstance(source, Op) and source.origin.is_forward


def _with_repeated_operands(op: Op) -> Iterator[Op]:
    seen = {op}
    for each in (pending := [op]):
        yield each
        new = [
            source for source in each.reads if isinstance(source, Op) and _is_repeated(source) and source not in seen
        ]
        seen.update(new)
        pending += new


def _storing(efforts: Efforts, value: Node) -> str:
    return in_seconds(efforts.seconds(Effort(2 * efforts.bytes_of(value))))


def _computing(efforts: Efforts, ops: list[Op]) -> str:
    return in_seconds(sum(efforts.seconds(efforts.of(op)) for op in ops))
