#!/usr/bin/env python3
"""Time the host's share of a compiled call on CUDA tensors, at sizes that it has seen and at new ones.

    tools/hollow python benchmarks/host_time.py [WORKLOAD ...]

Under `hollow` no kernel runs, so a real driver's own time is not included.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tabulate import tabulate

from checkout import use_this_checkout
from workloads import WORKLOADS, Size, Workload

BACKENDS = "inductor", "graphkernel"
DEFAULT = "gcn", "gcn_train", "gat", "add_rms_norm", "layer_norm_train", "masked_softmax"
SCALE, CALLS = 0.25, 300

Arguments = Sequence[torch.Tensor]


def growing(work: Workload) -> tuple[Callable[..., Any], list[Arguments]]:
    """The function, and arguments whose scaled sizes differ from call to call."""
    (fn, args), (_, others) = (work.build(Size(scale, "cuda")) for scale in (SCALE, 2 * SCALE))

    def resized(step: int, given: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        shape = [size if size == twice else size + step for size, twice in zip(given.shape, other.shape, strict=True)]
        return given.new_zeros(shape).requires_grad_(given.requires_grad)

    return fn, [[resized(step, *pair) for pair in zip(args, others, strict=True)] for step in range(1, CALLS + 1)]


def microseconds(compiled: Callable[..., Any], args: Arguments) -> float:
    leaves = [tensor for tensor in args if tensor.requires_grad]
    start = time.perf_counter()
    result = compiled(*args)
    if leaves:
        torch.autograd.grad(result, leaves, result.detach())
    return (time.perf_counter() - start) * 1e6


def measured(work: Workload) -> list[float]:
    """Medians for each backend: at new sizes, then at sizes that were just seen."""
    torch.compiler.reset()
    fn, calls = growing(work)
    compiled = [torch.compile(fn, backend=backend, dynamic=True) for backend in BACKENDS]
    # The backends take turns. Medians leave out the calls that compile, or that grow the allocator's pool.
    times = [[microseconds(each, args) for _ in ("new", "seen") for each in compiled] for args in calls]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=DEFAULT)
    names = parser.parse_args().names
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; run it under tools/hollow")
    use_this_checkout()
    rows = {name: measured(WORKLOADS[name]) for name in names}
    columns = [f"{backend}, {sizes}" for sizes in ("new", "seen") for backend in BACKENDS]
    print(tabulate([[name, *row] for name, row in rows.items()], ["us a call", *columns], floatfmt=".0f"))


if __name__ == "__main__":
    main()
