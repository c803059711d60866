"""Ranges in `torch.profiler`, at a fraction of the cost of `record_function`."""

from __future__ import annotations

import torch
from torch.autograd import profiler

#: name -> a context manager that shows as an op.
named_range = torch._C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
