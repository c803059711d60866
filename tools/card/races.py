"""One workload against eager and Inductor, as a step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._inductor import config as inductor_config

import gk_backend
from card.venue import Venue
from checking import generated_kinds
from race import contender_type, race
from referee import WrongValues, referee
from workloads import WORKLOADS, Size

OURS = "graphkernel"
MODEL_PACKAGES = "transformers", "torchvision", "torch_geometric"
CONSTANT = ",constant"


class Race(NamedTuple):
    workload: str
    dtype: str
    constant_indices: bool

    def __str__(self) -> str:
        return f"{self.workload}[{self.dtype}{CONSTANT * self.constant_indices}]"

    def size(self, venue: Venue) -> Size:
        return Size(venue.race_scale, venue.device, getattr(torch, self.dtype))


def run_race(entry: Race, venue: Venue) -> dict[str, Any]:
    """A row for each contender. Ours also names the strategies of its scatters."""
    work = WORKLOADS[entry.workload]
    with _skipping_absent_models() as result, _tuning_anew(), gk_backend.record() as report:
        result |= race(
            work if venue.has_values else replace(work, prebuilt={}),  # they prepare from values
            entry.size(venue),
            [*venue.peers, OURS],
            target="triton",
            rounds=9 if venue.is_card else 1,
            constant_indices=entry.constant_indices,
            referee=referee if venue.has_values else _referee_of_layouts,
        )
        result[OURS]["kinds"] = sorted(generated_kinds(report, []))
    return result


def compile_contenders(entry: Race, venue: Venue) -> dict[str, Any]:
    """Leaves in the disk caches what `run_race` will compile."""
    work = WORKLOADS[entry.workload]
    torch.manual_seed(0)
    torch.compiler.reset()
    with _skipping_absent_models() as result, _tuning_anew():
        fn, args = work.build(entry.size(venue))
        for backend in (OURS, *(peer for peer in venue.peers if peer != "eager")):
            contender_type(backend, entry.constant_indices)(fn, args, work.train, backend, target="triton").observed()
    return result


def _tuning_anew() -> Any:
    """Inductor must not keep block sizes that it chose by timing while other processes used the card."""
    return inductor_config.patch(autotune_local_cache=False)


@contextmanager
def _skipping_absent_models() -> Iterator[dict[str, Any]]:
    result: dict[str, Any] = {}
    try:
        yield result
    except ModuleNotFoundError as missing:
        if missing.name not in MODEL_PACKAGES:
            raise
        result["skipped"] = f"{missing.name} is not installed"


def _referee_of_layouts(*arguments: Any) -> Callable[[list[torch.Tensor]], None]:
    check = referee(*arguments)

    def check_layouts(got: list[torch.Tensor]) -> None:
        with suppress(WrongValues):
            check(got)

    return check_layouts
