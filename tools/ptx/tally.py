"""How `on_ptx.py` hears of the launches of every process that its script starts."""

from __future__ import annotations

import os
from pathlib import Path

from ptx.counters import Counters

#: Names a file that grows by one byte with each launch, so a process that is killed has been counted.
TALLY_VARIABLE = "GK_PTX_TALLY"
COUNTERS_VARIABLE = "GK_PTX_COUNTERS"


def is_under_on_ptx() -> bool:
    return TALLY_VARIABLE in os.environ


def install_device() -> None:
    from ptx import device

    device.install()
    if tally := os.environ.get(TALLY_VARIABLE):
        device.launch_listeners.append(lambda: _add_mark(Path(tally)))
    if os.environ.get(COUNTERS_VARIABLE):
        device.counter_listeners.append(_print_once)


def _add_mark(tally: Path) -> None:
    with tally.open("ab") as file:
        file.write(b".")


_printed: set[str] = set()


def _print_once(counters: Counters) -> None:
    if (text := str(counters)) not in _printed:
        _printed.add(text)
        print(text, flush=True)
