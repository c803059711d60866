"""The primitives of vector.h and memory.h against torch, at every width and on every instruction set at hand."""

import ctypes
import itertools
import math
import mmap

import pytest
import torch

from prelude_kernels import (
    DTYPES,
    FLOATS,
    INTEGERS,
    SIZE,
    Kernels,
    assert_same_bits,
    operands,
    pointwise,
    random_bits,
)
from support import rounded_sqrt

NUMBERS = FLOATS + INTEGERS


def compute_type(storage):
    return storage if storage in NUMBERS else "f32" if DTYPES[storage].is_floating_point else "i32"


def widen(tensor, storage):
    return -tensor.int() if storage == "b8" else tensor.to(DTYPES[compute_type(storage)])


def as_mask(function):
    return lambda *inputs: -function(*inputs).int()


def trunc_div(x, y):
    return torch.where(y == -1, -x, torch.div(x, torch.where((y == 0) | (y == -1), 1, y), rounding_mode="trunc"))


def fmod(x, y):
    if x.is_floating_point():
        pairs = zip(x.tolist(), y.tolist(), strict=True)  # eager's vector form overflows where x / y does
        return torch.tensor([math.fmod(a, b) if b and math.isfinite(a) else math.nan for a, b in pairs], dtype=x.dtype)
    return x - trunc_div(x, y) * y


OPERATIONS = {
    "add(x, y)": (NUMBERS, torch.add),
    "sub(x, y)": (NUMBERS, torch.sub),
    "mul(x, y)": (NUMBERS, torch.mul),
    "div(x, y)": (FLOATS, torch.div),
    "neg(x)": (NUMBERS, lambda x, y: -x),
    "abs(x)": (NUMBERS, lambda x, y: x.abs()),
    "maximum(x, y)": (NUMBERS, lambda x, y: torch.where(x == y, x, torch.maximum(x, y))),
    "minimum(x, y)": (NUMBERS, lambda x, y: torch.where(x == y, x, torch.minimum(x, y))),
    "copysign(x, y)": (FLOATS, torch.copysign),
    "equal(x, y)": (NUMBERS, as_mask(torch.eq)),
    "not_equal(x, y)": (NUMBERS, as_mask(torch.ne)),
    "less(x, y)": (NUMBERS, as_mask(torch.lt)),
    "less_equal(x, y)": (NUMBERS, as_mask(torch.le)),
    "is_nan(x)": (FLOATS, as_mask(lambda x, y: x.isnan())),
    "select(less(x, y), x, neg(y))": (NUMBERS, lambda x, y: torch.where(x < y, x, -y)),
    "bit_or(bit_and(x, y), bit_not(bit_xor(x, neg(y))))": (INTEGERS, lambda x, y: x & y | ~(x ^ -y)),
    "shift_left(x, y)": (INTEGERS, torch.bitwise_left_shift),
    "shift_right(x, y)": (INTEGERS, torch.bitwise_right_shift),
    "select(equal(y, sub(y, y)), y, trunc_div(x, y))": (INTEGERS, lambda x, y: trunc_div(x, y) * (y != 0)),
    "fmod(x, y)": (NUMBERS, lambda x, y: fmod(x, y) * (y != 0)),
    "pow(x, y)": (INTEGERS, torch.pow),
    "sqrt(x)": (FLOATS, lambda x, y: rounded_sqrt(x)),
    "floor(x)": (FLOATS, lambda x, y: x.floor()),
    "ceil(x)": (FLOATS, lambda x, y: x.ceil()),
    "trunc(x)": (FLOATS, lambda x, y: x.trunc()),
    "round(x)": (FLOATS, lambda x, y: x.round()),
    "bitcast<i32>(x)": (("f32",), lambda x, y: x.view(torch.int32)),
    "bitcast<f64>(x)": (("i64",), lambda x, y: x.view(torch.float64)),
}
REDUCTIONS = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
MOVES = {
    "load": "store<N>(out, load<N>(a, n));",
    "store": "store<N>(out, load<N>(a), n);",
    "load_where": "store<N>(out, load_where<N>(a, bit_not(first<N>(N - n))));",
    "gather": "store<N>(out, gather<N>(a, mul(iota<i32, N>(), splat<N>(-3)), first<N>(n)));",
    "gather64": "store<N>(out, gather<N>(a, mul(iota<i64, N>(), splat<N>(i64(-3))), first<N>(n)));",
    "load_strided": "store<N>(out, load_strided<N>(a, -3, n));",
    "store_strided": "store_strided<N>(out, 3, load<N>(a), n);",
}
MOVED = ("f32", "i64", "f16", "b8")
TRANSPOSE = """
    Vec<Element<decltype(load<1>(a))>, N> rows[N];
    for (int i = 0; i < N; ++i) rows[i] = load<N>(a + i * N);
    transpose<N>(rows);
    for (int i = 0; i < N; ++i) store<N>(out + i * N, rows[i]);
"""


def kernel_table():
    names = {dtype: name for name, dtype in DTYPES.items()}
    table = {}
    for expression, (types, reference) in OPERATIONS.items():
        for name in types:
            one = torch.ones(1, dtype=DTYPES[name])
            table[expression, name] = (pointwise(expression), name, names[reference(one, one).dtype])
    for source, result in itertools.permutations(NUMBERS, 2):
        table["cast", source, result] = (pointwise(f"cast<{result}>(x)"), source, result)
    for name in FLOATS:
        table["fma", name] = (pointwise("fma(x, y, z)"), name, name)
    for name in NUMBERS:
        table["transpose", name] = (TRANSPOSE, name, name)
        for reduction in REDUCTIONS:
            table[reduction, name] = (f"*out = reduce_{reduction}(load<N>(a));", name, name)
    table["any"] = ("*out = any(load<N>(a));", "b8", "i32")
    table["lane"] = ("*out = lane(load<N>(a), n);", "f32", "f32")
    for name in DTYPES:
        wide = compute_type(name)
        table["widen", name] = (pointwise("x"), name, wide)
        table["encode", name] = (pointwise("x"), wide, name)
        table["narrow", name] = (pointwise(f"narrow<{name}>(x)"), wide, wide)
    for move, name in itertools.product(MOVES, MOVED):
        table[move, name] = (MOVES[move], name, name)
    return table


