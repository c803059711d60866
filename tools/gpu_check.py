#!/usr/bin/env python3
"""Check every kind of kernel against eager on a GPU, then race eager and Inductor in float32 and bfloat16.

    gpu_check.py                  everything that fits into the time budget
    gpu_check.py scatter gcn      the steps whose names contain one of these words
    gpu_check.py --interpret      small, on CPU tensors in Triton's interpreter; its times mean nothing

It needs no network and no installation. The results file is rewritten after every step, and a step that hangs
or crashes costs only itself. The exit status is 1 if anything of ours failed or a kernel went unchecked.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import _paths  # noqa: F401
from checkout import ROOT, use_this_checkout
from kernel_checks import CHECKS, run_check
from race import line, race, speedup
from worker import Worker
from workloads import WORKLOADS, Size

OURS = "graphkernel"
DTYPES = "float32", "bfloat16"
STEP_LIMIT_S = 120
GPU_SCALE, INTERPRETER_SCALE, INTERPRETER_CHECK_SCALE = 16, 0.001, 0.01
INTERPRETER_RACES = "gcn", "bias_gelu"
# In order of importance, since the budget may end before the list does.
GROUP_ROUNDS = ("segment", "dense"), ("segment_more", "dense_more"), ("model", "graph")
MODEL_PACKAGES = "transformers", "torchvision", "torch_geometric"

Steps = dict[str, Callable[[], dict]]


def check_steps(interpret: bool) -> Steps:
    size, target = (Size(INTERPRETER_CHECK_SCALE), "triton") if interpret else (Size(1, "cuda"), "auto")
    return {name: partial(run_check, case, size, target) for name, case in CHECKS.items()}


def race_steps(interpret: bool, scale: float, backends: list[str]) -> Steps:
    device, settings = ("cpu", {"target": "triton", "rounds": 1}) if interpret else ("cuda", {})
    return {
        f"{name}[{dtype}]": partial(
            race_if_installed, name, Size(scale, device, getattr(torch, dtype)), backends, settings
        )
        for groups in GROUP_ROUNDS
        for dtype in DTYPES
        for name, work in WORKLOADS.items()
        if work.group in groups and (not interpret or name in INTERPRETER_RACES)
    }


def race_if_installed(name: str, size: Size, backends: list[str], settings: dict) -> dict:
    try:
        return race(WORKLOADS[name], size, backends, **settings)
    except ModuleNotFoundError as missing:
        if missing.name not in MODEL_PACKAGES:
            raise
        return {"skipped": f"{missing.name} is not installed"}


def outcome(name: str, result: dict, backends: list[str]) -> str:
    if OURS in result:
        return line(f"{name:40}", result, backends)
    if "launches" in result:
        return f"{name:40} | ok, {result['launches']} launches {' '.join(result['library_calls'])}"
    if "timed_out_s" in result:
        return f"{name:40} | stopped after {result['timed_out_s']} s"
    return f"{name:40} | " + (f"FAILED {result['failed']}" if "failed" in result else f"skipped: {result['skipped']}")


def problems(results: dict) -> list[str]:
    """Checks that did not pass, and races that we failed or that hung."""
    unchecked = [name for name, result in results["checks"].items() if "launches" not in result]
    return unchecked + [
        name
        for name, result in results["races"].items()
        if "failed" in result.get(OURS, result) or result.get("timed_out_s") == STEP_LIMIT_S
    ]


def speedups(races: dict[str, dict], peers: list[str]) -> dict[str, dict]:
    """For each group and dtype, our geometric mean over the best peer, on the races that were run."""
    groups: dict[str, dict] = {}
    for step, rows in races.items():
        name, bracket, dtype = step.partition("[")
        if OURS in rows:
            groups.setdefault(WORKLOADS[name].group + bracket + dtype, {})[name] = rows
    return {group: {"speedup": speedup(rows, OURS, peers), "workloads": len(rows)} for group, rows in groups.items()}


def versions() -> dict[str, str | None]:
    import triton

    return {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": torch.version.cuda}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="words to look for in the names of the steps")
    parser.add_argument("--interpret", action="store_true")
    parser.add_argument("--scale", type=float, help=f"size of the raced workloads (default {GPU_SCALE})")
    parser.add_argument("--budget", type=float, default=540, help="seconds for the whole run (default %(default)s)")
    parser.add_argument("--out", type=Path, help="the results file (default benchmarks/results/CARD.json)")
    options = parser.parse_args()
    if not options.interpret and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --interpret runs without one")
    options.scale = options.scale or (INTERPRETER_SCALE if options.interpret else GPU_SCALE)
    return options


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.budget
    card = "Triton interpreter" if options.interpret else torch.cuda.get_device_name()
    peers = ["eager"] if options.interpret else ["eager", "inductor"]
    backends = [*peers, OURS]
    sections = {
        "checks": check_steps(options.interpret),
        "races": race_steps(options.interpret, options.scale, backends),
    }
    chosen = [
        (section, name, step)
        for section, steps in sections.items()
        for name, step in steps.items()
        if not options.only or any(word in name for word in options.only)
    ]
    if not chosen:
        sys.exit(f"no step's name contains {' or '.join(options.only)}")

    results = {"card": card, **versions(), "scale": options.scale, "checks": {}, "races": {}}
    for section, name, _ in chosen:
        results[section][name] = {"skipped": "not reached"}
    out = options.out or ROOT / "benchmarks" / "results" / (re.sub(r"\W+", "-", card.lower()) + ".json")
    out.parent.mkdir(parents=True, exist_ok=True)

    print(f"{card}; a race shows time, peak memory and first call for {', '.join(backends)}", flush=True)
    worker = Worker(use_this_checkout)
    try:
        for section, name, step in chosen:
            if (left := deadline - time.monotonic()) > 0:
                results[section][name] = worker.run(step, min(left, STEP_LIMIT_S))
            results["speedups"] = speedups(results["races"], peers)
            out.write_text(json.dumps(results, indent=1) + "\n")
            print(outcome(name, results[section][name], backends), flush=True)
    finally:
        worker.stop()

    for group, row in results["speedups"].items():
        print(
            f"{group}: {row['speedup']:.2f}x as fast as the best of {', '.join(peers)} on {row['workloads']} workloads"
        )
    failed = problems(results)
    print(f"Not passed: {', '.join(failed)}" if failed else "Nothing failed.", f"Results are in {out}", sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
