"""What a run does, the most valuable first, since the time may end before the list does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from card import figures
from card.races import Race, compile_contenders, run_race
from card.venue import Venue
from checking import run_check
from kernel_checks import CHECKS
from workloads import WORKLOADS, Size

Result = dict[str, Any]
#: A step is sent to another process, so it is a function of a module, or a `partial` of one. It raises if it fails.
Steps = dict[str, Callable[[], Result]]

#: One check for each thing that only a card can show.
SMOKE = (
    "float_arithmetic[float32]",
    "misaligned_inputs[float32]",
    "layer_norm_with_gradient[bfloat16]",
    "scatter_add[bfloat16]",
    "scatter_extrema_with_nan[float32]",
    "scatter_runs[float32]",
    "products_on_edges[float32]",
    "half_products[bfloat16]",
    "declared_index[float32]",
    "wide_offsets[int8]",
    "replayed_inference[float32]",
    "replayed_dropout[float32]",
    "replayed_constant_index[float32]",
    "index_out_of_range[float32]",
)


@dataclass(frozen=True)
class Section:
    title: str
    key: str  # of its results in the file; sections may share one
    steps: Steps
    timed: bool = False  # each step has the card to itself
    required: bool = False  # a step that is not reached counts as failed
    #: By the name of a step: what fills the caches for it. These run side by side before the section.
    warm_ups: Steps = field(default_factory=dict)


def sections(venue: Venue) -> list[Section]:
    return [
        _checks("smoke", SMOKE, venue),
        _races("targets", ("segment", "dense"), ("float32",), venue),
        _races("edge", ("edge",), ("float32",), venue),
        Section("figures", "figures", figures.steps(venue), timed=True),
        _checks("checks", [name for name in CHECKS if name not in SMOKE], venue),
        _races("halves", ("segment", "dense", "edge"), ("bfloat16",), venue),
        _races("more", ("segment_more", "dense_more", "edge_more"), ("float32", "bfloat16"), venue),
        _races("models", ("model", "graph"), ("float32", "bfloat16"), venue),
    ]


def _checks(title: str, names: Sequence[str], venue: Venue) -> Section:
    size = Size(venue.check_scale, venue.device)
    return Section(title, "checks", {name: partial(run_check, CHECKS[name], size) for name in names}, required=True)


def _races(title: str, groups: Sequence[str], dtypes: Sequence[str], venue: Venue) -> Section:
    races = [
        Race(name, dtype, constant)
        for dtype in dtypes
        for group in groups
        for constant in ((False, True) if group == "segment" else (False,))
        for name, work in WORKLOADS.items()
        if work.group == group
    ]
    steps: Steps = {str(race): partial(run_race, race, venue) for race in races}
    warm_ups: Steps = {str(race): partial(compile_contenders, race, venue) for race in races}
    return Section(title, "races", steps, timed=True, warm_ups=warm_ups)