@pytest.fixture(scope="module", params=["host", "haswell", "x86-64"])
def kernels(request):
    return Kernels(request.param, kernel_table())


@pytest.mark.parametrize("expression", OPERATIONS)
def test_operation_matches_eager(kernels, expression):
    types, reference = OPERATIONS[expression]
    for name in types:
        inputs = operands(DTYPES[name])
        expected = reference(*inputs)
        assert_same_bits(kernels.map((expression, name), inputs, expected.dtype), expected)


@pytest.mark.parametrize("name", FLOATS)
def test_fma_rounds_once(kernels, name):
    eps = torch.finfo(DTYPES[name]).eps
    step = torch.arange(1, 17, dtype=DTYPES[name]) * eps
    assert_same_bits(kernels.map(("fma", name), [1 + step, 1 - step, -torch.ones_like(step)], step.dtype), -step * step)


@pytest.mark.parametrize(("source", "result"), list(itertools.permutations(NUMBERS, 2)))
def test_cast_matches_eager(kernels, source, result):
    x, _ = operands(DTYPES[source])
    expected = x.to(DTYPES[result])
    if source in FLOATS and result in INTEGERS:
        lowest = torch.iinfo(expected.dtype).min
        expected = torch.where(x.abs() < -float(lowest), expected, lowest)
    assert_same_bits(kernels.map(("cast", source, result), [x], expected.dtype), expected)


@pytest.mark.parametrize("name", DTYPES)
def test_storage_conversions_match_eager(kernels, name):
    dtype, wide = DTYPES[name], DTYPES[compute_type(name)]
    stored = torch.arange(2**16).short().view(dtype) if dtype.itemsize == 2 else random_bits(dtype, SIZE)
    loaded = widen(stored, name)
    assert_same_bits(kernels.map(("widen", name), [stored], wide), loaded)

    values = torch.cat([operands(wide)[0], loaded])
    if name in ("f16", "bf16"):
        ties = loaded / 2 + loaded.roll(1) / 2
        values = torch.cat([values, ties, ties.nextafter(loaded), ties.nextafter(-loaded)])
    assert_same_bits(kernels.map(("encode", name), [values], dtype), values.to(dtype))
    assert_same_bits(kernels.map(("narrow", name), [values], wide), widen(values.to(dtype), name))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", NUMBERS)
def test_reduction_folds_halves(kernels, reduction, name):
    for width in kernels.widths[reduction, name]:
        values = (torch.randn(width, generator=torch.Generator().manual_seed(0)) * 50).to(DTYPES[name])
        rows = [values, *(torch.where(torch.eye(width).bool(), math.nan, values) if name in FLOATS else [])]
        for row in rows:
            expected = row
            while len(expected) > 1:
                expected = REDUCTIONS[reduction](*expected.chunk(2))
            assert_same_bits(kernels.call((reduction, name), width, [row], torch.empty_like(expected), 0), expected)


def test_any_and_lane_see_each_lane(kernels):
    values = torch.arange(17.0)
    for width in kernels.widths["any"]:
        for i in range(width + 1):
            assert kernels.call("any", width, [values == i], torch.empty(1, dtype=torch.int32), 0) == (i < width)
        for i in range(width):
            assert kernels.call("lane", width, [values], torch.empty(1), i) == i


@pytest.mark.parametrize("name", NUMBERS)
def test_transpose(kernels, name):
    for width in kernels.widths["transpose", name]:
        square = torch.arange(width * width).to(DTYPES[name]).view(width, width)
        assert torch.equal(kernels.call(("transpose", name), width, [square], torch.empty_like(square), 0), square.T)


def fenced_page(dtype):
    """A page of non-zero values between two pages that fault when touched."""
    region = torch.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype=dtype).view(3, -1)
    region[1] = torch.arange(region.shape[1]) % 100 + 1
    for fence in (region[0], region[2]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return region.view(-1), region.shape[1], 2 * region.shape[1]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", MOVED)
def test_partial_moves_touch_only_their_lanes(kernels, move, name):
    memory, start, end = fenced_page(DTYPES[name])
    for width in kernels.widths[move, name]:
        for count in range(width + 1):
            lanes = torch.arange(count)
            if move.startswith("store"):
                step = 3 if move == "store_strided" else 1
                base = end - 1 - (count - 1) * step
                memory[end - 64 : end] = 0
                expected = memory[start:end].clone()
                expected[base - start + lanes * step] = memory[start : start + count]
                kernels.call((move, name), width, [memory[start:]], memory[base:], count)
                actual = memory[start:end].clone()
            else:
                base, step = (end - count, 1) if move == "load" else (start + 3 * (count - 1), -3)
                if move == "load_where":
                    base, step, lanes = start - (width - count), 1, lanes + (width - count)
                expected = torch.zeros(width, dtype=memory.dtype)
                expected[lanes] = memory[base + lanes * step]
                actual = kernels.call((move, name), width, [memory[base:]], torch.ones_like(expected), count)
            assert torch.equal(actual, expected)
