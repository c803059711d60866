"""What stops a rewrite, however much it would save."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import gk_backend
from gk_backend import backend
from gk_backend.base.causes import Hazard
from product_rules import (
    EDGES,
    HOIST,
    NODES,
    SINK,
    SPLIT,
    WIDTH,
    applied,
    check_rewritten,
    floats,
    ids,
    planned,
    refusals,
)
from support import assert_same, compile_strictly, our_warnings


@torch.library.custom_op("product_hazards::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def _arguments():
    return floats(NODES, WIDTH), ids(), floats(EDGES, WIDTH), floats(2 * WIDTH, WIDTH)


def _set(x):
    x[3] = 1


def _add(x):
    x += 1


WRITES = {
    "method": lambda x: x.clamp_(max=1),
    "view": lambda x: x[1:].zero_(),
    "operator": _add,
    "setitem": _set,
    "out": lambda x: torch.clamp(x, max=1, out=x),
    "inplace": lambda x: F.threshold(x, 1, 0, inplace=True),
    "inplace by position": lambda x: F.threshold(x, 1, 0, True),
    "data": lambda x: x.data.zero_(),
    "foreach": lambda x: torch._foreach_zero_([torch.ones(2), x]),
    "aten": lambda x: torch.ops.aten.zero_(x),
    "custom op": double_,
}


@pytest.mark.parametrize(
    ("write", "victim"),
    [*((name, "table") for name in WRITES), *(("method", name) for name in ("index", "rows", "part", "concat"))],
)
def test_a_write_between_the_gather_and_the_product(write, victim):
    def fn(x, i, e, w):
        values = {"table": x.clone(), "index": i.clone(), "part": e.clone()}
        values["rows"] = values["table"][values["index"]]
        values["concat"] = torch.cat([values["rows"], values["part"]], 1)
        WRITES[write](values[victim])
        return values["concat"] @ w

    report = check_rewritten(fn, *_arguments(), grad=False)
    assert not applied(report)
    assert refusals(report) <= {Hazard.WRITE_BETWEEN, Hazard.STATE_BETWEEN}


def test_an_embedding_that_renormalises_is_a_write():
    def fn(x, i, e, w):
        x = x.clone()
        rows = x[i]
        return F.embedding(i, x, max_norm=1), rows @ w[:WIDTH]

    assert refusals(check_rewritten(fn, *_arguments(), grad=False)) == {Hazard.WRITE_BETWEEN}


@pytest.mark.parametrize("victim", range(4), ids=["messages", "weight", "bias", "scale"])
def test_a_write_between_the_product_and_the_scatter(victim):
    def fn(x, i, e, w):
        values = e.clone(), w[:WIDTH].clone(), w[0].clone(), e[:, :1].clone()
        messages = F.linear(*values[:3]) * values[3]
        values[victim].zero_()
        return x.index_add(0, i, messages)

    assert refusals(check_rewritten(fn, *_arguments(), grad=False)) == {Hazard.WRITE_BETWEEN}


def test_inputs_may_overlap_in_a_later_call():
    def fn(x, i, e, w):
        rows = x[i]
        e.zero_()
        return rows @ w[:WIDTH]

    assert refusals(check_rewritten(fn, *_arguments(), grad=False)) == {Hazard.WRITE_BETWEEN}


def test_other_writes_and_reads_do_no_harm():
    def fn(x, i, e, w):
        rows = x[i]
        count = x.new_zeros(NODES).index_add_(0, i, (i & 1).to(x))
        return rows @ w[:WIDTH], count

    assert applied(check_rewritten(fn, *_arguments())) == [HOIST]


def test_a_result_whose_shape_changes_later():
    def fn(x, i, e, w):
        return (x[i] @ w[:WIDTH]).unsqueeze_(1)

    assert refusals(check_rewritten(fn, *_arguments())) == {Hazard.WRITE_BETWEEN}


def test_grad_mode_changes_on_the_way():
    def fn(x, i, e, w):
        with torch.no_grad():
            rows = x[i]
        return rows @ w[:WIDTH]

    assert refusals(check_rewritten(fn, *_arguments())) == {Hazard.STATE_BETWEEN}


def test_autocast_changes_on_the_way():
    def fn(x, i, e, w):
        rows = x.float()[i]
        with torch.autocast("cpu"):
            return rows @ w[:WIDTH].float()

    assert refusals(check_rewritten(fn, *_arguments())) == {Hazard.STATE_BETWEEN}


def test_a_returned_value_keeps_its_gradient():
    def fn(x, i, e, w):
        rows = x[i]
        return rows @ w[:WIDTH], rows

    x, i, e, w = _arguments()
    with gk_backend.record() as report:
        results = [run(x.requires_grad_(), i, e, w) for run in (compile_strictly(fn), fn)]
    assert_same(*(torch.autograd.grad(out.sum(), rows) for out, rows in results))
    assert refusals(report) == {Hazard.GRADIENT_IS_SEEN}


def _hooked(out, rows):
    rows.register_hook(lambda gradient: gradient * 2)
    return out


WATCHERS = {
    "a returned view": lambda out, rows: (out, rows[:, :2]),
    "autograd.grad": lambda out, rows: torch.autograd.grad(out.square().sum(), rows, create_graph=True),
    "hook": _hooked,
    "checkpoint": lambda out, rows: out + torch.utils.checkpoint.checkpoint(torch.sin, rows, use_reentrant=False),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_a_gradient_that_the_program_may_see(name):
    def fn(x, i, e, w):
        rows = x[i]
        return WATCHERS[name](rows @ w[:WIDTH], rows)

    args = [each.requires_grad_(each.is_floating_point()) for each in _arguments()]
    with gk_backend.record() as report, torch._dynamo.config.patch(trace_autograd_ops=True):
        got = compile_strictly(fn, fullgraph=False)(*args)
    assert_same(got, fn(*args))
    assert not applied(report)


def test_a_subclass_stays():
    x, i, _, w = _arguments()
    with gk_backend.record() as report:
        out = compile_strictly(lambda x, i, w: x[i] @ w)(TwoTensor(x, x * 2), i, w[:WIDTH])
    assert_same(out.b, (x * 2)[i] @ w[:WIDTH])
    assert not applied(report)


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({}, [SPLIT, HOIST, SINK]),
        ({"opt_level": 1}, []),
        ({"disable_passes": [SPLIT]}, [SINK]),
        ({"disable_passes": [HOIST]}, [SINK]),
        ({"disable_passes": [SINK]}, [SPLIT, HOIST]),
        ({"disable_ops": ["aten.mm.default"]}, []),
        ({"disable_ops": ["aten.index", "index_add"]}, []),
        ({"disable_ops": ["cat"]}, [SINK]),
    ],
    ids=str,
)
def test_options(options, rules):
    def fn(x, i, e, w):
        return x.index_add(0, i, (torch.cat([x[i], e], 1) @ w).tanh() @ w[:WIDTH])

    assert planned(fn, *_arguments(), **options) == rules


@pytest.mark.usefixtures("nothing_warned_yet")
def test_a_failure_costs_one_warning(monkeypatch):
    monkeypatch.setattr(backend, "rewrite_products", lambda *_: 1 / 0)
    x, i, _, w = _arguments()
    with our_warnings() as warned:
        assert_same(torch.compile(lambda x, i, w: x[i] @ w.T, backend="graphkernel")(x, i, w), x[i] @ w.T)
    assert ["keeps its matrix products" in each for each in warned()] == [True]
