"""The rewrites with changing sizes, higher derivatives, the cache and real layers."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from product_rules import EDGES, HOIST, NODES, ORDER, SINK, SPLIT, WIDTH, applied, check_rewritten, floats, ids, planned
from support import assert_same, compile_strictly, counting_plans
from workloads import WORKLOADS, Size


def layer(x, i, j, first, second, bias):
    messages = F.linear(torch.cat([x[i], x[j] - x[i]], 1), first, bias).tanh()
    return torch.zeros_like(x).index_add(0, i, F.linear(messages, second, bias))


def _arguments(nodes=NODES, edges=2400):
    weights = floats(WIDTH, 2 * WIDTH) / 4, floats(WIDTH, WIDTH) / 4, floats(WIDTH)
    return floats(nodes, WIDTH), ids(edges, nodes), ids(edges, nodes), *weights


def _rules_of_a_call(compiled, *args, fn=layer):
    """None if it compiled nothing."""
    with gk_backend.record() as report:
        assert_same(compiled(*args), fn(*args))
    return applied(report) if report.graphs else None


def test_the_choice_follows_the_sizes():
    compiled = compile_strictly(layer, dynamic=True)
    assert _rules_of_a_call(compiled, *_arguments(100, 4000)) == [SPLIT, HOIST, SINK]
    assert _rules_of_a_call(compiled, *_arguments(4000, 100)) == []
    for sizes in (70, 3000), (3000, 70), *((500, edges) for edges in range(100, 3000, 170)):
        assert _rules_of_a_call(compiled, *_arguments(*sizes)) is None


def test_a_graph_that_starts_with_few_edges_is_rewritten_for_many():
    compiled = compile_strictly(layer, dynamic=True)
    assert _rules_of_a_call(compiled, *_arguments(4000, 100)) == []
    assert _rules_of_a_call(compiled, *_arguments(100, 4000)) == [SPLIT, HOIST, SINK]


def test_a_small_table_stays_hoisted_for_few_rows():
    def embedded(table, i, w):
        return table[i] @ w

    compiled, table, w = compile_strictly(embedded, dynamic=None), floats(20, WIDTH), floats(WIDTH, WIDTH)
    many = ids(4000, 20)
    torch._dynamo.maybe_mark_dynamic(many, 0)
    assert _rules_of_a_call(compiled, table, many, w, fn=embedded) == [HOIST]
    assert _rules_of_a_call(compiled, table, ids(3, 20), w, fn=embedded) is None


def test_a_declared_range_keeps_its_one_graph():
    compiled, args = compile_strictly(layer, dynamic=None), _arguments()
    for index in args[1:3]:
        torch._dynamo.mark_dynamic(index, 0, min=2, max=10_000)
    assert _rules_of_a_call(compiled, *args) == [SPLIT, HOIST, SINK]
    assert _rules_of_a_call(compiled, *_arguments(edges=9)) is None


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_number_of_edges_that_depends_on_data():
    def near(x, i, j, *weights):
        edges = torch.stack([i, j])[:, j > 9]
        return layer(x, edges[0], edges[1], *weights)

    compiled, (x, i, j, *weights) = compile_strictly(near), _arguments()
    weights = [each.requires_grad_() for each in weights]
    assert _rules_of_a_call(compiled, x, i, j, *weights, fn=near) == [SPLIT, HOIST, SINK]
    assert _rules_of_a_call(compiled, x, i, j * 0, *weights, fn=near) is None


@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_second_derivatives(is_inside):
    def forces(run, x, *rest):
        return torch.autograd.grad(run(x, *rest).square().sum(), x, create_graph=True)[0]

    args = _arguments()
    args[0][-5:] = torch.nan
    leaves = [each.requires_grad_() for each in args if each.is_floating_point()]
    with gk_backend.record() as report, torch._dynamo.config.patch(trace_autograd_ops=True):
        if is_inside:
            got = compile_strictly(lambda *args: forces(layer, *args))(*args)
        else:
            got = forces(compile_strictly(layer), *args)
    assert_same(*(torch.autograd.grad(each.square().sum(), leaves) for each in (got, forces(layer, *args))))
    assert applied(report) == [SPLIT, HOIST, SINK]


def test_a_rewritten_graph_is_found_in_the_cache():
    args = _arguments()
    for plans in 1, 0:
        torch.compiler.reset()
        with counting_plans() as planning:
            assert_same(compile_strictly(layer)(*args), layer(*args))
        assert planning.call_count == plans


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("mesh_block_train", {SPLIT, HOIST}),
        ("egnn_train", {SPLIT, HOIST}),
        ("edge_conv_train", {SPLIT, HOIST, SINK}),
        ("crystal_conv_train", {SPLIT, HOIST}),
        ("pna_train", {SPLIT, HOIST}),
        ("tensor_product_train", {ORDER}),
    ],
)
def test_real_layers(name, rules):
    pytest.importorskip("torch_geometric")
    fn, args = WORKLOADS[name].build(Size(0.05))
    with torch.no_grad():
        assert rules <= set(planned(fn, *args))


def test_column_major_operands_keep_the_strides_of_their_gradients():
    def fn(x, messages, i, first, second):
        sums = messages.new_zeros(NODES, 24).index_add(0, i, messages @ second)
        return torch.cat([x[i], x[i.flip(0)]], 1) @ first.T, sums

    args = floats(WIDTH, NODES).t(), floats(WIDTH, EDGES).t(), ids(), floats(24, 2 * WIDTH), floats(WIDTH, 24)
    assert {*applied(check_rewritten(fn, *args))} == {SPLIT, HOIST, SINK}
