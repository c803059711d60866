"""A graph that writes an input is right however its inputs overlap, in the first call and in later ones."""

import pytest
import torch

import gk_backend
from support import assert_same, compile_strictly, launches


def doubled_into(a, b):
    a.copy_(b * 2)


def added_then_read(a, b):
    a.add_(1)
    return b * 2


def rows_added(a, b):
    index = torch.arange(len(a))
    a.index_add_(0, index, b[index.flip(0)])


LAYOUTS = {
    "apart": lambda x: (x[:6].clone(), x[:6] + 1),
    "side by side": lambda x: (x[:6], x[6:]),
    "ahead": lambda x: (x[1:7], x[:6]),
    "behind": lambda x: (x[:6], x[2:8]),
    "alike": lambda x: (x[:6], x[:6]),
}


def observe(run, layout):
    whole = torch.arange(48.0).view(12, 4)
    inputs = LAYOUTS[layout](whole)
    return run(*inputs), inputs, whole


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("first", ["apart", "side by side", "ahead"])
@pytest.mark.parametrize("fn", [doubled_into, added_then_read, rows_added])
def test_later_calls_may_overlap_otherwise(fn, first, dynamic):
    for _ in ("fills the cache", "hits"):
        torch.compiler.reset()
        compiled = compile_strictly(fn, dynamic=dynamic)
        for layout in (first, *LAYOUTS):
            assert_same(observe(compiled, layout), observe(fn, layout), exact=True)


@pytest.mark.parametrize("first", ["apart", "side by side"])
def test_disjoint_views_of_one_buffer_stay_compiled(first):
    with gk_backend.record() as report:
        compiled = compile_strictly(added_then_read)
        observe(compiled, first)
    with torch.profiler.profile() as profile:
        observe(compiled, "side by side")
    assert launches(report) and "aten::add_" not in {event.name for event in profile.events()}
