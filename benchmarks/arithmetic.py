#!/usr/bin/env python3
"""Give the times of a race on the CPU as shares of its measured arithmetic peak.

    python benchmarks/race.py model --json results.json && python benchmarks/arithmetic.py results.json

It counts the multiply-adds of eager's products, convolutions and attention. Those with a convolution's padding count,
and so do those that a causal mask discards.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from checkout import use_this_checkout
from contender import Contender
from microkernel import built, peak_task
from workloads import WORKLOADS, Size

ROUNDS = 200


def operations(name: str) -> int:
    work = WORKLOADS[name]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Contender(*work.build(Size(1.0)), work.train, "eager")()
    return counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="of race.py, in float32 and at its default scale")
    results = json.loads(parser.parse_args().results.read_text("utf-8"))
    use_this_checkout()
    torch.backends.mha.set_fastpath_enabled(False)  # its products would not be counted
    task = peak_task(built(torch.float32), torch.float32)
    peak = torch.get_num_threads() * max(task.rate() for _ in range(ROUNDS))
    print(f"peak: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads")
    rows = []
    for name, backends in results.items():
        if WORKLOADS[name].group != "model":
            continue
        count = operations(name)
        shares = {backend: f"{1e3 * count / peak / row['ms']:.0%}" for backend, row in backends.items() if "ms" in row}
        rows.append({"workload": name, "GFLOP": f"{count / 1e9:.1f}", **shares})
    print(tabulate(rows, "keys", stralign="right"))


if __name__ == "__main__":
    main()
