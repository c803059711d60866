#!/usr/bin/env python3
"""Time the first call of a workload in a new process, with empty caches and then with filled ones.

    coldstart.py bert llama_train pyg_gat_train

Each process first compiles a one-line function, so one-time set-up is shown
apart. `aot_eager` generates no code: it is the floor that tracing alone costs.
"""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import tempfile

import torch

from contender import Contender
from measure import seconds
from workloads import WORKLOADS, Size

CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "GK_CACHE_DIR"


def child(name: str, backend: str, device: str, scale: float) -> None:
    fn, args = WORKLOADS[name].build(Size(scale, device))
    importlib.import_module("torch._dynamo")  # every backend pays for this; its own import counts as set-up
    setup = seconds(lambda: torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(8, device=device)), device)
    print(setup, seconds(Contender(fn, args, WORKLOADS[name].train, backend), device))


def first_calls(name: str, backend: str, device: str, scale: float) -> tuple[float, float, float]:
    """Seconds for set-up, for the cold first call and for the warm first call."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {key: os.path.join(folder, key) for key in CACHES}
        command = [
            sys.executable,
            __file__,
            name,
            "--backends",
            backend,
            f"--device={device}",
            f"--scale={scale}",
            "--child",
        ]
        runs = [subprocess.run(command, env=env, capture_output=True, text=True, check=False) for _ in range(2)]
    for run in runs:
        if run.returncode:
            sys.exit(f"{run.stderr}{name} failed with {backend} (exit status {run.returncode})")
    (setup, cold), (_, warm) = (map(float, run.stdout.split()[-2:]) for run in runs)
    return setup, cold, warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=WORKLOADS, metavar="workload")
    parser.add_argument("--backends", default="aot_eager,inductor,graphkernel")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(options.names[0], options.backends, options.device, options.scale)
    for name in options.names:
        for backend in options.backends.split(","):
            setup, cold, warm = first_calls(name, backend, options.device, options.scale)
            print(f"{name:16} {backend:12} set-up {setup:5.1f} s   cold {cold:5.1f} s   warm {warm:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
