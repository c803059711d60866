"""An inference graph that only makes new tensors is called past AOTAutograd's wrappers."""

import sys

import torch

import gk_backend
from support import compile_strictly


def passes_the_wrappers(compiled, *args):
    compiled(*args)
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        compiled(*args)
    finally:
        sys.setprofile(None)
    return "runtime_wrapper" in called


def test_only_a_graph_that_writes_or_aliases_an_input_needs_the_wrappers():
    programs = lambda x: x + 1, lambda x: x.add_(1).sum(), lambda x: (x[1:], x + 1)
    assert [passes_the_wrappers(compile_strictly(fn), torch.ones(3)) for fn in programs] == [False, True, True]


def test_library_calls_record_nothing_and_the_mode_comes_back():
    def fn(weight):
        with torch.no_grad():
            return weight @ weight

    result = compile_strictly(fn)(torch.randn(4, 4, requires_grad=True))
    assert torch.is_grad_enabled() and not result.requires_grad


def test_the_next_graph_learns_which_sizes_change():
    first = compile_strictly(lambda x: x + 1, dynamic=True)
    second = torch.compile(lambda x: x * 2, backend="graphkernel", options={"strict": True})
    with gk_backend.record() as report:
        for rows in 5, 6, 7:
            second(first(torch.ones(rows)))
    assert len(report.graphs) == 2


def test_changing_sizes_are_read_without_a_call_unless_a_mode_would_see_that():
    def calls(x):
        assert torch.equal(compiled(x), x.flatten() + len(x))
        called = set()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
        try:
            compiled(x)
        finally:
            sys.setprofile(None)
        return called

    compiled = compile_strictly(lambda x: x.flatten() + len(x), dynamic=True)
    assert "call_size" not in calls(torch.ones(3, 4)) | calls(torch.ones(7, 5))
    with torch.device("cpu"):
        assert "call_size" in calls(torch.ones(3, 4))


def test_only_our_own_graphs_lose_the_profilers_name_for_their_arguments():
    def names(compiled):
        compiled(torch.ones(3))
        with torch.profiler.profile() as trace:
            compiled(torch.ones(3))
        return {event.name for event in trace.events()}

    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    assert "Pregraph bytecode" not in names(torch.compile(broken, backend="graphkernel", options={"strict": True}))
    assert "Pregraph bytecode" in names(torch.compile(lambda x: x - 1, backend="eager"))
