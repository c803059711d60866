"""A break cuts a model only where it stands, and a branch on an index does not cut it."""

import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.compat.branches import MOST_OUTCOMES
from whole_support import AROUND_ONE_BREAK, graphs_of, needs_nested_breaks, whole


class Layer(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.linear, self.breaks = nn.Linear(4, 4), breaks

    def forward(self, x):
        x = self.linear(x).tanh()
        return x + 1 if self.breaks and x.sum() > 0 else x * 2


def layers(*breaks):
    return nn.ModuleList(map(Layer, breaks))


def over_modules(model, x):
    for layer in model:
        x = layer(x)
    return x


def numbered(model, x):
    for number, layer in enumerate(model, 1):
        x = layer(x) * number
    return x


def paired(model, x):
    for number, (layer, other) in enumerate(zip(model, list(model)[::-1], strict=True)):
        x = layer(x) + other.linear.bias * number
    return x


def by_position(model, x):
    for position in range(len(model)):
        x = model[position](x)
    return x


def by_name(model, x):
    for name, layer in model._modules.items():
        x = layer(x) + len(name)
    return x


@pytest.mark.parametrize("loop", [over_modules, numbered, paired, by_position, by_name])
def test_one_break_in_a_loop_over_layers(loop):
    model, x = layers(0, 0, 0, 1, 0, 0), torch.randn(5, 4)
    compiled = whole(loop)
    assert graphs_of(compiled, loop, model, x) == AROUND_ONE_BREAK
    want, got = (torch.autograd.grad(run(model, x).sum(), list(model.parameters())) for run in (loop, compiled))
    torch.testing.assert_close(got, want)


def test_layers_that_all_break_are_compiled_once():
    few, many = (layers(*[1] * count) for count in (4, 12))
    for layer in (*few, *many):
        nn.init.constant_(layer.linear.bias, 9)
    counts = []
    for model in few, many:
        torch.compiler.reset()
        counts.append(graphs_of(whole(over_modules), over_modules, model, torch.randn(5, 4, requires_grad=True)))
    assert counts[0] == counts[1]


@needs_nested_breaks
def test_a_deep_break_makes_two_graphs():
    def nested(x, depth):
        return Layer.forward(inner, x) if depth == 0 else nested(x.sin(), depth - 1).cos()

    inner = Layer(breaks=True)
    assert graphs_of(whole(nested), nested, torch.randn(5, 4), 3) == 2


@pytest.mark.parametrize("consume", [list, sum, lambda results: [*results]], ids=["list", "sum", "star"])
def test_a_break_in_a_function_that_a_builtin_calls(consume):
    def program(layer, x):
        return consume(map(layer.forward, [x, x + 1]))

    assert graphs_of(whole(program), program, Layer(breaks=True), torch.randn(5, 4))


def test_a_layer_with_a_backward_hook():
    model, x = layers(0, 0), torch.randn(5, 4, requires_grad=True)
    model[1].register_full_backward_hook(lambda module, gradients, _: (gradients[0] * 3,))
    got, want = (torch.autograd.grad(run(model, x).sum(), x) for run in (whole(over_modules), over_modules))
    torch.testing.assert_close(got, want)


def test_a_value_of_a_dict_that_changes_after_the_break():
    def program(model, x):
        shifts = dict.fromkeys(range(4), 0)
        for position, shift in shifts.items():
            x = model[position](x) + shift
            shifts[3] = position
        return x

    assert graphs_of(whole(program), program, layers(0, 0, 1, 0), torch.randn(5, 4))


def test_an_iterator_that_outlives_the_loop():
    def program(model, x):
        held = [iter(range(5))]
        for position in held[0]:
            x = model[position](x)
            if position == 3:
                break
        return x * sum(held[0])

    assert graphs_of(whole(program), program, layers(0, 0, 1, 0), torch.randn(5, 4))


def test_a_list_that_grows_after_the_break():
    def program(model, x):
        pending = [0, 1, 2]
        for position in pending:
            x = model[position](x)
            pending += [3] * (position == 2)
        return x

    assert graphs_of(whole(program), program, layers(0, 0, 1, 0), torch.randn(5, 4))


def test_an_iterator_that_the_program_advances_too():
    def program(model, x):
        rest = iter(model)
        for layer in rest:
            x = layer(x)
            if layer.breaks:
                x = x - next(rest)(x)
        return x

    assert graphs_of(whole(program), program, layers(0, 0, 1, 0, 0), torch.randn(5, 4))


def test_a_long_outer_loop_does_not_nest_calls():
    def program(model, x, steps):
        while steps:
            for layer in model:
                x = layer(x)
            steps.pop()
        return x

    model, x = layers(0, 0, 1).requires_grad_(False), torch.randn(5, 4)
    assert whole(program)(model, x, [None] * 400).isfinite().all()


# Branches


def padded_sums(x, index, count):
    length = torch.bincount(index).shape[0]
    sums = x.new_zeros(length).index_add(0, index, x.sin())
    return sums.cos() if length == count else torch.cat([sums, sums.new_ones(count - length)]).exp()


def test_a_branch_on_an_index_is_followed_and_guarded():
    compiled, x, index = whole(padded_sums), torch.randn(6), torch.tensor([0, 1, 2, 3, 4, 4])
    counts = [graphs_of(compiled, padded_sums, x, index, 5)]
    for last in 3, 2, 4, 3:  # other contents at the same address and version
        index.data[4:] = last
        counts.append(graphs_of(compiled, padded_sums, x, index, 5))
    assert counts == [1, 1, 0, 0, 0]


def test_a_guard_repeats_writes_and_symbolic_sizes():
    def program(x, pairs):
        index = pairs.new_zeros(pairs.shape[0], 2)
        index[:, 1] = pairs[:, 0] + x.shape[0]
        before = index[:, 1].max().item() > 12
        index[:, 1] -= 3
        return x.sin() * (2 if before else 3) + (5 if index[:, 1].max().item() > 12 else 7)

    compiled = whole(program, dynamic=True, fullgraph=True)
    for rows, largest in (5, 2), (5, 9), (5, 20), (11, 2), (20, 2), (6, 1):
        graphs_of(compiled, program, torch.randn(rows), torch.full((4, 3), largest))


def test_a_branch_that_keeps_changing_comes_to_break_the_graph():
    def program(x, counts):
        for _ in range(counts.max().item()):
            x = x.sin()
        return x

    compiled, x = whole(program), torch.randn(3)
    for count in range(1, MOST_OUTCOMES + 2):
        with gk_backend.record() as report:
            graphs_of(compiled, program, x, torch.tensor([count]))
        assert bool(report.graph_breaks) == (count > MOST_OUTCOMES)


@pytest.mark.parametrize(
    "condition",
    [
        lambda x, index: (x.exp() > 1).sum().item() > 2,
        lambda x, index: (index + torch.randint(9, index.shape)).sum().item() % 2 == 0,
        lambda x, index: index.add_(1).max().item() > 5,
    ],
    ids=["floats", "a draw", "a written input"],
)
def test_a_condition_that_a_guard_cannot_repeat(condition):
    def program(x, index):
        y = x.sin()
        return (y + 1 if condition(x, index) else y - 1), index.clone()

    compiled = whole(program)
    for seed in range(6):
        results = []
        for run in compiled, program:
            torch.manual_seed(seed)
            results.append(run(torch.randn(5), torch.arange(5) + seed % 3))
        torch.testing.assert_close(*results)


def test_the_program_sees_the_dtype_that_eager_gives_counts():
    def program(bins, weights):
        counts, sums = bins.bincount(), torch.bincount(bins, weights=weights)
        return torch.ones(2, dtype=counts.dtype), torch.ones(2, dtype=sums.dtype), counts, sums

    assert graphs_of(whole(program), program, torch.tensor([0, 2, 2], dtype=torch.uint8), torch.ones(3)) == 1


def test_an_error_behind_a_condition_is_the_programs_own():
    compiled, x = whole(padded_sums), torch.randn(3)
    compiled(x, torch.tensor([0, 1, 2]), 3)
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(x, torch.tensor([0, -1, 2]), 3)


@pytest.mark.parametrize("change", ["replaces", "appends"])
def test_a_loop_that_changes_its_later_layers(change):
    def replaces(model, x):
        for layer in model:
            x = layer(x)
            if layer.breaks:
                model[4] = model[0]
        return x

    def appends(model, x):
        for layer in model:
            x = layer(x)
            if layer.breaks:
                model.append(model[0])
        return x

    model, x, program = layers(0, 0, 1, 0, 0), torch.randn(5, 4), locals()[change]
    fresh = (lambda: nn.ModuleList(model)) if program is replaces else (lambda: list(model))
    torch.testing.assert_close(whole(program)(fresh(), x), program(fresh(), x))


def test_a_loop_that_collects_results_goes_on():
    def program(model, x):
        results = []
        for layer in model:
            results.append(x)
            x = layer(x)
        return results

    assert graphs_of(whole(program), program, layers(0, 0, 0, 1, 0, 0), torch.randn(5, 4)) <= AROUND_ONE_BREAK


def test_a_copy_that_is_a_view_when_one_row_is_selected():
    def program(x):
        rows = x[x[:, 0] > 0]
        rows.t().contiguous().add_(1)
        return rows

    compiled = whole(program)
    for first in [1.0, -1, -1], [1.0, 1, -1]:
        graphs_of(compiled, program, torch.tensor(first)[:, None].repeat(1, 3))
