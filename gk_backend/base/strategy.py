"""The ways in which a scatter can run. Each is right at any size."""

from __future__ import annotations

from gk_backend.base.words import Word


class Strategy(Word):
    STORE = "store"  # no two updates meet, so all are written in parallel
    ELECT = "elect"  # the last update of each row is found first, and only that one is written
    SERIAL = "serial"  # each thread walks all the edges, for its share of the columns
    PARTIALS = "partials"  # shares of the edges go to private copies, which are then combined
    SEGMENTED = "segmented"  # a plan groups the edges by row, and each row is a reduction
    UNSPLIT = "unsplit segmented"  # for the autotuner: each segment is left to one GPU program, however long
    ATOMIC = "atomic"  # relaxed atomics
    RUNS = "runs"  # atomics, after neighbours that go to the same row are combined
