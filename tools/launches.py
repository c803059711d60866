#!/usr/bin/env python3
"""Count the launches and the memory traffic of workloads as planned for an H100. It needs no GPU.

    launches.py                 the segment and dense groups; the exit status is 1 if they are over budget
    launches.py gcn model       workloads and groups by name

A library call counts as one launch. Traffic counts each operand of each launch once, and twice where it is updated.
"""

from __future__ import annotations

import argparse
import math
import sys

import _paths  # noqa: F401

# isort: split
from tabulate import tabulate

from checkout import use_this_checkout
from gk_backend.inspector.report import GraphReport
from gk_backend.ir.graph import Node
from gk_backend.program.steps import Call, Copy, Launch, names_used
from gk_backend.symbolic import sizes
from planning import chosen, planned, require_cuda
from rehearsal import rehearsed

GROUPS, SCALE, BUDGET = ["segment", "dense"], 16, 52


def traffic(graph: GraphReport) -> int:
    program = graph.program
    assert program is not None
    values = program.values()

    def stored(value: Node) -> int:
        if value.strides is None:
            return 0
        counts = (sizes.hint(n, program.hints) for n, step in zip(value.shape, value.strides, strict=True) if step != 0)
        return math.prod(counts) * value.dtype.itemsize

    names: list[str] = []
    for step in program.steps:
        if isinstance(step, Launch):
            names += [*set(step.reads), *step.writes]
        elif isinstance(step, Call):
            names += [*step.operands, step.value.name]
        elif isinstance(step, Copy):
            names += names_used(step)
    return sum(stored(values[name]) for name in names)


def outline(graphs: list[GraphReport]) -> list[tuple]:
    """What two plans must share to count as the same: launches, library calls, scatter strategies and splits."""
    stages = ("segment_atomic_add", "split_reductions")
    return [
        (graph.launches, len(graph.library_calls), sorted(d.verdict for d in graph.decisions if d.stage in stages))
        for graph in graphs
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="names of workloads or groups")
    parser.add_argument("--run", action="store_true", help="also run each plan small, and check it against eager")
    options = parser.parse_args()
    require_cuda()
    use_this_checkout()
    only, rows, failed = options.only, [], False
    for name, work in chosen(only or GROUPS).items():
        graphs = planned(work, SCALE)
        if options.run and (small := outline(rehearsed(work, SCALE))) != outline(graphs):
            print(f"{name} is planned as {outline(graphs)}, but ran as {small}")
            failed = True
        calls = sum(len(graph.library_calls) for graph in graphs)
        rows.append([name, calls + sum(graph.launches for graph in graphs), calls, sum(map(traffic, graphs)) / 1e6])
    totals = [sum(column) for column in list(zip(*rows, strict=True))[1:]]
    print(tabulate([*rows, ["total", *totals]], ["workload", "launches", "of them library", "MB"], floatfmt=".1f"))
    if not only and totals[0] > BUDGET:
        print(f"That is over the budget of {BUDGET} launches.")
        failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
