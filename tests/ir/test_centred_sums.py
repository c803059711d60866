"""One rule recognises the sums of a softmax and a variance, both for strips and for a looped row on Triton."""

import pytest
import torch

pytest.importorskip("triton")

import gk_backend
from gk_backend.ir.centred_sums import Summand, centred_sum
from gk_backend.passes import split_reductions


def top(x):
    return x.amax(1, keepdim=True)


def offsets(x):
    return x - x.mean(1, keepdim=True)


#: Each is summed along its rows.
SUMMANDS = {
    "softmax": (lambda x: (x - top(x)).exp(), Summand.EXPONENTIALS),
    "guarded maximum": (lambda x: (x - torch.where(top(x).isinf(), 0.0, top(x))).exp(), Summand.EXPONENTIALS),
    "offsets": (offsets, Summand.OFFSETS),
    "squares": (lambda x: offsets(x) ** 2, Summand.SQUARES),
    "maximum of another tensor": (lambda x: (x - top(x.sin())).exp(), None),
    "maximum along another axis": (lambda x: (x - x.amax(0, keepdim=True)).exp(), None),
    "exponentials about a mean": (lambda x: offsets(x).exp(), None),
    "squares about a maximum": (lambda x: (x - top(x)) ** 2, None),
    "another stand-in": (lambda x: (x - torch.where(top(x).isinf(), 1.0, top(x))).exp(), None),
    "product with another tensor": (lambda x: offsets(x) * x, None),
    "centre that varies along the row": (lambda x: x - x.sum(1, keepdim=True) / x.flip(1), None),
}


def sources(fn, shape):
    (graph,) = gk_backend.explain(fn, torch.zeros(shape), options={"strict": True, "target": "triton"}).graphs
    return "".join(kernel.source for kernel in graph.kernels)


def taken_online(fn):
    text = sources(fn, (200, 9001))
    return [summand for summand in Summand if f"gk.{summand}_about" in text]


def recentred_in_strips(fn, monkeypatch):
    found = []

    def watched(*arguments):
        found.append(centred_sum(*arguments))
        return found[-1]

    monkeypatch.setattr(split_reductions, "centred_sum", watched)
    sources(fn, (2, 70_001))
    assert found, "nothing was split"
    return [centred.summand for centred in found if centred]


@pytest.mark.parametrize("name", SUMMANDS)
def test_both_users_recognise_the_same_sums(name, monkeypatch):
    term, summand = SUMMANDS[name]

    def fn(x):
        return term(x).sum(1)

    assert taken_online(fn) == recentred_in_strips(fn, monkeypatch) == ([summand] if summand else [])


def test_a_kernel_also_sees_through_a_view(monkeypatch):
    def fn(x):
        return (x - top(x)).exp()[None].sum(2)

    assert taken_online(fn) == [Summand.EXPONENTIALS] and not recentred_in_strips(fn, monkeypatch)
