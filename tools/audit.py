#!/usr/bin/env python3
"""Compile the workloads' kernels for an H100, and look for faults in the machine code. It needs no GPU.

    audit.py                               every workload, in float32 and bfloat16, static and dynamic
    audit.py dense gcn --dtype=bfloat16    workloads and groups by name

One kernel of each kind is also compiled for sm_80, sm_100 and gfx942. The exit status is 1 if there is a fault.
"""

from __future__ import annotations

import argparse
import itertools
import math
import re
import sys
from collections.abc import Hashable, Iterator

import torch
from triton.backends.compiler import GPUTarget

import _paths  # noqa: F401
from checkout import use_this_checkout
from gk_backend.base.errors import CompileError
from gk_backend.inspector.report import GraphReport
from gk_backend.program.steps import Launch, Program
from gk_backend.runtime.target import Source
from gk_backend.symbolic import sizes
from gk_backend.targets.triton.compiled import machine_code
from gk_backend.targets.triton.target import TritonTarget
from machine_code import MachineCode
from planning import chosen, planned, require_cuda
from referee import describe
from workloads import Workload

OTHER_GPUS = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 100, 32), GPUTarget("hip", "gfx942", 64)
MUST_BE_FUSED = re.compile(r"norm|softmax")
GPU_SCALE = 16


def unfused(graphs: list[GraphReport]) -> list[str]:
    ops = {call.op for graph in graphs for call in graph.library_calls}
    return [f"{op} is a library call" for op in sorted(ops) if MUST_BE_FUSED.search(op)]


def kind_of(source: Source) -> Hashable:
    features = r"tl\.atomic_\w+|gk\.atomic_\w+|associative_scan|tl\.sum|tl\.reduce|tl\.dot|gk\.clamp|for |if |bfloat16"
    return frozenset(re.findall(features, source.text.partition("@triton.jit")[2]))


def portability(source: Source) -> Iterator[str]:
    for gpu in OTHER_GPUS:
        try:
            machine_code(source, gpu)
        except CompileError as error:
            yield f"does not compile for {gpu.arch}: {describe(error)}"


def largest_buffer(launch: Launch, program: Program) -> int:
    values = program.values()
    return max(math.prod(sizes.hint(n, program.hints) for n in values[name].shape) for name in launch.buffers)


class Audit:
    def __init__(self, other_gpus: bool) -> None:
        self.other_gpus = other_gpus
        self.kinds: set[Hashable] = set()
        self.kernels = 0

    def workload(self, work: Workload, dtype: torch.dtype, dynamic: bool) -> list[str]:
        """Prints a line for each kernel, and returns the faults."""
        graphs = planned(work, GPU_SCALE, dtype, dynamic)
        faults = unfused(graphs)
        for program in (graph.program for graph in graphs if graph.program):
            for launch in {launch.unit: launch for launch in program.launches}.values():
                faults += [f"{launch.unit.kernel.name}: {fault}" for fault in self._launch(launch, program)]
        return faults

    def _launch(self, launch: Launch, program: Program) -> list[str]:
        kernel, target = launch.unit.kernel, TritonTarget(launch.unit.machine)
        source = target.generate(kernel, target.variant(kernel, kernel.hints))
        code = MachineCode(kernel, source, machine_code(source), largest_buffer(launch, program))
        widths = "/".join(map(str, sorted({op.bytes for op in code.accesses})))
        print(
            f"  {kernel.name[:56]:56} {code.compiled.metadata.num_warps:2} warps "
            f"{code.resources['REG']:3} registers {code.compiled.metadata.shared:6} B shared   accesses of {widths} B"
        )
        is_new_kind = kind_of(source) not in self.kinds
        self.kinds.add(kind_of(source))
        self.kernels += 1
        return [*code.faults(), *(portability(source) if is_new_kind and self.other_gpus else ())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="names of workloads or groups")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: both")
    parser.add_argument("--shapes", choices=["static", "dynamic"], help="default: both")
    parser.add_argument("--sm90-only", action="store_true", help="skip the other GPUs")
    options = parser.parse_args()
    require_cuda()
    use_this_checkout()
    dtypes = [options.dtype] if options.dtype else ["float32", "bfloat16"]
    shapes = [options.shapes] if options.shapes else ["static", "dynamic"]
    audit, faults = Audit(not options.sm90_only), []
    for (name, work), dtype, shape in itertools.product(chosen(options.only).items(), dtypes, shapes):
        print(title := f"{name}[{dtype}, {shape}]", flush=True)
        try:
            found = audit.workload(work, getattr(torch, dtype), shape == "dynamic")
        except Exception as error:
            found = [describe(error, 400)]
        print("".join(f"  FAULT {fault}\n" for fault in found), end="", flush=True)
        faults += [f"{title} {fault}" for fault in found]
    print(*faults, f"{audit.kernels} kernels of {len(audit.kinds)} kinds, {len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
