"""The interpreted and the generated shape function agree with each other, and with real results."""

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gk_backend import GraphBuilder, GraphError, compile_graph, infer_shapes

F32 = torch.float32
N, M = sympy.symbols("n m")
examples = settings(deadline=None, derandomize=True, database=None)
extents, bounds = st.integers(0, 7), st.none() | st.integers(-9, 9)
cuts = st.tuples(bounds, bounds, st.sampled_from([-3, -2, -1, 1, 2, 3]))


def both(graph):
    return infer_shapes(graph), infer_shapes(graph, jit=False)


def sliced(x, cut):
    return x[list(range(len(x))[slice(*cut)])]


#: Ops on a matrix, each as it is built and as PyTorch computes it.
STEPS = {
    "slice": (lambda b, x, cut: b.strided_slice(x, *zip(cut)), sliced),
    "transpose": (lambda b, x, _: b.transpose(x, [1, 0]), lambda x, _: x.T),
    "double": (lambda b, x, _: b.concat([x, x], 0), lambda x, _: torch.cat([x, x])),
    "flatten": (lambda b, x, _: b.reshape(x, [-1, 1]), lambda x, _: x.reshape(-1, 1)),
    "sum": (lambda b, x, _: b.reduce_sum(x, [1], True), lambda x, _: x.sum(1, keepdim=True)),
    "gram": (lambda b, x, _: b.matmul(x, x, transpose_a=True), lambda x, _: x.T @ x),
}


@settings(examples, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["slice", *STEPS]), cuts), min_size=1, max_size=4), st.data())
def test_random_graphs(steps, data):
    b = GraphBuilder()
    nodes = [b.parameter([N, M], torch.float64)]
    for name, cut in steps:
        nodes.append(STEPS[name][0](b, nodes[-1], cut))
    b.set_outputs(nodes)
    generated, interpreted = both(b.get())
    run = compile_graph(b.get(), {"opt_level": 0})
    for shape in data.draw(st.lists(st.tuples(extents, extents), min_size=3, max_size=3)):
        values = [torch.randn(shape, dtype=torch.float64)]
        for name, cut in steps:
            values.append(STEPS[name][1](values[-1], cut))
        assert generated(shape) == interpreted([shape]) == tuple(value.shape for value in values)
        torch.testing.assert_close(run(values[0]), tuple(values))


def _combined(children):
    pairs, divisors = st.tuples(children, children), st.integers(1, 4)
    return st.one_of(
        *(pairs.map(lambda pair, op=op: op(*pair)) for op in (sympy.Add, sympy.Mul, sympy.Max, sympy.Min)),
        *(st.builds(op, children, divisors) for op in (sympy.Mod, lambda a, d: a // d, lambda a, d: -(-a // d))),
        st.builds(lambda a, d: sympy.ceiling(a / d), children, divisors),
        st.builds(lambda a, c: a // (c * c + 1), children, children),
    )


expressions = st.recursive(st.sampled_from([N, M, N - M, *map(sympy.Integer, (-2, 3))]), _combined, max_leaves=4)


@settings(examples, max_examples=100)
@given(expressions, extents, extents)
def test_sympy_expressions(expression, n, m):
    expression = sympy.Max(expression, -1)
    b = GraphBuilder()
    b.parameter([N, M], F32)
    b.set_outputs([b.broadcast_to(0, [expression + 1])])
    generated, interpreted = both(b.get())
    assert generated((n, m)) == interpreted((n, m)) == ((expression.xreplace({N: n, M: m}) + 1,),)


@pytest.mark.parametrize("jit", [True, False])
def test_sizes_are_solved_and_checked(jit):
    b = GraphBuilder("g")
    x, y = b.parameter([N * M], F32, "x"), b.parameter([2 * N + 1, "lambda"], F32, "y")
    b.set_outputs([b.reshape(x, [M, N]), b.broadcast_to(1, [N - 2]), b.reduce_sum(y, [])])
    shapes = infer_shapes(b.get(), jit)
    assert shapes((12,), (7, 1)) == ((4, 3), (1,), ())
    for arguments, message in [
        ([(12,)], "takes 2 arguments"),
        ([(12,), (7,)], "'y' has shape .* of rank 1"),
        ([(12,), (7, -1)], "'y' is .*not a shape"),
        ([(12.0,), (7, 1)], "'x' is .*not a shape"),
        ([(12,), (8, 1)], r"'y' has shape \(8, 1\), but it must be float32\[2\*n \+ 1, lambda\]"),
        ([(13,), (7, 1)], r"'x' has shape \(13,\), but it must be float32\[m\*n\]"),
        ([(12,), (3, 1)], "'y' has shape .*n - 2 may not be negative"),
    ]:
        with pytest.raises(GraphError, match=message):
            shapes(*arguments)


def test_a_size_needs_a_source():
    b = GraphBuilder()
    x, ones = b.parameter([N], F32), b.broadcast_to(1.0, ["k"])
    b.set_outputs([ones])
    for function in (infer_shapes, compile_graph):
        with pytest.raises(GraphError, match="no value to k"):
            function(b.get())
    b.set_outputs([ones, b.add(x, ones)])
    assert infer_shapes(b.get())((3,)) == ((3,), (3,))
    assert compile_graph(b.get(), {"strict": True})(torch.ones(2))[1].tolist() == [2, 2]
