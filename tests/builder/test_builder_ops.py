"""Every op of GraphBuilder against PyTorch or a plain loop, with constant and with symbolic sizes."""

import itertools

import pytest
import sympy
import torch

from gk_backend import GraphBuilder, compile_graph, infer_shapes, record
from support import launches, library_ops

INF, NAN = float("inf"), float("nan")
F16, F32, F64, I32, I64, C64 = torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.complex64
CASES = {}


def case(function):
    """`function(b, new, n, m)` yields pairs of a node and its value; `new(shape, ...)` gives a pair for an input."""
    CASES[function.__name__] = function
    return function


def build(function, n, m, symbolic):
    b, arguments, values = GraphBuilder(function.__name__), [], {"n": n, "m": m}

    def new(shape, dtype=F32, low=-4, high=5, like=None):
        sizes = [values.get(extent, extent) for extent in shape]
        if like is not None:
            tensor = torch.tensor(like, dtype=dtype)
        elif dtype.is_floating_point or dtype.is_complex:
            tensor = torch.randn(sizes, dtype=dtype)
        else:
            tensor = torch.randint(low, high, sizes).to(dtype)
        arguments.append(tensor)
        return b.parameter(shape if symbolic else sizes, dtype), tensor

    dimensions = sympy.symbols("n m") if symbolic else (n, m)
    nodes, expected = zip(*function(b, new, *dimensions), strict=True)
    b.set_outputs(nodes)
    return b.get(), arguments, expected


def agree(run, graph, arguments, expected):
    for node, got, want in zip(graph.outputs, run(*arguments), expected, strict=True):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, node=node: f"{node.origin}: {text}")
        assert node.dtype == want.dtype
    assert infer_shapes(graph)(*(x.shape for x in arguments)) == tuple(want.shape for want in expected)


@pytest.mark.parametrize("name", ["arithmetic", "integers", "views", "reductions", "indexing", "products", "complexes"])
@pytest.mark.parametrize("symbolic", [False, True], ids=["constant", "symbolic"])
def test_ops(name, symbolic, target):
    graph, arguments, expected = build(CASES[name], 6, 10, symbolic)
    run = compile_graph(graph, {"target": target, "strict": True})
    agree(run, graph, arguments, expected)
    for n, m in [(0, 10), (1, 10), (5, 0), (3, 1)] if symbolic else []:
        agree(run, graph, *build(CASES[name], n, m, symbolic)[1:])


@pytest.mark.parametrize("name", ["casts", "constants"])
def test_dtypes_and_constants(name, target):
    graph, arguments, expected = build(CASES[name], 6, 10, symbolic=True)
    agree(compile_graph(graph, {"target": target, "strict": True}), graph, arguments, expected)


@pytest.mark.parametrize(("n", "m", "symbolic"), [(4, 3, True), (0, 3, False), (1, 1, False)])
def test_opt_level_0_generates_no_kernel(n, m, symbolic):
    with record() as report:
        for function in CASES.values():
            graph, arguments, expected = build(function, n, m, symbolic)
            agree(compile_graph(graph, {"opt_level": 0}), graph, arguments, expected)
    assert launches(report) == 0


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, set()),
        ({"opt_level": 1}, {"gather", "unsorted_segment_sum", "reduce_max"}),
        ({"disable_ops": ["exp", "transpose"]}, {"exp", "transpose"}),
        ({"disable_passes": ["segment_atomic_add"]}, {"unsorted_segment_sum"}),
    ],
)
def test_options_make_library_calls(options, calls, target):
    def messages(b, new, n, m):
        (x, xs), (i, ids) = new(["n", "m"]), new([9], I64, 0, 6)
        total = b.unsorted_segment_sum(b.exp(b.gather(b.neg(x), i, 0)), i, n)
        want = torch.zeros_like(xs).index_add(0, ids, (-xs)[ids].exp())
        yield b.reduce_max(b.transpose(total, [1, 0]), [0]), want.amax(1)

    graph, arguments, expected = build(messages, 6, 10, symbolic=True)
    with record() as report:
        agree(compile_graph(graph, {"target": target, "strict": True, **options}), graph, arguments, expected)
    assert library_ops(report) == calls
    assert launches(report) > 0


