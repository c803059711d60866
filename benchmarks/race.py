#!/usr/bin/env python3
"""Race torch.compile backends on the workloads, side by side in one process.

    race.py                          every workload: eager, inductor, graphkernel
    race.py segment rope --dynamic   a group and a name, with symbolic shapes
    race.py force --backends eager,inductor+grad,gk
    race.py resnet18 --backends inductor+frozen,graphkernel
    race.py --device cuda --scale 16 --dtype bfloat16

A result is timed only after it agrees with eager float64 about as well as
eager does, on two calls: the second finds new contents at the same addresses.
`inductor+frozen` assumes constant weights, so only its first call is checked.
Contenders take turns, so a drifting machine slows all alike.
`floor` is the time to copy as many bytes as the inputs and results hold.
Peers that prepare outside the timed call, such as `csr`, are shown but left out of the summary.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch

from checkout import use_this_checkout
from contender import ConstantIndexContender, Contender, FrozenContender, PrebuiltContender, tensors
from measure import copy_seconds, keep_freed_memory, peak_bytes, seconds
from referee import describe, referee
from workloads import WORKLOADS, Size, Workload

SECONDS_PER_TURN = 0.03


def race(
    work: Workload,
    size: Size,
    backends: list[str],
    dynamic: bool = False,
    target: str = "auto",
    rounds: int = 9,
    constant_indices: bool = False,
    referee: Callable[..., Callable[[list[torch.Tensor]], None]] = referee,
) -> dict[str, dict]:
    """One row for each contender: its figures, or why it failed."""
    torch.manual_seed(0)
    torch.compiler.reset()
    fn, args = work.build(size)
    check = referee(fn, args, work.train, size.dtype)
    entries = {
        name: partial(contender_type(name, constant_indices), fn, args, work.train, name, dynamic, target)
        for name in backends
    }
    entries |= {name: partial(PrebuiltContender, prepare, args, work.train) for name, prepare in work.prebuilt.items()}
    rows, ready = {}, {}
    for name, enter in entries.items():
        try:
            ready[name], first_call = qualify(enter(), check, size.device)
            rows[name] = {"first_s": first_call}
        except Exception as failure:
            rows[name] = {"failed": describe(failure)}
    calls = {name: max(1, int(SECONDS_PER_TURN / seconds(run, size.device, 2))) for name, run in ready.items()}
    times = [{name: seconds(run, size.device, calls[name]) for name, run in ready.items()} for _ in range(rounds)]
    for name, contender in ready.items():
        rows[name]["ms"] = 1e3 * statistics.median(turn[name] for turn in times)
        rows[name]["peak_mb"] = peak_bytes(contender, size.device) / 1e6
    if not isinstance(fn, torch.nn.Module):
        rows["floor"] = {"ms": floor_ms(Contender(fn, args, work.train), size.device)}
    return rows


def contender_type(backend: str, constant_indices: bool) -> type[Contender]:
    if backend == "inductor+frozen":
        return FrozenContender
    return ConstantIndexContender if constant_indices and backend == "graphkernel" else Contender


def qualify(contender: Contender, check: Callable[[list[torch.Tensor]], None], device: str) -> tuple[Contender, float]:
    """The contender and the seconds of its first call; raises if its results are wrong."""
    got = []
    first_call = seconds(lambda: got.extend(contender.observed()), device)
    check(got + contender.observed_anew())
    return contender, first_call


def floor_ms(contender: Contender, device: str) -> float:
    touched = tensors((contender.args, contender(), contender.seeds))
    return 1e3 * copy_seconds(sum(t.nbytes for t in touched), device)


def speedup(results: dict[str, dict], ours: str, peers: list[str], key: str = "ms") -> float:
    """Geometric mean of the best peer's figure over ours; 0 if ours failed anywhere."""
    if any(key not in rows[ours] for rows in results.values()):
        return 0.0
    return statistics.geometric_mean(
        max(min(rows[p][key] for p in peers if key in rows[p]), 1e-6) / max(rows[ours][key], 1e-6)
        for rows in results.values()
    )


def cell(row: dict) -> str:
    if row.keys() == {"ms"}:
        return f"{row['ms']:6.3f} ms"
    return row.get("failed") or f"{row['ms']:9.3f} ms {row['peak_mb']:7.1f} MB {row['first_s']:5.1f} s"


def line(name: str, rows: dict[str, dict], backends: list[str]) -> str:
    extras = [f"{extra} {cell(row).strip()}" for extra, row in rows.items() if extra not in backends]
    return " | ".join([f"{name:22}", *(cell(rows[backend]) for backend in backends), *extras])


def summary(group: str, results: dict[str, dict], ours: str, peers: list[str]) -> str:
    speed = f"{group}: {ours} is {speedup(results, ours, peers):.2f}x as fast as the best of {', '.join(peers)}"
    saving = speedup(results, ours, peers, "peak_mb")
    return f"{speed}, in {1 / saving:.2f}x the lowest peak memory" if saving else speed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="workload or group names")
    parser.add_argument("--backends", default="eager,inductor,graphkernel", help="the last is compared with the rest")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--target", default="auto", help="graphkernel's option of that name")
    parser.add_argument("--constant-indices", action="store_true", help="declare them so to graphkernel")
    parser.add_argument("--json", help="also write every figure to this file")
    options = parser.parse_args()
    backends = options.backends.split(",")
    size = Size(options.scale, options.device, getattr(torch, options.dtype))
    chosen = {n: w for n, w in WORKLOADS.items() if not options.only or {n, w.group} & set(options.only)}
    known = [*dict.fromkeys(w.group for w in WORKLOADS.values()), *WORKLOADS]
    if unknown := sorted(set(options.only) - set(known)):
        parser.error(f"no such workload: {', '.join(unknown)}; choose from {', '.join(known)}")
    use_this_checkout()
    print(f"{'call, peak, first call':22}", *(f"{b:>31}" for b in backends), sep=" | ")
    keep_freed_memory()
    results = {}
    for name, work in chosen.items():
        results[name] = race(
            work, size, backends, options.dynamic, options.target, constant_indices=options.constant_indices
        )
        print(line(name, results[name], backends), flush=True)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=1)
    *peers, ours = backends
    for group in dict.fromkeys(w.group for w in chosen.values()) if peers else ():
        rows = {n: r for n, r in results.items() if chosen[n].group == group}
        print(summary(group, rows, ours, peers))
    return int(any("failed" in rows[ours] for rows in results.values()))


if __name__ == "__main__":
    sys.exit(main())
