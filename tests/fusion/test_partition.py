"""The graph before partition, and the kernels after it, as kept in expected/partition/."""

import pytest
import torch

from pass_cases import Cases, floats, integers

cases = Cases()


@cases.of("partition", floats(64, 32), floats(32))
def pointwise_ops_are_inlined(x, bias):
    return (x + bias).relu() * 2


@cases.of("partition", floats(64, 32))
def reductions_along_a_row_merge_with_their_users(x):
    return x.softmax(1)


@cases.of("partition", floats(64, 32))
def siblings_share_a_read(x):
    return x.sum(1), x.amax(1)


@cases.of("partition", floats(1000, 16), integers(5000), integers(5000))
def a_scatter_joins_its_gather(x, source, destination):
    return torch.zeros_like(x).index_add(0, destination, x[source]).relu()


@cases.of("partition", floats(64, 32), dynamic=True)
def symbolic_sizes_become_arguments(x):
    return x - x.amax(1, keepdim=True)


@cases.of("partition", floats(8, 4), floats(4, 4))
def a_library_call_keeps_kernels_apart(x, weight):
    y = x.exp()
    return y @ weight + y


@cases.of("partition", floats(200, 256), integers(5000))
def a_gather_would_repeat_the_reduction(x, index):
    return x.sum(1)[index]


@cases.of("partition", floats(2048), floats(2048, 1))
def a_costly_value_is_stored_or_repeated(x, scale):
    return x.sin().exp().erf() * scale


@pytest.mark.parametrize("case", cases, ids=str)
def test_before_and_after(case, expected, set_threads):
    case.check(expected, set_threads)


def test_every_file_has_a_case(expected):
    expected.check_no_others(cases.files)
