"""How a hand-built graph reads, what it rejects, and how its compiled form treats its arguments."""

import pickle
import re
from pathlib import Path

import pytest
import sympy
import torch

from gk_backend import GraphBuilder, GraphError, compile_graph, record
from support import launches

F32, I32, I64 = torch.float32, torch.int32, torch.int64


def compiled(b, outputs, target="auto", **options):
    b.set_outputs(outputs)
    return compile_graph(b.get(), {"target": target, "strict": True, **options})


def test_a_graph_reads_as_it_was_written():
    b = GraphBuilder("pool")
    x, ids = b.parameter(["e", 8], F32, "x"), b.parameter(["e"], I64, "ids")
    dead = b.exp(x)
    total = b.unsorted_segment_sum(b.mul(x, b.scalar(2)), ids, 5, name="total")
    b.set_outputs([b.greater(b.reduce_sum(total, [-1], name="total"), 0)])
    graph = b.get()
    assert (graph.name, graph.inputs) == ("pool", [x, ids])
    assert [node.op for node in graph.ops] == ["exp", "mul", "unsorted_segment_sum", "reduce_sum", "greater"]
    assert graph.ordered_nodes() == [node for node in graph.ops if node is not dead]
    assert graph.dump().splitlines() == [
        "pool(x: float32[e, 8], ids: int64[e]):",
        "  mul: float32[e, 8] = mul(x, scalar(2))",
        "  total: float32[5, 8] = unsorted_segment_sum(mul, ids, num_segments=5)",
        "  total_1: float32[5] = reduce_sum(total, axes=(-1))",
        "  greater: bool[5] = greater(total_1, scalar(0))",
        "  return greater",
    ]


def test_emit_and_op_call_the_methods():
    b = GraphBuilder()
    x = b.parameter(["n", 4], F32)
    joined = b.emit("concat", [x, b.emit("mul", [x, 3], {})], {"axis": 0}, name="joined")
    rows = b.op("reshape", [sympy.Symbol("n"), 8], F32, [joined], {})
    top = b.op("reduce_max", ["n"], F32, [rows], {"axes": [1]}, name="top")
    again = b.emit(top.op, top.inputs, top.attrs)
    assert (joined.name, top.name, again.shape) == ("joined", "top", top.shape)
    xs = torch.randn(3, 4)
    torch.testing.assert_close(compiled(b, [top])(xs), (torch.cat([xs, xs * 3]).view(3, 8).amax(1),))


def test_shapes_keep_the_symbols_of_the_user():
    b, n = GraphBuilder(), sympy.Symbol("n")
    x, y = b.parameter([n, 4], F32), b.parameter(["n", 1], F32)
    assert b.concat([b.add(x, y), x], 0).shape == (2 * n, 4)
    assert b.get().equalities == []


