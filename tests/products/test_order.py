"""The order of an einsum's contractions."""

import pytest
import torch

from gk_backend.base.causes import Hazard
from product_rules import ORDER, applied, check_rewritten, checked, floats, refusals
from support import both_kinds_of_size, compile_strictly, explain_strictly, whole

EDGES, CHANNELS = 300, 12
SIZES = {"e": EDGES, "u": CHANNELS, "v": 7, "a": 3, "b": 5, "c": 4, "d": 2, "o": 1, "p": 1, "k": 40}


def _einsum(equation):
    terms = equation.partition("->")[0].replace("...", "e").split(",")
    return lambda *operands: torch.einsum(equation, *operands), *(floats(*map(SIZES.get, term)) for term in terms)


@pytest.mark.parametrize(
    "equation",
    [
        *("eua,eb,abc->euc", "abc,eb,eua->euc", "eua,eb,abc->ceu", "euo,eb,obc->euc", "euo,ep,opc->euc"),
        *("...ua,...b,abc->...uc", "eua,evb,abc->euvc", "eua,eb,eu,abc->euc", "ea,eb,ed,abd->e"),
    ],
)
def test_equations(equation):
    assert applied(check_rewritten(*_einsum(equation))) == [ORDER]


@pytest.mark.parametrize("equation", ["euk,eb,kbc->euc", "eua,eb,abb->eu", "eua,eb,ac->euc", "eua,eac->euc"])
def test_other_equations_stay(equation):
    assert not applied(check_rewritten(*_einsum(equation)))


def test_a_broadcast_stays():
    fn, x, y, table = _einsum("eua,eb,abc->euc")
    assert not applied(check_rewritten(fn, x, y[:1], table))


@both_kinds_of_size
def test_compiled(dynamic):
    assert checked(*_einsum("eua,eb,abc->euc"), dynamic=dynamic) == [ORDER]


def test_the_table_is_folded_into_the_operand_without_channels():
    graph = explain_strictly(*_einsum("eua,eb,abc->euc")).graphs[0].texts["input"]
    assert f"[{EDGES}, 12]" in graph
    assert f"[{EDGES}, {CHANNELS}, 3, 5" not in graph


def test_halves_are_rounded_once():
    fn, *operands = _einsum("eua,eb,abc->euc")
    operands = [whole(*each.shape, largest=30) for each in operands]
    assert torch.equal(compile_strictly(fn)(*(each.bfloat16() for each in operands)), fn(*operands).bfloat16())


# Chains


def _coupled(x, y, table, weight):
    outer = torch.einsum("edb,eca->ecdab", y[:, None], x)
    return torch.einsum("dbca,dbc->dba", torch.tensordot(outer, table, ((3, 4), (0, 1))), weight[..., None])


def _chain():
    return floats(EDGES, CHANNELS, 3), floats(EDGES, 5), floats(3, 5, 4), floats(EDGES, CHANNELS)


@both_kinds_of_size
def test_a_chain_is_one_contraction(dynamic):
    assert checked(_coupled, *_chain(), dynamic=dynamic) == [ORDER]
    assert f"[{EDGES}, {CHANNELS}, 1, 3, 5" not in explain_strictly(_coupled, *_chain()).graphs[0].texts["input"]


@pytest.mark.parametrize("dims", [2, ([2, 3], [0, 1]), ([-1, -2], [1, 0])])
def test_the_forms_of_tensordot(dims):
    def fn(x, y, table):
        return torch.tensordot(torch.einsum("eua,eb->euab", x, y), table, dims)

    assert applied(check_rewritten(fn, *_chain()[:3])) == [ORDER]


def test_an_outer_product_that_two_contractions_share():
    def fn(x, y, table, _):
        outer = torch.einsum("eua,eb->euab", x, y)
        return torch.tensordot(outer, table), torch.tensordot(outer, table.cos())

    assert applied(check_rewritten(fn, *_chain())) == [ORDER, ORDER]


def test_a_sum_that_two_contractions_share_is_made_once():
    def fn(x, y, _, weight):
        dots = torch.einsum("eua,ea->eu", x, y[:, :3])
        return torch.einsum("eu,eu->eu", dots, weight), torch.einsum("eu,eb->eub", dots, y)

    assert not applied(check_rewritten(fn, *_chain()))


def test_a_step_whose_gradient_can_be_seen_stays():
    def fn(x, y, table):
        outer = torch.einsum("eua,eb->euab", x, y)
        return outer, torch.tensordot(outer, table)

    assert refusals(check_rewritten(fn, *_chain()[:3])) == {Hazard.GRADIENT_IS_SEEN}


@pytest.mark.parametrize("written", ["operand", "step"])
def test_a_write_between_two_steps(written):
    def fn(x, y, table):
        y = y.detach() * 2
        outer = torch.einsum("eua,eb->euab", x.detach(), y)
        (y if written == "operand" else outer).mul_(3)
        return torch.tensordot(outer, table)

    assert not applied(check_rewritten(fn, *_chain()[:3]))


@pytest.mark.parametrize("changed", ["inner", "outer"])
def test_an_axis_that_is_added_in_place(changed):
    def fn(x, y, table):
        pairs = torch.einsum("eu,eb->eub", x, y)
        if changed == "inner":
            return torch.einsum("ezub,bc->euc", pairs.unsqueeze_(1), table)
        return torch.einsum("eub,bc->euc", pairs, table).unsqueeze_(1)

    assert not applied(check_rewritten(fn, floats(EDGES, 8), floats(EDGES, 3), floats(3, 5)))