def test_complex_arithmetic_is_one_kernel(target):
    def formula(b, new, n, m):
        (z, zs), (w, ws) = new(["n", "m"], C64), new(["m"], C64)
        yield b.abs(b.div(b.sub(b.mul(z, w), z), b.add(w, 3))), ((zs * ws - zs) / (ws + 3)).abs()

    graph, arguments, expected = build(formula, 6, 10, symbolic=True)
    with record() as report:
        agree(compile_graph(graph, {"target": target, "strict": True}), graph, arguments, expected)
    assert (launches(report), library_ops(report)) == (1, set())


@case
def arithmetic(b, new, n, m):
    (x, xs), (y, ys), (h, hs) = new(["n", "m"]), new(["m"]), new(["n", 1], F16)
    odd, odds = new([5], like=[INF, -INF, NAN, 0.0, -1.0])
    for op in ("add", "sub", "mul", "div", "greater", "less", "greater_equal", "less_equal"):
        yield getattr(b, op)(x, y), getattr(torch, op)(xs, ys)
    for op in ("neg", "exp", "abs", "log", "sqrt", "reciprocal", "tanh"):
        yield getattr(b, op)(x), getattr(torch, op)(xs)
    yield b.equal(odd, odd), odds == odds
    yield b.is_inf(odd), odds.isinf()
    yield b.is_nan(odd), odds.isnan()
    yield b.logical_or(b.less(x, 0), b.greater(y, 1)), (xs < 0) | (ys > 1)
    yield b.select(b.less(y, 0), x, 2), torch.where(ys < 0, xs, 2)
    yield b.select(b.less(y, 0), 1.0, 0), (ys < 0).float()
    yield b.sub(1, b.mul(h, h)), 1 - hs * hs
    yield b.mul(x, n), xs * len(xs)


@case
def integers(b, new, n, m):
    (i, ins), (j, js) = new(["n", "m"], I32), new(["m"], I32)
    (p, ps), (q, qs) = new(["n", "m"], torch.bool, 0, 2), new(["m"], torch.bool, 0, 2)
    byte, bytes_ = new(["n"], torch.uint8, 0, 256)
    yield b.div(i, j), ins / js
    yield b.div(i, 2.5), ins / 2.5
    yield b.exp(i), ins.exp()
    yield b.reciprocal(j), js.reciprocal()
    yield b.sqrt(p), ps.sqrt()
    yield b.abs(b.mul(i, j)), (ins * js).abs()
    yield b.add(byte, 200), bytes_ + 200
    yield b.add(p, q), ps + qs
    yield b.mul(p, q), ps * qs
    yield b.less(p, q), ps < qs
    yield b.equal(p, True), ps
    yield b.logical_or(i, j), ins.logical_or(js)
    yield b.is_nan(i), ins.isnan()


