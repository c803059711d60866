"""Collect the checks of a nest, and assert them once, after its last store.

Triton follows each assertion with a branch and a barrier, across which no load can be started early. Until the end,
masks keep a bad index away from memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gk_backend.symbolic.index import Axis
from gk_backend.targets.triton.tiles import Tile, Tiles, joined

#: Ends the message of a failed bounds check.
OUT_OF_RANGE = ": index out of range"


class Assertions:
    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self._code = tiles, tiles.code
        #: For each message and shape, the name of the lanes that have passed so far.
        self._passed: dict[tuple[str, frozenset[Axis]], str] = {}
        self._before_loops: list[str] | None = None

    def require(self, holds: Tile, live: Tile | None, message: str) -> None:
        """`holds` is a name."""
        passes = joined(f"{holds.text} | ~{live.text}", holds, live) if live else holds
        key = message, passes.axes
        if key in self._passed:
            self._code.line(f"{self._passed[key]} &= {passes.text}")
        elif self._before_loops is None:
            self._passed[key] = self._code.assign("passed", passes.text)
        else:
            name = self._passed[key] = self._code.name("passed")
            self._before_loops.append(f"{name} = tl.full({self._tiles.shape(passes.axes)}, True, tl.int1)")
            self._code.line(f"{name} &= {passes.text}")

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Around a whole loop. What outlives one must be defined before it."""
        if self._before_loops is not None:
            yield
            return
        start, self._before_loops = len(self._code.lines), []
        yield
        self._code.insert(start, self._before_loops)
        self._before_loops = None

    def finish(self) -> None:
        """In the order of the checks, so that a warp reports a cause before its consequences."""
        for (message, _), name in self._passed.items():
            self._code.line(f"tl.device_assert({name}, {message!r})")
