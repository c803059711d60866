"""The functions of maths.h against torch in float64."""

import math

import pytest
import torch

from prelude_kernels import DTYPES, FLOATS, Kernels, assert_same_bits, operands, pointwise, random_bits

# The table at the top of maths.h: with FMA, and without.
INLINE_ULPS = {
    "exp": (0.9, 1.17),
    "exp2": (0.88, 1.08),
    "expm1": (1.53, 1.66),
    "log": (0.96, 1.07),
    "log1p": (0.96, 1.08),
    "tanh": (2.5, 2.5),
    "erf": (1.84, 2.16),
    "sin": (1.55, 1),
    "cos": (1.54, 1),
}
LIBM = ("log2", "log10", "tan", "erfc", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "lgamma")
BINARY = ("atan2", "hypot", "nextafter", "pow")


def kernel_table(functions, types):
    calls = {function: f"gk::{function}({'x, y' if function in BINARY else 'x'})" for function in functions}
    return {(function, name): (pointwise(call), name, name) for function, call in calls.items() for name in types}


@pytest.fixture(scope="module", params=["host", "haswell", "x86-64"])
def inline(request):
    return Kernels(request.param, kernel_table(INLINE_ULPS, ["f32"])), request.param != "x86-64"


@pytest.fixture(scope="module")
def libm():
    return Kernels("host", kernel_table(LIBM + BINARY, FLOATS) | kernel_table(INLINE_ULPS, ["f64"]))


def worst_ulps(actual, exact):
    """The largest error; NaN, infinities and exact zeros must match outright."""
    rounded = exact.to(actual.dtype)
    special = ~rounded.isfinite() | (exact == 0)
    assert_same_bits(actual[special], rounded[special])
    info = torch.finfo(actual.dtype)
    ulp = info.eps * torch.exp2(exact.abs().clamp(min=info.tiny).frexp().exponent.double() - 1)
    return ((actual.double() - exact).abs() / ulp)[~special].max().item()


@pytest.mark.parametrize("function", INLINE_ULPS)
def test_inline_function_keeps_its_bound(inline, function):
    kernels, has_fma = inline
    sweeps = [torch.linspace(-limit, limit, 2**15) for limit in (1, 4, 20, 160, 70000)]
    zeros_of_sin_and_cos = (torch.arange(2**15, dtype=torch.float64) * (math.pi / 2)).float()
    x = torch.cat([operands(torch.float32)[0], random_bits(torch.float32, 2**16), zeros_of_sin_and_cos, *sweeps])
    actual = kernels.map((function, "f32"), [x], torch.float32)
    assert worst_ulps(actual, getattr(torch, function)(x.double())) <= INLINE_ULPS[function][not has_fma]


@pytest.mark.parametrize("function", ["tanh", "erf"])
def test_saturating_function_reaches_one_and_never_passes_it(inline, function):
    x = torch.linspace(3, 30, 2**16)
    actual = inline[0].map((function, "f32"), [x], torch.float32)
    assert actual.max() == 1
    assert (actual[x > 10] == 1).all()


@pytest.mark.parametrize(("function", "x"), [("exp", 0), ("exp2", 0), ("cos", 0), ("sin", math.pi / 2)])
def test_results_that_should_be_one_are_exact(inline, function, x):
    assert (inline[0].map((function, "f32"), [torch.full((16,), float(x))], torch.float32) == 1).all()


@pytest.mark.parametrize("function", [*LIBM, *BINARY, *INLINE_ULPS])
def test_libm_function_matches_eager(libm, function):
    for name in ["f64"] if function in INLINE_ULPS else FLOATS:
        sweep = torch.linspace(-7.9, 8, 256, dtype=DTYPES[name])
        inputs = [torch.cat([x, sweep]) for x in operands(DTYPES[name])[: 2 if function in BINARY else 1]]
        # Eager's vector forms flush the smallest subnormal to zero.
        inputs = [torch.where(x.abs() == 5e-324, 1e-320, x) for x in inputs] if name == "f64" else inputs
        actual = libm.map((function, name), inputs, DTYPES[name])
        exact = getattr(torch, function)(*(x if function == "nextafter" else x.double() for x in inputs))
        assert worst_ulps(actual, exact.double()) <= (0 if function == "nextafter" else 8)
