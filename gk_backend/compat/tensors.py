"""Allocation and views at a fraction of the dispatcher's cost."""

from __future__ import annotations

import torch

_guards = torch._C._dynamo.guards

#: (shape, strides, dtype) -> a new CPU tensor.
empty_cpu = _guards._empty_strided_cpu
#: (tensor, shape, strides, added offset) -> a tensor on the same storage.
reinterpret = _guards._reinterpret_tensor
