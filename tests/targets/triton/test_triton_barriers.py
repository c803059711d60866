"""Where a kernel's warps must wait for each other, and where they need not."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from gk_backend.ir.primitives import Combiner

pytest.importorskip("triton")

import triton_kernels as kernels
from forms import Forms
from gk_backend.symbolic.index import ZERO
from gk_backend.targets.triton.barriers import Barriers
from gk_backend.targets.triton.compiled import machine_code
from stand_ins import from_ptx
from support import check
from triton_kernels import Sketch, run, source_of

LOOPED = Forms(looped=True)


def outline(text):
    """The loops, accesses and barriers of a kernel, each with a dot for every loop around it."""
    found = re.findall(r"(?m)^    ( *).*?(for|load|store|atomic|barrier)", text.partition("@triton.jit")[2])
    return " ".join("." * (len(indent) // 4) + word for indent, word in found)


def test_only_a_kernel_that_is_run_in_place_waits():
    x = torch.randn(8, 8)
    for fn, expected in ((torch.exp, "load store"), (lambda x: (x @ x).exp(), "load barrier store")):
        (kernel,) = check(fn, x, target="triton").graphs[0].kernels
        assert outline(kernel.source) == expected


def test_several_updates_in_place_share_a_barrier():
    def step(weight, mean, gradient):
        weight.sub_(mean.lerp_(gradient, 0.25))

    (kernel,) = check(step, *torch.randn(3, 50), target="triton").graphs[0].kernels
    assert outline(kernel.source) == "load load load barrier store store"


def test_each_step_of_a_loop_waits_once():
    text = source_of(kernels.softmax(9, 50).kernel(aliased=("x", "y")), forms=LOOPED).text
    assert outline(text) == "for .load for .load .barrier .store"


def test_updates_that_do_not_commute_are_kept_in_order():
    def kernel(*combiners):
        s = Sketch()
        (i,) = s.axes(5)
        x = s.load("x", [i])
        return s.nest(
            [i], *(s.store("y", [i], x, combiner=each and Combiner(each), atomic=bool(each)) for each in combiners)
        ).kernel()

    assert outline(source_of(kernel("sum", "sum")).text) == "load atomic atomic"
    assert outline(source_of(kernel(None, "sum", "max")).text) == "load store barrier atomic barrier atomic"
    x, y = torch.randn(5), torch.empty(5)
    run(kernel(None, "sum", "max"), x, y)
    assert torch.equal(y, torch.maximum(x, 2 * x))


def test_a_later_step_may_replace_what_an_earlier_one_stored():
    (nest,) = (kernel := kernels.scatter(7, 40, 6, "replace").kernel()).nests
    edges, columns = nest.owner
    serial = replace(nest, owner=(columns,), stores=(replace(nest.stores[0], axes=(edges,)),))
    assert outline(source_of(replace(kernel, nests=(serial,)), forms=LOOPED).text).endswith(".store .barrier")


def test_a_buffer_that_is_read_and_written():
    s = Sketch()
    s.nest([], s.store("x", [ZERO], s.op("exp", s.load("x", [ZERO], [1])), [1]))
    assert outline(source_of(s.kernel()).text) == "load barrier store"


def test_a_tile_that_triton_loads_twice_is_loaded_before_the_barrier():
    s = Sketch()
    i, j = s.axes(8, 8)
    x = s.load("x", [i, j])
    s.nest([i, j], s.store("y", [i, j], s.op("add", x, x)), s.store("turned", [j, i], x))
    (k,) = s.axes(1 << 20)  # a large nest, which brings more threads than the first has elements
    s.nest([k], s.store("filled", [k], s.dag.const(1.0, torch.float32)))
    ptx = machine_code(source_of(s.kernel(aliased=("x", "y")))).asm["ptx"]
    assert ptx.count("ld.global") == 2 and ptx.count("bar.sync") == 1
    assert ptx.rindex("ld.global") < ptx.index("bar.sync")


def test_a_reduction_across_rows_does_not_read_rows_that_are_already_overwritten():
    def fn(h):
        h.sub_(h.amax(1, keepdim=True) + h.amax(2, keepdim=True))

    with LOOPED.everywhere():
        check(fn, torch.randn(300, 20, 20), target="triton")


def turned_copy(x, large):
    """Packed beside a large nest, the small one has more threads than elements."""
    turned = (x * 2).t().contiguous()
    x.add_(1)
    return turned, large * 2


def turned_intermediate(x, large):
    product = x @ x
    return (product * 2).t().contiguous(), product + 1, large * 2


def turned_copy_in_a_loop(x, large):
    s = kernels.doublings([len(large)])
    i, j = s.axes(*x.shape)
    old = s.load("x", [i, j])
    s.nest([i], s.store("y", [i, j], s.op("add", old, old), axes=(j,)), s.store("turned", [j, i], old, axes=(j,)))
    new, turned = x.clone(), torch.empty_like(x)
    run(s.kernel(aliased=("x", "y")), large, torch.empty_like(large), new, new, turned, forms=LOOPED)
    assert torch.equal(new, 2 * x) and torch.equal(turned, x.T)


def failures(with_barriers):
    if not with_barriers:
        Barriers._conflict = lambda self, one, other: False
    compared = [partial(check, fn, target="triton", exact=True) for fn in (turned_copy, turned_intermediate)]
    found = []
    for program in (*compared, turned_copy_in_a_loop):
        try:
            program(torch.arange(64.0).view(8, 8), torch.ones(200_000))
        except Exception as failure:
            found.append(str(failure))
    return found


def test_warps_that_are_far_out_of_step_give_the_right_values():
    assert from_ptx(failures, True) == []


def test_without_the_barriers_they_do_not():
    assert ["depends on the order of its warps" in each for each in from_ptx(failures, False)] == [True] * 3
