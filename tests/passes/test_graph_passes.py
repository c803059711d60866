"""The IR before and after each graph pass, as kept in expected/graph_passes/."""

import pytest
import torch
import torch.nn.functional as F

from pass_cases import CPU, Cases, floats, integers

cases = Cases()


@cases.of("check_indices", floats(10, 4), integers(6))
def only_some_rows_are_read(table, index):
    return table[index][:2] + 1


@cases.of("check_indices", integers(6), integers(6) + 1)
def a_divisor_is_read_in_part(x, divisor):
    return torch.fmod(x, divisor)[:2] + 1


@cases.of("check_indices", floats(10, 4), floats(8, 4), integers(6), integers(6), machines=[CPU])
def a_write_to_an_input_follows(total, table, source, destination):
    total.index_add_(0, destination, table[source])


@cases.of("check_indices", floats(10, 4), integers(6), changes=False)
def the_kernel_reads_every_row(table, index):
    return table[index] + 1


@cases.of("place_products", floats(1000, 3, 3), floats(1000, 3, 1))
def tiny_matrices(rotations, points):
    return rotations @ (points + 1) * 2


@cases.of("place_products", floats(4000, 16), floats(32, 16), floats(32), machines=[CPU])
def many_rows(x, weight, bias):
    return F.linear(x.exp(), weight, bias).relu()


@cases.of("place_products", floats(4000, 16), floats(4000, 32), machines=[CPU])
def across_many_rows(x, seeds):
    return x.exp().t() @ seeds


@cases.of("place_products", floats(512, 512), floats(512, 512), changes=False)
def large_matrices_stay_with_the_library(x, weight):
    return (x.exp() @ weight).relu()


@cases.of("place_products", floats(256, 32), floats(4096, 32), floats(4096))
def what_follows_a_wide_product(x, weight, bias):
    return F.linear(x, weight, bias).relu()


@cases.of("place_convolutions", floats(2, 3, 8, 8), floats(16, 3, 3, 3), floats(16), floats(4, 16, 1, 1))
def two_layers(x, first, bias, second):
    return F.conv2d(F.conv2d(x, first, bias, padding=1).relu(), second)


@cases.of("place_convolutions", floats(2, 8, 8, 8), floats(16, 8, 3, 3), changes=False)
def a_lone_convolution(x, filters):
    return F.conv2d(x, filters).relu()


@cases.of("absorb_updates", integers(10), integers(6), integers(6))
def integers_are_summed_into_the_base(base, index, counts):
    return base + torch.zeros_like(base).index_add(0, index, counts)


@cases.of("absorb_updates", floats(10, 4).requires_grad_(), integers(6), kind="backward")
def gradients_are_summed_into_each_other(x, index):
    return x.index_select(0, index), x * 2


@cases.of("absorb_updates", floats(10, 4), floats(2, 4))
def a_write_to_part_of_an_input(cache, rows):
    cache[3:5] = rows


@cases.of("absorb_updates", floats(10), integers(6), floats(6), changes=False)
def small_floats_would_vanish_in_the_base(base, index, values):
    return base + torch.zeros_like(base).index_add(0, index, values)


@cases.of("compact_updates", floats(10_000, 8).bfloat16(), integers(6), floats(6, 8).bfloat16())
def a_large_table_would_be_widened(table, index, rows):
    table.index_add_(0, index, rows)


@cases.of("compact_updates", floats(10_000, 8), integers(6), floats(6, 8))
def segments_would_write_every_row(table, index, rows):
    table.index_reduce_(0, index, rows, "prod")


@cases.of(
    "compact_updates",
    floats(10, 8).bfloat16(),
    integers(6),
    floats(6, 8).bfloat16(),
    changes=False,
)
def a_small_table_is_cheaper_whole(table, index, rows):
    table.index_add_(0, index, rows)


@cases.of("segment_atomic_add", floats(5000, 16), integers(5000))
def wide_rows(messages, index):
    return messages.new_zeros(1000, 16).index_add(0, index, messages)


@cases.of("segment_atomic_add", floats(50_000), integers(50_000))
def few_bins(weights, index):
    return weights.new_zeros(8).index_add(0, index, weights)


@cases.of("segment_atomic_add", floats(2000, 16), integers(2000))
def crowded_rows(messages, index):
    return messages.new_zeros(10, 16).index_add(0, index, messages)


@cases.of("segment_atomic_add", floats(10, 4), integers(6), floats(6, 4))
def the_last_update_wins(base, index, rows):
    return base.index_copy(0, index, rows)


@cases.of("segment_atomic_add", floats(10, 4), integers(6), floats(6, 4))
def there_is_no_atomic_product(base, index, rows):
    return base.index_reduce(0, index, rows, "prod")


@cases.of("segment_atomic_add", floats(10, 4), integers(6), floats(6, 4))
def too_few_updates_for_a_plan(base, index, rows):
    return base.index_add(0, index, rows)


@cases.of("segment_atomic_add", floats(10, 4), integers(6), changes=False)
def a_gather_needs_no_strategy(table, index):
    return table[index]


@cases.of("integer_extremes", floats(10), integers(60), floats(60))
def a_later_kernel_converts_the_result(base, index, values):
    return base.scatter_reduce(0, index, values, "amax") + 1


@cases.of("integer_extremes", floats(10), integers(60), floats(60), changes=False)
def converting_would_take_a_launch(base, index, values):
    return base.scatter_reduce(0, index, values, "amax")


@cases.of("split_reductions", floats(100_000))
def one_long_row(x):
    return x.sum()


@cases.of("split_reductions", floats(4096, 32))
def down_columns(x):
    return x.amax(0)


@cases.of("split_reductions", floats(2, 100_000))
def each_strip_of_a_softmax_has_its_own_maximum(x):
    return x.softmax(1)


@cases.of("split_reductions", floats(2, 100_000))
def each_strip_of_a_norm_has_its_own_mean(x):
    return F.layer_norm(x, [100_000])


@cases.of("split_reductions", floats(512, 256), changes=False)
def rows_enough_to_fill_the_machine(x):
    return x.sum(1)


@cases.of("store_results", floats(4, 6).t())
def a_written_input_keeps_its_strides(x):
    x.mul_(2)


@cases.of("join_in_place", floats(9, 4), torch.tensor([0, 2, 9]), floats(2, 1))
def a_part_is_a_sum_over_segments(x, offsets, y):
    return torch.cat([torch.segment_reduce(x, "sum", offsets=offsets), y], 1)


@cases.of("join_in_place", floats(6, 4), changes=False)
def a_few_elementwise_parts_are_one_kernel(x):
    return torch.cat([x.exp(), x], 1)


@cases.of("store_results", floats(6, 4), changes=False)
def no_input_is_written(x):
    return x * 2


@cases.of("settle_stores", floats(6, 4), floats(4, 4), floats(2, 2))
def a_product_is_in_memory_already(x, first, second):
    return (x @ first).clone().view(12, 2) @ second


@cases.of("settle_stores", floats(10), integers(6), floats(6))
def a_result_claims_the_buffer_of_a_scatter(base, index, values):
    return base.index_add(0, index, values)


@cases.of("settle_stores", floats(6, 4))
def other_users_read_the_stored_value(x):
    y = x.exp()
    return y, y.sum(1)


@cases.of("settle_stores", floats(6, 4), changes=False)
def another_layout_needs_a_copy(x):
    return x.t().contiguous()


@pytest.mark.parametrize("case", cases, ids=str)
def test_before_and_after(case, expected, set_threads):
    case.check(expected, set_threads)


def test_every_file_has_a_case(expected):
    expected.check_no_others(cases.files)
