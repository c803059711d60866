"""A schedule is data: it can be read, compared and replaced, and the printer follows it."""

import pickle
from dataclasses import replace
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

import triton_kernels as kernels
from forms import Forms
from gk_backend.base.machine import H100
from gk_backend.targets.triton.printer import printed
from gk_backend.targets.triton.schedule import Dimension, Role, Runs
from gk_backend.targets.triton.target import TritonTarget
from triton_kernels import EDGES, ROWS, WIDTH, schedule_of

SOFTMAX = kernels.softmax(ROWS, WIDTH).kernel(aliased=("x", "y"), rows=9, width=20_000)


def with_nest(schedule, **changes):
    (nest,) = schedule.nests
    return replace(schedule, nests=(replace(nest, **changes),))


def with_dimension(schedule, position, **changes):
    dimensions = list(schedule.nests[0].dimensions)
    dimensions[position] = replace(dimensions[position], **changes)
    return with_nest(schedule, dimensions=tuple(dimensions))


def run(schedule, sizes, *tensors):
    """Gives the source. It is also compiled for sm_90, and watched for races."""
    (variant,) = TritonTarget(H100).build([source := printed(schedule)])
    variant(sizes)(*tensors)
    return source.text


def test_a_schedule_reads_as_its_choices_and_an_outline_of_its_program():
    assert schedule_of(SOFTMAX).dump() == (
        "softmax: num_warps=8, int32 indices\n"
        "16 divides width\n"
        "nest 0:\n"
        "  i0 of rows: grid, block 1\n"
        "  i1 of width: loop, block 2048\n"
        "  for i1:\n"
        "    load x\n"
        "    accumulate max\n"
        "    accumulate online softmax\n"
        "  for i1:\n"
        "    load x\n"
        "    barrier\n"
        "    store y\n"
    )


def test_the_target_prints_its_schedule():
    target = TritonTarget(H100)
    variant = target.variant(SOFTMAX, SOFTMAX.hints)
    assert target.generate(SOFTMAX, variant) == printed(target.schedule(SOFTMAX, variant))


def test_schedules_are_equal_where_their_choices_are():
    short = schedule_of(SOFTMAX, (9, 48))
    assert short.nests[0].dimensions == (Dimension(0, Role.GRID, ROWS, 4), Dimension(1, Role.WHOLE, WIDTH, 64))
    assert short == schedule_of(SOFTMAX, (11, 64)) == pickle.loads(pickle.dumps(short))
    assert short != schedule_of(SOFTMAX, (9, 128))
    assert replace(short, index_type=torch.int64) == schedule_of(SOFTMAX, (9, 48), Forms(wide=True))


def test_only_a_sum_that_a_lane_may_take_many_terms_of_is_compensated():
    long, longer = (schedule_of(SOFTMAX, (9, width)).nests[0] for width in (20_000, 3_000_000))
    assert len(long.online) == 1 and not long.compensated
    assert longer.compensated == long.online and not longer.online


CHANGES = {
    "warps": (lambda s: replace(s, warps=1), "num_warps=1", 1),
    "64-bit indices": (lambda s: replace(s, index_type=torch.int64), "tl.program_id(0).to(tl.int64)", 1),
    "block": (lambda s: with_dimension(s, 1, block=16), "BLOCK1=16", 1),
    "three sweeps": (lambda s: with_nest(s, online=()), " in range(", 3),
    "compensated": (lambda s: with_nest(s, online=(), compensated=s.nests[0].online), "gk.compensated_step", 1),
    "persistent": (lambda s: with_dimension(with_nest(s, online=()), 1, role=Role.WHOLE, block=64), " in range(", 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_replaced_choice_gives_another_kernel_with_the_same_results(name):
    change, mark, count = CHANGES[name]
    looped, x = schedule_of(SOFTMAX, (9, 50), Forms(looped=True)), torch.randn(9, 50)
    want = x.softmax(1)
    assert run(change(looped), (9, 50), x, x).count(mark) == count != printed(looped).text.count(mark)
    assert_close(x, want)


def test_axes_may_come_in_any_order():
    schedule = schedule_of(kernels.reduction("sum", (11, 6, 13), (0, 2)).kernel(), forms=Forms(looped=True))
    x, texts = torch.randn(11, 6, 13), set()
    for dimensions in permutations(schedule.nests[0].dimensions):
        texts.add(run(with_nest(schedule, dimensions=dimensions), (), x, y := torch.empty(6)))
        assert_close(y, x.sum((0, 2)))
    assert len(texts) == 6


def test_combining_runs_is_a_choice():
    schedule = schedule_of(kernels.scatter(5, 40, 3, runs=True).kernel())
    assert schedule.nests[0].runs == (Runs(store=0, axis=0),)
    x, index = torch.randn(40, 3), torch.arange(40) // 8
    for each, combines in (schedule, True), (with_nest(schedule, runs=()), False):
        y = torch.zeros(5, 3)
        assert ("gk.find_runs" in run(each, (), x, index, y)) == combines
        assert_close(y, x.view(5, 8, 3).sum(1))


def test_choices_that_cannot_be_right_are_refused():
    softmax = schedule_of(kernels.softmax(9, 20_000).kernel())
    with pytest.raises(ValueError, match="role of i1 must be loop or whole, not grid"):
        with_dimension(softmax, 1, role=Role.GRID)
    with pytest.raises(ValueError, match="a block of 2048 cannot hold the whole of i1"):
        with_dimension(softmax, 1, role=Role.WHOLE)
    with pytest.raises(ValueError, match="only the looped sum"):
        with_dimension(softmax, 1, role=Role.WHOLE, block=32_768)
    segments = schedule_of(kernels.segment_attention(ROWS, EDGES, 3, 10).kernel(rows=8, edges=50))
    with pytest.raises(ValueError, match="must come after the axes that bound it"):
        with_nest(segments, dimensions=segments.nests[0].dimensions[::-1])
