"""One token at a time: a matrix times a few vectors, and attention with a single query."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import check, check_generated, compile_strictly, library_ops, whole

FLASH = "aten._scaled_dot_product_flash_attention_for_cpu.default"


@pytest.mark.parametrize(("count", "dtype"), [(1, torch.bfloat16), (3, torch.float32), (4, torch.bfloat16)], ids=str)
def test_few_vectors_meet_a_matrix_of_either_layout(count, dtype):
    def fn(x, linear, other, conv1d, bias):
        return F.linear(x, linear).relu() * F.linear(x, other), torch.addmm(bias, x, conv1d), linear @ x[0]

    depth, width = 260 + count, 303  # neither is whole vectors, strips or groups of rows
    shapes = (count, depth), (width, depth), (width, depth), (depth, width), (width,)
    check_generated(fn, *(whole(*shape, dtype=dtype, largest=3) for shape in shapes), exact=True)


def test_rows_abreast_share_the_vector_and_may_overwrite_an_input():
    def fn(total, x, weight):
        total += F.linear(x, weight)

    report = check(fn, whole(1, 258), whole(1, 256), whole(258, 256), exact=True)
    assert [kernel.source.count("reduce_sum(") for kernel in report.graphs[0].kernels] == [4 + 1]


def test_a_changing_number_of_vectors_is_left_to_the_library():
    report = check(F.linear, whole(3, 256), whole(300, 256), exact=True, dynamic=True)
    assert library_ops(report) == {"aten.mm.default"}


def test_a_matrix_may_change_its_size_and_its_contents():
    compiled = compile_strictly(lambda x, a, b: (F.linear(x, a), x @ b), dynamic=True)
    for depth, width in (260, 300), (131, 515):
        x, a, b = whole(1, depth), whole(width, depth), whole(depth, width)
        for _ in range(2):
            a.data.neg_()
            torch.testing.assert_close(compiled(x, a, b), (F.linear(x, a), x @ b), rtol=0, atol=0)


@pytest.mark.parametrize(("repeats", "dynamic"), [(False, False), (True, True)], ids=["grouped", "repeated-dynamic"])
def test_attention_with_one_query(repeats, dynamic):
    def fn(query, key, keys, values, mask):
        keys = torch.cat((keys, key), 2)
        pair = [x.repeat_interleave(3, 1) if repeats else x for x in (keys, values.transpose(1, 2))]
        return keys, F.scaled_dot_product_attention(query, *pair, mask, scale=0.3, enable_gqa=not repeats)

    mask = torch.rand(4, 1, 1, 21) < 0.7
    mask[1] = False
    shapes = (4, 6, 1, 20), (4, 2, 1, 20), (4, 2, 20, 20), (4, 21, 2, 20)
    assert FLASH not in library_ops(check(fn, *map(torch.randn, shapes), mask, dynamic=dynamic, grad=not dynamic))


def test_attention_with_one_query_gives_eagers_logarithms():
    def fn(query, key, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, key, attn_mask=mask)

    query, key, mask = torch.randn(3, 2, 1, 16), torch.randn(3, 2, 9, 16), torch.randn(3, 2, 1, 9)
    mask[0], mask[1, 0, 0, :4] = -math.inf, -math.inf
    check_generated(fn, query.bfloat16(), key.bfloat16(), mask.bfloat16(), rtol=0.02, atol=0.01)


@pytest.mark.parametrize(("queries", "is_causal"), [(2, False), (1, True)])
def test_other_attention_is_left_to_the_library(queries, is_causal):
    def fn(query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=is_causal)

    assert library_ops(check(fn, torch.randn(1, 2, queries, 8), torch.randn(1, 2, 5, 8))) == {FLASH}