MISTAKES = {
    r"add\(float32\[2, 3\], float32\[4\]\): the sizes 3 and 4 differ": lambda b, x, i: b.add(x, b.parameter([4], F32)),
    r"mul\(float32\[2, 3\], int32\[2\]\): the dtypes differ": lambda b, x, i: b.mul(x, i),
    r"add\(int32\[2\], 0.5\): int32 cannot hold 0.5": lambda b, x, i: b.add(i, 0.5),
    r"less\(.*int32 cannot hold 2147483648": lambda b, x, i: b.less(i, 2**31),
    r"mul\(.*float16 cannot hold": lambda b, x, i: b.mul(b.cast(x, torch.float16), 1e6),
    r"add\(.*float32 cannot hold 1j": lambda b, x, i: b.add(x, b.scalar(1j)),
    r"add\(.*a Tensor is neither": lambda b, x, i: b.add(x, torch.ones(3)),
    r"add\(.*of another graph": lambda b, x, i: b.add(x, GraphBuilder().parameter([3], F32)),
    r"add\(uint16.*does not take uint16": lambda b, x, i: b.add(b.cast(x, torch.uint16), 1),
    r"less\(complex64.*does not take complex64": lambda b, x, i: b.less(b.complex(x, x), 0),
    r"sub\(bool.*does not take bool": lambda b, x, i: b.sub(b.less(x, 0), True),
    r"select\(.*not bool": lambda b, x, i: b.select(x, x, x),
    r"complex\(int32.*neither float32": lambda b, x, i: b.complex(i, i),
    r"matmul\(float32\[2, 3\], float32\[2, 3\]\).*3 and 2": lambda b, x, i: b.matmul(x, x),
    r"reshape\(float32\[2, 3\], shape=\[-1, 4\]\)": lambda b, x, i: b.reshape(x, [-1, 4]),
    r"broadcast_to\(.*ranks differ": lambda b, x, i: b.broadcast_to(x, [3]),
    r"transpose\(.*not a permutation": lambda b, x, i: b.transpose(x, [0, 0]),
    r"concat\(.*nothing to join": lambda b, x, i: b.concat([], 0),
    r"strided_slice\(.*a stride is 0": lambda b, x, i: b.strided_slice(x, [0], [1], [0]),
    r"reduce_sum\(.*no axis 2": lambda b, x, i: b.reduce_sum(x, [2]),
    r"reduce_max\(.*listed twice": lambda b, x, i: b.reduce_max(x, [1, -1]),
    r"gather\(.*not integers": lambda b, x, i: b.gather(x, x, 0),
    r"gather\(.*batch_dims exceeds": lambda b, x, i: b.gather(x, i, 0, 1),
    r"tensor_scatter_add\(.*updates need the shape \[\]": lambda b, x, i: b.tensor_scatter_add(x, i, x),
    r"unsorted_segment_sum\(.*3 and 2": lambda b, x, i: b.unsorted_segment_sum(b.transpose(x, [1, 0]), i, 4),
    r"assign\(.*not a parameter": lambda b, x, i: b.assign(b.neg(x), x),
    r"assign\(.*dtypes differ": lambda b, x, i: b.assign(x, i),
    r"tuple_get_item\(.*not a tuple": lambda b, x, i: b.tuple_get_item(x, 0),
    r"neg\(.*is a tuple": lambda b, x, i: b.neg(b.tuple([1])),
    r"tensor\(.*float8_e5m2 is not supported": lambda b, x, i: b.tensor([1], torch.float8_e5m2),
    r"tensor\(.*uint8 cannot hold -1": lambda b, x, i: b.tensor([[1], [-1]], torch.uint8),
    r"tensor\(.*int32 cannot hold all": lambda b, x, i: b.tensor(torch.tensor([1.5]), I32),
    r"parameter\(.*'2\*n' cannot name a size": lambda b, x, i: b.parameter(["2*n"], F32),
    r"parameter\(.*2.5 is not a size": lambda b, x, i: b.parameter([2.5], F32),
    r"parameter\(.*sqrt\(n\) is not a size": lambda b, x, i: b.parameter([sympy.sqrt(sympy.Symbol("n"))], F32),
    r"parameter\(.*negative": lambda b, x, i: b.parameter([-1], F32),
    r"no op 'erf'; the ops are abs, add": lambda b, x, i: b.emit("erf", [x], {}),
    r"reduce_sum\(float32\[2, 3\].*axes": lambda b, x, i: b.emit("reduce_sum", [x], {}),
    r"neg\(.*not torch.int32": lambda b, x, i: b.op("neg", [2, 3], I32, [x], {}),
    r"custom\(.*the kinds are": lambda b, x, i: b.custom([x], [2], F32, "f", "cuda", ""),
    r"custom\(.*the attrs of a cpp": lambda b, x, i: b.custom([x], [2], F32, "f", "cpp", "", attrs={"grid": 1}),
    r"custom\(.*does not fit": lambda b, x, i: b.custom([i], [2], F32, "f", "cpp", "", inplace_input=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_its_call(message):
    b = GraphBuilder()
    with pytest.raises(GraphError, match=message):
        MISTAKES[message](b, b.parameter([2, 3], F32), b.parameter([2], I32))


def test_a_failed_call_ties_no_sizes():
    b = GraphBuilder()
    x, y = b.parameter(["n", 2], F32), b.parameter(["m", 3], F32)
    with pytest.raises(GraphError):
        b.add(x, y)
    assert (b.get().ops, b.get().equalities) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.ones(4, 3)], r"takes 2 arguments \(x, y\), but got 1"),
        ([torch.ones(4, 3), 1.0], "'y' is a float"),
        ([torch.ones(4), torch.ones(4, 1)], r"'x' has shape \(4,\) of rank 1"),
        ([torch.ones(4, 3), torch.ones(4, 1).double()], "'y' has dtype torch.float64"),
        ([torch.ones(4, 3), torch.ones(4, 1, device="meta")], "'y' is on the device meta"),
        ([torch.ones(4, 3), torch.ones(4, 1).to_sparse()], "'y' is not a dense tensor"),
        ([torch.ones(4, 2), torch.ones(4, 1)], r"'x' has shape \(4, 2\), but it must be float32\[n, 3\]"),
        ([torch.ones(4, 3), torch.ones(1, 1)], r"'y' has shape \(1, 1\), but the ops need n = m .*n = 4 from 'x'"),
        ([torch.ones(5, 3), torch.ones(5, 1)], r"'x' has shape \(5, 3\), but the ops need"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    b = GraphBuilder()
    x, y = b.parameter(["n", 3], F32, "x"), b.parameter(["m", 1], F32, "y")
    with pytest.raises(GraphError, match=message):
        compiled(b, [b.reshape(b.add(x, y), [-1, 2])])(*arguments)


def test_implied_equalities_fuse_and_compile_once(target):
    b = GraphBuilder()
    x, y = b.parameter(["n", "f"], F32), b.parameter(["m", "g"], F32)
    weight = b.exp(b.add(x, y))
    share = b.div(weight, b.reduce_sum(weight, [1], keep_dims=True))
    with record() as report:
        run = compiled(b, [share], target)
        for shape in [(5, 12), (9, 12)]:
            xs, ys = torch.randn(shape), torch.randn(shape)
            torch.testing.assert_close(run(xs, ys), ((xs + ys).softmax(1),))
    assert (len(report.graphs), launches(report)) == (1, 1)


def test_sizes_that_divide(target):
    b, n = GraphBuilder(), sympy.Symbol("n")
    x, y = b.parameter([n, 6], F32), b.parameter([n / 2 + 1], F32)
    run = compiled(
        b, [b.reshape(b.neg(x), [-1, 4]), b.add(b.reshape(x, [12, -1]), b.strided_slice(y, [1], [None], [1]))], target
    )
    for rows in (4, 0, 10):
        xs, ys = torch.randn(rows, 6), torch.randn(rows // 2 + 1)
        torch.testing.assert_close(run(xs, ys), (-xs.view(rows * 3 // 2, 4), xs.view(12, rows // 2) + ys[1:]))


def swapping(target, **options):
    b = GraphBuilder()
    x, y, z = (b.parameter(["n", "n"], F32, name) for name in "xyz")
    b.assign(x, y)
    new_y = b.assign(y, b.add(x, b.transpose(z, [1, 0])))
    return compiled(b, [new_y, b.mul(y, 2), x], target, **options)


@pytest.mark.parametrize("opt_level", [0, 2])
@pytest.mark.parametrize("arrangement", ["plain", "strided", "aliased", "overlapping"])
def test_assign_writes_after_all_reads(arrangement, opt_level, target):
    pool = torch.randn(3, 5, 5)
    x, y, z = {
        "plain": list(pool),
        "strided": [pool[0].T, pool[1].T, pool[2, 0].expand(5, 5)],
        "aliased": [pool[0], pool[1], pool[1]],
        "overlapping": [pool[0], pool[1], pool.view(15, 5)[3:8]],
    }[arrangement]
    old_x, old_y, new_y = x.clone(), y.clone(), x + z.T
    results = swapping(target, opt_level=opt_level)(x, y, z)
    torch.testing.assert_close((results, x, y), ((new_y, old_y * 2, old_x), old_y, new_y))


def test_assign_refuses_an_expanded_tensor():
    with pytest.raises(GraphError, match="'y' is assigned to"):
        swapping("auto")(torch.ones(2, 2), torch.ones(2).expand(2, 2), torch.ones(2, 2))


def test_assign_updates_in_place_where_autograd_sees_it(target):
    b = GraphBuilder()
    table, idx, z = b.parameter([50, 4], F32), b.parameter([3, 1], I64), b.parameter([2], torch.complex64)
    b.assign(table, b.tensor_scatter_add(table, idx, b.broadcast_to(1.0, [3, 4])))
    b.assign(z, b.mul(z, 1j))
    weight, zs = torch.zeros(50, 4, requires_grad=True), torch.tensor([1 + 2j, 3j])
    loss = weight.square().sum()
    with record() as report:
        assert compiled(b, [], target)(weight, torch.tensor([[7], [7], [50]]), zs.conj()) == ()
    assert (weight.sum().item(), weight[7, 0].item(), zs.tolist()) == (8, 2, [2 - 1j, 3 + 0j])
    assert report.graphs[0].peak_bytes < weight.nbytes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("opt_level", [0, 2])
def test_outputs_own_their_storage(opt_level, target):
    b = GraphBuilder()
    x, constant = b.parameter([2, 2], F32), b.tensor([1, 2], F32)
    product, negated = b.matmul(x, x), b.neg(x)
    total = b.tensor_scatter_add(x, b.tensor([[0], [0]], I64), x)
    outputs = [x, constant, *(node for y in (product, negated, total) for node in (y, y, b.reshape(y, [4])))]
    run, xs = compiled(b, outputs, target, opt_level=opt_level), torch.randn(2, 2)
    first = run(xs)
    with torch.autocast("cpu"):
        second = run(xs)
    torch.testing.assert_close(first, second)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (xs, *first, *second)}) == 1 + 2 * len(outputs)


@pytest.mark.parametrize("options", [{}, {"opt_level": 0}, {"verify": True}])
def test_a_compiled_graph_pickles(options):
    run, arguments = swapping("auto", **options), torch.randn(3, 4, 4)
    unused = pickle.loads(pickle.dumps(run))
    want = run(*arguments.clone())
    for copy in (unused, pickle.loads(pickle.dumps(run))):
        torch.testing.assert_close(copy(*arguments.clone()), want)


def test_the_examples_of_the_manual_run():
    pytest.importorskip("triton")
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/builder.md").read_text(), re.S)
    namespace = {}
    exec("\n".join(examples), namespace)
    assert namespace["total"].tolist() == [[2, 2], [0, 0], [4, 4]]
