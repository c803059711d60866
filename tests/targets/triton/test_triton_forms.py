"""Each form of Triton kernel, interpreted and held against eager. Every one is also compiled for sm_90."""

import threading

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

import triton_kernels as kernels
from forms import Forms
from gk_backend.base.errors import CompileError
from gk_backend.base.machine import H100
from gk_backend.compat import triton_interpreter
from gk_backend.compat.triton_interpreter import StrayAccessError
from gk_backend.runtime.target import Source
from gk_backend.symbolic.index import Index
from gk_backend.targets.triton.target import TritonTarget
from triton_kernels import EDGES, ROWS, WIDTH, Sketch, run, source_of

NAN = float("nan")
BOTH_FORMS = pytest.mark.parametrize("forms", [Forms(), Forms(wide=True, looped=True)], ids=["natural", "forced"])


def poisoned(*shape):
    return torch.full(shape, NAN)


@BOTH_FORMS
@pytest.mark.parametrize("rows, width", [(37, 50), (0, 20), (5, 0), (7, 1), (3000, 300)])
def test_broadcasts_at_any_size(rows, width, forms):
    kernel = kernels.multiply_add(ROWS, WIDTH).kernel(rows=37, width=50)
    x, scale, bias, y = torch.randn(rows, width), torch.randn(rows), torch.randn(width), poisoned(rows, width)
    run(kernel, x, scale, bias, y, actual=(rows, width), forms=forms)
    assert torch.equal(y, x * scale[:, None] + bias)


def test_transpose_takes_a_square_tile():
    kernel = kernels.transpose(1000, 700).kernel()
    x, y = torch.randn(1000, 700), poisoned(700, 1000)
    run(kernel, x, y)
    assert torch.equal(y, x.T)
    assert list(source_of(kernel).launch.constants.values()) == [32, 32]


@pytest.mark.parametrize(
    "width, forms, loops", [(50, Forms(), 0), (50, Forms(wide=True, looped=True), 2), (20_000, Forms(), 2)]
)
def test_softmax_is_persistent_while_a_row_fits(width, forms, loops):
    kernel = kernels.softmax(ROWS, WIDTH).kernel(rows=9, width=width)
    x, y = torch.randn(9, width), poisoned(9, width)
    x[0, :10], x[1, 3] = float("-inf"), NAN
    run(kernel, x, y, forms=forms)
    assert_close(y, x.softmax(1), equal_nan=True)
    assert source_of(kernel, forms=forms).text.count(" in range(") == loops


@BOTH_FORMS
@pytest.mark.parametrize(
    "combiner, shape, reduced, dtype",
    [
        ("sum", (300, 70), (0,), torch.float32),
        ("sum", (5, 6, 7), (0, 2), torch.int64),
        ("sum", (4, 0), (1,), torch.float32),
        ("prod", (3, 11), (0, 1), torch.float64),
        ("max", (13, 21), (1,), torch.int32),
        ("min", (13, 21, 3), (1,), torch.float64),
    ],
)
def test_reductions(combiner, shape, reduced, dtype, forms):
    x = (torch.randn(shape) * 3 - 1).to(dtype)
    want = x.prod() if combiner == "prod" else getattr(x, combiner if combiner == "sum" else f"a{combiner}")(reduced)
    y = torch.full_like(want, 77)
    run(kernels.reduction(combiner, shape, reduced, dtype).kernel(), x, y, forms=forms)
    assert_close(y, want, rtol=1e-5, atol=1e-4)


@BOTH_FORMS
def test_reduction_inside_a_sweep_of_its_own_axis(forms):
    """y[i] = sum over j of x[i, j] * (the largest of x[:, j])"""
    s = Sketch()
    i, j = s.axes(11, 19)
    x = s.load("x", [i, j])
    total = s.reduce("sum", s.op("mul", x, s.reduce("max", x, i)), j)
    x, y = torch.randn(11, 19), poisoned(11)
    run(s.nest([], s.store("y", [i], total, axes=(i,))).kernel(), x, y, forms=forms)
    assert_close(y, (x * x.amax(0)).sum(1))


@BOTH_FORMS
def test_segment_softmax_with_its_weighted_sum(forms):
    offsets = torch.tensor([0, 0, 1, 40, 40, 40, 45, 99, 3])  # some are empty, one runs past the end, one falls
    score, x, share, y = torch.randn(50, 3), torch.randn(50, 3, 10), poisoned(50, 3), poisoned(8, 3, 10)
    kernel = kernels.segment_attention(ROWS, EDGES, 3, 10).kernel(rows=8, edges=50)
    run(kernel, offsets, score, x, share, y, forms=forms)
    for segment, (start, stop) in enumerate(zip(offsets.tolist(), offsets[1:].tolist(), strict=False)):
        assert_close(share[start:stop], score[start:stop].softmax(0))
        assert_close(y[segment], (share[start:stop, :, None] * x[start:stop]).sum(0))


