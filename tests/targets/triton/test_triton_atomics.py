"""Atomic maxima and minima keep every special value, and scalar atomics fill their sectors."""

from math import inf, nan

import pytest
import torch

pytest.importorskip("triton")

from stand_ins import from_ptx
from support import check

SPECIAL = [nan, -nan, inf, -inf, 0.0, -0.0, 1e-45, -1e-45, 1.5, -1.5, 3e38, -3e38]
NODES, EDGES, WIDTH = 100, 1504, 64


def verdicts(report):
    return [d.verdict for graph in report.graphs for d in graph.decisions if d.stage == "integer_extremes"]


def reduced(base, index, values, how, include_self=True):
    return base.scatter_reduce(0, index[:, None].expand_as(values), values, how, include_self=include_self)


def check_special_values(dtype, disabled):
    """Each base meets each pair of updates, and the rows beyond them get none."""

    def fn(base, index, values):
        return [-reduced(base, index, values, how) for how in ("amax", "amin")]

    special = torch.tensor(SPECIAL, dtype=dtype)
    base, first, second = torch.cartesian_prod(special, special, special).view(-1, 4, 3).unbind(2)
    arguments = torch.cat([base, special.view(-1, 4)]), torch.arange(len(base)).repeat(2), torch.cat([first, second])
    report = check(fn, *arguments, target="triton", exact=True, options={"disable_passes": disabled})
    assert verdicts(report) == ([] if disabled else ["on integers"] * 2)


FORMS = [(torch.float32, []), (torch.float64, []), (torch.float32, ["integer_extremes"])]


@pytest.mark.parametrize("dtype, disabled", [*FORMS, (torch.bfloat16, [])], ids=str)
def test_special_values(dtype, disabled):
    check_special_values(dtype, disabled)


def check_every_form():
    for form in FORMS:
        check_special_values(*form)


def test_special_values_from_ptx():
    from_ptx(check_every_form)


@pytest.mark.parametrize("how", ["amax", "amin"])
def test_a_zero_keeps_its_sign(how):
    def fn(base, index, values):
        return 1 / reduced(base, index, values, how, include_self=False)

    zeros = torch.tensor([[0.0, -0.0]]).repeat(3, 1)
    report = check(fn, -zeros, torch.tensor([0, 0, 2]), zeros, target="triton", exact=True)
    assert verdicts(report) == ["on integers"]


@pytest.mark.parametrize("fill", [nan, -inf, -2.5, -0.0, 7])
def test_a_constant_base_is_converted_while_compiling(fill):
    def fn(index, values):
        return 1 / reduced(torch.full((4, 3), fill, dtype=torch.float32), index, values, "amax")

    report = check(fn, torch.tensor([0, 0, 2]), 4 * torch.randn(3, 3), target="triton", exact=True)
    assert report.graphs[0].kernels[0].name.startswith("fill")


def test_scatters_that_share_a_buffer_and_their_gradient():
    def fn(base, src, dst, values):
        return reduced(reduced(base, src, values, "amax"), dst, -values, "amax").tanh()

    arguments = torch.randn(9, 5), *torch.randint(9, (2, 40)), torch.randn(40, 5)
    report = check(fn, *arguments, target="triton", dynamic=True, options={"verify": True})
    assert verdicts(report) == ["on integers"] and report.graphs[0].launches == 3
    check(fn, *arguments, target="triton", grad=True)


def test_a_few_updates_of_a_table_do_not_convert_all_of_it():
    def fn(table, index, values):
        table.scatter_reduce_(0, index[:, None].expand_as(values), values, "amax")

    report = check(fn, torch.randn(1000, 8), torch.tensor([3, 3, 70]), torch.randn(3, 8), target="triton", exact=True)
    assert verdicts(report) == ["on floats"] and report.graphs[0].launches == 1


def counted(how, dtype, disabled=()):
    from ptx import device

    def fn(base, index, values):
        return -reduced(base, index, values, how)

    base, values = ((torch.randn(rows, WIDTH) * 99).round().to(dtype) for rows in (NODES, EDGES))
    options = {"disable_passes": disabled}
    with device.counting() as launches:
        check(fn, base, torch.randint(NODES, (EDGES,)), values, target="triton", exact=True, options=options)
    (scatter,) = (launch for launch in launches if "scatter_" + how.removeprefix("a") in launch.kernel)
    return scatter


SCALAR_ATOMICS = [("amax", torch.float32), ("amin", torch.int32), ("sum", torch.float64), ("sum", torch.int64)]


def counted_scatters():
    return [counted(*each) for each in SCALAR_ATOMICS], counted("amax", torch.float32, ["integer_extremes"])


def test_each_update_is_one_lane_of_a_full_request():
    scatters, on_floats = from_ptx(counted_scatters)
    for scatter in scatters:
        atomics = scatter.total("atom", "red")
        assert (atomics.requests, atomics.share_used) == (EDGES * WIDTH // 32, 1)
    on_integers = scatters[0]
    assert on_integers.total().sectors < 0.75 * on_floats.total().sectors
    assert on_integers.total().requests < on_floats.total().requests
    assert on_floats.total("atom", "red").share_used > 1 / 4  # a strided request uses at most a quarter
