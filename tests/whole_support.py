"""The two fronts, for tests of how they trace. They build no kernel."""

import torch

import gk_backend
from support import assert_same

LIBRARY_ONLY = {"strict": True, "opt_level": 0}


def whole(fn, **settings):
    return gk_backend.compile(fn, options=LIBRARY_ONLY, **settings)


def plain(fn, **settings):
    return torch.compile(fn, backend="graphkernel", options=LIBRARY_ONLY, **settings)


def graphs_of(compiled, fn, *args):
    """How many forward graphs a call compiles, once it has agreed with eager."""
    with gk_backend.record() as report:
        got = compiled(*args)
    assert_same(got, fn(*args))
    return sum(graph.kind != "backward" for graph in report.graphs)
