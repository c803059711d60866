"""The log of what the passes decided, as data. A report shows each entry's `stage`, `subject`, `verdict`, `reason`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from gk_backend.base.causes import Cause
from gk_backend.base.strategy import Strategy
from gk_backend.base.words import Word
from gk_backend.compat.places import Place


class Rule(Word):
    SPLIT_PRODUCTS = "split_products"
    HOIST_PRODUCTS = "hoist_products"
    SINK_PRODUCTS = "sink_products"
    MERGE_PRODUCTS = "merge_products"
    ORDER_CONTRACTIONS = "order_contractions"
    TURN_CHANNELS = "turn_channels"
    PLACE_CONVOLUTIONS = "place_convolutions"
    PLACE_PRODUCTS = "place_products"
    CHECK_INDICES = "check_indices"
    ABSORB_UPDATES = "absorb_updates"
    COMPACT_UPDATES = "compact_updates"
    STRATEGY = "segment_atomic_add"
    INTEGER_EXTREMES = "integer_extremes"
    SPLIT_REDUCTIONS = "split_reductions"
    JOIN = "join_in_place"
    INLINE = "inline"
    MERGE = "merge"
    SLABS = "slabs"
    TILE = "tile"
    REUSE = "tensor_inplace"
    PACK = "pack"
    LIBRARY = "choose_libraries"
    INFER_SHAPE = "set_infer_shape"
    REPLAY = "replay"
    AUTOTUNE = "autotune"

    @property
    def phase(self) -> str:
        """The pass that applies it."""
        return "partition" if self in (Rule.INLINE, Rule.SLABS, Rule.MERGE, Rule.TILE) else self.value


#: The rules for Dynamo's graph. Autograd differentiates what they give.
BEFORE_TRACING = (
    *(Rule.SPLIT_PRODUCTS, Rule.HOIST_PRODUCTS, Rule.SINK_PRODUCTS),
    *(Rule.MERGE_PRODUCTS, Rule.ORDER_CONTRACTIONS, Rule.TURN_CHANNELS),
)


class Verdict(Word):
    REWRITTEN = "rewritten"
    AS_WRITTEN = "as written"
    LIBRARY = "a library call"
    ARITHMETIC = "plain arithmetic"
    IN_TILES = "in tiles"
    IN_SLABS = "in slabs"
    IN_PLANES = "in slabs, plane by plane"
    CHANNELS_LAST = "a library call on channels-last images"
    CHECKED = "checked by itself"
    ABSORBS = "absorbs an add"
    COMPACT = "touches only its own rows"
    ON_INTEGERS = "on integers"
    ON_FLOATS = "on floats"
    SPLIT = "split"
    STORED = "computed once"
    RECOMPUTED = "recomputed"
    FUSED = "fused"
    APART = "kept apart"
    IN_PLACE = "in place"
    PACKED = "shares a launch"
    ONEDNN = "oneDNN"
    OWN_ATTENTION = "graphkernel's own attention"
    SHAPE_FUNCTION = "gets a shape function"
    REPLAYED = "a CUDA graph"
    REFUSED = "refused"


@dataclass(frozen=True)
class Trial:
    """One way to plan a graph that the autotuner times."""

    strategy: Strategy | None = None  # for every scatter that can take it
    without: Rule | None = None

    def __str__(self) -> str:
        return f"{self.strategy} scatters" if self.strategy else f"no {self.without}" if self.without else "the default"


Outcome: TypeAlias = Verdict | Strategy | Trial
#: The seconds that each alternative would take, where a rule has compared some.
Estimates: TypeAlias = Mapping[Outcome, float]


@dataclass(frozen=True)
class Decision:
    rule: Rule
    nodes: tuple[str, ...]  # the names of the nodes, values or kernels that it is about
    outcome: Outcome
    cause: Cause
    detail: str = ""  # fills the gap in the cause's clause
    label: str = ""  # the user's op
    obstacle: str = ""  # the name of what stands in the way
    estimates: Estimates = field(default_factory=dict, hash=False)
    place: Place | None = field(default=None, repr=False)  # of a matrix product

    @property
    def stage(self) -> str:
        return str(self.rule)

    @property
    def subject(self) -> str:
        names = (" over " if self.rule is Rule.REUSE else " and ").join(self.nodes)
        return f"{self.label} ({names})" if self.label else names

    @property
    def verdict(self) -> str:
        return str(self.outcome)

    @property
    def clause(self) -> str:
        """The reason without its names and figures, and so the same for each of many equal layers."""
        return self.cause.clause.format(self.detail)

    @property
    def reason(self) -> str:
        facts = [self.obstacle, *(f"{each}: {seconds * 1e6:,.1f} us" for each, seconds in self.estimates.items())]
        return f"{self.clause} ({', '.join(filter(None, facts))})" if any(facts) else self.clause
