"""Tensor products between a gather and a scatter: the rows of the nodes are cut and turned, and not the edges'."""

import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.base.causes import Hazard
from product_rules import EDGES, NODES, ORDER, TURN, applied, check_rewritten, checked, floats, ids, refusals
from support import both_kinds_of_size, compile_strictly, explain_strictly, library_ops

CHANNELS = 8
GATHERS = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, x.shape[1])),
}
SCATTERS = {
    "index_add": lambda base, i, rows: base.index_add(0, i, rows),
    "index_add_": lambda base, i, rows: base.index_add_(0, i, rows),
    "scatter_add": lambda base, i, rows: base.scatter_add(0, i[:, None].expand_as(rows), rows),
    "scatter_reduce_": lambda base, i, rows: base.scatter_reduce_(0, i[:, None].expand_as(rows), rows, "sum"),
}


def messages(sent, y, table, weight):
    """From a block of scalars and one of vectors."""
    scalars, vectors = sent[:, :CHANNELS], sent[:, CHANNELS:].reshape(-1, CHANNELS, 3)
    first = torch.einsum("eu,eb->eub", torch.einsum("eu,eu->eu", scalars, weight[:, :CHANNELS]), y)
    second = torch.einsum("eua,eb,abc,eu->euc", vectors, y, table, weight[:, CHANNELS:])
    return torch.cat([first.flatten(1), second.reshape(-1, 4 * CHANNELS)], 1)


def convolution(gather="index", scatter="index_add", between=lambda rows, y: rows):
    def fn(x, source, target, y, table, weight):
        rows = between(messages(GATHERS[gather](x, source), y, table, weight), y)
        return SCATTERS[scatter](x[:, :1].expand(-1, rows.shape[1]).contiguous(), target, rows)

    return fn


def operands(edges=EDGES):
    return (
        floats(NODES, 4 * CHANNELS),
        ids(edges),
        ids(edges),
        floats(edges, 5),
        floats(3, 5, 4),
        floats(edges, 2 * CHANNELS),
    )


ALL = sorted([ORDER] * 2 + [TURN] * 3)


@pytest.mark.parametrize(("gather", "scatter"), [*zip([*GATHERS, "index"], SCATTERS, strict=True)])
def test_spellings(gather, scatter):
    assert sorted(applied(check_rewritten(convolution(gather, scatter), *operands()))) == ALL


@pytest.mark.parametrize(
    "between", [lambda rows, y: rows / 3, lambda rows, y: 0.5 * rows * y[:, :1], lambda rows, y: rows.div(y[0, 0])]
)
def test_scales_before_the_scatter(between):
    assert sorted(applied(check_rewritten(convolution(between=between), *operands()))) == ALL


@pytest.mark.parametrize(
    "between", [lambda rows, y: rows.tanh(), lambda rows, y: 3 / rows, lambda rows, y: rows * rows[0]]
)
def test_other_arithmetic_keeps_the_concat(between):
    assert applied(check_rewritten(convolution(between=between), *operands())).count(TURN) == 2


@both_kinds_of_size
def test_compiled(dynamic, target):
    assert checked(convolution(), *operands(600), dynamic=dynamic, target=target).count(ORDER) == 2


