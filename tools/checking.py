"""Runs one of `kernel_checks`: it must do as eager does, with the kinds of kernel that it is there for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch

import gk_backend
from contender import tensors
from forms import Forms
from gk_backend.base import placement
from gk_backend.inspector.display import Report
from gk_backend.ir import ops
from gk_backend.runtime.target import Source
from gk_backend.targets.triton.target import TritonTarget
from referee import layouts
from stand_in_driver import under_hollow
from workloads import Size

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
#: A share of random events may be this many standard deviations off.
DEVIATIONS = 6
DROPPED = 0.25
FEW_ROWS = 128
DECIDING_STAGES = "segment_atomic_add", "split_reductions", "integer_extremes", "place_convolutions", "merge_products"
#: Kinds of kernel, each with the text that shows it in the source.
MARKS = {
    "64-bit": "tl.program_id(0).to(tl.int64)",
    "atomics": "atomic_",
    "combined runs": "gk.find_runs",
    "online softmax": "gk.exponentials_step",
    "products": "tl.dot(",
    "products across": "tl.trans(",
    "random bits": "gk.random_bits",
    "scan": "tl.associative_scan",
    "tf32": 'input_precision="tf32"',
}

Function = Callable[..., Any]
#: A function, and the arguments of each call.
Program = tuple[Function, list[tuple[Any, ...]]]


@dataclass(frozen=True)
class Check:
    build: Callable[[Size], Program]
    dtype: torch.dtype
    #: What must have been generated, in the words of `generated_kinds`.
    needs: tuple[str, ...] = ()
    replays: int = 0  # CUDA graphs that the last call must replay
    exact: bool = False
    dynamic: bool = False
    deterministic: bool = False
    tf32: bool = False
    raises: bool = False
    drops: bool = False  # the function gives two dropouts of ones, and eager's masks need not be ours
    mode: str = "default"


def run_check(case: Check, size: Size) -> dict[str, Any]:
    """What was generated for a program; raises unless the check passes."""

    def build() -> Program:
        torch.manual_seed(0)
        return case.build(replace(size, dtype=case.dtype))

    torch.compiler.reset()
    (eager, eager_calls), (fn, calls) = build(), build()
    options: dict[str, Any] = {"strict": True, "target": "triton", "mode": case.mode}
    compiled = torch.compile(fn, backend="graphkernel", dynamic=case.dynamic, fullgraph=True, options=options)
    # Only a GPU has room for tensors that need 64-bit offsets.
    wide = "64-bit" in case.needs and size.device == "cpu"
    # Nor has a CPU the time for as many rows as it takes to be worth a kernel of tiles.
    fewest_rows = FEW_ROWS if size.device == "cpu" else placement.FEWEST_GPU_ROWS
    masks: list[torch.Tensor] = []
    with (
        gk_backend.record() as report,
        Forms(wide=wide).everywhere(),
        patch.object(placement, "FEWEST_GPU_ROWS", fewest_rows),
        _matmul_precision("tf32" if case.tf32 else "ieee"),
        _watched(TritonTarget, "build") as builds,
        _watched(torch.cuda.CUDAGraph, "replay") as replays,
    ):
        for eager_args, args in zip(eager_calls, calls, strict=True):
            replays.clear()
            if case.raises:
                _assert_rejected(compiled, args)
            elif case.drops:
                masks.append(_assert_drops(compiled, args[0], masks))
            else:
                _assert_like_eager(case, compiled, args, _observe(eager, eager_args))
    kinds = generated_kinds(report, [source for _, sources in builds for source in sources])
    launches = sum(graph.launches for graph in report.graphs)
    assert launches, "no kernel was generated"
    assert kinds >= set(case.needs), f"needs {', '.join(case.needs)}, but generated {', '.join(sorted(kinds))}"
    if size.device == "cuda" and case.replays:
        assert len(replays) == case.replays, f"the last call replayed {len(replays)} of {case.replays} CUDA graphs"
    left = {str(call.op) for graph in report.graphs for call in graph.library_calls}
    return {"launches": launches, "kinds": sorted(kinds), "replays": len(replays), "library_calls": sorted(left)}


def generated_kinds(report: Report, sources: Sequence[Source]) -> set[str]:
    """Verdicts of passes, library calls, keys of MARKS, roles of axes, "packed", "long segments"."""
    decisions = [decision for graph in report.graphs for decision in graph.decisions]
    kinds = {decision.verdict for decision in decisions if decision.stage in DECIDING_STAGES}
    kinds |= {str(call.op) for graph in report.graphs for call in graph.library_calls}
    parts = (part for graph in report.graphs for kernel in graph.kernels for part in kernel.unit.parts)
    if any(
        isinstance(node.op, ops.Segment) and node.op.typical for part in parts for node in part.graph.ordered_nodes()
    ):
        kinds.add("long segments")
    for source in sources:
        kinds |= {kind for kind, mark in MARKS.items() if mark in source.text.partition("@triton.jit")[2]}
        kinds |= {str(dimension.role) for tiling in source.launch.tilings for dimension in tiling.dimensions}
        kinds |= {"packed"} if len(source.launch.tilings) > 1 else set()
    return kinds


@contextmanager
def _watched(owner: type, name: str) -> Iterator[list[tuple[Any, ...]]]:
    """Collects the arguments of each call of a method."""
    calls: list[tuple[Any, ...]] = []
    method = getattr(owner, name)

    def watching(*arguments: Any) -> Any:
        calls.append(arguments)
        return method(*arguments)

    with patch.object(owner, name, watching):
        yield calls


def _has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cuda and under_hollow())


def _observe(fn: Function, args: tuple[Any, ...]) -> list[torch.Tensor]:
    """Results, gradients of the arguments that require them, and the arguments afterwards."""
    results = tensors(fn(*args))
    gradients: Sequence[torch.Tensor] = ()
    if leaves := [t for t in tensors(args) if t.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randint(-2, 3, t.shape, generator=generator).to(t) for t in results]
        gradients = torch.autograd.grad(results, leaves, seeds)
    return [t.detach() for t in (*results, *gradients, *tensors(args))]


def _assert_like_eager(case: Check, compiled: Function, args: tuple[Any, ...], expected: list[torch.Tensor]) -> None:
    with _determinism(case.deterministic):
        found = _observe(compiled, args)
        assert layouts(found) == layouts(expected), "the results differ in count, shape, dtype or strides"
        for got, want in zip(found, expected, strict=True):
            _assert_close(got, want, 0 if case.exact else TOLERANCE.get(want.dtype, 0))
        if case.deterministic:
            first = [t.clone() for t in found]  # a replay overwrites its results
            for _ in range(3):
                again = _observe(compiled, args)
                assert all(map(torch.equal, again, first)) or not _has_values(first[0]), "the bits changed between runs"
    torch.compiler.cudagraph_mark_step_begin()


def _assert_close(got: torch.Tensor, want: torch.Tensor, rtol: float) -> None:
    if not torch.equal(got, want) and _has_values(got):  # `equal` needs far less memory
        atol = rtol * want.nan_to_num(0, 0, 0).abs().max().item() if rtol else 0
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def _assert_drops(compiled: Function, ones: torch.Tensor, earlier: Sequence[torch.Tensor]) -> torch.Tensor:
    """Gives the first mask, which must be independent of the second, of its own neighbours and of `earlier`."""
    torch.compiler.cudagraph_mark_step_begin()
    results = compiled(ones)
    first, second = (result.detach().clone() for result in results)  # a replayed backward may reuse their memory
    (gradient,) = torch.autograd.grad(results, ones, [ones.detach(), -4 * ones.detach()])
    mask, keep = (first != 0).double(), 1 - DROPPED
    others = (second != 0).double(), mask.roll(1, 0), mask.roll(1, 1), *earlier
    _assert_close(first, (mask / keep).to(ones.dtype), TOLERANCE[ones.dtype])
    _assert_close(gradient, first - 4 * second, TOLERANCE[ones.dtype])
    for events, chance in (mask, keep), *((mask * other, keep**2) for other in others):
        share, spread = events.mean().item(), math.sqrt(chance * (1 - chance) / events.numel())
        is_likely = abs(share - chance) < DEVIATIONS * spread
        assert is_likely or not _has_values(ones), f"a share of {share:.3f} is kept, not {chance:.3f}"
    return mask


def _assert_rejected(compiled: Function, args: tuple[Any, ...]) -> None:
    try:
        compiled(*args).cpu()  # a device assertion shows only once the host waits
    except (IndexError, RuntimeError) as error:
        is_rejection = "device-side assert" in str(error) or "out of range" in str(error)
        if isinstance(error, torch._dynamo.exc.TorchDynamoException) or not is_rejection:
            raise
    else:
        assert not _has_values(args[0]), "returned a value"


@contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def _matmul_precision(wanted: str) -> Iterator[None]:
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, wanted
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
