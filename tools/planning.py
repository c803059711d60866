"""Plans a workload for an H100 on a machine that need not have one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import gk_backend
from gk_backend.backend import plan_only
from gk_backend.base.options import Options
from gk_backend.inspector.report import GraphReport
from stand_in_driver import under_hollow
from workloads import WORKLOADS, Size, Workload

OPTIONS = {"strict": True, "target": "triton"}


class _Planned(Exception):
    """Ends a call whose graph could not run: some ops ask for the device even of fake tensors."""


def require_cuda() -> None:
    """Without a device, the script starts again under `hollow`."""
    if not torch.cuda.is_available():
        if under_hollow():
            sys.exit("PyTorch finds no CUDA device even under hollow; is CUDA_VISIBLE_DEVICES empty?")
        hollow = str(Path(__file__).with_name("hollow"))
        os.execv(hollow, [hollow, sys.executable, *sys.orig_argv[1:]])


def chosen(names: Sequence[str]) -> dict[str, Workload]:
    """The workloads with these names or in these groups; with no name, all."""
    known = [*dict.fromkeys(work.group for work in WORKLOADS.values()), *WORKLOADS]
    if unknown := set(names).difference(known):
        raise SystemExit(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}")
    return {name: work for name, work in WORKLOADS.items() if not names or {name, work.group} & set(names)}


def planned(
    work: Workload, scale: float, dtype: torch.dtype = torch.float32, dynamic: bool = False
) -> list[GraphReport]:
    """From fake CUDA tensors, which trace to other ops than CPU tensors. Autograd asks their device for its streams."""
    torch.compiler.reset()
    with torch.set_grad_enabled(work.train):
        if work.group in ("graph", "force"):  # their graphs break, and fake tensors cannot get past that
            fn, args = work.build(Size(1, "cpu", dtype))
            return gk_backend.explain(fn, *args, options=OPTIONS, dynamic=dynamic).graphs
        fn, args = _built(work, Size(scale, "cuda", dtype))
        with gk_backend.record() as report, suppress(_Planned):
            torch.compile(fn, backend=_plan_and_stop, dynamic=dynamic, fullgraph=True)(*args)
    return report.graphs


def _built(work: Workload, size: Size) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), patch.object(torch.nn.Module, "_apply", _convert_tensors):
            return work.build(size)
    except DataDependentOutputException:  # a layer's constructor reads a tensor
        return work.build(size)


def _plan_and_stop(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    plan_only(module, inputs, Options.parse(OPTIONS))

    def stop(*_: Any) -> None:
        raise _Planned

    return stop


def _convert_tensors(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """`Module.to` converts in place, which fake tensors refuse."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(convert(weight.detach()), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))
    return model
