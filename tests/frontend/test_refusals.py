"""What eager refuses is refused, and what it accepts is accepted, though tracing sees neither."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, check, check_generated, compile_strictly, deterministic, launches

X = torch.randn(4, 6)
REFUSED = {
    "longer slice": (lambda x, y: x.slice_scatter(y, 1, 1, 4), X, torch.ones(4, 5)),
    "shorter slice": (lambda x, y: x.slice_scatter(y, 1, -5, None, 2), X, torch.ones(4, 2)),
    "broadcast slice": (lambda x, y: x.slice_scatter(y, 1, 1, 4), X, torch.ones(1, 3)),
    "row of another rank": (lambda x, y: x.select_scatter(y, 0, 1), X, torch.ones(2, 3)),
    "longer diagonal": (lambda x, y: x.diagonal_scatter(y, 3), X, torch.ones(4)),
    "swapped loss": (F.binary_cross_entropy_with_logits, torch.tensor([0, 1]), torch.tensor([0.3, -2.0])),
    "relu of bool": (torch.relu, X > 0),
    "wider weight": (lambda x, weight: F.layer_norm(x, (6,), weight), X, torch.ones(6, dtype=torch.float64)),
    "softmax of integers": (lambda x: x.softmax(0), X.long()),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_eager_s_own_error_is_raised(name, dynamic):
    program, *operands = REFUSED[name]
    with pytest.raises(RuntimeError) as wanted:
        program(*operands)
    with pytest.raises(RuntimeError) as raised:
        compile_strictly(lambda *operands: program(*operands) + 1, dynamic=dynamic)(*operands)
    assert str(wanted.value) in str(raised.value) or "making fake tensor call" in str(raised.value)


@pytest.mark.parametrize(
    ("program", "fitting", "wrong"),
    [
        (lambda x, y: x.slice_scatter(y, 1, 1, -2), (4, 3), (4, 5)),
        (lambda x, y: x.slice_scatter(y, 1, 0, 5, 2), (4, 3), (4, 2)),
        (lambda x, y: x.select_scatter(y, 0, 1), (6,), (7,)),
        (lambda x, y: x.diagonal_scatter(y, 3), (3,), (5,)),
    ],
)
def test_a_source_that_fitted_at_first_is_checked_in_every_call(program, fitting, wrong):
    check_generated(program, X, torch.ones(fitting), dynamic=True)
    compiled = compile_strictly(program, dynamic=True)
    compiled(X, torch.ones(fitting))
    with pytest.raises(RuntimeError, match="size"):
        compiled(X, torch.ones(wrong))


@pytest.mark.parametrize("bad", [-1, 5])
def test_one_hot_is_one_kernel_that_rejects_an_unknown_class(bad):
    def program(classes):
        return F.one_hot(classes, 5) * 2.0

    assert launches(check(program, torch.tensor([[0, 4], [2, 2]]))) == 1
    with pytest.raises((IndexError, RuntimeError), match=f"index {bad}"):
        compile_strictly(program)(torch.tensor([[0, bad], [2, 2]]))


def test_mixes_that_eager_takes_stay_fused_and_draw_nothing():
    def program(x, weight, count):
        return F.layer_norm(x, (6,), weight), count // (count + 1), torch.relu(count) * x

    state = torch.get_rng_state()
    check_generated(program, X.bfloat16(), torch.ones(6), torch.arange(6))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("grad", [False, True])
def test_a_single_hit_repeats_no_write_and_no_draw(grad, target):
    def program(x, mask, count):
        count.add_(1)
        return (x * torch.rand(3, 2))[mask.nonzero().squeeze()]

    def observe(run, mask):
        torch.manual_seed(0)
        x, count = torch.ones(3, 2, requires_grad=grad), torch.zeros(2)
        result = run(x, torch.tensor(mask), count)
        return result, count, torch.rand(2), torch.autograd.grad(result.sum(), x) if grad else ()

    compiled = compile_strictly(program, target=target)
    for mask in ([True, False, True], [False, True, False], [False] * 3):
        assert_same(observe(compiled, mask), observe(program, mask))


def test_a_single_hit_repeats_no_effect(capfd):
    def program(mask):
        torch.ops.aten._print("called")
        return mask.nonzero().squeeze() * 2

    assert compile_strictly(program)(torch.tensor([False, True])).shape == ()
    assert capfd.readouterr().out.count("called") == 1


def test_a_single_hit_may_be_followed_by_reading_the_shape_of_an_argument():
    def program(x, mask):
        return x[mask.nonzero().squeeze()] / x.shape[0] / x.size(-1) / x.dim()

    check(program, X, torch.tensor([False, True, False, False]))


@pytest.mark.parametrize(
    "rank_of",
    [lambda x: x.dim(), lambda x: len(x.shape), lambda x: getattr(x, "NDIM".lower())],
    ids=["dim", "shape", "computed name"],
)
def test_a_single_hit_is_refused_where_the_program_branches_on_the_rank(rank_of):
    def program(x, mask):
        hits = mask.nonzero().squeeze()
        return x[hits[None] if rank_of(hits) == 0 else hits]

    with pytest.raises(RuntimeError, match="depends on data has length 1"):
        compile_strictly(program)(X, torch.tensor([False, True, False, False]))


def test_a_single_hit_is_refused_where_the_program_counts_the_hits():
    def program(x, mask):
        x = x[mask.nonzero().squeeze()]
        return x.sum(0) / x.size(0)

    with pytest.raises(RuntimeError, match="depends on data has length 1"):
        compile_strictly(program)(X, torch.tensor([False, True, False, False]))


def test_squeeze_of_a_changing_axis():
    compiled = compile_strictly(lambda x, dim: x.sum(dim, keepdim=True).squeeze(dim), dynamic=None)
    for dim in 0, 1:
        assert_same(compiled(X, dim), X.sum(dim))


def test_an_empty_selection_may_be_divided_by_zero(target):
    def program(counts, mask):
        shares = counts[mask] // mask.sum()
        return shares, (counts[mask] % mask.sum())[::2]

    compiled, counts = compile_strictly(program, target=target), torch.tensor([5, 7, 9])
    for mask in torch.tensor([[True, False, True], [False] * 3]):
        torch.testing.assert_close(compiled(counts, mask), program(counts, mask))


@pytest.mark.parametrize("numerator", [2, -2, 3])
def test_an_exponent_that_comes_from_a_size(numerator, target):
    x = torch.tensor([-torch.inf, -0.0, 4.0, 9.0])
    check(lambda x: x ** (numerator / x.shape[0]), x, dynamic=True, target=target)


def test_empty_is_filled_in_deterministic_mode():
    def program(x):
        return torch.empty_like(x), x.new_empty(3, dtype=torch.int16), torch.empty(2, dtype=torch.bool)

    with deterministic():
        check(program, X)
