#!/usr/bin/env python3
"""Hold the Triton target against eager on small CPU tensors, with fixed and with symbolic shapes.

    on_ptx.py tools/sweep.py                    the kernel checks, and the segment and dense workloads
    on_ptx.py tools/sweep.py checks --scale=1   the kernel checks at the size that a GPU gets
    on_ptx.py --counters tools/sweep.py gcn     checks, workloads and groups by name

Without on_ptx.py the kernels run in Triton's interpreter.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import _paths  # noqa: F401
from checking import run_check
from checkout import use_this_checkout
from contender import Contender
from forms import Forms
from kernel_checks import CHECKS
from referee import referee
from verdicts import run_all
from workloads import WORKLOADS, Size, Workload

DEFAULT_WORDS = "checks", "segment", "dense"
#: With symbolic shapes, a workload is called again at this share of its size.
SECOND_SIZE = 0.37


class Case(NamedTuple):
    words: set[str]  # that select it
    title: str
    run: Callable[[], object]


def cases(scale: float) -> Iterator[Case]:
    for name, check in CHECKS.items():
        for dynamic in sorted({check.dynamic, True}):
            run = partial(run_check, replace(check, dynamic=dynamic), Size(scale))
            yield Case({"checks", name, name.partition("[")[0]}, f"{name} dynamic={dynamic}", run)
    settings = itertools.product(WORKLOADS.items(), ("float32", "bfloat16"), (False, True))
    for (name, work), dtype, dynamic in settings:
        size = Size(scale, "cpu", getattr(torch, dtype))
        yield Case({work.group, name}, f"{name}[{dtype}] dynamic={dynamic}", partial(run_workload, work, size, dynamic))


def run_workload(work: Workload, size: Size, dynamic: bool) -> None:
    torch.compiler.reset()
    for share in (1, SECOND_SIZE) if dynamic else (1,):
        torch.manual_seed(0)
        fn, args = work.build(replace(size, scale=share * size.scale))
        contender = Contender(fn, args, work.train, "graphkernel", dynamic, "triton")
        referee(fn, args, work.train, size.dtype)(contender.observed() + contender.observed_anew())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="checks, a group of workloads, or the name of a program")
    parser.add_argument("--scale", type=float, default=0.02, help="default %(default)s")
    parser.add_argument("--wide", action="store_true", help="force 64-bit index arithmetic")
    options = parser.parse_args()
    known, wanted = list(cases(options.scale)), set(options.words or DEFAULT_WORDS)
    if unknown := wanted.difference(*(case.words for case in known)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    use_this_checkout()
    with Forms(wide=options.wide).everywhere():
        return run_all((case.title, case.run) for case in known if case.words & wanted)


if __name__ == "__main__":
    sys.exit(main())
