"""A line that says what a long compile is doing, on a terminal or in a notebook. A log gets nothing."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

QUIET_SECONDS = 2.0
TICK_SECONDS = 0.5


class _Line(tqdm):
    monitor_interval = 0  # tqdm's own thread would outlive the compile


_current: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextmanager
def showing(activity: str) -> Iterator[None]:
    """A nested block takes over the line of the outer one."""
    with _line() as line:
        line.set_description_str(activity, refresh=False)
        yield


@contextmanager
def _line() -> Iterator[_Line]:
    if (outer := _current.get()) is not None:
        yield outer
        return
    with _Line(bar_format="graphkernel: {desc} [{elapsed}]", delay=QUIET_SECONDS, disable=None, leave=False) as line:
        done = threading.Event()
        ticker = threading.Thread(target=_tick, args=(line, done), daemon=True)
        ticker.start()
        token = _current.set(line)
        try:
            yield line
        finally:
            _current.reset(token)
            done.set()
            ticker.join()


def _tick(line: _Line, done: threading.Event) -> None:
    while not done.wait(TICK_SECONDS):
        line.update()
