"""Every primitive, cast and constant of the Triton target gives what eager gives, on awkward values too."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from gk_backend.base.errors import CompileError
from gk_backend.ir import primitives
from gk_backend.ir.primitives import Accuracy, Primitive
from gk_backend.kernel.scalar_ops import Divisor, Narrow

pytest.importorskip("triton")

from gk_backend.ir import dtypes
from gk_backend.ir.primitives import PRIMITIVES
from support import rounded_sqrt
from triton_kernels import Sketch, run

INF, NAN = float("inf"), float("nan")
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 0.1, 1e-40, -1e30, 88.0, INF, -INF, NAN]
INTEGERS = [0, 1, -1, 2, -2, 3, -7, 31, 32, 63, 64, 1000]
#: These may differ from eager by a few ulp. Of those that `verify` excuses, a GPU rounds two correctly.
INEXACT = {name for name, primitive in PRIMITIVES.items() if primitive.accuracy is Accuracy.FEW_ULP} - {"sqrt", "fma"}


def samples(dtype):
    if dtype in dtypes.FLOATS:
        return torch.tensor(FLOATS, dtype=dtype)
    return torch.tensor(INTEGERS + ([] if dtype == torch.bool else [torch.iinfo(dtype).max])).to(dtype)


def assert_identical(got, want, label):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0]), f"{label}: the sign of a zero differs"


def evaluated(sketch, axis, inputs, results):
    """Runs one kernel that stores each of the named values in the dtype given with it."""
    stores = [sketch.store(f"y{n}", [axis], value, dtype=dtype) for n, (value, dtype) in enumerate(results.values())]
    outputs = [torch.empty(axis.extent, dtype=dtype) for _, dtype in results.values()]
    run(sketch.nest([axis], *stores).kernel(), *inputs, *outputs)
    return dict(zip(results, outputs, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64, torch.bool], ids=str)
def test_primitives(dtype):
    a, b = torch.cartesian_prod(samples(dtype), samples(dtype)).T.contiguous()
    operands = [a, b, a.flip(0), b.flip(0)]
    s = Sketch()
    (i,) = s.axes(len(a))
    loads = [s.load(name, [i], dtype=dtype) for name in "abcd"]
    values = {name: s.op(name, *loads[: row.arity]) for name, row in PRIMITIVES.items() if dtype in row.dtypes}
    for name, got in evaluated(s, i, operands, {name: (value, value.dtype) for name, value in values.items()}).items():
        defined = b != 0 if name in ("trunc_div", "fmod") and dtype in dtypes.INTEGERS else slice(None)
        reference = rounded_sqrt if name == "sqrt" else PRIMITIVES[name].function
        want = reference(*(x[defined] for x in operands[: PRIMITIVES[name].arity]))
        if name in INEXACT or name in ("maximum", "minimum") or (name, dtype) == ("fma", torch.float64):
            assert_close(got[defined], want, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}")
        else:
            assert_identical(got[defined], want, name)


@pytest.mark.parametrize("source", sorted(dtypes.COMPUTABLE, key=str), ids=str)
def test_casts_round_when_stored_and_when_kept(source):
    awkward = [0.0, 1.0, 0.4, 1.00390625, 1.01171875, 2.5, 100.7, 127.0, 1e-40] + (
        [] if source == torch.uint8 else [-3.9]
    )
    x = torch.tensor(awkward, dtype=torch.float64).to(source)
    s = Sketch()
    (i,) = s.axes(len(x))
    loaded, results = s.load("x", [i], dtype=source), {}
    for dtype in sorted(dtypes.COMPUTABLE, key=str):
        wide = s.dag.cast(loaded, dtypes.wide(dtype))
        results[dtype, "stored"] = wide, dtype
        results[dtype, "kept"] = s.dag.value(Narrow(dtype), wide.dtype, [wide]), wide.dtype
    for (dtype, how), got in evaluated(s, i, [x], results).items():
        assert_identical(got, x.to(dtype).to(got.dtype), f"{dtype} {how}")


@pytest.mark.parametrize(
    "dtype, numbers",
    [
        (torch.float32, FLOATS),
        (torch.float64, [*FLOATS, 1e-320, 1e300]),
        (torch.int32, [-5, 2**31 - 1, -(2**31)]),
        (torch.int64, [-5, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)]),
    ],
    ids=["float32", "float64", "int32", "int64"],
)
def test_constants_keep_their_type_and_bits(dtype, numbers):
    x = torch.cat([samples(dtype), torch.tensor(numbers, dtype=dtype)])
    s = Sketch()
    (i,) = s.axes(len(x))
    loaded, results = s.load("x", [i], dtype=dtype), {}
    for position, number in enumerate(numbers):
        constant = s.dag.const(dtypes.converted(number, dtype), dtype)
        results[position, "mul"] = s.op("mul", constant, loaded), dtype
        results[position, "less"] = s.op("less", constant, loaded), torch.bool
        results[position, "fill"] = constant, dtype
    for (position, op), got in evaluated(s, i, [x], results).items():
        constant = torch.tensor(numbers[position], dtype=dtype).expand_as(x)
        assert_identical(
            got, constant if op == "fill" else getattr(torch, op)(constant, x), f"{op} {numbers[position]}"
        )


def test_integer_division_by_zero_is_an_error_but_padding_is_not():
    s = Sketch()
    (i,) = s.axes(3)
    a, b = (s.load(name, [i], dtype=torch.int64) for name in "ab")
    quotient = s.op("trunc_div", a, s.dag.value(Divisor("div"), torch.int64, [b]))
    kernel = s.nest([i], s.store("y", [i], quotient)).kernel()
    top, y = torch.tensor([7, -7, -(2**63)]), torch.zeros(3, dtype=torch.int64)
    run(kernel, top, torch.tensor([2, 2, -1]), y)
    assert y.tolist() == [3, -3, -(2**63)]
    with pytest.raises(RuntimeError, match="div: ZeroDivisionError"):
        run(kernel, top, torch.tensor([2, 0, 1]), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_primitive_without_a_formula_is_named(dtype):
    with mock.patch.dict(PRIMITIVES):
        Primitive("novel", primitives.ERRATIC, 1, dtypes.NUMBERS, torch.neg)
        s = Sketch()
        (i,) = s.axes(4)
        kernel = s.nest([i], s.store("y", [i], s.op("novel", s.load("x", [i], dtype=dtype)))).kernel()
    with pytest.raises(CompileError, match="no formula for novel"):
        run(kernel)
