"""Merging the products of one table."""

import torch
import torch.nn.functional as F

from gk_backend.base.causes import Hazard
from product_rules import MERGE, applied, check_rewritten, checked, floats, ids, refusals
from support import both_kinds_of_size, compile_strictly

NODES, EDGES = 400, 3000


def _arguments():
    return floats(NODES, 64), ids(EDGES, NODES), floats(8, 64), floats(12, 64), floats(12)


@both_kinds_of_size
def test_two_linears_on_one_gather(dynamic):
    def fn(x, i, a, b, bias):
        rows = x[i]
        return F.linear(rows, a).sigmoid().sum(1, keepdim=True) * F.linear(rows, b, bias)

    assert checked(fn, *_arguments(), dynamic=dynamic).count(MERGE) == 1


def test_products_that_the_program_gathers():
    def fn(x, i, a, b, bias):
        return F.linear(x, a).view(-1, 4, 4)[i // 2].sum((1, 2))[:, None] * F.linear(x, b, bias)[i.flip(0)]

    assert applied(check_rewritten(fn, *_arguments())) == [MERGE]


def test_each_weight_gets_a_gradient_of_its_own():
    def fn(x, i, a, b, c, first, second):
        return torch.addmm(first, x, a)[i] * F.linear(x, b, second)[i] * (x @ c)[i]

    x, i, *_ = _arguments()
    leaves = [floats(*shape).requires_grad_() for shape in ((64, 12), (12, 64), (64, 12), (12,), (12,))]
    assert checked(fn, x, i, *leaves) == [MERGE]
    gradients = torch.autograd.grad(compile_strictly(fn)(x, i, *leaves).sum(), leaves)
    assert len({each.untyped_storage().data_ptr() for each in gradients}) == len(leaves)


def test_products_of_dense_models_stay():
    def fn(x, i, a, b, bias):
        return F.linear(x, a).sum(1, keepdim=True) * F.linear(x, b, bias)

    assert check_rewritten(fn, *_arguments()).graphs[0].decisions == []


def _apart(x, i, a, b, bias):
    return F.linear(x, a)[i], F.linear(x, b, bias)[i]


def test_an_unused_result_gives_no_gradient():
    assert refusals(check_rewritten(_apart, *_arguments())) == {Hazard.OTHER_RESULTS}
    x, i, a, b, bias = _arguments()
    b[0, 0] = torch.nan
    compile_strictly(_apart)(x.requires_grad_(), i, a.requires_grad_(), b.requires_grad_(), bias)[0].sum().backward()
    assert b.grad is None
    assert x.grad.isfinite().all()


def test_without_gradients_any_results_may_be_merged():
    assert checked(_apart, *_arguments(), grad=False) == [MERGE]


def test_a_write_between_them_keeps_them_apart():
    def fn(x, i, a, b, bias):
        first = F.linear(x, a)
        x.mul_(2)
        return first[i], F.linear(x, b, bias)[i]

    assert refusals(check_rewritten(fn, *_arguments(), grad=False)) == {Hazard.WRITE_BETWEEN}


def test_a_weight_that_is_computed_later_keeps_them_apart():
    def fn(x, i, a, b, bias):
        return F.linear(x, a)[i], F.linear(x, b.exp(), bias)[i]

    assert refusals(check_rewritten(fn, *_arguments(), grad=False)) == {Hazard.STEPS_BETWEEN}
