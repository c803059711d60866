"""Timing: cheap ranges in `torch.profiler`, and a way out of the dispatch modes that would slow every op."""

from __future__ import annotations

import torch
from torch.autograd import profiler
from torch.utils._python_dispatch import _disable_current_modes

#: name -> a context manager that shows as an op.
named_range = torch._C._profiler._RecordFunctionFast
without_dispatch_modes = _disable_current_modes


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
