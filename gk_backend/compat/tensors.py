"""Allocation and views at a fraction of the dispatcher's cost."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

#: (shape, strides, dtype) -> a new CPU tensor.
empty_cpu = _guards._empty_strided_cpu
#: The same on the current CUDA device.
empty_cuda = _guards._empty_strided_cuda
#: (tensor, shape, strides, added offset) -> a tensor on the same storage.
reinterpret = _guards._reinterpret_tensor
#: (condition, message): fails without waiting for the device.
assert_on_device = torch._assert_async


def version(tensor: torch.Tensor) -> int:
    """Counts the writes that PyTorch has seen; an inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version


def current_gpu_query() -> Callable[[], int]:
    """A build of torch for CPUs lacks this function."""
    return getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor with the version counter of `tensor` and its views, which keeps none of their memory alive."""
    with torch.inference_mode(tensor.is_inference()):
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
    return witness


def share_a_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a write to one counts as a write to the other."""
    if first.is_inference() or second.is_inference():
        return first.is_inference() == second.is_inference()
    before = second._version
    with torch.autograd._unsafe_preserve_version_counter(first):
        torch.autograd.graph.increment_version(first)
        return second._version != before


def tracked_view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """As `reinterpret`, but with the version counter of `base`."""
    return base.detach().as_strided(shape, strides, base.storage_offset() + offset).detach()


def holds_alone(tensor: torch.Tensor) -> bool:
    """Whether the tensor fills memory that PyTorch allocated, and that no other tensor, array or process can see."""
    if _holders(tensor) != _ONE_HOLDER:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and not (tensor.is_cpu and storage.is_shared())


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    """Tensors count in C++. All who have the storage itself share one Python object."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_ONE_HOLDER = _holders(empty_cpu((1,), (1,), torch.float32))