@case
def views(b, new, n, m):
    (x, xs), (y, ys) = new(["n", "m", 2]), new(["n", 3, 2])
    yield b.reshape(x, [-1, 2]), xs.flatten(0, 1)
    yield b.reshape(b.transpose(x, [1, -1, 0]), [n, 2 * m]), xs.permute(1, 2, 0).reshape(len(xs), 2 * xs.shape[1])
    yield b.broadcast_to(b.reshape(y, [n, 1, 6]), [2, n, m, 6]), ys.view(-1, 1, 6).expand(2, -1, xs.shape[1], 6)
    yield b.concat([x, y, x], -2), torch.cat([xs, ys, xs], 1)
    yield b.shape(b.concat([x, y], 1)), torch.tensor(torch.cat([xs, ys], 1).shape)
    yield b.sub(b.strided_slice(x, [1], [None], [1]), b.strided_slice(x, [0], [-1], [1])), xs[1:] - xs[:-1]
    for cuts in [((-4, 99, 2), (1, -1, 3)), ((None, None, -1), (-2, 0, -3)), ((99, -99, -2), (5, 2, 1))]:
        want = xs.numpy()[tuple(slice(*cut) for cut in cuts)]
        yield b.strided_slice(x, *zip(*cuts, strict=True)), torch.from_numpy(want.copy())
    yield b.strided_slice(x, [n - 2, 0], [n, m // 2], [1, 1]), xs[len(xs) - 2 :, : xs.shape[1] // 2]


@case
def reductions(b, new, n, m):
    (x, xs), (i, ins), (h, hs) = new(["n", "m", 3]), new(["n", "m"], torch.int16), new(["n", "m"], F16)
    yield b.reduce_sum(x, []), xs.sum()
    yield b.reduce_sum(x, [0, -1], keep_dims=True), xs.sum((0, 2), keepdim=True)
    yield b.reduce_max(x, [-1]), xs.amax(-1)
    yield b.reduce_min(x, [1]), torch.cat([xs, torch.full((len(xs), 1, 3), INF)], 1).amin(1)
    yield b.reduce_sum(i, [1]), ins.sum(1, dtype=torch.int16)
    yield b.reduce_sum(b.less(i, 0), [1]), (ins < 0).sum(1)
    yield b.reduce_sum(h, [1]), hs.sum(1)


def gathered(p, idx, axis, batch_dims):
    result = p.new_zeros(p.shape[:axis] + idx.shape[batch_dims:] + p.shape[axis + 1 :])
    for outer in itertools.product(*map(range, p.shape[:axis])):
        for inner in itertools.product(*map(range, idx.shape[batch_dims:])):
            index = int(idx[outer[:batch_dims] + inner])
            if 0 <= index < p.shape[axis]:
                result[outer + inner] = p[outer][index]
    return result


def scattered(x, idx, updates):
    result = x.clone()
    for at in itertools.product(*map(range, idx.shape[:-1])):
        place = tuple(idx[at].tolist())
        if all(0 <= index < extent for index, extent in zip(place, x.shape, strict=False)):
            result[place] += updates[at]
    return result


@case
def indexing(b, new, n, m):
    (x, xs), (u, us), (w, ws) = new(["n", "m", 2]), new(["n", 3, 2]), new(["n", 3], I32)
    (i, ins), (k, ks) = new(["n", 3], I32, -2, 12), new(["n", 3, 2], I64, -1, 7)
    yield b.gather(x, i, 0), gathered(xs, ins, 0, 0)
    yield b.gather(x, i, 1, batch_dims=1), gathered(xs, ins, 1, 1)
    yield b.gather(x, i, -1, batch_dims=1), gathered(xs, ins, 2, 1)
    yield b.gather(u, i, 2, batch_dims=2), gathered(us, ins, 2, 2)
    yield b.gather(b.reshape(b.transpose(x, [1, 0, 2]), [-1]), i, 0), gathered(xs.transpose(0, 1).flatten(), ins, 0, 0)
    yield b.tensor_scatter_add(x, k, u), scattered(xs, ks, us)
    yield b.unsorted_segment_sum(u, i, m), scattered(torch.zeros(xs.shape[1], 2), ins[..., None], us)
    yield b.unsorted_segment_sum(w, i, 7), scattered(torch.zeros(7, dtype=I32), ins[..., None], ws)


@case
def products(b, new, n, m):
    (x, xs), (y, ys), (z, zs) = new(["n", "m"]), new(["m", 4]), new([2, 4, "n"])
    (h, hs), (i, ins) = new(["n", "m"], F16), new(["n", "m"], torch.int8, -99, 99)
    yield b.tanh(b.matmul(x, y)), (xs @ ys).tanh()
    yield b.matmul(b.neg(x), z, transpose_a=True, transpose_b=True), -xs.T @ zs.mT
    yield b.matmul(h, h, F32, transpose_b=True), hs.float() @ hs.float().T
    yield b.matmul(x, y, dtype=F16), (xs @ ys).half()
    yield b.matmul(i, i, I32, transpose_a=True), ins.int().T @ ins.int()


@case
def complexes(b, new, n, m):
    (z, zs), (w, ws), (x, xs) = new(["n", "m"], C64), new(["m"], C64), new(["n", 1], F64)
    (i, ins), (big, bigs) = new(["n"], I64, -1, 4), new([3], C64, like=[3e30 + 4e30j, 1e-30j, 0])
    for op in ("add", "sub", "mul", "div"):
        yield getattr(b, op)(z, w), getattr(torch, op)(zs, ws)
    yield b.abs(big), bigs.abs()
    yield b.div(b.add(big, 1), big), (bigs + 1) / bigs
    yield b.mul(b.complex(x, 2), 1j), torch.complex(xs, torch.full_like(xs, 2)) * 1j
    yield b.select(b.less(b.real(z), b.imag(w)), z, 0), torch.where(zs.real < ws.imag, zs, 0)
    yield b.concat([b.transpose(z, [1, 0]), b.reshape(w, [m, 1])], 1), torch.cat([zs.T, ws[:, None]], 1)
    yield b.reduce_sum(b.cast(z, torch.complex128), [1]), zs.cdouble().sum(1)
    yield b.matmul(z, z, transpose_b=True), zs @ zs.T
    yield b.unsorted_segment_sum(z, i, 3), scattered(zs.new_zeros(3, len(ws)), ins[:, None], zs)


@case
def casts(b, new, n, m):
    (x, xs), (i, ins) = new([4], F64, like=[0.0, 2.7, 300.0, 65535.0]), new([4], I64, like=[-1, 0, 70000, -(2**62)])
    for dtype in (torch.bool, torch.int32, F16, torch.bfloat16, C64):
        yield b.cast(x, dtype), xs.to(dtype)
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        yield b.cast(x, dtype), xs.to(dtype)
        yield b.cast(b.cast(i, dtype), F32), ins.to(dtype).float()
        yield b.cast(b.cast(i, dtype), I64), ins.to(dtype).long()
    yield (
        b.cast(b.mul(x, 2.0**48), torch.uint64),
        torch.tensor([int(v * 2**48) for v in xs.tolist()], dtype=torch.uint64),
    )


@case
def constants(b, new, n, m):
    x, xs = new(["n", 2], F64)
    yield b.add(x, b.tensor([0.1, 2], F64)), xs + torch.tensor([0.1, 2], dtype=F64)
    yield b.mul(x, b.scalar(0.1)), xs * 0.1
    yield b.cast(b.scalar(0.1), F64), torch.tensor(0.1, dtype=F64)
    yield b.tensor(torch.arange(6).view(2, 3).T.numpy(), I32), torch.arange(6, dtype=I32).view(2, 3).T
    yield b.tensor([2**64 - 1, 1], torch.uint64), torch.tensor([2**64 - 1, 1], dtype=torch.uint64)
    yield b.cast(b.tensor(65535, torch.uint16), F32), torch.tensor(65535.0)
    yield b.tensor([1j], C64), torch.tensor([1j])
    yield b.scalar(str(n) if isinstance(n, sympy.Symbol) else n), torch.tensor(len(xs))
    yield b.shape(b.scalar(1)), torch.zeros(0, dtype=I64)
    yield b.transpose(x, b.tuple([1, 0])), xs.T
    yield b.add(x, b.tuple_get_item(b.tuple([3, 4]), 1)), xs + 4
    yield b.reshape(b.reshape(x, [-1]), b.shape(x)), xs
