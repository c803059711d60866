"""The loop forms of the CPU target that only some sizes get."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.targets.cpu.scheduling import loops, prefetch, streaming
from support import check, compile_strictly, whole

both_kinds_of_size = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
EVERY_BFLOAT16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def source(report):
    return "\n".join(kernel.source for graph in report.graphs for kernel in graph.kernels)


@both_kinds_of_size
@pytest.mark.parametrize("width", [128, 131, 177, 9000])
@pytest.mark.slow("128|177")
def test_interleaved_vectors_give_the_same_bits(monkeypatch, width, dynamic):
    def fn(x, index, scale):
        x.mul_(scale.tanh())
        return x[index].softmax(1), x.exp().cumsum(0), F.pad(x, (3, 2)).sigmoid(), x.erf().amax(0)

    x, index, scale = torch.randn(5, width), torch.randint(5, (7,)), torch.randn(width)
    plain = compile_strictly(fn, dynamic=dynamic)(x.clone(), index, scale)
    monkeypatch.setattr(loops, "LONG_RUNNING", 0)
    torch.compiler.reset()
    assert "_1 = gk::exp(" in source(check(fn, x, index, scale, dynamic=dynamic))
    torch.testing.assert_close(compile_strictly(fn, dynamic=dynamic)(x, index, scale), plain, rtol=0, atol=0)


@pytest.mark.parametrize("terms", [1, 3])
def test_a_run_of_a_sum_is_whole_steps_of_interleaved_vectors(monkeypatch, terms):
    monkeypatch.setattr(loops, "LONG_RUNNING", 0)
    monkeypatch.setattr(loops, "SUM_TERMS", terms)
    text = source(check(lambda x: x.exp().sum(1), torch.randn(3, 384)))
    assert "_1 = gk::exp(" in text and "set_aside" in text


@both_kinds_of_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (33, 47), (97, 2100)])
def test_transposed_tiles_of_any_size(rows, columns, dtype, dynamic):
    a, b = (torch.randint(-99, 99, shape).clamp(min=0).to(dtype) for shape in [(rows, columns), (2, columns, rows)])
    report = check(lambda a, b: a + b[0].t() * b[1].t(), a, b, exact=True, dynamic=dynamic)
    assert "load_transposed" in source(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool], ids=str)
@pytest.mark.slow("torch.float16|bool")
def test_a_transposed_copy_of_any_size_goes_straight_to_its_place(dtype):
    def fn(x, wide):
        wide[:, :, 1:-1] = x.mT  # its neighbours must stay as they are
        return x.mT.contiguous()

    compiled = compile_strictly(fn, dynamic=True)
    with gk_backend.record() as report:
        for rows, columns in [(40, 19), *itertools.product((2, 3, 4, 5, 8, 9, 17, 35, 67), repeat=2)]:
            x = torch.randint(-99, 99, (6, rows, columns)).clamp(min=0).to(dtype)
            got, want = (torch.ones(6, columns, rows + 2, dtype=dtype) for _ in range(2))
            assert torch.equal(compiled(x, got), fn(x, want)) and torch.equal(got, want), (rows, columns)
    assert "load_transposed" in source(report)


@pytest.mark.parametrize("shape", [(2, 3, 15, 15), (2, 150, 2, 2), (2, 131, 7, 7)], ids=str)
def test_changes_of_memory_format(shape):
    def fn(first, last):
        turned = first.contiguous(memory_format=torch.channels_last)
        return turned, last.contiguous(), first.bfloat16().flatten(2).mT.contiguous(), (last * 2).contiguous()

    last = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    assert "load_transposed" in source(check(fn, torch.randn(shape), last, exact=True))


@both_kinds_of_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [2, 3, 8])
def test_short_rows(width, dtype, dynamic):
    x, scale = torch.randn(1100, width, dtype=dtype), torch.randn(1100, 1, dtype=dtype)
    report = check(lambda x, scale: (x * scale).tanh(), x, scale, dynamic=dynamic)
    assert ("load_strided" in source(report)) == (width < 8)
    check(lambda x, scale: x * scale, x, scale, exact=True, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8], ids=str)
def test_every_other_element(dtype):
    check(lambda x: x[::2] + 1, torch.randint(100, (127,)).to(dtype), exact=True)


@both_kinds_of_size
def test_rows_that_a_scatter_updates_are_fetched_ahead(dynamic):
    base, index, updates = torch.randn(50_000, 3), torch.randint(50_000, (400_000,)), torch.randn(400_000, 3)
    report = check(
        lambda base, index, updates: base.index_add(0, index, updates), base, index, updates, dynamic=dynamic
    )
    assert re.search(r"row\d+ = out0 ", source(report))


def test_rounding_to_bfloat16_keeps_every_nan():
    """No test for NaN is made where it can only have come from a bfloat16."""

    def fn(x, y):
        unary = (f(x) * 1.5 for f in (torch.neg, torch.abs, torch.sqrt, torch.exp, torch.log, torch.tanh, torch.erf))
        return *unary, x + y, x - y, x / y, x.maximum(y), x.minimum(y), x.lerp(y, 0.25), torch.stack([x, y]).sum(0)

    x, y = EVERY_BFLOAT16, EVERY_BFLOAT16.roll(12345)
    for got, want in zip(compile_strictly(fn)(x, y), fn(x, y), strict=True):
        assert torch.equal(got.isnan(), want.isnan())


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001])
def test_a_float32_nan_with_any_payload_rounds_to_nan(bits):
    def fn(x, y):
        return x.bfloat16(), (x * y).bfloat16() * y, torch.where(y > 0, x, y).bfloat16()

    x = torch.full((40,), bits, dtype=torch.int32).view(torch.float32)
    assert all(result.isnan().all() for result in compile_strictly(fn)(x, torch.ones(40, dtype=torch.bfloat16)))


def test_unrolling_nested_loops_does_not_multiply_without_bound():
    report = check(lambda x: F.adaptive_max_pool3d(x, (3, 2, 4)), torch.randn(2, 3, 4, 6, 7), exact=True)
    enclosing, most = {}, 0
    for indent, trips in re.findall(r"^( *)(?:#pragma GCC unroll (\d+)\n *)?for ", source(report), re.MULTILINE):
        enclosing = {outer: count for outer, count in enclosing.items() if outer < indent} | {indent: int(trips or 1)}
        most = max(most, math.prod(enclosing.values()))
    assert loops.MOST_UNROLLED < most <= loops.MOST_UNROLLED_IN_ALL


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_kernel_that_reads_one_input_in_two_orders_is_not_optimised_away(dtype):
    def fn(x):
        power = (x * x) * (x * x)
        return power, x - power.permute(2, 3, 1, 0)

    check(fn, torch.randn(2, 2, 2, 2, dtype=dtype), exact=True)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)], ids=str)
def test_results_that_overflow_the_cache_go_around_it(monkeypatch, dtype, dynamic):
    def fn(x, state):
        state += 1
        return x - x.amax(1, keepdim=True)

    x, state = whole(8, 1027, dtype=dtype), whole(9, 1024)  # only some rows are aligned
    monkeypatch.setattr(streaming, "last_cache_bytes", lambda: 2 * x.nbytes)
    monkeypatch.setattr(prefetch, "DISTANT_BYTES", 0)
    text = source(check(fn, x, state, exact=True, dynamic=dynamic))
    assert [text.count(word) for word in ("stream<", "finish_streams", "__builtin_prefetch")] == [1, 1, 1]


def test_costly_updates_of_a_row_are_computed_before_they_take_turns():
    def fn(base, index, x):
        return base.scatter_add(-1, index, x.sigmoid())

    base, index, x = torch.randn(70, 20), torch.randint(20, (70, 131)), torch.randn(70, 131)
    assert "load<1>(table" in source(check(fn, base, index, x))
    index[3, 130] = 20
    with pytest.raises(IndexError, match="index 20 is out of range"):
        compile_strictly(fn)(base, index, x)
