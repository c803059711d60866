#!/usr/bin/env python3
"""Compile the pretrained force field SevenNet, unchanged, and print what that gains over eager."""

from __future__ import annotations

import argparse
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tqdm import tqdm

import gk_backend
from measure import keep_freed_memory, peak_bytes, seconds
from programs import Step, sevennet
from referee import WrongValues
from whole_programs import TOLERANCE, check
from workloads import Size

#: The steps that are checked and then timed. Each moves the atoms, and so has another number of neighbours.
STEPS = range(5)
TICK_SECONDS = 10.0


@contextmanager
def doing(activity: str) -> Iterator[None]:
    """Shows signs of life in a log too, and while Dynamo traces, where the backend's own line does not."""
    start, done = time.perf_counter(), threading.Event()

    def tick() -> None:
        while not done.wait(TICK_SECONDS):
            tqdm.write(f"  {time.perf_counter() - start:.0f} s")
            sys.stdout.flush()

    print(activity, flush=True)
    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def compare(eager: Step, ours: Step, device: str) -> list[str]:
    """The lines of the summary. Raises if a result is not eager's."""
    with doing("Compiling it with gk_backend.compile, which takes about a minute the first time"):
        first = seconds(partial(ours, 0), device)
    with doing("Checking energy, forces and stress against eager"):
        for number in STEPS:
            check(ours(number), eager(number))
    with doing("Timing both in turns"):
        turns = [[seconds(partial(step, number), device) for step in (eager, ours)] for number in STEPS]
        slow, fast = map(statistics.median, zip(*turns, strict=True))
        large, small = (peak_bytes(partial(step, 0), device) for step in (eager, ours))
    return [
        f"Results       eager's within {TOLERANCE:.1%}, in each of {len(STEPS)} steps",
        f"Speed         {slow / fast:.1f}x eager's ({1e3 * slow:.0f} -> {1e3 * fast:.0f} ms a step)",
        f"Peak memory   {small / large:.0%} of eager's ({large / 1e6:.0f} -> {small / 1e6:.0f} MB)",
        f"Compile time  {first:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    keep_freed_memory()
    warnings.filterwarnings("ignore", module="(?!gk_backend)")
    with doing("Loading the pretrained force field SevenNet-0"):
        eager = sevennet(lambda model: model, Size(1, device))
        ours = sevennet(partial(gk_backend.compile, options={"strict": True}), Size(1, device))
    try:
        lines = compare(eager, ours, device)
    except WrongValues as wrong:
        sys.exit(f"The compiled model differs from eager: {wrong}")
    print(f"\nSevenNet-0 on a crystal of silicon, on {device}:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
