"""The two fronts, for tests of how they trace. They build no kernel."""

import pytest
import torch

import gk_backend
from gk_backend.compat.nested_breaks import RESUMES_IN_CALLS
from support import assert_same

LIBRARY_ONLY = {"strict": True, "opt_level": 0}
#: The graphs of a model with one break in one layer. An older torch gives that layer two of its own.
AROUND_ONE_BREAK = 2 if RESUMES_IN_CALLS else 4
needs_nested_breaks = pytest.mark.skipif(not RESUMES_IN_CALLS, reason="this torch resumes only in the outermost frame")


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
