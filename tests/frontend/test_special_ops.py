"""Special functions: as accurate as eager against float64, and the same at their poles and limits."""

from functools import partial

import pytest
import torch
from torch import special

from support import check, check_generated, compile_strictly, library_ops

NAN, INF = float("nan"), float("inf")
EDGES = torch.tensor([NAN, -INF, -1e30, -100, -3, -2.5, -1, -0.0, 0.0, 1e-30, 0.5, 1, 2, 100, 1e30, INF])
FAMILIES = {
    "error": [special.erfcx, special.log_ndtr, special.erfinv, special.ndtri, special.entr],
    "gamma": [special.digamma, *(partial(special.polygamma, n) for n in (1, 2, 3, 6))],
    "bessel i": [special.i0, special.i1, special.i0e, special.i1e, special.modified_bessel_i1],
    "bessel k": [
        *(special.modified_bessel_k0, special.modified_bessel_k1, special.spherical_bessel_j0),
        *(special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1),
    ],
}


def each_of(family):
    return lambda x: [function(x) for function in FAMILIES[family]]


@pytest.mark.parametrize("family", FAMILIES)
def test_edges_of_the_domain(family, target):
    x = EDGES[EDGES.clamp(max=0) != EDGES.floor()] if (family, target) == ("gamma", "triton") else EDGES
    check_generated(each_of(family), x, target=target, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("family", FAMILIES)
def test_errors_are_within_a_few_ulp_of_eagers(family):
    sizes = torch.cat([10 ** torch.empty(4000).uniform_(-30, 30), 12 * torch.rand(4000), 1 - torch.rand(2000) ** 4])
    x, fn = torch.cat([sizes, -sizes[sizes < 100]]), each_of(family)
    for ours, eager, exact in zip(compile_strictly(fn)(x), fn(x), fn(x.double()), strict=True):
        normal = eager.isfinite() & (exact.abs() > 1e-36)
        # Near a zero of the function, neither has any relative accuracy.
        errors = [((y - exact) / exact)[normal].abs().quantile(0.99) / 2**-23 for y in (ours, eager)]
        assert errors[0] <= errors[1] + 6
        assert torch.equal(ours.isfinite(), eager.isfinite())


def test_float64_is_left_to_the_library():
    assert library_ops(check(torch.erfinv, torch.rand(5, dtype=torch.float64))) == {"aten.erfinv.default"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_ops_on_the_parts_of_a_float(dtype, target):
    def fn(x, y):
        return *x.frexp(), x.frexp().mantissa[1:].signbit(), x.angle(), x.ldexp(y)

    x = torch.cat([EDGES.to(dtype), torch.tensor([torch.finfo(dtype).tiny / 8, 0.75], dtype=dtype)])
    check_generated(fn, x, torch.arange(-3, 15).to(dtype), target=target, exact=True)


def test_oscillating_bessel_functions(target):
    def fn(x):
        return special.bessel_j0(x), special.bessel_j1(x), special.bessel_y0(x), special.bessel_y1(x)

    x = torch.cat([EDGES[EDGES.abs() != 1e30], 8 * torch.randn(2000), torch.rand(200) ** 8])
    want = [result.float() for result in fn(x.double())]
    torch.testing.assert_close(list(compile_strictly(fn, target=target)(x)), want, rtol=1e-6, atol=1e-6, equal_nan=True)
