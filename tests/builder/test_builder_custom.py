"""Kernels that the user wrote, in Triton and in C++."""

import pickle

import pytest
import sympy
import torch

from gk_backend import CompileError, GraphBuilder, compile_graph, record
from support import launches, library_ops

F32, N = torch.float32, sympy.Symbol("n")
SOURCES = {
    "cpp": """
extern "C" void scale(const float* x, const float* y, float* out, bool* grew, long long n) {
  for (long long i = 0; i < n; ++i) {
    float old = x[i];
    out[i] = FACTOR * old + y[i];
    grew[i] = out[i] > old;
  }
}
""",
    "triton": """
import triton
import triton.language as tl

@triton.jit
def scale(x, y, out, grew, n, FACTOR: tl.constexpr):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    old = tl.load(x + i, i < n)
    new = FACTOR * old + tl.load(y + i, i < n)
    tl.store(out + i, new, i < n)
    tl.store(grew + i, new > old, i < n)
""",
}
ATTRS = {"cpp": {"flags": ["-DFACTOR=3"]}, "triton": {"grid": sympy.ceiling(N / 4), "constants": {"FACTOR": 3}}}


@pytest.fixture(params=SOURCES)
def kind(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


def scale(b, kind, x, y, inplace_input=None):
    both = b.custom([x, y], [[N], [N]], [F32, torch.bool], "scale", kind, SOURCES[kind], inplace_input, ATTRS[kind])
    return b.tuple_get_item(both, 0), b.tuple_get_item(both, 1)


def test_a_custom_kernel_runs_between_fused_ones(kind, target):
    b = GraphBuilder()
    x = b.parameter([N], F32)
    out, grew = scale(b, kind, b.tanh(x), x)
    b.set_outputs([b.select(grew, out, 0), out])
    with record() as report:
        run = compile_graph(b.get(), {"target": target, "strict": True})
        run(torch.randn(9))
    assert (library_ops(report), launches(report)) == ({"scale"}, 2)
    run = pickle.loads(pickle.dumps(run))
    for xs in (torch.randn(20)[::2], torch.randn(1), torch.randn(0)):
        want = 3 * xs.tanh() + xs
        torch.testing.assert_close(run(xs), (want * (want > xs.tanh()), want))


@pytest.mark.parametrize("opt_level", [0, 2])
def test_an_overwritten_input_keeps_its_value_for_others(kind, opt_level):
    b = GraphBuilder()
    x = b.parameter([N], F32)
    y = b.exp(x)
    first, second = scale(b, kind, x, x, 0)[0], scale(b, kind, y, x, 0)[0]
    b.set_outputs([first, b.add(second, y)])
    xs = torch.randn(7)
    kept = xs.clone()
    results = compile_graph(b.get(), {"strict": True, "opt_level": opt_level})(xs)
    torch.testing.assert_close((xs, results), (kept, (4 * kept, 4 * kept.exp() + kept)))


def test_a_dead_input_is_overwritten_without_a_copy(kind):
    b = GraphBuilder()
    x = b.parameter([N], F32)
    b.set_outputs([scale(b, kind, scale(b, kind, x, x)[0], x, inplace_input=0)[0]])
    xs = torch.randn(7)
    with record() as report:
        torch.testing.assert_close(compile_graph(b.get(), {"strict": True})(xs), (13 * xs,))
    assert launches(report) == 0


def test_complex_operands_are_interleaved():
    source = 'extern "C" void last(const float* z, float* out, long long n) { *out = z[n - 1]; }'
    b = GraphBuilder()
    z = b.parameter([N], torch.complex64)
    b.set_outputs([b.custom([z], [], F32, "last", "cpp", source, attrs={"sizes": [2 * N]})])
    assert compile_graph(b.get())(torch.tensor([1 + 2j, 3 + 4j]))[0].item() == 4


@pytest.mark.parametrize("source", ["not code at all", ""])
def test_a_bad_source_names_its_kernel(kind, source):
    b = GraphBuilder()
    b.set_outputs([b.custom([], [1], F32, "broken", kind, source)])
    with pytest.raises(CompileError, match="broken"):
        compile_graph(b.get())()


CALLING = """
import triton
import triton.language as tl

@triton.jit
def plus_one(x):
    return x + 1

@triton.jit
def by_default(x, FUNCTION: tl.constexpr = plus_one):
    return FUNCTION(x)

@triton.jit
def calling(x, out, n, GIVEN: tl.constexpr):
    i = tl.arange(0, 4)
    tl.store(out + i, by_default(GIVEN(tl.load(x + i))))
"""


def test_a_triton_kernel_may_take_functions_as_constants():
    tl = pytest.importorskip("triton.language")
    b, x = GraphBuilder(), torch.randn(4)
    attrs = {"constants": {"GIVEN": tl.sigmoid}}
    b.set_outputs([b.custom([b.parameter([4], x.dtype)], [4], x.dtype, "calling", "triton", CALLING, attrs=attrs)])
    torch.testing.assert_close(compile_graph(b.get(), {"strict": True})(x)[0], x.sigmoid() + 1)
