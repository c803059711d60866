"""Holds a compiled program against eager PyTorch, which is the specification."""

import contextlib
import copy
import math
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import gk_backend
from gk_backend.pipeline import driver

both_kinds_of_size = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def check(
    fn,
    *args,
    target="auto",
    dynamic=False,
    grad=False,
    exact=False,
    options=None,
    fullgraph=True,
    rtol=None,
    atol=None,
    gradient_strides=False,
):
    """Run `fn` eagerly and compiled, assert that nobody could tell the two apart, and return the report.

    `fn` may be a module; its parameters and buffers then count as inputs. With `grad`, gradients are compared
    for the arguments that require them or, if none does, for every floating-point argument.
    """
    torch.compiler.reset()
    eager_fn, own_fn = (copy.deepcopy(fn) if isinstance(fn, torch.nn.Module) else fn for _ in range(2))
    compiled = compile_strictly(own_fn, target=target, dynamic=dynamic, fullgraph=fullgraph, options=options)
    want, want_gradients = _observe(eager_fn, eager_fn, args, grad)
    with gk_backend.record() as report:
        got, got_gradients = _observe(compiled, own_fn, args, grad)
    assert_same(got, want, exact=exact, rtol=rtol, atol=atol)
    _assert_close({"gradients": got_gradients}, {"gradients": want_gradients}, exact, rtol, atol)
    assert not gradient_strides or list(map(_strides, got_gradients)) == list(map(_strides, want_gradients))
    return report


def check_generated(fn, *args, but=(), **settings):
    """`check`, with nothing left to PyTorch but the overloads in `but`."""
    assert library_ops(check(fn, *args, **settings)) <= set(but)


def compile_strictly(fn, *, target="auto", dynamic=False, fullgraph=True, options=None):
    """`torch.compile`, with a failure to compile raised instead of hidden by a fallback."""
    options = {"strict": True, "target": target, **(options or {})}
    return torch.compile(fn, backend="graphkernel", dynamic=dynamic, fullgraph=fullgraph, options=options)


def explain_strictly(fn, *args, dynamic=None, **options):
    return gk_backend.explain(fn, *args, dynamic=dynamic, options={"strict": True, **options})


def assert_same(got, want, *, exact=False, rtol=None, atol=None):
    """Two trees agree in values, dtypes, shapes, strides, and in which of their tensors share storage."""
    _assert_close(got, want, exact, rtol, atol)
    got, want = _strided_tensors(got), _strided_tensors(want)
    assert list(map(_strides, got)) == list(map(_strides, want)), "strides differ"
    assert _sharing(got) == _sharing(want), "storage is shared differently"


def whole(*shape, dtype=torch.float32, largest=9):
    """Small whole numbers, so that a sum is the same in any order."""
    return torch.randint(-largest, largest + 1, shape).to(dtype)


def rounded_sqrt(x):
    """The correctly rounded roots of a vector. On Intel processors, eager's are not always so."""
    return torch.tensor([math.sqrt(a) if a >= 0 else math.nan for a in x.tolist()], dtype=x.dtype)


def library_ops(report):
    """The overloads, such as "aten.mm.default", that were left to PyTorch."""
    return {str(call.op) for graph in report.graphs for call in graph.library_calls}


def launches(report):
    """Generated launches in one call of every recorded graph."""
    return sum(graph.launches for graph in report.graphs)


@contextlib.contextmanager
def deterministic(on=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def our_warnings():
    """Gives a function that lists the messages of graphkernel's warnings in the block so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is gk_backend.GraphKernelWarning]


def counting_plans():
    """A block that gives a mock, with one call for each graph that goes through the passes instead of the cache."""
    return mock.patch.object(driver, "run_passes", wraps=driver.run_passes)


def copy_arguments(args):
    """Copies with the same strides, offsets and shared storage, all of which `clone` loses."""
    storages, copies = {}, {}

    def rebuild(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().clone()
        storage = tensor.untyped_storage()
        if storage not in storages:
            storages[storage] = storage.clone()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def copy_once(tensor):
        if id(tensor) not in copies:
            copies[id(tensor)] = rebuild(tensor).requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy_once, args)


def _observe(run, fn, args, grad):
    args = copy_arguments(args)
    state = [*fn.parameters(), *fn.buffers()] if isinstance(fn, torch.nn.Module) else []
    if grad and not any(tensor.requires_grad for tensor in _tensors(args)):
        for tensor in _tensors(args):
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
    leaves = [tensor for tensor in _tensors(args) + state if tensor.requires_grad]
    with torch.set_grad_enabled(grad):
        results = run(*args)
    seen = {"results": tree_leaves(results), "inputs": _tensors(args) + state}
    return seen, _gradients(results, leaves) if grad else []


def _gradients(results, leaves):
    outputs = [tensor for tensor in _tensors(results) if tensor.requires_grad]
    assert outputs, "no result has a gradient"
    # Quarters are exact in every float type, so `exact` programs stay exact in backward.
    generator = torch.Generator().manual_seed(1)
    seeds = [(torch.randint(-8, 9, output.shape, generator=generator) / 4).to(output) for output in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)


def _assert_close(got, want, exact, rtol, atol):
    if exact:
        rtol = atol = 0
    elif rtol is not None or atol is not None:
        rtol, atol = rtol or 0, atol or 0
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _strided_tensors(tree):
    return [tensor for tensor in _tensors(tree) if tensor.layout == torch.strided]


def _strides(tensor):
    """The strides that address anything: those of empty tensors and of axes of size 1 are arbitrary."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _sharing(tensors):
    """For each tensor, the position of the first one on the same storage."""
    keys = [tensor.untyped_storage().data_ptr() if tensor.numel() else object() for tensor in tensors]
    return [keys.index(key) for key in keys]
