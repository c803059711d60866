"""Merging the projections of one input, for a GPU."""

import pytest
import torch
import torch.nn.functional as F

from product_rules import MERGE, applied, check_rewritten, floats
from support import check, explain_strictly

pytest.importorskip("triton")
ON_A_GPU = {"options": {"target": "triton"}}


def attention(x, query, key, value, bias):
    def heads(weight, bias=None):
        return F.linear(x, weight, bias).view(*x.shape[:2], -1, 8).transpose(1, 2)

    q, k, v = heads(query, bias), heads(key), heads(value)
    turned = torch.cat([-q[..., 4:], q[..., :4]], -1)
    return F.scaled_dot_product_attention(q * 2 + turned, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def attention_operands():
    return floats(2, 5, 16), floats(32, 16) / 4, floats(16, 16) / 4, floats(16, 16), floats(32)


def test_query_key_and_value_take_one_product_each_way():
    report = check(attention, *attention_operands(), target="triton", grad=True, gradient_strides=True)
    products = [[call.op for call in graph.library_calls if "mm" in call.op] for graph in report.graphs]
    assert products == [["aten.addmm.default"], ["aten.mm.default"] * 2]


def test_a_half_type_stays_on_the_matrix_units():
    def gated(x, gate, up):
        with torch.autocast("cpu", torch.bfloat16):
            return F.silu(F.linear(x, gate)) * F.linear(x, up)

    args = torch.ones(64, 32), *(torch.ones(48, 32, requires_grad=True) for _ in range(2))
    graph, _ = explain_strictly(gated, *args, target="triton").graphs
    (product,) = (each for each in graph.program.values().values() if each.op.name == "extern")
    assert (product.shape, product.dtype) == ((64, 96), torch.bfloat16)


def test_large_weights_are_not_worth_their_copy():
    args = torch.empty(16, 2048, dtype=torch.float16), *torch.empty(2, 4096, 2048, dtype=torch.float16)
    report = explain_strictly(lambda x, a, b: F.linear(x, a) * F.linear(x, b), *args, target="triton")
    assert [each.stage for each in report.graphs[0].decisions].count(MERGE) == 1 and not applied(report)


USES = {
    "flattened": (lambda y: y.view(-1) * 2, True),
    "in parts": (lambda y: torch.mul(*y.transpose(0, 1).chunk(2, -1)), True),
    "returned": (lambda y: y, False),
    "returned as a view": (lambda y: y.transpose(0, 1), False),
    "written": (lambda y: y.mul_(2) + 1, False),
    "read by its strides": (lambda y: y.as_strided((4, 4), (1, 2)) + 1, False),
    "reshaped out of order": (lambda y: y.transpose(0, 1).view(5, 2, 2, 8) + 1, False),
    "viewed by keyword": (lambda y: y.view(size=(-1,)) * 2, False),
    "viewed as its own type": (lambda y: y.view(y.dtype) * 2, False),
    "viewed by the op": (lambda y: torch.ops.aten.view.default(y, [-1]) * 2, False),
    "read as bits": (lambda y: y.view(torch.int64).double(), False),
}


@pytest.mark.parametrize("name", USES)
def test_only_results_whose_strides_never_show_are_merged(name):
    use, merges = USES[name]

    def fn(x, *weights):
        a, b, c = (F.linear(x, weight) for weight in weights)
        return use(b), a * c

    report = check_rewritten(fn, floats(2, 5, 16), *floats(3, 16, 16), grad=False, **ON_A_GPU)
    assert applied(report) == [MERGE] * merges
