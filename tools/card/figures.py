"""Measure the figures that the cost model ranks alternatives by. Each step is named after its field of `Machine`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from card.venue import GPU_SCALE, Venue
from gk_backend.base.machine import SECTOR
from gk_backend.ir.ops import Policy
from measure import seconds
from workloads import Size

ROUNDS, CALLS = 9, 10


def steps(venue: Venue) -> dict[str, Callable[[], dict[str, Any]]]:
    return {figure.__name__: partial(_measured, figure, venue) for figure in FIGURES}


def _measured(figure: Callable[[Size, Venue], float], venue: Venue) -> dict[str, Any]:
    torch.compiler.reset()
    return {"figure": figure(Size(venue.race_scale / GPU_SCALE, venue.device), venue)}


def _seconds(fn: Callable[..., Any], args: tuple[Any, ...], venue: Venue) -> float:
    rounds, calls = (ROUNDS, CALLS) if venue.is_card else (1, 1)
    fn(*args)
    return float(statistics.median(seconds(lambda: fn(*args), venue.device, calls) for _ in range(rounds)))


def _compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(fn, backend="graphkernel", dynamic=False, options={"strict": True, "target": "triton"})


def workers(size: Size, venue: Venue) -> int:
    return torch.cuda.get_device_properties().multi_processor_count if venue.device == "cuda" else 1


def cache_bytes(size: Size, venue: Venue) -> int:
    return torch.cuda.get_device_properties().L2_cache_size if venue.device == "cuda" else 1


def launch_seconds(size: Size, venue: Venue) -> float:
    def chain(x: torch.Tensor, count: int) -> torch.Tensor:
        for _ in range(count):
            x = x.cumsum(0)  # a running sum is always a launch of its own
        return x

    # The difference leaves out what a call costs besides its launches.
    few, many = (_seconds(_compiled(chain), (size.randn(8), count), venue) for count in (8, 72))
    return (many - few) / 64


def bytes_per_second(size: Size, venue: Venue) -> float:
    x = torch.rand(size.n(1 << 28), device=venue.device)
    return 2 * x.nbytes / _seconds(_compiled(lambda x: x + 1), (x,), venue)


def ops_per_second(size: Size, venue: Venue) -> float:
    """Four ops for each pair of elements, and next to no traffic."""
    a, b = size.randn(size.n(1 << 17)), size.randn(size.n(1 << 16))
    return 4 * len(a) * len(b) / _seconds(_compiled(lambda a, b: ((a[:, None] * b + 1) * b).sum(1)), (a, b), venue)


def _index(size: Size) -> tuple[int, torch.Tensor]:
    rows = size.n(320_000)
    return rows, size.ids(rows, size.n(4_800_000))


def atomic_sectors_per_second(size: Size, venue: Venue) -> float:
    (rows, index), row = _index(size), size.randn(64)
    scatter = _compiled(lambda row, index: row.new_zeros(rows, 64).index_add(0, index, row.expand(len(index), 64)))
    return len(index) * row.nbytes / SECTOR / _seconds(scatter, (row, index), venue)


def sorted_per_second(size: Size, venue: Venue) -> float:
    from gk_backend.runtime.plans import plan_by_sorting

    rows, index = _index(size)
    return len(index) / _seconds(plan_by_sorting, (index, rows, Policy.REJECT, "calibration", torch.int32), venue)


FIGURES: tuple[Callable[[Size, Venue], float], ...] = (
    workers,
    launch_seconds,
    bytes_per_second,
    ops_per_second,
    cache_bytes,
    atomic_sectors_per_second,
    sorted_per_second,
)
