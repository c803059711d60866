"""Scatters onto a base: which adds they absorb, and what a few updates of a large input cost."""

import pytest
import torch

import gk_backend
from support import both_kinds_of_size, check, compile_strictly, copy_arguments

ROWS = 12_000
IDS = torch.tensor([7, 3, 7, ROWS - 1, 7, 0, 3])


def verdicts(report):
    return {decision.verdict for graph in report.graphs for decision in graph.decisions}


@pytest.mark.parametrize("width", [1, 16])
@both_kinds_of_size
def test_small_updates_are_summed_before_a_large_base(width, dynamic, target):
    def fn(energy, owner, share):
        return energy + torch.zeros_like(energy).index_add(0, owner, share)

    energy, owner = torch.full((3, width), -4e4), torch.zeros(2000).long()
    got = compile_strictly(fn, target=target, dynamic=dynamic)(energy, owner, torch.full((2000, width), 1e-3))
    assert got[:, 0].tolist() == [-39_998, -40_000, -40_000]


def test_the_sum_is_finished_first_in_a_custom_backward_too():
    class Spread(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, owner):
            ctx.save_for_backward(owner)
            return x[owner]

        @staticmethod
        def backward(ctx, seed):
            return seed[:2] * -4e4 + torch.zeros(2).index_add(0, *ctx.saved_tensors, seed * 1e-3), None

    x = torch.ones(2, requires_grad=True)
    compile_strictly(Spread.apply)(x, torch.zeros(2000).long()).sum().backward()
    assert x.grad.tolist() == [-39_998, -40_000]


def test_gradients_and_integers_are_scattered_into_their_base():
    x, ids = torch.randn(9, 4), torch.tensor([1, 1, 5])
    assert "absorbs an add" in verdicts(check(lambda x: (x[ids].sin(), x.cos()), x, grad=True))
    counts = check(lambda n: n + torch.zeros_like(n).index_add(0, ids, ids), torch.arange(9), exact=True)
    assert "absorbs an add" in verdicts(counts)


UPDATES = {
    "index_add": lambda table, ids, rows: table.index_add_(0, ids, rows),
    "twice": lambda table, ids, rows: table.index_add_(0, ids, rows).index_add_(0, ids // 2, rows),
    "wrapped": lambda table, ids, rows: table.index_put_((ids - ROWS * (ids % 2),), rows, accumulate=True),
    "from itself": lambda table, ids, rows: table.index_add_(0, ids, table[ids.flip(0)]),
    "elements": lambda table, ids, rows: table.scatter_add_(0, (ids[:, None] + torch.arange(6)) % 9, rows),
    "cells": lambda table, ids, rows: table.index_put_((ids, ids % 6), rows[:, 0], accumulate=True),
    "amax": lambda table, ids, rows: table.index_reduce_(0, ids, rows, "amax"),
    "prod": lambda table, ids, rows: table.index_reduce_(0, ids, rows, "prod"),
}


def assert_cheap(fn, table, rows, target, dynamic=False):
    def update(*args):
        fn(*args)

    report = check(update, table, IDS, rows, target=target, dynamic=dynamic, exact=True)
    assert report.graphs[0].peak_bytes < table.nbytes / 20


@pytest.mark.parametrize("name", UPDATES)
def test_few_updates_of_a_narrow_table_touch_only_their_rows(name, target):
    table, rows = (torch.randint(-3, 4, (count, 6)).bfloat16() for count in (ROWS, len(IDS)))
    assert_cheap(UPDATES[name], table, rows, target)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float16, torch.bool], ids=str)
def test_few_updates_in_each_narrow_type(dtype, target):
    table, rows = (torch.randint(200, (count, 6)).to(dtype) for count in (ROWS, len(IDS)))
    assert_cheap(UPDATES["index_add"], table, rows, target, dynamic=True)


def test_unlike_updates_of_one_table_all_stay_in_place(target):
    def fn(table, ids, rows):
        table.index_fill_(0, ids[:2], 5)
        table.index_add_(0, ids, rows)
        table[5:8] = rows[:3]
        table.index_add_(0, ids[:4], table[ids[3:]])

    assert_cheap(fn, torch.ones(ROWS, 6), torch.randint(9, (len(IDS), 6)).float(), target)


def test_few_updates_of_columns():
    table, rows = torch.ones(6, ROWS, dtype=torch.uint8), torch.full((6, len(IDS)), 100, dtype=torch.uint8)
    assert_cheap(lambda table, ids, rows: table.index_add_(1, ids, rows), table, rows, "auto")


def test_few_updates_are_cheap_without_atomics():
    assert_cheap(UPDATES["prod"], torch.full((ROWS, 6), 2.0), torch.full((len(IDS), 6), 3.0), "triton")


def test_few_updates_round_once(target):
    table, ids = torch.full((ROWS, 8), 256, dtype=torch.bfloat16), torch.zeros(32).long()
    with gk_backend.record() as report:
        compile_strictly(UPDATES["index_add"], target=target)(table, ids, torch.full((32, 8), 0.5).bfloat16())
    assert table[:2, 0].tolist() == [272, 256] and "touches only its own rows" in verdicts(report)


def test_a_bad_index_leaves_a_narrow_table_as_it_was():
    args = torch.ones(ROWS, 6).bfloat16(), torch.tensor([1, ROWS]), torch.ones(2, 6).bfloat16()
    before = copy_arguments(args)
    with pytest.raises(IndexError, match=f"index_add: index {ROWS} is out of range for size {ROWS}"):
        compile_strictly(UPDATES["index_add"])(*args)
    torch.testing.assert_close(args, before)