@BOTH_FORMS
def test_strips_store_rows_and_accumulate_columns(forms):
    x, y, partial = torch.randn(70, 20), poisoned(70, 20), poisoned(3, 20)
    kernel = kernels.centre_and_partial_sums(70, 20, 32).kernel()
    run(kernel, x, y, partial, forms=forms)
    assert forms.looped or source_of(kernel).text.count("tl.load") == 1
    assert_close(y, x - x.sum(1, keepdim=True))
    assert_close(partial, torch.stack([strip.sum(0) for strip in y.split(32)]))


@BOTH_FORMS
def test_nests_share_a_launch(forms):
    lengths = [5, None, 3000, 0, ROWS, *range(2, 22)]
    inputs = [torch.randn(() if n is None else 700 if n is ROWS else n) for n in lengths]
    outputs = [torch.full_like(x, NAN) for x in inputs]
    tensors = [tensor for pair in zip(inputs, outputs, strict=True) for tensor in pair]
    run(kernels.doublings(lengths).kernel(rows=700), *tensors, forms=forms)
    assert_close(outputs, [2 * x for x in inputs], rtol=0, atol=0)


@BOTH_FORMS
def test_softmax_may_overwrite_its_input(forms):
    x = torch.randn(9, 50)
    want = x.softmax(1)
    run(kernels.softmax(9, 50).kernel(aliased=("x", "y")), x, x, forms=forms)
    assert_close(x, want)


