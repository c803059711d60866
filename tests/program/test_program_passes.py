"""The Program before and after each program pass, as kept in expected/program_passes/."""

import pytest
import torch
import torch.nn.functional as F

from pass_cases import Cases, floats, integers
from support import check, launches, whole

cases = Cases()


@cases.of("tensor_inplace", floats(8, 4), floats(4, 4))
def the_product_dies_in_the_kernel(x, weight):
    return (x @ weight).relu()


@cases.of("tensor_inplace", floats(8, 4), floats(8, 4))
def an_input_gets_its_new_value_directly(weight, step):
    weight.sub_(step)


@cases.of("tensor_inplace", floats(8, 4), floats(4, 4), integers(6), floats(6, 4))
def a_scatter_takes_over_its_base(x, weight, index, rows):
    return (x @ weight).index_add(0, index, rows)


@cases.of("tensor_inplace", floats(8, 4), floats(4, 4), changes=False)
def the_caller_reads_the_product_too(x, weight):
    product = x @ weight
    return product, product.relu()


@cases.of("tensor_inplace", floats(8, 4), floats(4, 4), changes=False)
def the_kernel_reads_another_address(x, weight):
    return (x @ weight).flip(0)


@cases.of("pack", floats(8), floats(5))
def small_neighbours_from_one_line(x, y):
    return x.exp(), y.sin()


@cases.of("pack", floats(8), floats(5))
def small_neighbours_from_two_lines(x, y):
    first = x.exp()
    second = y.sin()
    return first, second


@cases.of("pack", [floats(8), floats(5)])
def one_line_repeats_two_kernels(xs):
    return [x.cumsum(0).exp() for x in xs]


@cases.of("pack", floats(8))
def a_fill_rides_in_an_earlier_launch(x):
    y = x.exp()
    return y, torch.zeros(1_000_000)


@cases.of("pack", floats(10, 4), integers(6), floats(6, 4), changes=False)
def a_scatter_waits_for_its_base(x, index, rows):
    return x.exp().index_add(0, index, rows)


@cases.of("free_values", floats(8, 4), floats(4, 6), floats(6, 2))
def each_value_is_freed_at_its_last_use(x, first, second):
    return (x @ first).relu() @ second


@cases.of("free_values", floats(8, 4), floats(4, 6), floats(6, 2))
def a_result_outlives_its_last_use(x, first, second):
    hidden = x @ first
    return hidden, hidden @ second


@cases.of("choose_libraries", floats(256, 256), floats(256, 256))
def a_large_product(x, weight):
    return x @ weight


@cases.of("choose_libraries", floats(8, 4), floats(4, 4), changes=False)
def a_small_product(x, weight):
    return x @ weight


@cases.of("free_values", changes=False)
def nothing_dies():
    return torch.arange(8) * 2


@cases.of("set_infer_shape", floats(8, 5), dynamic=True)
def a_result_is_larger_than_its_input(x):
    return F.pad(x, (1, 1))


@cases.of("set_infer_shape", floats(8, 5), changes=False)
def every_size_is_known(x):
    return F.pad(x, (1, 1))


@pytest.mark.parametrize("case", cases, ids=str)
def test_before_and_after(case, expected, set_threads):
    case.check(expected, set_threads)


def test_every_file_has_a_case(expected):
    expected.check_no_others(cases.files)


def adam_like(weights, gradients, steps):
    for weight, gradient, step in zip(weights, gradients, steps, strict=True):
        step += 1
        weight -= gradient / step


@pytest.mark.parametrize("target", ["auto", "triton"])
def test_an_optimisers_counters_share_one_launch_and_its_updates_another(target):
    weights, gradients = ([torch.randn(size) for size in (5, 70, 5, 70, 9)] for _ in range(2))
    steps = [torch.tensor(float(count)) for count in range(5)]
    assert launches(check(adam_like, weights, gradients, steps, target=target, exact=True)) == 2


def test_updates_that_read_each_other_keep_their_order():
    def fn(a, b, c, step):
        b += a.sum() + step
        step += 1
        a *= c[:3] + step
        c -= b[:1]

    check(fn, whole(3), whole(40), whole(7), whole(), exact=True)
