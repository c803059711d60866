#!/usr/bin/env python3
"""Time whole programs from other libraries beside eager.

    whole_programs.py                               all of them, through gk_backend.compile
    whole_programs.py sevennet --front graphkernel  one, through torch.compile with that backend
    whole_programs.py --device cuda --scale 16
    whole_programs.py --target triton --scale 0.02 --only check

Each step has new inputs. The first steps compile, and are checked against eager; the later ones are timed in turns.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import warnings
from functools import partial

import torch

from checkout import use_this_checkout
from contender import front
from measure import keep_freed_memory, peak_bytes, seconds
from programs import PROGRAMS, STEPS, Compile, Step
from referee import WrongValues, describe
from workloads import Size

#: Of each result, as a share of its norm.
TOLERANCE = 1e-3
#: A result that is this much smaller than the largest may be all rounding, as the gradient of a bias before a norm is.
NEGLIGIBLE = 1e-4


def check(got: list[torch.Tensor], want: list[torch.Tensor]) -> None:
    if [(each.layout, each.shape) for each in got] != [(each.layout, each.shape) for each in want]:
        raise WrongValues("the results differ in count, layout or shape")
    norms = [((a - b).to_dense().norm(), b.to_dense().norm()) for a, b in zip(got, want, strict=True)]
    floor = NEGLIGIBLE * max(size for _, size in norms)
    for position, (gap, size) in enumerate(norms):
        if not gap <= TOLERANCE * max(size, floor):
            raise WrongValues(f"result {position} is off by {gap / size:.1e}")


def measure(name: str, compiled: Compile, size: Size, checked: int, only: str | None) -> dict[str, float]:
    def build(wrap: Compile) -> Step:
        torch.manual_seed(0)
        return PROGRAMS[name](wrap, size)

    torch.compiler.reset()
    ours, eager, first = build(compiled), build(lambda model: model), 0.0
    for number in range(checked):
        got: list[torch.Tensor] = []
        first += seconds(partial(lambda found, at: found.extend(ours(at)), got, number), size.device)
        if only != "launch":
            check(got, eager(number))
    if only:
        return {"first_s": first}
    turns = [[seconds(partial(step, n), size.device) for step in (eager, ours)] for n in range(checked, STEPS)]
    slow, fast = map(statistics.median, zip(*turns, strict=True))
    memory = peak_bytes(partial(ours, 0), size.device) / peak_bytes(partial(eager, 0), size.device)
    return {"eager_ms": 1e3 * slow, "ms": 1e3 * fast, "speedup": slow / fast, "memory": memory, "first_s": first}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(PROGRAMS))
    parser.add_argument("--front", default="gk", help="`gk` for gk_backend.compile, or a backend of torch.compile")
    parser.add_argument("--target", default="auto", help="graphkernel's option of that name")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="of the atoms, molecules, graphs or samples")
    parser.add_argument("--checked", type=int, default=4, choices=range(1, STEPS), metavar="STEPS")
    parser.add_argument("--only", choices=["check", "launch"], help="time nothing; `launch` is for tools/hollow")
    parser.add_argument("--json", help="also write every figure to this file")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(PROGRAMS)):
        parser.error(f"no such program: {', '.join(unknown)}; choose from {', '.join(PROGRAMS)}")
    use_this_checkout()
    keep_freed_memory()
    warnings.filterwarnings("ignore", module="(?!gk_backend)")
    size, compiled = Size(options.scale, options.device), front(options.front, options.target)
    results: dict[str, dict] = {}
    for name in options.names or PROGRAMS:
        try:
            results[name] = measure(name, compiled, size, options.checked, options.only)
            print(f"{name:22}", *(f"{key} {value:.2f}" for key, value in results[name].items()), sep="   ", flush=True)
        except Exception as failure:
            results[name] = {"failed": describe(failure)}
            print(f"{name:22}   {describe(failure)}", flush=True)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=1)
    if ratios := [row["speedup"] for row in results.values() if "speedup" in row]:
        print(
            f"{statistics.geometric_mean(ratios):.2f}x eager over {len(ratios)} programs, at least {min(ratios):.2f}x"
        )
    return int(any("failed" in row for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