def test_reshape_that_needs_a_division():
    s = Sketch()
    i, j = s.axes(4, 6)
    flat = Index.of(i) * 6 + Index.of(j)
    x, y = torch.randn(4, 6), poisoned(4, 6)
    run(s.nest([i, j], s.store("y", [i, j], s.load("x", [flat % 4, flat // 4], [4, 6]))).kernel(), x, y)
    assert torch.equal(y, x.T.reshape(4, 6))


@BOTH_FORMS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gather_wraps_only_where_allowed(dtype, forms):
    x, y = torch.randn(5, 12), poisoned(3, 12)
    wrapping, rejecting = (kernels.gather(ROWS, 3, 12, wraps, dtype).kernel(rows=5) for wraps in (True, False))
    index = torch.tensor([4, -5, -1], dtype=dtype)
    run(wrapping, index, x, y, forms=forms)
    assert torch.equal(y, x[index])
    with pytest.raises(IndexError, match="index_select: index -5 is out of range for size 5"):
        run(rejecting, index, x, y, forms=forms)
    with pytest.raises(IndexError, match="index_select: index -6 is out of range for size 5"):
        run(wrapping, index - 1, x, y, forms=forms)


def test_index_is_checked_before_it_is_narrowed():
    with pytest.raises(IndexError, match=f"index {2**32 + 1} "):
        run(kernels.gather(5, 2, 12).kernel(), torch.tensor([0, 2**32 + 1]), torch.randn(5, 12), poisoned(2, 12))


def test_index_under_a_false_guard_is_no_error():
    x, y = torch.randn(5, 12), poisoned(3, 12)
    index, wanted = torch.tensor([4, 10**12, 0]), torch.tensor([True, False, True])
    run(kernels.gather(5, 3, 12, guarded=True).kernel(), index, wanted, x, y)
    assert torch.equal(y, torch.stack([x[4], torch.zeros(12), x[0]]))


def test_bad_index_touches_no_memory_before_the_assertion_at_the_end(monkeypatch):
    monkeypatch.setattr(triton_interpreter, "EARLY_ASSERT", None)
    monkeypatch.setattr("gk_backend.targets.triton.interpreted._as_eager_error", lambda failure: failure)
    memory = torch.zeros(9, 4)
    with pytest.raises(RuntimeError, match="scatter_reduce: index out of range"):
        run(kernels.scatter(3, 4, 4).kernel(), torch.ones(4, 4), torch.tensor([-1, 1, 3, 2**32]), memory[3:6])
    assert memory.sum(1).tolist() == [0, 0, 0, 0, 4, 0, 0, 0, 0]


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize(
    "combiner, dtype, width",
    [
        ("sum", torch.float32, 20),
        ("sum", torch.int64, 1),
        ("max", torch.float32, 3),
        ("max", torch.int32, 3),
        ("min", torch.float64, 3),
    ],
)
def test_atomic_scatters(combiner, dtype, width, runs):
    index = torch.cat([torch.randint(9, (150,)).sort().values, torch.randint(9, (151,))])
    wanted = torch.rand(301) < 0.8
    x, y = (torch.randn(301, width) * 9).to(dtype), (torch.randn(10, width) * 9).to(dtype)
    rows = index[wanted, None].expand(-1, width)
    want = y.scatter_reduce(0, rows, x[wanted], combiner if combiner == "sum" else f"a{combiner}")
    run(kernels.scatter(10, 301, width, combiner, dtype, runs, guarded=True).kernel(), x, index, wanted, y)
    assert_close(y, want, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("combiner", ["max", "min"])
def test_atomic_extremes_keep_a_nan_of_either_sign(combiner):
    nans = torch.tensor([NAN, NAN]).copysign(torch.tensor([1.0, -1.0]))
    y = torch.cat([nans, torch.zeros(2)])
    x = torch.cat([torch.tensor([5.0, 5, -5, -5]), nans, torch.tensor([5.0, 5, -5, -5])])
    run(kernels.scatter(4, 10, 1, combiner).kernel(), x, torch.tensor([0, 1, 0, 1, 2, 3, 2, 3, 2, 3]), y)
    assert y.isnan().all()


def test_replacing_scatter():
    x, y, index = torch.randn(4, 6), torch.zeros(7, 6), torch.tensor([6, 2, 2, 0])
    wanted = torch.tensor([True, False, True, True])
    run(kernels.scatter(7, 4, 6, "replace", guarded=True).kernel(), x, index, wanted, y)
    assert torch.equal(y, torch.zeros(7, 6).index_copy(0, index[wanted], x[wanted]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_host_operand_is_exact(dtype):
    x, factor = torch.arange(5).to(dtype), torch.tensor(2**40 + 0.1, dtype=torch.float64).to(dtype)
    y = torch.empty_like(x)
    run(kernels.scaled_by_host(5, dtype).kernel(), x, factor, y)
    assert torch.equal(y, x * factor)


def test_index_arithmetic_widens_only_when_it_must():
    kernel, y = kernels.size_as_value(ROWS * EDGES).kernel(rows=3, edges=4), torch.tensor(0)
    for actual, kind in (((3, 4), "i32"), ((70_000, 70_000), "i64")):
        run(kernel, y, actual=actual)
        assert y == actual[0] * actual[1]
        assert dict(source_of(kernel, actual).launch.types)["rows"] == kind


def test_offsets_beyond_32_bits():
    """The two rows are 2**31 bytes apart, in memory that is otherwise never touched."""
    s = Sketch()
    i, j = s.axes(2, 5)
    s.nest([i, j], s.store("y", [i, j], s.load("x", [i, j], [2, 2**31], torch.int8), dtype=torch.int8))
    x = torch.empty_strided((2, 5), (2**31, 1), dtype=torch.int8).copy_(torch.arange(10).view(2, 5))
    y = torch.zeros(2, 5, dtype=torch.int8)
    run(s.kernel(), x, y)
    assert torch.equal(y, x)


def test_row_counts_cause_at_most_three_variants():
    target, kernel = TritonTarget(H100), kernels.scatter(ROWS, EDGES, WIDTH).kernel(rows=900, edges=5000, width=64)
    counts = [0, 1, 2, 17, 900, 5000, 10**5, 10**7]
    assert len({target.variant(kernel, (rows, edges, 64)) for rows in counts for edges in counts}) == 3


def test_source_is_named_and_gives_the_users_lines():
    text = source_of(kernels.multiply_add(ROWS, 64).kernel(rows=10)).text
    assert text.startswith("# model.py:7: y = f(x)\n")
    assert "def multiply_add(x, scale, bias, y, rows, BLOCK0: tl.constexpr" in text


def test_buffers_may_have_any_name():
    s = Sketch("exp")
    (i,) = s.axes(5)
    x, y = torch.randn(5), poisoned(5)
    run(s.nest([i], s.store("mask0", [i], s.op("exp", s.load("tl", [i])))).kernel(), x, y)
    assert_close(y, x.exp())


def test_interpreter_stops_an_access_outside_the_tensors():
    with pytest.raises(StrayAccessError, match="transpose"):
        run(kernels.transpose(8, 8).kernel(), torch.randn(8, 8), torch.empty(7, 8))


def test_what_the_compiler_rejects_is_not_interpreted():
    source = source_of(kernels.transpose(8, 8).kernel())
    (result,) = TritonTarget(H100).build(
        [Source(source.text + "    for _ in range(2):\n        break\n", source.launch)]
    )
    assert isinstance(result, CompileError)


def test_threads_interpret_and_compile_at_once():
    inputs = [torch.randn(40, width) for width in (9, 20, 33)]
    outputs = [torch.full_like(x, NAN) for x in inputs]

    def work(x, y):
        for _ in range(5):
            run(kernels.softmax(*x.shape).kernel(), x, y)

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, outputs, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(outputs, [x.softmax(1) for x in inputs])
