"""Moving a product behind a segment sum or mean."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from product_rules import EDGES, NODES, SINK, WIDTH, applied, check_rewritten, checked, floats, ids
from support import assert_same, both_kinds_of_size, compile_strictly, whole


def _wide(i, y):
    return i.view(-1, *[1] * (y.ndim - 1)).expand_as(y)


def _added_in_place(base, i, y, s):
    total = base * 2
    total.index_add_(0, i, y)
    return total


SCATTERS = {
    "index_add": lambda base, i, y, s: torch.index_add(base, 0, i, y),
    "in place": _added_in_place,
    "scatter_add": lambda base, i, y, s: y.new_zeros(base.shape).scatter_add_(0, _wide(i, y), y),
    "scaled": lambda base, i, y, s: base.index_add(-2, i.int(), s[:, None] * y),
    "a number as scale": lambda base, i, y, s: base.index_add(0, i, y.mul(s[0])),
    "unit axis": lambda base, i, y, s: base[:, None].index_add(0, i, torch.stack([y], 1)),
    "sum without base": lambda base, i, y, s: base.scatter_reduce(0, _wide(i, y), y, "sum", include_self=False),
    "mean": lambda base, i, y, s: base.scatter_reduce(0, _wide(i, y), y * s[:, None], reduce="mean"),
    "mean without base": lambda base, i, y, s: base.scatter_reduce(0, _wide(i, y), y, "mean", include_self=False),
    "batched": lambda base, i, y, s: base.view(2, 30, -1).index_add(1, i[::2] % 25, y.view(2, EDGES // 2, -1)),
}
LOOKALIKES = {
    "maximum": lambda base, i, y, s: base.scatter_reduce(0, _wide(i, y), y, "amax"),
    "another reader": lambda base, i, y, s: (base.index_add(0, i, y), y.sum()),
    "returned": lambda base, i, y, s: (base.index_add(0, i, y), y),
    "activation": lambda base, i, y, s: base.index_add(0, i, y.relu_()),
    "a scale for each column": lambda base, i, y, s: base.index_add(0, i, y * s[:24]),
    "alpha": lambda base, i, y, s: base.index_add(0, i, y, alpha=2),
    "an index for each element": lambda base, i, y, s: base.scatter_add(0, i.repeat(24).view(-1, 24), y),
    "more updates than indices": lambda base, i, y, s: base.scatter_add(0, i[:2000, None].expand(-1, 24), y.detach()),
    "a few edges": lambda base, i, y, s: base.repeat(100, 1).index_add(0, i, y),
}


def _arguments():
    return floats(NODES, 24), ids(), floats(EDGES, WIDTH), floats(24, WIDTH), floats(24), floats(EDGES)


def _layer(scatter):
    return lambda base, i, m, w, b, s: scatter(base, i, F.linear(m, w, b), s)


@pytest.mark.parametrize("name", SCATTERS)
def test_spellings(name):
    assert applied(check_rewritten(_layer(SCATTERS[name]), *_arguments())) == [SINK]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay(name):
    assert not applied(check_rewritten(_layer(LOOKALIKES[name]), *_arguments()))


@both_kinds_of_size
def test_compiled(dynamic):
    def fn(base, i, m, w, b, s):
        y = (m @ w.T + b) * s.view(-1, 1)
        return y.new_zeros(base.shape).scatter_add_(0, _wide(i, y), y)

    assert checked(fn, *_arguments(), dynamic=dynamic) == [SINK]


def test_into_an_input(target):
    fn = _layer(lambda base, i, y, s: base.index_add_(0, i, y))
    assert checked(fn, *_arguments(), grad=False, target=target, dynamic=True) == [SINK]


def test_rows_without_an_edge_are_left_alone():
    base, i, m, w, b, s = _arguments()
    fn, leaves = _layer(SCATTERS["mean"]), [each.requires_grad_() for each in (base, m, w, b, s)]
    compiled, seed = compile_strictly(fn), floats(NODES, 24)
    seed[-5:] = torch.nan
    with gk_backend.record() as report:
        got, want = (torch.autograd.grad(run(base, i, m, w, b, s), leaves, seed) for run in (compiled, fn))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert applied(report) == [SINK]
    with torch.no_grad():
        w[3, 5], b[7], base[-1] = torch.inf, torch.nan, -0.0
    out = compiled(base, i, m, w, b, s)
    assert torch.equal(out[-5:].view(torch.int64), base[-5:].view(torch.int64))


def test_what_eager_does_not_save_may_change_before_backward():
    base, i, m, w, b, s = _arguments()
    fn, s = _layer(SCATTERS["scaled"]), s.requires_grad_()
    want = torch.autograd.grad(fn(base, i, m, w, b, s).square().sum(), s)
    with gk_backend.record() as report:
        loss = compile_strictly(fn)(base, i, m, w, b, s).square().sum()
    for each in base, m, w, b:
        each.zero_()
    assert_same(torch.autograd.grad(loss, s), want)
    assert applied(report) == [SINK]


def test_halves_are_summed_in_float32():
    def fn(m, w, i):
        with torch.autocast("cpu", torch.bfloat16):
            y = m @ w
            return y.new_zeros(NODES, WIDTH).index_add(0, i, y)

    m, w, i = whole(EDGES, WIDTH) + 200, whole(WIDTH // 2, WIDTH, largest=1), ids()
    w = torch.cat([w, -w])
    with gk_backend.record() as report:
        got = compile_strictly(fn)(m, w, i)
    assert_same(got, torch.zeros(NODES, WIDTH).index_add(0, i, m @ w).bfloat16(), exact=True)
    assert applied(report) == [SINK]


def test_a_bad_index_is_refused_by_the_programs_op():
    args = _arguments()
    args[1][7] = -1
    with gk_backend.record() as report, pytest.raises((IndexError, RuntimeError), match=r"scatter_add.*-1"):
        compile_strictly(_layer(SCATTERS["scatter_add"]))(*args)
    assert applied(report) == [SINK]


def test_the_weight_of_an_einsum_keeps_the_strides_of_its_gradient():
    def fn(messages, weight, index):
        return messages.new_zeros(NODES, 24).index_add(0, index, torch.einsum("ek,nk->en", messages.exp(), weight))

    assert applied(check_rewritten(fn, floats(EDGES, WIDTH), floats(24, WIDTH), ids())) == [SINK]
