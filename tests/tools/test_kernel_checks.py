"""Every kind of kernel is right from its PTX, and a check fails when it should."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from checking import DROPPED, run_check
from kernel_checks import CHECKS
from referee import describe
from stand_ins import from_ptx
from workloads import Size

SMALL = Size(0.01)
SHARES = 4


def failures(names):
    from ptx import device

    failed, launches = {}, []
    device.launch_listeners.append(lambda: launches.append(1))
    for name in names:
        launches.clear()
        try:
            run_check(CHECKS[name], SMALL)
            assert launches, "nothing ran from PTX"
        except Exception as failure:
            failed[name] = describe(failure, 400)
    return failed


@pytest.mark.parametrize("share", range(SHARES))
def test_every_kind_of_kernel_from_ptx(share):
    assert from_ptx(failures, list(CHECKS)[share::SHARES]) == {}


@pytest.mark.parametrize("kind", ["runs", "scan"])
def test_a_check_fails_without_the_kind_that_it_needs(kind):
    with pytest.raises(AssertionError, match=f"needs {kind}, but generated"):
        run_check(replace(CHECKS["scatter_add[float32]"], needs=(kind,)), Size(0.002, "cpu"))


def test_a_check_fails_on_a_wrong_value():
    offsets = iter((1.0, 1.001))
    case = replace(CHECKS["casts[float32]"], build=lambda s: ((lambda x, y: x + y), [(s.randn(9), next(offsets))]))
    with pytest.raises(AssertionError, match="not equal"):
        run_check(case, SMALL)


def one_mask_for_both(x):
    dropped = F.dropout(x, DROPPED)
    return dropped, dropped * 1.0 + 0.0


def one_mask_for_all_rows(x):
    return x * F.dropout(torch.ones_like(x[0]), DROPPED), F.dropout(x, DROPPED)


def another_mask_in_backward(x):
    other = F.dropout(x, DROPPED)
    return F.dropout(x, DROPPED).detach() + (other - other.detach()), F.dropout(x, DROPPED)


@pytest.mark.parametrize(
    "fn, problem",
    [(one_mask_for_both, "is kept, not"), (one_mask_for_all_rows, "is kept, not"), (another_mask_in_backward, "close")],
)
def test_the_dropout_check_sees_wrong_masks(fn, problem):
    case = CHECKS["dropout[float32]"]
    with pytest.raises(AssertionError, match=problem):
        run_check(replace(case, build=lambda size: (fn, case.build(size)[1])), SMALL)