def test_fewer_edges_than_nodes():
    assert TURN not in applied(check_rewritten(convolution(), *operands(NODES // 2)))


@pytest.mark.parametrize(
    "cut",
    [
        lambda sent: sent[:, : 3 * CHANNELS].reshape(-1, 3, CHANNELS).mT,
        lambda sent: sent[:, ::4, None].expand(-1, -1, 3),
        lambda sent: sent.flip(0)[:, CHANNELS:].reshape(-1, CHANNELS, 3),
        lambda sent: sent[:1, CHANNELS:].reshape(-1, CHANNELS, 3).expand(EDGES, -1, -1),
        lambda sent: sent.detach()[:, CHANNELS:].reshape(-1, CHANNELS, 3),
    ],
    ids=["turned", "strided", "other rows", "one row", "detached"],
)
def test_other_views_of_a_gather_stay(cut):
    def fn(x, source, _, y, table, weight):
        return torch.einsum("eua,eb,abc,eu->euc", cut(x[source]), y, table, weight[:, CHANNELS:])

    assert applied(check_rewritten(fn, *operands())) == [ORDER]


def test_a_write_to_the_gathered_rows():
    def fn(x, source, _, y, table, weight):
        sent = x[source]
        sent[:, -1] = 7
        return messages(sent, y, table, weight)

    report = check_rewritten(fn, *operands())
    assert TURN not in applied(report) and Hazard.WRITE_BETWEEN in refusals(report)


def test_messages_that_are_returned_too():
    def fn(x, source, target, y, table, weight):
        rows = messages(x[source], y, table, weight)
        return rows, rows.new_zeros(NODES, rows.shape[1]).index_add(0, target, rows)

    assert applied(check_rewritten(fn, *operands())).count(TURN) == 2


def test_a_node_that_no_edge_reads_may_hold_nan_and_change_before_backward():
    x, source, target, *rest = operands()
    x[-1, 1:] = torch.nan
    gradients = []
    for run in convolution(), compile_strictly(convolution()):
        table, leaves = x.clone().requires_grad_(), [each.clone().requires_grad_() for each in rest]
        total = run(table, source, target, *leaves).square().sum()
        table.data.add_(1)
        gradients.append(torch.autograd.grad(total, [table, *leaves]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("bad", ["source", "target"])
def test_a_bad_index_raises(bad):
    x, source, target, *rest = operands()
    (source if bad == "source" else target)[7] = NODES
    with pytest.raises(IndexError, match=f"index {NODES} is out of range"):
        compile_strictly(convolution())(x, source, target, *rest)


class Equivariant(nn.Module):
    def __init__(self, o3):
        super().__init__()
        given, harmonics = o3.Irreps("16x0e+8x1o"), o3.Irreps.spherical_harmonics(1)
        ways = [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 3), (1, 1, 4)]
        self.harmonics = o3.SphericalHarmonics(harmonics, True)
        self.product = o3.TensorProduct(
            given, harmonics, "16x0e+16x1o+8x1o+8x0e+8x2e", [(*way, "uvu", True) for way in ways], shared_weights=False
        )
        self.radial = nn.Linear(4, self.product.weight_numel)

    def forward(self, position, x, source, target):
        delta = position[source] - position[target]
        basis = (delta.norm(dim=1, keepdim=True) * torch.arange(1, 5)).sin()
        sent = self.product(x[source], self.harmonics(delta), self.radial(basis))
        return sent.new_zeros(len(x), sent.shape[1]).index_add(0, target, sent).square().sum()

    def with_forces(self, position, *rest):
        energy = self(position, *rest)
        return energy, torch.autograd.grad(energy, position, create_graph=True)[0]


@pytest.fixture
def equivariant():
    source = ids()
    inputs = floats(NODES, 3).requires_grad_(), floats(NODES, 40), source, (source + 1 + ids(nodes=9)) % NODES
    return Equivariant(pytest.importorskip("e3nn.o3")).double(), inputs


def test_e3nn_stores_no_message(equivariant):
    model, inputs = equivariant
    with torch.no_grad():
        report = explain_strictly(model, *inputs)
    assert applied(report).count(ORDER) == 5 and not library_ops(report)
    assert report.graphs[0].peak_bytes < EDGES * model.product.irreps_out.dim * 8 / 2


@pytest.mark.parametrize("front", [torch.compile, gk_backend.compile], ids=["plain", "whole"])
@pytest.mark.slow("plain")
def test_e3nn_trains_on_forces(equivariant, front):
    model, inputs = equivariant
    settings = {"options": {"strict": True}} | ({"backend": "graphkernel"} if front is torch.compile else {})
    results = []
    for run in model.with_forces, front(model.with_forces, **settings):
        energy, forces = run(*inputs)
        results.append([energy, forces, *torch.autograd.grad(forces.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)
