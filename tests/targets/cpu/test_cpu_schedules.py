"""Schedules are data: they can be read, compared, and replaced by others that give the same results."""

import re
from dataclasses import replace
from textwrap import dedent
from unittest import mock

import pytest
import torch

import gk_backend
from gk_backend.pipeline import trace
from gk_backend.targets.cpu.printing.functions import print_kernel
from gk_backend.targets.cpu.schedule import Chunks, FetchRows, Loop, Role, Temporary
from gk_backend.targets.cpu.scheduling import nests
from gk_backend.targets.cpu.scheduling.tiling import choose_tiling
from gk_backend.targets.cpu.target import CpuTarget
from gk_backend.targets.cpu.toolchain import Toolchain
from support import check


def scheduled(fn, *args, vector_bytes=32):
    """The schedule of a program's only kernel. Nothing is built, so any width of vectors will do."""
    traces = []
    with mock.patch.object(trace, "listeners", [traces.append]):
        gk_backend.explain(fn, *args, dynamic=False)
    (kernel,) = [unit.kernel for found in traces for unit in found.program.units]
    target = CpuTarget(Toolchain((), (), vector_bytes, ""))
    return target.schedule(kernel, target.variant(kernel, kernel.hints))


def every(kind, steps):
    """The steps of one kind, at any depth."""
    found = []
    for step in steps:
        found += [step] if isinstance(step, kind) else []
        found += every(kind, (*step.prefetches, *step.body)) if isinstance(step, Loop) else []
    return found


def softmax(x):
    return x.softmax(1)


def neighbour_sum(x, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source])


def add_transposed(a, b):
    return a + b.t()


def graph(nodes, edges, width):
    """Half of the edges lead to one hub. Sums of whole numbers are exact in any order."""
    target = torch.randint(nodes, (edges,)) * torch.randint(2, (edges,))
    return torch.randint(-3, 4, (nodes, width)).float(), torch.randint(nodes, (edges,)), target


def test_a_softmax_keeps_its_exponentials_and_fetches_the_next_row():
    assert scheduled(softmax, torch.empty(4096, 1000)).dump() == dedent("""\
        nest 0: a task for each i0 < 4096; equal shares
          t0 = accumulator of v1 (max)
          for i1 < 1000: 8 lanes
            feed t0
          t1 = accumulator of v5 (sum)
          t2 = kept v3 (exp): table over i1, on the stack
          for i1 < 1000: 8 lanes, 2 copies
            prefetch in0[1000*i0 + i1 + 1000]
            prefetch out0[1000*i0 + i1]
            feed t1
          for i1 < 1000: 8 lanes
            write out0
        """)


def test_segments_are_taken_on_demand_and_their_rows_fetched_ahead():
    assert scheduled(neighbour_sum, *graph(20_000, 300_000, 64)).dump() == dedent("""\
        nest 0: a task for each i0 < 20000; chunks of up to 64 on demand; hubs in 32 pieces
          t0 = accumulator of v7 (sum): table over i1, on the stack, unrolled 8 times
          for i2 in [v0, v1)
            prefetch rows at i2 + 24: in1 (8 bytes)
            prefetch rows at i2 + 12: in0 (256 bytes)
            for i1 < 64: 8 lanes, unrolled 8 times
              feed t0
          for i1 < 64: 8 lanes, unrolled 8 times
            write out0
        """)


def test_a_transposed_load_goes_through_a_padded_tile():
    (nest,) = scheduled(add_transposed, torch.empty(2048, 2048), torch.empty(2048, 2048)).nests
    (tile,) = every(Temporary, nest.steps)
    assert list(nest.blocks.values()) == [128, 128]
    assert (tile.role, tile.shape(nest.blocks), tile.on_stack) == (Role.TRANSPOSED, [128, 128 + 8], False)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "lanes", "copies"),
    [(16, torch.float32, 4, 2), (32, torch.float64, 4, 2), (64, torch.float32, 16, 4)],
)
def test_lanes_and_copies_follow_the_vectors(vector_bytes, dtype, lanes, copies):
    (nest,) = scheduled(torch.tanh, torch.zeros(1 << 20, dtype=dtype), vector_bytes=vector_bytes).nests
    assert [(loop.lanes, loop.copies) for loop in every(Loop, nest.steps)] == [(lanes, copies)]


@pytest.mark.parametrize(("length", "run"), [(4096, 0), (4097, 512)])
def test_a_sum_is_set_aside_only_if_a_lane_takes_many_terms(length, run):
    (nest,) = scheduled(lambda x: x.sum(1), torch.zeros(256, length)).nests
    assert [loop.run for loop in every(Loop, nest.steps)] == [run]


def test_schedules_compare_by_their_choices():
    schedule = scheduled(softmax, torch.empty(64, 100))
    assert nests.schedule_kernel(schedule.kernel, 32) == schedule
    assert nests.schedule_kernel(schedule.kernel, 16) != schedule


