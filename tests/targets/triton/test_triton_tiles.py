"""Kernels with matrix products, which work on tiles of rows."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import gk_backend
from forms import Forms
from gk_backend.base import placement
from gk_backend.base.causes import Drawback, Hazard
from gk_backend.base.decisions import Rule
from support import assert_same, check, compile_strictly, deterministic, explain_strictly, library_ops, whole

NODES, EDGES = 50, 293


@pytest.fixture(autouse=True)
def few_rows_are_enough(monkeypatch):
    monkeypatch.setattr(placement, "FEWEST_GPU_ROWS", 128)
    monkeypatch.setattr(placement, "strip_count", lambda rows, machine: 4)


def layer(x, source, target, first, bias, second):
    hidden = ((x[source] - x[target]) @ first + bias).relu()
    return x.new_zeros(len(x), second.shape[1]).index_add(0, target, (hidden @ second).clamp(-8, 8))


def layer_inputs(widths, dtype=torch.float32, edges=EDGES):
    """Whole numbers that are small enough for every type."""
    a, b, c = widths
    x, first, bias, second = (whole(*shape, dtype=dtype, largest=1) for shape in ((NODES, a), (a, b), (b,), (b, c)))
    return x, torch.randint(NODES, (edges,)), torch.randint(NODES, (edges,)), first, bias, second


def in_tiles(report):
    return [kernel for graph in report.graphs for kernel in graph.kernels if kernel.unit.kernel.tiles]


def product_counts(report):
    return [len(kernel.unit.kernel.products) for kernel in in_tiles(report)]


def causes(report):
    return {decision.cause for graph in report.graphs for decision in graph.decisions if decision.rule is Rule.TILE}


@pytest.fixture
def set_precision():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda name: setattr(torch.backends.cuda.matmul, "fp32_precision", name)
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    "widths, dtype", [((32, 16, 32), torch.float32), ((7, 20, 6), torch.float32), ((12, 8, 16), torch.float64)], ids=str
)
def test_a_layer_is_one_kernel_each_way(widths, dtype):
    report = check(layer, *layer_inputs(widths, dtype), target="triton", grad=True, exact=True)
    assert not library_ops(report)
    forward, backward = product_counts(report)
    assert forward == 2 and backward >= 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_rounded_after_each_product(dtype):
    def fn(x, first, second):
        return (x @ first).relu() @ second

    inputs = [whole(*shape, dtype=dtype, largest=n) for shape, n in (((EDGES, 24), 30), ((24, 8), 30), ((8, 16), 1))]
    assert product_counts(check(fn, *inputs, target="triton", exact=True)) == [2]


def test_padding_that_is_not_a_number_stays_out_of_the_sums():
    def fn(x, other, weights):
        ratio = (x + x) / x  # the padding of x is 0
        return ratio @ weights, ratio.T @ (other / other)

    inputs = whole(EDGES, 20).abs() + 1, whole(EDGES, 12).abs() + 1, whole(20, 12)
    assert sum(product_counts(check(fn, *inputs, target="triton", exact=True))) == 2


def test_a_float64_factor_may_come_from_narrower_loads():
    def fn(x, keep, weights):
        return torch.where(keep, x.double(), 2.0) @ weights

    inputs = whole(EDGES, 16), whole(EDGES, 16) > 0, whole(16, 16, dtype=torch.float64)
    assert product_counts(check(fn, *inputs, target="triton", exact=True)) == [1]


def test_one_kernel_takes_any_number_of_rows():
    compiled = compile_strictly(layer, target="triton", dynamic=None)
    with gk_backend.record() as report:
        for edges in EDGES, 256, 3 * EDGES, 65, 2:
            inputs = layer_inputs((16, 16, 16), edges=edges)
            for index in inputs[1:3]:
                torch._dynamo.mark_dynamic(index, 0)
            assert_same(compiled(*inputs), layer(*inputs), exact=True)
    assert product_counts(report) == [2]


def test_widths_that_change_are_left_to_the_library():
    report = check(lambda x, w: x.relu() @ w, whole(EDGES, 16), whole(16, 24), target="triton", dynamic=True)
    assert library_ops(report) == {"aten.mm.default"}


def test_64_bit_offsets():
    with Forms(wide=True).everywhere():
        report = check(layer, *layer_inputs((16, 12, 16)), target="triton", grad=True, exact=True)
        assert all("tl.program_id(0).to(tl.int64)" in kernel.source for kernel in in_tiles(report))
    assert len(in_tiles(report)) == 2


def test_a_bad_index_is_an_error():
    inputs = layer_inputs((16, 16, 16))
    inputs[1][-1] = NODES
    with gk_backend.record() as report, pytest.raises(IndexError, match=f"index {NODES} is out of range"):
        compile_strictly(layer, target="triton")(*inputs)
    assert "tl.device_assert" in in_tiles(report)[0].source


def test_deterministic_mode_has_no_atomics():
    with deterministic():
        report = check(layer, *layer_inputs((16, 16, 16)), target="triton", grad=True, exact=True)
    assert in_tiles(report) and not any("atomic_add" in kernel.source for kernel in in_tiles(report))


def test_norms_heads_and_masks_pass_in_registers():
    def fn(x, first, second):
        hidden = F.layer_norm(x @ first, (24,))
        heads = hidden.view(-1, 3, 8).softmax(2).view(-1, 24)
        result = heads @ second
        return result, (result > 0).sum(1), hidden.view(-1, 3, 8).transpose(1, 2) * 2

    inputs = torch.randn(EDGES, 16), torch.randn(16, 24), torch.randn(24, 16)
    assert product_counts(check(fn, *inputs, target="triton", rtol=1e-4, atol=1e-4)) == [2]


def test_a_result_in_columns_is_read_back_after_a_barrier():
    def fn(columns, x, first, second):
        result = columns + x @ first
        return result, (result * 2) @ second

    inputs = whole(16, EDGES).T, whole(EDGES, 16), whole(16, 16), whole(16, 16)
    assert product_counts(check(fn, *inputs, target="triton", exact=True)) == [2]


@pytest.mark.parametrize(
    "rest",
    [lambda y: y[:, :12] * y[:, 12:], lambda y: y.flip(1) + y, lambda y: y.view(-1, 4, 6).amax(2)],
    ids=["halves", "reversed", "padded_heads"],
)
def test_pieces_of_rows_go_through_memory(rest):
    report = check(lambda x, w: rest(x.abs() @ w), whole(EDGES, 16), whole(16, 24), target="triton", exact=True)
    assert Hazard.NOT_IN_REGISTERS in causes(report)


def test_a_kernel_ends_before_its_running_products_fill_the_registers():
    def fn(x, *others):
        shared = x.relu()
        return [shared.T @ other for other in others]

    report = explain_strictly(fn, *(torch.empty(1 << 18, 64) for _ in range(13)), target="triton")
    assert Drawback.WOULD_SPILL in causes(report) and max(product_counts(report)) < 12


def test_tf32_follows_the_setting(set_precision):
    compiled = compile_strictly(lambda x, w: x.abs() @ w, target="triton", options={"verify": True})
    x = torch.tensor([1 + 2**-12, 1 + 3 * 2**-12]).repeat(EDGES, 8)
    rounded = torch.tensor([1, 1 + 2**-10]).repeat(EDGES, 8)
    for precision, expected in ("ieee", x), ("tf32", rounded), ("ieee", x):
        set_precision(precision)
        assert torch.equal(compiled(x, torch.eye(16)), expected)


def test_backward_is_not_kept_with_a_setting_that_came_after_forward(set_precision):
    compiled = compile_strictly(lambda x, w: x.abs() @ w, target="triton")
    x, seed = torch.ones(EDGES, 16, requires_grad=True), torch.full((EDGES, 16), 1 + 2**-12)
    with gk_backend.record() as report:
        for precision in "tf32", "ieee":
            set_precision("ieee")
            result = compiled(x, torch.eye(16))
            set_precision(precision)
            (gradient,) = torch.autograd.grad(result, x, seed)
    assert torch.equal(gradient, seed) and len(in_tiles(report)) == 2


def test_tiles_that_spill_get_more_warps(monkeypatch):
    monkeypatch.setattr("gk_backend.targets.triton.scheduler.strip_warps", lambda *_: 1)
    (kernel,) = in_tiles(
        explain_strictly(lambda x, w: (x @ w).relu(), whole(EDGES, 16), whole(16, 128), target="triton")
    )
    assert "num_warps=1" in kernel.source
    assert kernel.machine_code.warps > 1
    assert kernel.machine_code.stack_bytes == 0
