"""Each kind of advice is given where it applies, helps when it is followed, and leaves the results alone.

Help is counted, not timed: in calls of graphs, steps, bytes, plans of an index, or compilations.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import scipy.special
import torch
from torch import nn

import gk_backend
from gk_backend.base.advice import Advice
from gk_backend.inspector import findings
from gk_backend.inspector.timings import Outside
from gk_backend.targets.cpu.planner import NativePlanner
from inspected import installed, slow, whole
from support import compile_strictly, explain_strictly

STRICT = {"strict": True}


def plain(fn, **settings):
    return compile_strictly(fn, fullgraph=False, **settings)


def graph_calls(profile):
    return sum(graph.calls for graph in profile.graphs)


def steps(profile):
    return sum(timing.calls for timing in profile.timings)


def moved(profile):
    return sum(timing.moved_bytes for timing in profile.timings)


def operations(profile):
    return sum(timing.operations for timing in profile.timings)


def ops_outside(profile):
    return sum(timing.calls for timing in profile.outside if timing.name == str(Outside.OPS))


class Change(NamedTuple):
    before: Callable
    after: Callable
    args: tuple
    cost: Callable


def rows():
    return torch.randn(64, 16)


def masked(x):
    doubled = x.sin() * 2
    return doubled[doubled > 0].exp()


def forces(x):
    energy = x.sin().square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0] * 2


def shares(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


def branching(x):
    y = x.sin()
    if y.sum() > 0:
        return y * 2
    return y * 3


def selecting(x):
    y = x.sin()
    return torch.where(y.sum() > 0, y * 2, y * 3)


def printing(x):
    y = x.sin()
    print(y.shape, y.dtype, end="")
    return y * 2


def breaking(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y * 2


def with_scipy(x):
    return torch.from_numpy(scipy.special.erf(x.sin().numpy())) * 2


def no_grad():
    compiled = plain(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)))
    return Change(compiled, torch.no_grad()(lambda x: compiled(x)), (rows(),), moved)


def constant_index():
    x, (source, destination) = torch.randn(2000, 64), torch.randint(2000, (2, 30_000))
    compiled = plain(lambda x, source, destination: torch.zeros_like(x).index_add(0, destination, x[source]))
    declared = gk_backend.constant_index(destination.clone())
    programs = (partial(compiled, x, source, index) for index in (destination, declared))
    return Change(*programs, (), lambda profile: round(profile.seconds))


def larger_calls():
    compiled = plain(shares)
    return Change(lambda x: torch.cat([compiled(part) for part in x.split(16)]), compiled, (rows(),), graph_calls)


def compile_more():
    inner = plain(lambda x: x.sin())
    return Change(lambda x: shares(inner(x)), plain(lambda x: shares(x.sin())), (rows(),), ops_outside)


def out_of_place():
    def writes(x, index, weight):
        gathered = x[index]
        x.relu_()
        return gathered @ weight, x

    def copies(x, index, weight):
        gathered = x[index]
        x = x.relu()
        return gathered @ weight, x

    programs = (plain(lambda x, *rest, fn=fn: fn(x * 2, *rest)) for fn in (writes, copies))
    return Change(*programs, (torch.randn(500, 64), torch.randint(500, (20_000,)), torch.randn(64, 64)), operations)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        hidden, _ = self.layer(x.sin())
        return shares(hidden)


class Isolated(Recurrent):
    @torch.compiler.disable
    def apart(self, x):
        return self.layer(x)

    def forward(self, x):
        hidden, _ = self.apart(x.sin())
        return shares(hidden)


def isolate():
    layer = nn.LSTM(16, 16).requires_grad_(False)
    return Change(plain(Recurrent(layer)), plain(Isolated(layer)), (rows(),), ops_outside)


def sparse_gradient():
    def step(table):
        compiled = plain(table)
        return lambda ids: torch.autograd.grad(compiled(ids).sin().sum(), table.weight)[0]

    weights = torch.randn(5000, 16)
    tables = (nn.Embedding.from_pretrained(weights, freeze=False, sparse=sparse) for sparse in (False, True))
    return Change(*map(step, tables), (torch.randint(5000, (64,)),), moved)


def option(**options):
    return lambda: Change(plain(shares, options=options), plain(shares), (rows(),), steps)


CHANGES = {
    Advice.WHOLE: [lambda: Change(plain(forces), whole(forces), (rows().requires_grad_(),), graph_calls)],
    Advice.FULL_GRAPH: [
        lambda: Change(plain(masked), whole(masked), (rows(),), graph_calls),
        lambda: Change(plain(masked), compile_strictly(masked), (rows(),), graph_calls),
    ],
    Advice.COMPILE_MORE: [compile_more],
    Advice.DEFAULT_LEVEL: [option(opt_level=1)],
    Advice.ENABLE_OP: [option(disable_ops=["exp"])],
    Advice.ENABLE_PASS: [option(disable_passes=["merge"])],
    Advice.NO_GRAD: [no_grad],
    Advice.CONSTANT_INDEX: [constant_index],
    Advice.LARGER_CALLS: [larger_calls],
    Advice.SELECT: [lambda: Change(plain(branching), plain(selecting), (rows(),), graph_calls)],
    Advice.MOVE_OUT: [lambda: Change(plain(printing), plain(lambda x: x.sin() * 2), (rows(),), graph_calls)],
    Advice.ALLOW: [lambda: Change(plain(breaking), plain(lambda x: x.sin() * 2), (rows(),), graph_calls)],
    Advice.ISOLATE: [isolate],
    Advice.SPARSE_GRADIENT: [sparse_gradient],
    Advice.USE_TORCH: [lambda: Change(plain(with_scipy), plain(lambda x: x.sin().erf() * 2), (rows(),), graph_calls)],
    Advice.OUT_OF_PLACE: [out_of_place],
}


@pytest.fixture
def all_findings(clock, monkeypatch):
    monkeypatch.setattr(findings, "LEAST_SHARE", 0)
    monkeypatch.setattr(findings, "MOST_FINDINGS", len(Advice))


def remedies(items):
    return {each.remedy for each in items} - {None}


@pytest.mark.parametrize("advice", [each for each in Advice if each is not Advice.DYNAMIC], ids=lambda each: each.name)
def test_it_helps(advice, all_findings, clock, monkeypatch):
    plan = NativePlanner.__call__
    monkeypatch.setattr(NativePlanner, "__call__", lambda *args: clock.spend(1) or plan(*args))
    for make in CHANGES[advice]:
        change = make()
        before, after = (gk_backend.profile(fn, *change.args, repeats=1) for fn in change[:2])
        assert advice in remedies(before.findings) and advice.text[:30] in str(before).replace("\n    ", "")
        assert change.cost(after) < change.cost(before)
        assert advice is Advice.LARGER_CALLS or advice not in remedies(after.findings)
        want, got = (fn(*change.args) for fn in change[:2])
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_layout=False)


def test_dynamic_helps():
    def compiled_for_three_sizes(dynamic):
        torch.compiler.reset()
        compiled = plain(shares, dynamic=dynamic)
        with gk_backend.record() as report:
            results = [compiled(x[:count]) for count in (5, 6, 7)]
        return report, results

    x = rows()
    (before, want), (after, got) = map(compiled_for_three_sizes, (False, True))
    assert remedies(before.findings) == {Advice.DYNAMIC} and not after.findings
    assert len(after.graphs) < len(before.graphs)
    torch.testing.assert_close(got, want)


def test_dynamic_is_not_advised_for_sizes_that_it_leaves_fixed():
    compiled = plain(shares, dynamic=True)
    with gk_backend.record() as report:
        for count in (1, 0):
            compiled(torch.ones(count, 4))
    assert report.recompiles and not report.findings


@pytest.mark.parametrize("is_step_compiled", [True, False])
def test_a_training_step_is_not_told_to_move_its_parts(is_step_compiled, all_findings):
    model = nn.Linear(16, 16)
    optimizer, forward = torch.optim.SGD(model.parameters(), lr=1), model if is_step_compiled else plain(model)

    def step(x):
        optimizer.zero_grad(set_to_none=False)
        loss = forward(x).square().sum()
        loss.backward()
        optimizer.step()

    profile = gk_backend.profile(step, rows(), options=STRICT, repeats=1)
    assert not remedies(profile.graph_breaks) and bool(profile.graph_breaks) == is_step_compiled
    assert all("That is expected" in each.sentence for each in profile.graph_breaks)
    lines = " ".join(line for each in profile.findings for line in each.lines)
    assert not any(call in lines for call in ("zero_grad", "backward()", "optimizer.step"))


def test_a_line_of_an_installed_library_is_not_to_be_rewritten(tmp_path, monkeypatch):
    source = """
        def layer(x):
            y = x.sin()
            if y.sum() > 0:
                y = y * 2
            return y[y > 0].exp()
    """
    library = installed(tmp_path, monkeypatch, source)
    report = explain_strictly(lambda x: library.layer(x), torch.ones(3))
    branch, mask = report.graph_breaks
    assert (branch.advice, mask.remedy) == ("", Advice.WHOLE) and "torch.where" not in str(report)
    assert "library.layer(x)" in branch.lines[0] and branch.lines[1].endswith("if y.sum() > 0:")


def test_findings_come_in_the_order_of_their_cost(clock):
    def fn(x):
        clock.now += 30
        hidden = compiled(x)
        clock.now += 0.1
        return hidden

    compiled = plain(lambda x: slow(x, 70.0).sin())
    first, second = gk_backend.profile(fn, torch.ones(3), repeats=1).findings
    assert (first.kind, first.share) == ("library call", pytest.approx(0.7, abs=0.01))
    assert (second.kind, second.share) == ("uncompiled", pytest.approx(0.3, abs=0.01))
    assert len(second.lines) == 1 and second.lines[0].endswith("clock.now += 30")


@pytest.mark.parametrize(("count", "is_advised"), [(3000, True), (200_000, False)])
def test_only_a_table_of_which_few_rows_are_looked_up_is_to_be_sparse(count, is_advised):
    report = explain_strictly(nn.Embedding(300_000, 32), torch.randint(300_000, (count,)))
    assert (Advice.SPARSE_GRADIENT in remedies(report.findings)) == is_advised


def test_a_function_that_dynamo_has_given_up_on_says_so(clock):
    def skipped(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = slow(x, 1.0)
        return x

    compiled = plain(skipped)
    compiled(torch.ones(3))
    assert "torch.compiler.reset()" in str(gk_backend.profile(lambda: compiled(plain(shares)(rows())), repeats=1))