def test_the_printer_takes_no_hint_from_the_sizes():
    schedule = scheduled(neighbour_sum, *graph(20_000, 300_000, 64))
    with mock.patch.object(type(schedule.kernel), "hint", side_effect=AssertionError):
        assert "__builtin_prefetch" in print_kernel(schedule)[0]


def in_steps(kind, change):
    """A change of a nest's schedule, from a change of each of its steps of one kind."""

    def changed(step):
        if isinstance(step, Loop):
            step = replace(step, body=tuple(map(changed, step.body)), prefetches=tuple(map(changed, step.prefetches)))
        return change(step) if isinstance(step, kind) else step

    return lambda nest: replace(nest, steps=tuple(map(changed, nest.steps)))


def rows():
    return softmax, torch.randn(9, 203)


def segments():
    return neighbour_sum, *graph(3000, 60_000, 45)


def tiles():
    return add_transposed, torch.randn(70, 45), torch.randn(45, 70)


def gather():
    return lambda x, index: x[index] + 1, torch.randn(50), torch.randint(50, (301,))


#: A program, a change to its schedule, and what that leaves in the source.
CHANGES = {
    "no lanes": (rows, in_steps(Loop, lambda loop: replace(loop, lanes=1, copies=1)), r"\+\+i1"),
    "fewer lanes": (rows, in_steps(Loop, lambda loop: replace(loop, lanes=2)), "load<2>"),
    "more lanes": (gather, in_steps(Loop, lambda loop: replace(loop, lanes=loop.most_lanes)), "gather<"),
    "copies": (rows, in_steps(Loop, lambda loop: replace(loop, copies=3)), r"_2 = gk::exp\("),
    "unrolling": (rows, in_steps(Loop, lambda loop: replace(loop, unroll=5)), "unroll 5"),
    "runs": (segments, in_steps(Loop, lambda loop: replace(loop, run=3 * bool(loop.sums))), "set_aside"),
    "scratch": (segments, in_steps(Temporary, lambda table: replace(table, on_stack=False)), r"table\d+ = \(f32\*\)"),
    "padding": (tiles, in_steps(Temporary, lambda table: replace(table, padding=0)), r"\(table0, 64, "),
    "distance": (segments, in_steps(FetchRows, lambda fetch: replace(fetch, distance=777)), r"\+ 777"),
    "blocks": (tiles, lambda nest: replace(nest, blocks=dict.fromkeys(nest.blocks, 19)), r"_start \+ 19"),
    "chunks": (rows, lambda nest: replace(nest, chunks=Chunks(2, 1), work=1 << 30), r"least\(2, "),
    "pieces": (segments, lambda nest: replace(nest, hubs=replace(nest.hubs, pieces=5)), "piece < 5"),
    "no hubs": (segments, lambda nest: replace(nest, hubs=None), r"_nest0\(.*\n +}\);\n}"),
}


def checked_source(fn, *args):
    (graph,) = check(fn, *args).graphs
    return "\n".join(kernel.source for kernel in graph.kernels)


@pytest.mark.parametrize(("program", "change", "mark"), CHANGES.values(), ids=list(CHANGES))
def test_a_replaced_choice_prints_another_kernel_that_is_right(monkeypatch, set_threads, program, change, mark):
    def schedule(target, kernel, variant):
        usual = choose(target, kernel, variant)
        assert not re.search(mark, print_kernel(usual)[0])
        return replace(usual, nests=tuple(map(change, usual.nests)))

    choose = CpuTarget.schedule
    monkeypatch.setattr(CpuTarget, "schedule", schedule)
    set_threads(2)
    assert re.search(mark, checked_source(*program()))


def test_another_tiling_gives_another_order_of_loops(monkeypatch):
    def swapped(nest, kernel):
        tiling = choose_tiling(nest, kernel)
        return replace(tiling, loops=tiling.loops[::-1])

    def centred(x):
        return x - x.amax(0)

    x = torch.randn(37, 21)
    assert "load_strided" not in checked_source(centred, x)
    monkeypatch.setattr(nests, "choose_tiling", swapped)
    assert "load_strided" in checked_source(centred, x)


def test_choices_that_would_be_wrong_are_refused():
    (nest,) = scheduled(*segments()).nests
    members, columns, _ = every(Loop, nest.steps)
    for step, choices, message in [
        (members, {"lanes": 4}, "must divide 1"),
        (columns, {"lanes": 16}, "must divide 8"),
        (columns, {"lanes": 3}, "must divide 8"),
        (members, {"copies": 2}, "several if it has lanes"),
        (columns, {"prefetches": members.prefetches}, "cannot prefetch"),
        (members.prefetches[0], {"distance": -1}, "cannot be negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(step, **choices)


def test_a_concat_of_many_parts_chooses_none_for_each_element():
    def joined(*parts):
        return torch.cat([part.mT.flatten(1) for part in parts], 1) / 3

    report = check(joined, *(torch.randn(20, 1 + count % 3, 8) for count in range(15)), exact=True)
    assert not any("less(" in kernel.source for kernel in report.graphs[0].kernels)
