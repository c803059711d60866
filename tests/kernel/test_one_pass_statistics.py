"""A variance and a softmax's denominator come from the same pass over memory as their mean and maximum."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import check, compile_strictly

PROGRAMS = {
    "var": lambda x, dims: torch.var_mean(x, dims),
    "logsumexp": lambda x, dims: x.logsumexp(dims),
}
SPLIT = {
    "columns": ((4099, 20), [0]),
    "one row": ((70_001,), [0]),
    "two rows": ((2, 40_003), [1]),
    "two leading axes": ((41, 51, 33), [0, 1]),
    "channels": ((9, 3, 50, 51), [0, 2, 3]),
}


def readers_of(report):
    """The launches that reduce the only tensor among the inputs."""
    program = report.graphs[0].program
    (name,) = (value.name for value in program.inputs if value.shape)

    def reduces_it(launch):
        loads = ((nest, load) for nest in launch.unit.kernel.nests for load in nest.loads())
        return any(launch.buffers[load.slot] == name and load.address.axes & {*nest.inner} for nest, load in loads)

    return sum(map(reduces_it, program.launches))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", SPLIT)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow("triton.*False")
def test_a_split_statistic_reads_its_input_in_one_launch(name, layout, target, dynamic):
    shape, dims = SPLIT[layout]
    x = torch.randn(shape) * 3 + 5
    report = check(lambda x: PROGRAMS[name](x, dims), x, target=target, dynamic=dynamic)
    assert any(decision.verdict == "split" for decision in report.graphs[0].decisions)
    assert readers_of(report) == 1


@pytest.mark.parametrize("shape", [(4099, 20), (9, 3, 50, 51)], ids=str)
def test_a_batch_norm_takes_its_statistics_in_one_launch(shape, target):
    def statistics(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1:]

    assert readers_of(check(statistics, torch.randn(shape) * 3 + 5, target=target)) == 1


@pytest.mark.parametrize("pixels", [20, 200])
def test_a_row_maximum_that_two_sweeps_need_is_complete_for_both(pixels, target):
    def pooled(x):
        top = x.amax(2, keepdim=True)
        return ((x - top).exp().sum(2, keepdim=True) * top).sum(0)

    check(pooled, torch.randn(9, 3, pixels), target=target, rtol=1e-5, atol=1e-4)


def test_a_split_variance_keeps_its_digits_far_from_zero(target):
    x = torch.randn(8200, 16) + 1e4
    got = compile_strictly(lambda x: x.var(0), target=target)(x)
    torch.testing.assert_close(got.double(), x.double().var(0), rtol=2e-5, atol=0)


def odd_rows(length):
    x = torch.randn(8, length) * 30
    x[0], x[1, : length // 2], x[2, length // 2 :] = -math.inf, -math.inf, -math.inf
    x[3, 5], x[4, -1], x[5, ::2] = math.nan, math.inf, math.inf
    x[6] -= 1000
    return x


def statistics(x):
    return x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.var(1), F.layer_norm(x, x.shape[1:])


def test_split_statistics_of_infinite_rows(target):
    check(statistics, odd_rows(9001), target=target, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_looped_row_takes_two_sweeps_on_triton(dynamic):
    pytest.importorskip("triton")
    options = {"disable_passes": ["split_reductions"]}
    report = check(statistics, odd_rows(9001), target="triton", dynamic=dynamic, options=options, rtol=1e-4, atol=1e-4)
    kernels = report.graphs[0].kernels
    assert max(kernel.source.count("for step") for kernel in kernels) == 2
    assert all(any(f"gk.{name}_step" in kernel.source for kernel in kernels) for name in ("exponentials", "squares"))
