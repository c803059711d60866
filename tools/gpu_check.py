#!/usr/bin/env python3
"""Check every kind of kernel against eager on a GPU, and race eager and Inductor, the most valuable steps first.

    gpu_check.py                      everything that fits into the time budget
    gpu_check.py --resume FILE        what an earlier run left undone or failed
    gpu_check.py smoke gcn            the sections with these titles, and the steps whose names contain these words
    gpu_check.py --list               the sections and their steps

Under tools/hollow or tools/on_ptx.py it is a rehearsal, whose times mean nothing.

It needs no network and no installation: see `make card-pack`. The results file is rewritten after every step, and a
step that hangs or crashes costs only itself. The exit status is 1 if a step failed or a kernel went unchecked.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import _paths  # noqa: F401
from card import results as records
from card.sections import Section, sections
from card.venue import GPU_SCALE, Venue, enter, find_venue
from card.worker import Crew

BUDGET_SECONDS, STEP_SECONDS = 540, 120
REHEARSAL_BUDGET_SECONDS, REHEARSAL_STEP_SECONDS = 7200, 600
#: Most checks need far less of the card's memory, and the largest about 20 GiB.
BYTES_PER_WORKER = 8 << 30


class Run:
    def __init__(self, venue: Venue, results: dict[str, Any], out: Path, crew: Crew) -> None:
        self.venue, self.results, self.out, self.crew = venue, results, out, crew

    def say(self, text: str) -> None:
        print(text if self.venue.is_card else f"[rehearsal] {text}", flush=True)

    def save(self) -> None:
        self.results["standings"] = records.standings(self.results.get("races", {}), self.venue)
        records.write(self.out, self.results, self.venue)

    def section(self, section: Section) -> None:
        kept = self.results[section.key]
        steps = {name: step for name, step in section.steps.items() if not records.is_done(kept[name])}
        if steps:
            self.say(f"---- {section.title}: {len(steps)} steps")
        for name, result in self.crew.run({name: section.warm_ups[name] for name in steps if name in section.warm_ups}):
            if "failed" in result:  # the step itself decides: this may have been for want of memory
                self.say(f"warming up for {name} failed: {result['failed']}")
        for name, result in self.crew.run(steps, alone=section.timed):
            kept[name] = result
            self.save()
            self.say(records.outcome(name, result, self.venue))

    def everything(self, chosen: Sequence[Section]) -> None:
        for section in chosen:
            for name in section.steps:
                self.results.setdefault(section.key, {}).setdefault(name, records.NOT_REACHED)
        self.save()
        for section in chosen:
            self.section(section)
            outcomes = [self.results[section.key][name] for name in section.steps]
            if section.title == "smoke" and len(outcomes) > 1 and all("failed" in each for each in outcomes):
                self.say("Every smoke check failed, so the rest is not worth the card's time.")
                return

    def summary(self, chosen: Sequence[Section], failed: Sequence[str]) -> None:
        self.say(f"---- against the best of {', '.join(self.venue.peers)}")
        for group, row in self.results["standings"].items():
            self.say(records.standing_line(group, row))
        self.say(f"Not passed: {', '.join(failed)}" if failed else "Nothing failed.")
        if left := sum(self.results[each.key][name] == records.NOT_REACHED for each in chosen for name in each.steps):
            self.say(f"{left} steps were not reached; --resume goes on with them.")
        self.say(f"Results are in {self.out}")


def selected(everything: Sequence[Section], words: Sequence[str]) -> list[Section]:
    """Raises a ValueError for a word that selects nothing."""
    titles = {section.title for section in everything}
    parts = [word for word in words if word not in titles]
    if unknown := [part for part in parts if not any(part in name for each in everything for name in each.steps)]:
        raise ValueError(f"no section or step is named {' or '.join(unknown)}; see --list")

    def narrowed(section: Section) -> Section:
        if not words or section.title in words:
            return section
        return replace(section, steps={n: s for n, s in section.steps.items() if any(part in n for part in parts)})

    return [section for section in map(narrowed, everything) if section.steps]


def worker_count(venue: Venue) -> int:
    cores = len(os.sched_getaffinity(0))
    room = torch.cuda.get_device_properties(0).total_memory // BYTES_PER_WORKER if venue.is_card else cores
    return max(1, min(cores, room))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="titles of sections, or parts of the names of steps")
    parser.add_argument("--list", action="store_true", help="only name the steps")
    parser.add_argument("--interpret", action="store_true", help="rehearse in Triton's interpreter")
    parser.add_argument("--scale", type=float, help=f"size of the raced workloads (default {GPU_SCALE} on a card)")
    parser.add_argument("--budget", type=float, help=f"seconds for the run (default {BUDGET_SECONDS} on a card)")
    parser.add_argument("--workers", type=int, help="processes that compile and check at once (default: as fit)")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep the steps that passed in these results")
    parser.add_argument("--out", type=Path, help="the results file (default benchmarks/results/CARD.json on a card)")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    venue = find_venue(options.interpret or options.list)
    if venue is None:
        parser.error("there is no CUDA device; `make rehearse` runs without one")
    venue = replace(venue, race_scale=options.scale or venue.race_scale)
    out = options.out or records.default_path(venue)
    if not venue.is_card and records.CARD_RESULTS in out.resolve().parents:
        parser.error(f"{records.CARD_RESULTS} is for the results of real cards")
    try:
        chosen = selected(sections(venue), options.words)
        results = records.read(options.resume, venue) if options.resume else records.setting(venue)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.list:
        print(*(f"{section.title}: {' '.join(section.steps)}" for section in chosen), sep="\n")
        return 0

    out.parent.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers fill the cores already
    budget, limit = (
        (BUDGET_SECONDS, STEP_SECONDS) if venue.is_card else (REHEARSAL_BUDGET_SECONDS, REHEARSAL_STEP_SECONDS)
    )
    budget = budget if options.budget is None else options.budget
    run = Run(venue, results, out, Crew(options.workers or worker_count(venue), partial(enter, venue), budget, limit))
    run.say(f"{venue.name}; a race shows time, peak memory and first call for {', '.join(venue.peers)} and graphkernel")
    try:
        run.everything(chosen)
    finally:
        run.crew.stop()
    run.summary(chosen, failed := records.problems(results, chosen, venue))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
