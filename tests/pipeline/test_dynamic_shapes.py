"""Sizes that change from call to call, and sizes that depend on data."""

import copy
from unittest import mock

import pytest
import torch

import gk_backend
from gk_backend.pipeline.compiled import CompiledGraph
from race import peak_bytes
from support import check, compile_strictly, launches, library_ops


@pytest.fixture
def loaded():
    """Every compiled graph that the test loads."""
    with mock.patch.object(CompiledGraph, "load", autospec=True, side_effect=CompiledGraph.load) as load:
        yield lambda: [call.args[0] for call in load.call_args_list]


@pytest.mark.parametrize("kind", ["GCN", "GAT"])
@pytest.mark.slow("triton|GAT")
def test_default_graph_networks_compile_once_for_fifty_batches(kind, target, loaded):
    gnn = pytest.importorskip("torch_geometric.nn")
    eager = getattr(gnn, kind)(12, 16, num_layers=2, out_channels=5)
    model = copy.deepcopy(eager)
    compiled = compile_strictly(model, target=target, dynamic=True)
    with gk_backend.record() as report:
        for batch in range(50):
            nodes, edges = 20 + batch * 37 % 190, 60 + batch * 113 % 700
            args = torch.randn(nodes, 12), torch.randint(nodes, (2, edges))
            got, want = (
                (result, torch.autograd.grad(result.square().mean(), list(owner.parameters())))
                for result, owner in ((compiled(*args), model), (eager(*args), eager))
            )
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert 1 <= max(len(runner.variants) for graph in loaded() for runner in graph.runners) <= 3


def test_the_backend_adds_no_guard(target):
    def program(x, rows):
        return torch.zeros_like(x).index_add(0, rows, x.softmax(1)[rows]), torch.cat([x, x * 2], 1).sum(0)

    compiled = compile_strictly(program, target=target, dynamic=True)
    with gk_backend.record() as report:
        for nodes, width, edges in [(5, 7, 9), (64, 16, 32), (3, 2, 2), (2, 9001, 3), (3000, 3, 20_000), (9, 33, 9)]:
            args = torch.randn(nodes, width), torch.randint(nodes, (edges,))
            torch.testing.assert_close(compiled(*args), program(*args), rtol=1e-4, atol=1e-3)
    assert len(report.graphs) == 1


def test_widths_up_to_eight_get_exact_variants_and_the_rest_share_one(loaded):
    compiled = compile_strictly(lambda x: x.softmax(1), dynamic=True)
    for rows, width in [(9000, 40), (50_000, 3), (60_000, 3), (20_000, 8), (9000, 41), (9000, 100), (9, 5)]:
        x = torch.randn(rows, width)
        torch.testing.assert_close(compiled(x), x.softmax(1))
    ((runner,),) = (graph.runners for graph in loaded())
    assert list(runner.variants) == [(None, 40), (None, 3), (None, 8), (None, None)]


DATA_DEPENDENT = {
    "mask": lambda x: (x[x[:, 0] > 0] * 2).exp().sum(1) + 1,
    "nonzero": lambda x: (x[(x[:, 0] > 0).nonzero()[:, 0]] * 2).exp().sum(1) + 1,
    "unique": lambda x: ((x[:, 0] > 0).long().unique() * 2).float().exp() + 1,
    "item": lambda x: (x.new_ones((x[:, 0] > 0).sum().item(), 3) * x[0, :3]).exp().sum(1),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_ops_fuse_around_a_size_that_depends_on_data(name, target):
    program, x = DATA_DEPENDENT[name], torch.rand(9, 5) + 0.1
    compiled = compile_strictly(program, target=target, dynamic=True)
    with gk_backend.record() as report:
        for positive in (5, 0, 1, 9):
            signed = x * torch.where(torch.arange(9) < positive, 1, -1)[:, None]
            torch.testing.assert_close(compiled(signed), program(signed))
    is_native = target == "auto" and name in ("mask", "nonzero")
    assert (len(report.graphs), len(library_ops(report))) == (1, 1 - is_native)
    assert launches(report) <= 2 + (is_native or name == "item")  # the row that is broadcast may be computed once


def test_an_assertion_runs_before_the_kernel_that_relies_on_it(target):
    def head(x, count):
        length = count.sum().item()
        torch._check(length >= 0)
        torch._check(length <= x.shape[0])
        return x.narrow(0, 0, length) * 2

    compiled, x = compile_strictly(head, target=target), torch.randn(6)
    assert torch.equal(compiled(x, torch.tensor([1, 3])), x[:4] * 2)
    with pytest.raises(RuntimeError, match="assertion"):
        compiled(x, torch.tensor([1, 1 << 26]))


def chain(x, rows):
    spread = torch.zeros_like(x).index_add(0, rows, x.softmax(0)[rows.flip(0)])
    return (spread - spread.mean(0)).t().contiguous(), spread.sum(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_peak_bytes_is_the_measured_peak(dynamic):
    args = torch.randn(3000, 64), torch.randint(3000, (20_000,))
    (graph,) = check(chain, *args, dynamic=dynamic, rtol=1e-4, atol=1e-5).graphs
    compiled = compile_strictly(chain, dynamic=dynamic)
    compiled(*args)
    assert not graph.library_calls
    assert graph.peak_bytes == pytest.approx(peak_bytes(lambda: compiled(*args), "cpu"), rel=0.1)


def test_chunks_that_an_op_proves_equal_fuse(target):
    def cell(gates, state):
        i, f, g, o = gates.chunk(4, dim=1)
        state = f.sigmoid() * state + i.sigmoid() * g.tanh()
        return o.sigmoid() * state.tanh(), state

    report = check(cell, torch.randn(5, 48), torch.randn(5, 12), target=target, dynamic=True, grad=True)
    assert report.graphs[0].launches == 1


@pytest.mark.parametrize("first", [0, 1])
def test_backward_gets_a_size_that_two_inputs_turn_out_to_share(first):
    def lower_half(*pair):
        total = (pair[first] + pair[1 - first]).detach()
        half = pair[0].chunk(2)[-1]
        return half - half.amax(0, keepdim=True), total

    x, y = torch.randn(7, 4, requires_grad=True), torch.randn(7, 4)
    for tensor in (x, y):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    got, want = (
        torch.autograd.grad(fn(x, y)[0].square().sum(), x)
        for fn in (compile_strictly(lower_half, dynamic=None), lower_half)
    )
    torch.testing.assert_close(got, want)


def test_an_op_with_effects_runs_beside_sizes_that_must_be_equal():
    check(lambda x: torch.linalg.tensorinv(x, ind=2), torch.eye(12).reshape(4, 3, 6, 1, 2) * 2, dynamic=True)
