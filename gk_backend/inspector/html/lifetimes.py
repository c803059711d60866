"""The shapes of the chart of buffers. They are polygons in the page, so that each has its own tooltip."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy

from gk_backend.inspector.memory import Lifetime

WIDTH, HEIGHT = 420, 170
THINNEST = 0.15


def bands(lifetimes: Sequence[Lifetime], full_bytes: int) -> Iterator[tuple[Lifetime, str]]:
    """The outline of each lifetime that can be seen. A buffer lies on the older ones, and sinks as they are freed."""
    floors = numpy.zeros(round(2 * max((each.stop for each in lifetimes), default=0)))  # for each half of a step
    for each in sorted(lifetimes, key=lambda each: each.buffer):
        start, stop, thickness = round(2 * each.start), round(2 * each.stop), HEIGHT * each.nbytes / full_bytes
        floor = floors[start:stop].round(1)
        floors[start:stop] += thickness
        if thickness >= THINNEST and start < stop:
            steps = [0, *(numpy.flatnonzero(numpy.diff(floor.round())) + 1)]
            runs = zip(steps, [*steps[1:], stop - start], strict=True)
            bottom = [((start + x) * WIDTH / len(floors), HEIGHT - floor[run[0]]) for run in runs for x in run]
            outline = bottom + [(x, y - thickness) for x, y in reversed(bottom)]
            yield each, " ".join(f"{x:.1f},{y:.1f}" for x, y in outline)
