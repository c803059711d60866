"""A bad index is an error even in a row that nothing reads, and no later write to an input happens."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.passes import compact_updates
from support import assert_same, check, compile_strictly, copy_arguments, launches

GOOD, BAD = torch.tensor([1, 0, 2, 1]), torch.tensor([1, 0, 2, 99])
UNREAD = {
    "select": lambda x, i: F.embedding(i, x)[0].sum(),
    "slice": lambda x, i: (x[i] * 2).exp()[:2],
    "stride": lambda x, i: x.index_select(0, i)[::2] + 1,
    "transposed": lambda x, i: x[i].t()[:, :3] + 1,
    "flat": lambda x, i: x[i].flatten()[:4] + 1,
    "gather": lambda x, i: x.gather(0, i[:, None].expand(4, 6))[1] + 1,
    "second index": lambda x, i: x[i * 0, i][:1] + 1,
    "gathered again": lambda x, i: x[i][i[:2]] + 1,
    "part of a join": lambda x, i: torch.cat([x[i], x[:4]], 1)[:, 6:] + 1,
    "shape only": lambda x, i: torch.ones_like(x[i]),
    "nothing": lambda x, i: x[i][:0] + 1,
    "loss": lambda x, i: F.nll_loss(x[:4], i, reduction="none")[0] + 1,
    "summed rows": lambda x, i: x[i].sum(1)[:2] + 1,
    "scattered": lambda x, i: torch.zeros(4, 6).index_add(0, torch.arange(4), x[i])[:2] + 1,
    "segments": lambda x, i: torch.segment_reduce(x[i], "sum", offsets=i[1:3] + 1),
    "padding": lambda x, i: torch.ops.aten.embedding_dense_backward(x[i], i.clamp(max=3), 4, 3, False),
    "divisor": lambda x, i: (100 // (i - 99))[:2] + 1,
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", UNREAD)
def test_a_bad_index_in_an_unread_row(name, dynamic, target):
    fn, x = UNREAD[name], torch.randn(5, 6)
    compiled = compile_strictly(fn, target=target, dynamic=dynamic)
    torch.testing.assert_close(compiled(x, GOOD), fn(x, GOOD))
    for run in (fn, compiled):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|ZeroDivision"):
            run(x, BAD)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i][:, :3] * x[i][:, 3:],
        lambda x, i: x[i].view(4, 2, 3)[:, 0].t() + 1,
        lambda x, i: x[torch.arange(4)][:1] + x.diagonal()[:1],
    ],
    ids=["columns", "heads", "computed"],
)
def test_no_second_check_where_one_is_enough(fn):
    report = check(fn, torch.randn(5, 6), GOOD)
    assert launches(report) == 1 and not any(each.stage == "check_indices" for each in report.graphs[0].decisions)


def after_a_gather(state, ids, x):
    total = x[ids].sum()
    state.add_(1)
    return total


def after_a_scatter(state, ids, x):
    total = torch.zeros_like(x).index_add(0, ids, state[:4])
    state.zero_()
    return total


def with_a_value_from_before(state, ids, x):
    rows = x[ids + (state + 1).long()[:4, 0] - 1]
    state.add_(1)
    return rows


def fed_by_the_gather(state, ids, x):
    state.index_put_((torch.arange(4),), x[ids])


def added_from_the_gather(state, ids, x):
    state.index_add_(0, ids.clamp(max=3), x[ids])


def into_a_slice(state, ids, x):
    state[1:5] = x[ids]


def beside_the_gather(state, ids, x):
    rows = x[ids] * 2
    state.index_fill_(0, ids.clamp(max=3), 7)
    return rows


def after_a_scatter_into_another(state, ids, x):
    x.index_add_(0, ids, torch.ones(4, 6))
    state.index_add_(0, ids.clamp(max=3), torch.ones(4, 6))


def after_a_scatter_into_itself(state, ids, x):
    state.index_add_(0, ids, torch.zeros(4, 6))
    state.index_add_(0, ids.clamp(max=3), x[:4])


def after_a_division(state, ids, x):
    state.index_add_(0, ids.clamp(max=3), x[:4] + (1 // (ids - 99))[:, None])


WRITERS = [
    *(after_a_gather, after_a_scatter, with_a_value_from_before, fed_by_the_gather, added_from_the_gather),
    *(into_a_slice, beside_the_gather, after_a_scatter_into_another, after_a_scatter_into_itself, after_a_division),
]


def assert_stops(fn, state, **settings):
    compiled, x = compile_strictly(fn, **settings), torch.ones(5, 6, dtype=state.dtype)
    ours, theirs = (copy_arguments((state, GOOD, x)) for _ in range(2))
    torch.testing.assert_close((compiled(*ours), ours), (fn(*theirs), theirs))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|ZeroDivision"):
        compiled(state, BAD, x)
    assert not state.any()


@pytest.mark.parametrize("fn", WRITERS)
def test_an_error_stops_later_writes(fn, target):
    assert_stops(fn, torch.zeros(8, 6), target=target)


@pytest.mark.parametrize("fn", [after_a_gather, beside_the_gather, added_from_the_gather])
def test_an_error_of_a_library_call_stops_later_writes(fn):
    assert_stops(fn, torch.zeros(8, 6), options={"disable_ops": ["index"]})


def test_an_error_stops_a_later_update_of_a_narrow_table():
    assert_stops(added_from_the_gather, torch.zeros(20_000, 6, dtype=torch.bfloat16))


def test_a_checked_update_stays_in_place():
    state = torch.zeros(100_000, 6)
    report = gk_backend.explain(added_from_the_gather, state, GOOD, torch.ones(5, 6))
    assert report.graphs[0].peak_bytes < state.nbytes / 100


STATEMENTS = [
    "out.append({t}[{i}] + 1)",
    "out.append({t}.index_select(0, {i})[1:3] + 1)",
    "out.append({t}[{i}].t()[:, 0] + {u}[0])",
    "out.append(torch.zeros_like({t}).index_add(0, {i}, rows)[:3] + 1)",
    "out.append({t} + 1)",
    "rows = (rows + {t}[{i}]) % 3",
    "{t}.add_(1)",
    "{t}.copy_(({t} + {u}) % 5)",
    "{t}[2:6] = rows",
    "{t}[{i}] = 2",
    "{t}.index_add_(0, {i}, rows)",
    "{t}.index_add_(0, {i}[:2], rows[:2])",
    "{t}.index_put_(({i},), {u}[{j}] % 3, accumulate=True)",
    "{t}.index_reduce_(0, {i}, rows, 'amax')",
]


def function_of(lines):
    scope = {"torch": torch}
    exec("\n    ".join(["def program(a, b, rows, i, j, k):", "out = []", *lines, "return out, rows + 1"]), scope)
    return scope["program"]


def check_random_writes(seed, target):
    """After an error, each table is as some earlier line left it, unless the failing line itself writes it."""
    draw, tables = random.Random(seed), ["a", "b"]
    names = [dict(zip("tuij", [*draw.sample(tables, 2), *draw.sample("ijk", 2)], strict=True)) for _ in range(6)]
    lines = [draw.choice(STATEMENTS).format(**each) for each in names]
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.int16])
    good = [torch.randint(3, (count, 4)).to(dtype) for count in (40, 40, 4)]
    good += [torch.randint(5, (4,)) for _ in "ijk"]
    compiled = compile_strictly(function_of(lines), target=target, dynamic=draw.random() < 0.3)
    ours, theirs = copy_arguments(good), copy_arguments(good)
    assert_same((compiled(*ours), ours), (function_of(lines)(*theirs), theirs), exact=True)
    for position in (3, 4, 5):
        bad, states = copy_arguments(good), []
        bad[position][3] = 99
        with contextlib.suppress(IndexError, RuntimeError):
            for count in range(len(lines) + 1):
                function_of(lines[:count])(*(args := copy_arguments(bad)))
                states.append(args)
        if len(states) <= len(lines):
            with pytest.raises((IndexError, RuntimeError), match="out of range"):
                compiled(*bad)
            failing = lines[len(states) - 1]
            for n in (n for n, table in enumerate(tables) if not failing.startswith(table)):
                assert any(torch.equal(bad[n], state[n]) for state in states), (position, lines)


@pytest.mark.parametrize("seed", range(8))
def test_random_writes_around_a_bad_index(seed, target, monkeypatch):
    monkeypatch.setattr(compact_updates, "SMALLEST_TABLE", -1000)
    check_random_writes(seed, target)
