"""Splitting a product over a concat, and moving it ahead of a gather."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric  # noqa: F401

import gk_backend
from gk_backend.base.causes import Drawback
from product_rules import EDGES, HOIST, NODES, SPLIT, WIDTH, applied, check_rewritten, checked, floats, ids, refusals
from support import assert_same, both_kinds_of_size, compile_strictly, explain_strictly

SPELLINGS = {
    "linear": lambda x, i, w, b: F.linear(x[i], w, b),
    "operator": lambda x, i, w, b: x[i, :] @ w.T + b,
    "matmul": lambda x, i, w, b: torch.matmul(x[..., i, :], w.t()),
    "mm": lambda x, i, w, b: x.index_select(-2, i).mm(w.mT),
    "addmm": lambda x, i, w, b: torch.addmm(b, torch.index_select(x, dim=0, index=i.int()), w.t()),
    "einsum": lambda x, i, w, b: torch.einsum("ek,ck->ec", F.embedding(i, x), w),
    "einsum, weight first": lambda x, i, w, b: torch.einsum("kc,...k->...c", [w.t(), x[i]]),
    "gather": lambda x, i, w, b: F.linear(x.gather(0, i[:, None].expand(-1, x.shape[1])), w, b),
    "negative": lambda x, i, w, b: F.linear(x[i - NODES], w, b),
    "neighbour lists": lambda x, i, w, b: F.linear(x[i.view(40, -1).t()], w, b),
    "batched table": lambda x, i, w, b: F.linear(torch.stack([x, x * 2])[:, i], w, b),
    "vector features": lambda x, i, w, b: F.linear(torch.stack([x, x * 2, x * 3], 1)[i], w, b),
    "batched gather": lambda x, i, w, b: F.linear(
        x.view(2, 30, -1).gather(1, (i % 30).view(2, -1, 1).expand(-1, -1, WIDTH)), w
    ),
    "one of a batch": lambda x, i, w, b: F.linear(torch.stack([x, x * 2])[:, i][1], w, b),
    "unit axes": lambda x, i, w, b: F.linear(x[:, None][i][:, 0].unsqueeze(0).squeeze(0).view(2, -1, WIDTH), w, b),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    args = floats(NODES, WIDTH), ids(), floats(24, WIDTH), floats(24)
    assert applied(check_rewritten(SPELLINGS[name], *args)) == [HOIST]


LOOKALIKES = {
    "columns": lambda x, i, w: x.t()[:, i % WIDTH].t()[:, :WIDTH] @ w,
    "one edge": lambda x, i, w: torch.stack([x, x * 2], 1)[i][3] @ w,
    "mask": lambda x, i, w: x[x[:, 0] > 0] @ w,
    "an index for each element": lambda x, i, w: x.gather(0, i.repeat(WIDTH).view(-1, WIDTH)) @ w,
    "some columns of the table": lambda x, i, w: x.repeat(1, 2).gather(0, i[:, None].expand(-1, WIDTH)) @ w,
    "other rows": lambda x, i, w: x.repeat(1, 2)[i].view(-1, WIDTH) @ w,
    "difference": lambda x, i, w: (x[i] - x[i.flip(0)]) @ w,
    "concat of rows": lambda x, i, w: torch.cat([x[i], x[i.flip(0)]]) @ w,
    "padding": lambda x, i, w: F.embedding(i, x, padding_idx=3) @ w,
    "frequencies": lambda x, i, w: F.embedding(i, x, scale_grad_by_freq=True) @ w,
    "scaled": lambda x, i, w: torch.addmm(w[0], x[i], w, alpha=2),
    "a matrix as bias": lambda x, i, w: torch.addmm(x[i], x[i], w),
    "complex": lambda x, i, w: (x.to(torch.complex128)[i] @ w.to(torch.complex128)).real,
    "vmap": lambda x, i, w: torch.vmap(lambda each: each[i] @ w)(torch.stack([x, x])),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay(name):
    args = floats(NODES, WIDTH), ids(), floats(WIDTH, WIDTH)
    assert not applied(check_rewritten(LOOKALIKES[name], *args, fullgraph=False))


CONCATS = {
    "edge part first": lambda a, b, e, d: torch.cat([e, a, b, d], 1),
    "edge part between": lambda a, b, e, d: torch.concat((a, e, d, b), dim=-1),
    "narrow neighbours": lambda a, b, e, d: torch.hstack([d, e[:, :3], a, e[:, 3:], b]),
    "nested": lambda a, b, e, d: torch.concatenate([torch.cat([a, d], 1), torch.cat([e, b], 1)], axis=1),
    "unit axis": lambda a, b, e, d: torch.cat([each[:, None] for each in (a, e, b, d)], 2)[:, 0],
}


def _message_arguments():
    return floats(NODES, WIDTH), floats(90, 12), ids(), ids(nodes=90), floats(EDGES, 20), floats(24, 49), floats(24)


def _messages(concat):
    return lambda x, y, i, j, e, w, b: F.linear(concat(x[i], y[j], e, e[:, :1].exp()), w, b).tanh()


@both_kinds_of_size
@pytest.mark.parametrize("name", CONCATS)
def test_concats(name, dynamic):
    report = check_rewritten(_messages(CONCATS[name]), *_message_arguments(), dynamic=dynamic)
    assert applied(report) == [SPLIT, HOIST, HOIST]


@pytest.mark.parametrize(("target", "dynamic"), [("auto", False), ("auto", True), ("triton", True)])
def test_compiled(target, dynamic):
    fn = _messages(CONCATS["unit axis"])
    assert checked(fn, *_message_arguments(), target=target, dynamic=dynamic) == [SPLIT, HOIST, HOIST]


def _towers(x, i, e, w):
    rows = x.view(NODES, 2, -1)
    joined = torch.cat([rows[i - NODES], e.view(EDGES, 2, -1), rows.index_select(0, i.flip(0))], -1)
    return joined, joined[:, 0] @ w, joined.select(1, -1) @ w.flip(0)


@both_kinds_of_size
def test_towers(dynamic):
    args = floats(NODES, 2 * WIDTH), ids(), floats(EDGES, 8), floats(2 * WIDTH + 4, WIDTH)
    assert checked(lambda *args: _towers(*args)[1:], *args, dynamic=dynamic) == [SPLIT, HOIST, HOIST] * 2
    assert not applied(check_rewritten(_towers, *args, dynamic=dynamic))


def test_a_library_may_wrap_the_functions_of_torch():
    def fn(x, i, w):
        return torch.select(torch.index_select(x, 0, i), 1, 0) @ w

    assert torch.select.__module__.startswith("torch_geometric")
    assert checked(fn, floats(NODES, 2, WIDTH), ids(), floats(WIDTH, 8)) == [HOIST]


def test_no_product_sees_the_whole_concat_and_new_ones_keep_their_line(tmp_path):
    def fn(x, i, j, w):
        return torch.cat([x[i], x[j]], 1) @ w

    report = explain_strictly(fn, floats(NODES, WIDTH).requires_grad_(), ids(), ids(), floats(32, 24).requires_grad_())
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    for graph in report.graphs:
        assert f"[{EDGES}, 32]" not in graph.texts["input"]
    assert all("x[j]], 1) @ w" in kernel.source for kernel in report.graphs[0].kernels)
    assert "as written: " in report.graphs[0].decisions[0].reason
    assert "rewritten: " in report.graphs[0].decisions[0].reason
    assert "hoist_products" in str(report)
    report.save(tmp_path / "report.html")
    assert "hoist_products" in (tmp_path / "report.html").read_text("utf-8")


def test_a_few_rows_of_a_large_table_stay():
    def fn(x, large, i, j, w):
        return torch.cat([x[i], large[j]], 1) @ w, large[j] @ w[:WIDTH]

    report = check_rewritten(fn, floats(NODES, WIDTH), floats(9000, WIDTH), ids(), ids(), floats(32, 24))
    assert applied(report) == [SPLIT, HOIST]
    assert refusals(report) == {Drawback.NO_LESS_WORK}


def _hoisted(x, i, e, w):
    return torch.cat([x[i], e], 1) @ w


def _hoisted_arguments(*needing):
    args = floats(NODES, WIDTH), ids(), floats(EDGES, WIDTH), floats(2 * WIDTH, WIDTH)
    return [each.requires_grad_(at in needing) for at, each in enumerate(args)]


def test_unread_rows_bring_in_no_nan():
    x, i, e, w = _hoisted_arguments()
    x[-5:] = torch.nan
    assert checked(_hoisted, x, i, e, w) == [SPLIT, HOIST]
    w[0, 0] = torch.inf
    (gradient,) = torch.autograd.grad(compile_strictly(_hoisted)(x.requires_grad_(), i, e, w).sum(), x)
    assert not gradient[-5:].any()


def test_what_eager_does_not_save_may_change_before_backward():
    x, i, e, w = _hoisted_arguments(3)
    want = torch.autograd.grad(_hoisted(x, i, e, w).square().sum(), w)
    with gk_backend.record() as report:
        loss = compile_strictly(_hoisted)(x, i, e, w).square().sum()
    for each in x, i, e, w.detach():
        each.zero_()
    assert_same(torch.autograd.grad(loss, w), want)
    assert applied(report) == [SPLIT, HOIST]


def test_operands_may_be_written_after_the_product():
    def fn(x, i, e, w):
        x, e = x * 2, e * 2
        out = _hoisted(x, i, e, w)
        return out.relu_(), x.mul_(3), e.add_(1)

    assert applied(check_rewritten(fn, *_hoisted_arguments())) == [SPLIT, HOIST]


@pytest.mark.parametrize(("gather", "bad"), [("index", NODES), ("index_select", -1)])
def test_a_bad_index_is_refused_by_the_programs_op(gather, bad):
    x, i, _, w = _hoisted_arguments(0, 3)
    i[7] = bad
    fn = compile_strictly(lambda x, i, w: (x[i] if gather == "index" else x.index_select(0, i)) @ w[:WIDTH])
    with gk_backend.record() as report, pytest.raises((IndexError, RuntimeError), match=rf"{gather}\b.*{bad}.*{NODES}"):
        fn(x, i, w)
    assert applied(report) == [HOIST]


def test_two_dtypes_are_still_refused():
    x, i, _, w = _hoisted_arguments()
    with pytest.raises(RuntimeError):
        compile_strictly(lambda x, i, w: x[i] @ w)(x.bfloat16(), i, w[:WIDTH].float())


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_only_the_sum_of_halves_is_rounded(how):
    def fn(x, i, j, w):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            return torch.cat([x[i], x[j]], 1) @ w

    half = torch.randint(-8, 9, (WIDTH, WIDTH))
    x, w = torch.randint(200, 204, (NODES, WIDTH)) + 0.25, torch.cat([half, -half]) * 1.001
    x, w = (x, w) if how == "autocast" else (x.bfloat16(), w.bfloat16())
    assert checked(fn, x, ids(), ids(), w, grad=False, exact=True)[:3] == [SPLIT, HOIST, HOIST]


def test_gradients_of_a_row_are_summed_in_the_tables_type():
    x, w = torch.ones(NODES, WIDTH, requires_grad=True), torch.ones(WIDTH, WIDTH)

    def gradient(fn):
        with torch.autocast("cpu", torch.float16):
            out = fn(x, torch.zeros(EDGES, dtype=torch.long), w)
        return out, torch.autograd.grad(out, x, torch.full_like(out, 16))

    with gk_backend.record() as report:
        assert_same(gradient(compile_strictly(lambda x, i, w: x[i] @ w)), gradient(lambda x, i, w: x[i] @ w))
    assert applied(report) == [HOIST]


def test_a_gpu_keeps_a_wide_half_product_on_its_matrix_units():
    def rules(dtype):
        x, e, w = (torch.empty(shape, dtype=dtype) for shape in [(2000, 128), (60_000, 128), (256, 128)])
        return applied(explain_strictly(_hoisted, x, ids(60_000), e, w, target="triton"))

    assert (rules(torch.float32), rules(torch.float16)) == ([SPLIT, HOIST], [])


def test_inference_mode():
    with torch.inference_mode():
        assert checked(_hoisted, *_hoisted_arguments(), grad=False) == [SPLIT, HOIST]


@both_kinds_of_size
def test_a_part_that_stays_gets_columns_of_the_concats_gradient(dynamic):
    def fn(x, own, i, first, second):
        joined = torch.cat([x[i], own, x[i.flip(0)]], 1)
        return (joined @ first).tanh() * (joined @ second)

    weights = (floats(2 * WIDTH + 12, WIDTH) for _ in range(2))
    assert checked(fn, floats(NODES, WIDTH), floats(EDGES, 12), ids(), *weights, dynamic=dynamic).count(SPLIT) == 2
