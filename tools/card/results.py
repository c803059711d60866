"""The results of a run: their file, what went wrong, and how the races stand against the project's targets."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from card.races import CONSTANT, OURS
from card.sections import Result, Section
from card.venue import Venue
from card_pack import ROOT
from race import line, speedup
from workloads import WORKLOADS

CARD_RESULTS = ROOT / "benchmarks" / "results"
#: A rehearsal's file has everything under this key, so nothing that reads a card's results can read it by mistake.
REHEARSED = "rehearsal, not from a GPU"
NOT_REACHED = {"skipped": "not reached"}
#: The least speed-up over the better of eager and Inductor, by group and whether indices are declared constant.
TARGETS = {("segment", False): 1.2, ("segment", True): 1.5, ("dense", False): 0.95, ("edge", False): 2.0}


def default_path(venue: Venue) -> Path:
    name = re.sub(r"\W+", "-", venue.name.lower())
    return CARD_RESULTS / f"{name}.json" if venue.is_card else ROOT / "build" / f"rehearsal-{name}.json"


def setting(venue: Venue) -> dict[str, Any]:
    return {
        "card" if venue.is_card else "stand_in": venue.name,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "scale": venue.race_scale,
    }


def write(path: Path, results: dict[str, Any], venue: Venue) -> None:
    """By renaming, since the run may be killed at any time."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(results if venue.is_card else {REHEARSED: results}, indent=1) + "\n")
    partial.replace(path)


def read(path: Path, venue: Venue) -> dict[str, Any]:
    """Raises a ValueError unless the results were made in the same setting."""
    found = json.loads(path.read_text())
    results = found if venue.is_card else found.get(REHEARSED, {})
    if differing := [key for key, value in setting(venue).items() if results.get(key) != value]:
        raise ValueError(f"{path} is from a run with another {', '.join(differing)}")
    return dict(results)


def has_failed(result: Result, contenders: Sequence[str] = (OURS,)) -> bool:
    return any("failed" in row for row in (result, *(result.get(name, {}) for name in contenders)))


def is_done(result: Result) -> bool:
    return "skipped" not in result and not has_failed(result)


def problems(results: dict[str, Any], sections: Sequence[Section], venue: Venue) -> list[str]:
    """On a card, a peer's failure only leaves a target undecided. A rehearsal is there to prevent that."""

    def is_problem(name: str, section: Section) -> bool:
        result, work = results[section.key][name], WORKLOADS.get(name.partition("[")[0])
        needs_peers = not venue.is_card and work is not None and (work.group, False) in TARGETS
        contenders = [OURS, *venue.peers] if needs_peers else [OURS]
        return has_failed(result, contenders) or (section.required and "skipped" in result)

    return [name for section in sections for name in section.steps if is_problem(name, section)]


def outcome(name: str, result: Result, venue: Venue) -> str:
    if "failed" in result or "skipped" in result:
        text = f"FAILED {result['failed']}" if "failed" in result else f"skipped: {result['skipped']}"
    elif OURS in result:
        return str(line(f"{name:44}", result, [*venue.peers, OURS]))
    elif "launches" in result:
        text = f"ok, {result['launches']} launches {' '.join(result['library_calls'])}"
    else:
        text = json.dumps(result)[:200]
    return f"{name:44} | {text}"


def standings(races: dict[str, Result], venue: Venue) -> dict[str, Result]:
    """For each group and setting, our geometric mean over the best peer, on the races that were run."""
    groups: dict[tuple[str, str], dict[str, Result]] = {}
    for step, rows in races.items():
        name, bracket, rest = step.partition("[")
        if OURS in rows and any("ms" in rows[peer] for peer in venue.peers):
            groups.setdefault((WORKLOADS[name].group, bracket + rest), {})[name] = rows
    return {group + rest: _standing(group, CONSTANT in rest, rows, venue) for (group, rest), rows in groups.items()}


def _standing(group: str, constant_indices: bool, races: dict[str, Result], venue: Venue) -> Result:
    figure, target = speedup(races, OURS, venue.peers), TARGETS.get((group, constant_indices))
    total = sum(work.group == group for work in WORKLOADS.values())
    if not venue.is_card:
        verdict = "meaningless in a rehearsal"
    elif target is None:
        verdict = "no target"
    elif len(races) < total:
        verdict = "undecided, as races are missing"
    elif any("ms" not in rows[peer] for rows in races.values() for peer in venue.peers):
        verdict = "undecided, as a peer failed"
    else:
        verdict = "met" if figure >= target else "MISSED"
    row = {"speedup": figure, "workloads": len(races), "of": total, "target": target, "verdict": verdict}
    return row | {"memory_saving": speedup(races, OURS, venue.peers, "peak_mb")}


def standing_line(group: str, row: Result) -> str:
    target = f"target {row['target']:.2f}x: " if row["target"] else ""
    memory = f", in {1 / row['memory_saving']:.2f}x the memory" if row["memory_saving"] else ""
    counts = f"{row['workloads']} of {row['of']} workloads"
    return f"{group:28}{row['speedup']:6.2f}x on {counts}{memory}; {target}{row['verdict']}"
