"""Large matrix products in slabs, with what follows them, against eager."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from fuzz_convolutions import slabs_everywhere
from gk_backend.base import machine
from support import both_kinds_of_size, check, compile_strictly, explain_strictly, library_ops, whole


def products_in_slabs(graph):
    kernels = (launch.unit.kernel for launch in graph.program.launches)
    return [len(kernel.slabs.products) if kernel.slabs else 0 for kernel in kernels]


def gated_block(x, gate, up, down, bias):
    return x + F.linear(F.linear(x, gate).relu() * F.linear(x, up), down, bias)


def gated_operands(rows=45, width=50, hidden=70):
    shapes = (3, rows, width), (hidden, width), (hidden, width), (width, hidden), (width,)
    return [whole(*shape, largest=1) for shape in shapes]


@both_kinds_of_size
def test_gate_and_up_share_a_kernel_with_their_activation(dynamic):
    with slabs_everywhere():
        (graph,) = check(gated_block, *gated_operands(), exact=True, dynamic=dynamic).graphs
    assert products_in_slabs(graph) == [2, 1] and not graph.library_calls
    assert graph.peak_bytes == 3 * 45 * (70 + 50) * 4


def test_query_key_and_value_share_a_kernel_and_reach_attention_without_a_copy():
    def attend(x, *weights):
        heads = (F.linear(x, weight, weight[0]).unflatten(2, (4, 8)).transpose(1, 2) for weight in weights[:3])
        return x + F.linear(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2), weights[3])

    with slabs_everywhere():
        (graph,) = check(attend, torch.randn(2, 20, 32), *torch.randn(4, 32, 32) / 8).graphs
    assert products_in_slabs(graph) == [3, 1]


def test_a_deep_product_is_summed_in_short_chains():
    a, b = torch.rand(200, 40_000), torch.rand(40_000, 200)
    with slabs_everywhere(), gk_backend.record() as report:
        got = compile_strictly(torch.mm)(a, b)
    exact = a.double() @ b.double()
    assert not library_ops(report)
    assert ((got - exact) / exact).abs().max() < 1e-6  # one chain would lose 1e-5


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    args = [torch.randn_like(each) for each in gated_operands(rows=130, width=300, hidden=900)]
    with slabs_everywhere():
        compiled, results = compile_strictly(gated_block), []
        for threads in 1, 2, 5:
            set_threads(threads)
            results.append(compiled(*args))
    assert all(torch.equal(results[0], other) for other in results)


def test_a_number_of_rows_that_depends_on_data_may_be_zero():
    def fn(x, weight, keep):
        rows = (x[keep] @ weight).relu()
        return rows, rows.t() @ rows

    x, weight = whole(100, 30, largest=1), whole(30, 40, largest=1)
    with slabs_everywhere(), gk_backend.record() as report:
        compiled = compile_strictly(fn)
        for keep in torch.rand(100) < 0.5, torch.zeros(100, dtype=torch.bool):
            torch.testing.assert_close(compiled(x, weight, keep), fn(x, weight, keep), rtol=0, atol=0)
    assert "aten.mm.default" not in library_ops(report)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_stays_with_a_library_that_has_instructions_for_it(has_instructions, monkeypatch):
    monkeypatch.setattr(machine, "_native_halves", lambda: (torch.bfloat16,) * has_instructions)
    x, weight, bias = (whole(*shape, dtype=torch.bfloat16, largest=2) for shape in ((100, 300), (200, 300), (200,)))
    with gk_backend.record() as report:
        got = compile_strictly(F.linear)(x, weight, bias)
    assert bool(library_ops(report)) == has_instructions
    assert torch.equal(got, F.linear(x.float(), weight.float(), bias.float()).bfloat16())


@pytest.mark.parametrize(
    ("slab_cost", "depth", "in_slabs"), [(0.93, 1024, True), (1.15, 1024, False), (1.15, 32, True)]
)
def test_the_processor_and_the_shape_decide(slab_cost, depth, in_slabs, monkeypatch, set_threads):
    set_threads(2)
    monkeypatch.setattr(machine, "_slab_cost", lambda: slab_cost)
    report = explain_strictly(lambda x, weight: (x @ weight).relu(), torch.ones(256, depth), torch.ones(depth, 4096))
    assert bool(library_ops(report)) != in_slabs
