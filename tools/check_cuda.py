#!/usr/bin/env python3
"""Follow real CUDA tensors through the allocator, autograd, streams and CUDA graph trees. No value is checked.

tools/hollow python tools/check_cuda.py [NAME ...] [--backend inductor]
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import reset_cudagraph_trees

import _paths  # noqa: F401
from checkout import use_this_checkout
from gk_backend import constant_index
from stand_in_driver import hollow_count, under_hollow
from verdicts import run_all

#: `torch.compile` with the backend that is checked. It takes a function and perhaps a mode.
Compile = Callable[..., Callable[..., torch.Tensor]]
CHECKS: dict[str, Callable[[Compile], None]] = {}


def check(function: Callable[[Compile], None]) -> None:
    CHECKS[function.__name__] = function


def counts() -> Counter[str]:
    waits = hollow_count("waits") + hollow_count("stream_waits")
    return Counter(kernels=hollow_count("triton_launches"), replays=hollow_count("graph_launches"), waits=waits)


def last_of(
    steps: int, fn: Callable[..., torch.Tensor], *args: torch.Tensor, leaves: Sequence[torch.Tensor] = ()
) -> Counter[str]:
    """What the last of some calls asked of the device. With `leaves`, each call is a training step."""
    for _ in range(steps):
        before, result = counts(), fn(*args)
        for leaf in leaves:
            leaf.grad = None
        if leaves:
            result.sum().backward()
    return counts() - before


def randn(*shape: int, grad: bool = False) -> torch.Tensor:
    return torch.randn(shape, device="cuda", requires_grad=grad)


@check
def default_mode_launches_without_waiting(compile: Compile) -> None:
    x = randn(8, 70, grad=True)
    did = last_of(3, compile(lambda x: (x * 2).softmax(1)), x, leaves=[x])
    assert did["kernels"] >= 2 and not did["waits"], did


@check
def inference_replays(compile: Compile) -> None:
    did = last_of(4, compile(lambda x: (x * 2).softmax(1), mode="reduce-overhead"), randn(8, 70))
    assert did == Counter(replays=1), did


@check
def training_with_dropout_replays(compile: Compile) -> None:
    w = randn(70, grad=True)
    did = last_of(5, compile(lambda x: F.dropout(x * w, 0.1), mode="reduce-overhead"), randn(8, 70), leaves=[w])
    assert did == Counter(replays=2), did


@check
def replayed_backward_copies_no_weight(compile: Compile) -> None:
    counters.clear()
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64, device="cuda"), nn.GELU())))
    did = last_of(5, compile(net, mode="reduce-overhead"), randn(8, 64), leaves=list(net.parameters()))
    copied = counters["inductor"]["cudagraph_recorded_non_static_inputs"]
    assert did["replays"] == 2 and copied <= 2, (did, copied)


@check
def masked_assignment_is_not_captured(compile: Compile) -> None:
    def fn(x: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        x = x * 2
        x[mask] = rows
        return x + 1

    did = last_of(4, compile(fn, mode="reduce-overhead"), randn(8, 70), torch.zeros(8).bool().cuda(), randn(70))
    assert did["kernels"] or did["replays"], did


@check
def constant_index_under_replay(compile: Compile) -> None:
    index = constant_index(torch.zeros(5000, dtype=torch.long, device="cuda"))
    torch.use_deterministic_algorithms(True)
    try:
        fn = compile(lambda m, i: m.new_zeros(100, 16).index_add(0, i, m * 2), mode="reduce-overhead")
        did = last_of(4, fn, randn(5000, 16), index)
    finally:
        torch.use_deterministic_algorithms(False)
    assert did["kernels"] or did["replays"], did


@torch.library.custom_op("hollow::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class OpaqueBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return twice(gradient)


@check
def forward_replays_though_backward_may_not(compile: Compile) -> None:
    w = randn(70, grad=True)
    fn = compile(lambda x: OpaqueBackward.apply(x * w).cos(), mode="reduce-overhead")
    did = last_of(8, fn, randn(8, 70), leaves=[w])
    assert did["replays"] and not did["waits"], did


@check
def work_stays_on_the_programs_stream(compile: Compile) -> None:
    side = torch.cuda.Stream()

    def fn(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(side):
            return (x * 2).softmax(1)

    did = last_of(2, compile(fn), randn(8, 70))
    assert did["kernels"], "no kernel was generated"
    assert hollow_count("last_stream") == side.cuda_stream, "launched on another stream"


def compiler(backend: str) -> Compile:
    def compile(fn: Callable[..., torch.Tensor], mode: str = "default") -> Callable[..., torch.Tensor]:
        if backend == "graphkernel":
            return torch.compile(fn, backend=backend, options={"strict": True, "mode": mode})
        return torch.compile(fn, backend=backend, mode=mode)

    return compile


def run_afresh(name: str, backend: str) -> None:
    torch.compiler.reset()
    reset_cudagraph_trees()
    CHECKS[name](compiler(backend))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--backend", default="graphkernel")
    options = parser.parse_args()
    if unknown := set(options.names) - CHECKS.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(CHECKS)}")
    if not under_hollow():
        parser.error("run this under tools/hollow")
    use_this_checkout()
    return run_all((name, partial(run_afresh, name, options.backend)) for name in options.names or CHECKS)


if __name__ == "__main__":
    sys.exit(main())
