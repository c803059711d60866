"""The order of an einsum's contractions."""

import pytest
import torch

from product_rules import ORDER, applied, check_rewritten, checked, floats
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
