"""Matrix products as plain arithmetic, and in kernels that work on tiles of rows, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gk_backend
from support import both_kinds_of_size, check, compile_strictly, deterministic, explain_strictly, library_ops, whole

NODES, EDGES = 50, 1013


@pytest.fixture(autouse=True)
def two_threads(set_threads):
    set_threads(2)


def layer(x, features, edges, first, bias, second):
    hidden = F.linear(features * x[edges[0]], first, bias).relu()
    return torch.zeros_like(x).index_add(0, edges[1], (hidden @ second).relu())


def operands(dtype=torch.float32, width=12, hidden=20, nodes=NODES, edges=EDGES):
    shapes = (nodes, width), (edges, width), (hidden, width), (hidden,), (hidden, width)
    x, features, *weights = (whole(*shape, dtype=dtype, largest=1) for shape in shapes)
    return x, features, torch.randint(nodes, (2, edges)), *weights


def products_in_tiles(report):
    return [len(kernel.unit.kernel.products) for graph in report.graphs for kernel in graph.kernels]


@both_kinds_of_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_edge_network_is_one_kernel_each_way(dtype, dynamic):
    report = check(layer, *operands(dtype), grad=True, exact=True, dynamic=dynamic, options={"verify": True})
    assert not library_ops(report)
    # Backward repeats both products, and has two gradients of each.
    assert [count for count in products_in_tiles(report) if count] == [2, 6]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_product_is_rounded_once_with_its_bias(dtype):
    def fn(x, first, bias, second):
        return F.linear(x * 2, first, bias).relu() @ second

    args = [whole(*shape, dtype=dtype) for shape in ((EDGES, 24), (16, 24), (16,), (16, 9))]
    assert products_in_tiles(check(fn, *args, exact=True)).count(2) == 1


def test_training_stores_nothing_of_edges_by_features():
    args = operands(width=16, hidden=32, edges=40_000)
    x, _, edges, *weights = (each.requires_grad_(each.is_floating_point()) for each in args)
    report = explain_strictly(lambda x, *rest: layer(x, x[edges[1]], edges, *rest), x, *weights)
    assert max(graph.peak_bytes for graph in report.graphs) < 40_000 * 16 * 4 / 4


def test_one_program_serves_any_number_of_edges():
    compiled = compile_strictly(layer, dynamic=True)
    for edges in 1013, 2, 95, 96, 97, 192, 1152, 3000:
        args = operands(edges=edges)
        assert torch.equal(compiled(*args), layer(*args))


def test_a_number_of_edges_that_depends_on_data_may_be_zero():
    def fn(x, weight, keep):
        rows = (x[keep] * 2) @ weight
        return rows.relu().t() @ rows

    x, weight = whole(EDGES, 12, largest=1), whole(12, 16, largest=1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), gk_backend.record() as report:
        compiled = compile_strictly(fn)
        for share in 0.9, 0.001, 0:
            keep = torch.rand(EDGES) < share
            assert torch.equal(compiled(x, weight, keep), fn(x, weight, keep))
    assert 2 in products_in_tiles(report)


@pytest.mark.parametrize("row", [0, 1], ids=["gather", "scatter"])
def test_a_bad_index_in_a_late_tile_raises(row):
    x, features, edges, *weights = operands()
    edges[row, -3] = NODES + 7
    with pytest.raises(IndexError, match=f"index {NODES + 7} is out of range for size {NODES}"):
        compile_strictly(layer)(x, features, edges, *weights)


def test_deterministic_mode_gives_the_same_bits_at_any_thread_count(set_threads):
    x, features, edges, *weights = operands(edges=4000)
    leaves, found = [torch.randn_like(each).requires_grad_() for each in (x, *weights)], []
    for threads in 1, 3:
        set_threads(threads)
        torch.compiler.reset()
        with deterministic(), gk_backend.record() as report:
            result = compile_strictly(layer)(leaves[0], features, edges, *leaves[1:])
            found.append([result, *torch.autograd.grad(result.square().sum(), leaves)])
        assert any(products_in_tiles(report))
    assert all(map(torch.equal, *found))


def test_deterministic_mode_saves_the_same_values_at_any_thread_count(set_threads):
    args, peaks = [each.requires_grad_(each.is_floating_point()) for each in operands(edges=1600)], []
    for threads in 2, 16:
        set_threads(threads)
        with deterministic():
            peaks.append([graph.peak_bytes for graph in explain_strictly(layer, *args).graphs])
    assert peaks[0] == peaks[1]


def test_a_long_weight_gradient_loses_no_small_terms():
    rows = torch.full((2_000_000, 8), 0.1)
    with gk_backend.record() as report:
        got = compile_strictly(lambda x: (x * 1.5).t() @ (x * 3))(rows)
    assert any(products_in_tiles(report))
    torch.testing.assert_close(got.double(), (rows * 1.5).double().t() @ (rows * 3).double(), rtol=5e-6, atol=0)


@pytest.mark.parametrize("wrap", [lambda fn, *args: fn(*args), lambda *args: checkpoint(*args, use_reentrant=False)])
def test_the_maximum_of_a_product_finds_its_winner(wrap):
    def block(x, edges, first, second):
        messages = ((x[edges[0]] - x[edges[1]]) @ first).tanh() @ second
        spread = edges[1, :, None].expand_as(messages)
        return x.new_zeros(NODES, 12).scatter_reduce(0, spread, messages, "amax", include_self=False)

    edges = torch.cartesian_prod(torch.arange(NODES), torch.arange(NODES)).t().contiguous()
    x, first, second = torch.randn(NODES, 16).double(), torch.randn(16, 20).double() / 6, torch.randn(20, 12).double()
    check(lambda *args: wrap(block, *args), x, edges, first, second, grad=True)


class Largest(torch.autograd.Function):
    """Of each eight scores. Its backward finds the winners again."""

    @staticmethod
    def forward(ctx, x, weight):
        largest = (x @ weight).view(-1, 8).amax(1)
        ctx.save_for_backward(x, weight, largest)
        return largest

    @staticmethod
    def backward(ctx, seed):
        x, weight, largest = ctx.saved_tensors
        seeds = (((x @ weight).view(-1, 8) == largest[:, None]) * seed[:, None]).view(-1, 1)
        return seeds @ weight.t(), x.t() @ seeds


def largest_after_a_checkpoint(x, weight):
    return checkpoint(torch.mm, x, weight, use_reentrant=False).view(-1, 8).amax(1)


@pytest.mark.parametrize("largest", [largest_after_a_checkpoint, Largest.apply], ids=["checkpoint", "custom backward"])
def test_every_derivative_finds_the_winner_of_a_repeated_product(largest):
    def fn(x, weight):
        return largest(x, weight).sin()

    def derivatives(fn):
        ordinary = torch.autograd.grad(fn(*leaves).sum(), leaves)
        first = torch.autograd.grad(fn(*leaves).sum(), leaves, create_graph=True)
        return ordinary, first, torch.autograd.grad(first[0].square().sum(), leaves)

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1024, 40), (40, 1))]
    torch.testing.assert_close(derivatives(compile_strictly(fn)), derivatives(fn))


def test_a_custom_backward_finds_the_winner_of_a_repeated_norm():
    class LargestNormed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            largest = F.layer_norm(x, (40,)).view(-1, 8).amax(1, keepdim=True)
            ctx.save_for_backward(x, largest)
            return largest

        @staticmethod
        def backward(ctx, seed):
            x, largest = ctx.saved_tensors
            return ((F.layer_norm(x, (40,)).view(-1, 8) == largest) * seed).view_as(x)

    check(lambda x: LargestNormed.apply(x) * 2, torch.randn(EDGES, 40), grad=True)


def test_results_of_equal_products_share_no_memory():
    def fn(x, weight):
        first, second = (x + 1) @ weight, (x + 1) @ weight
        return first, second, first[:, 2:], first.relu()

    assert any(products_in_tiles(check(fn, whole(EDGES, 12), whole(12, 16), exact=True)))


def test_a_stage_that_reads_other_rows_stays_outside():
    def fn(x, first, second):
        hidden = (x + 1) @ first
        return (hidden.roll(1, 0) - hidden.amax(0) + hidden.flip(0)) @ second

    report = check(fn, whole(EDGES, 12, largest=2), whole(12, 16, largest=2), whole(16, 8, largest=2), exact=True)
    assert sorted(filter(None, products_in_tiles(report))) == [1, 1]


TINY = {
    "rotations": (lambda r, p, i: (r[i] @ p[:, :, None]).squeeze(2), [(NODES, 3, 3), (EDGES, 3)]),
    "a matrix for each type": (lambda w, x, i: torch.bmm(x[:, None] * 2, w[i]) + 1, [(NODES, 12, 10), (EDGES, 12)]),
    "one column": (lambda w, x, i: (x.relu() @ w).relu(), [(24, 1), (EDGES, 24)]),
    "a vector": (lambda v, x, i: torch.mv(x.relu(), v).relu(), [(24,), (EDGES, 24)]),
    "a dot": (lambda a, b, i: torch.dot(a[i], b.relu()) * 2, [(NODES,), (EDGES,)]),
}


@pytest.mark.parametrize("case", TINY)
def test_tiny_products_are_arithmetic(case, target):
    fn, shapes = TINY[case]
    args = *(whole(*shape, largest=3) for shape in shapes), torch.randint(NODES, (EDGES,))
    assert not library_ops(check(fn, *args, target=target, grad=True, exact=True))


@both_kinds_of_size
def test_channels_of_a_few_components_go_through_one_kernel(dynamic):
    def fn(x, edges, couplings, basis, radial):
        coupled = torch.bmm(x[edges[0]].unflatten(1, (8, 3)), couplings) * (basis.relu() @ radial)[:, :, None]
        messages = torch.cat([coupled.flatten(1), basis], 1)
        return x.new_zeros(NODES, 52).index_add(0, edges[1], messages)

    x, *rest = (whole(*shape, largest=2) for shape in ((NODES, 24), (EDGES, 3, 5), (EDGES, 12), (12, 8)))
    report = check(fn, x, torch.randint(NODES, (2, EDGES)), *rest, grad=True, exact=True, dynamic=dynamic)
    assert not library_ops(report)
    assert len(list(filter(None, products_in_tiles(report)))) == 2


def test_gathered_matrices_and_their_gradients_are_never_stored():
    weights, x = whole(4, 16, 16).requires_grad_(), whole(20_000, 1, 16).requires_grad_()
    report = explain_strictly(lambda w, x, kind: torch.bmm(x, w[kind]), weights, x, torch.randint(4, (20_000,)))
    assert max(graph.peak_bytes for graph in report.graphs) < 3 * x.nbytes


def test_the_matrices_that_a_network_makes_for_each_edge_are_never_stored():
    def fn(x, edges, features, weights):
        messages = torch.bmm(x[edges[0]].unsqueeze(1), (features @ weights).view(-1, 16, 16))
        return torch.zeros_like(x).index_add(0, edges[1], messages.squeeze(1))

    x, features, weights = (whole(*shape, largest=1) for shape in ((NODES, 16), (5000, 16), (16, 256)))
    report = check(fn, x, torch.randint(NODES, (2, 5000)), features, weights, grad=True, exact=True)
    assert not library_ops(report)
    assert max(graph.peak_bytes for graph in report.graphs) < 5000 * 256 * 4 / 4


def test_the_report_gives_both_estimates():
    (graph,) = explain_strictly(layer, *operands()).graphs
    placed = [decision for decision in graph.decisions if decision.stage == "place_products"]
    assert [decision.verdict for decision in placed] == ["in tiles"] * 2
    assert all("a library call: " in decision.reason and "in tiles: " in decision.reason for decision in placed)


@pytest.mark.parametrize("options", [{"disable_passes": ["place_products"]}, {"opt_level": 1}, {"disable_ops": ["mm"]}])
def test_the_options_leave_products_to_the_library(options):
    assert "aten.mm.default" in library_ops(check(layer, *operands(), exact=True, options=options))


def test_without_merging_each_product_is_a_kernel():
    report = check(layer, *operands(), exact=True, options={"disable_passes": ["merge"]})
    assert list(filter(None, products_in_tiles(report))) == [1, 1]


def test_a_hand_built_product_joins_its_neighbours():
    b = gk_backend.GraphBuilder("layer")
    x, weight = b.parameter([EDGES, 12], torch.float32), b.parameter([16, 12], torch.float32)
    b.set_outputs([b.abs(b.matmul(b.neg(x), weight, transpose_b=True))])
    args = whole(EDGES, 12), whole(16, 12)
    with gk_backend.record() as report:
        (got,) = gk_backend.compile_graph(b.get(), {"strict": True})(*args)
    assert torch.equal(got, (-args[0] @ args[1].t()).abs())
    assert products_in_tiles(report) == [1]


def test_a_bad_index_raises_though_its_row_of_a_product_is_unread():
    index = torch.randint(NODES, (EDGES,))
    index[-1] = NODES
    with pytest.raises(IndexError, match="out of range"):
        compile_strictly(lambda x, index, weight: (x[index] @ weight)[:2] + 1)(whole(NODES, 3), index, whole(3, 3))


def test_a_processor_without_fused_multiply_adds_uses_the_library(monkeypatch):
    monkeypatch.setattr("gk_backend.base.machine._has_fma", lambda: False)
    assert "aten.mm.default" in library_ops(check(layer, *operands(), exact=True))


def test_a_product_with_a_result_dtype_is_a_library_call():
    def fn(x, index, weight, scale):
        return torch.mm(x[index], weight, out_dtype=torch.float32) * scale

    with torch.device("meta"):  # a CPU has no such product
        x, weight = torch.empty(NODES, 16, dtype=torch.bfloat16), torch.empty(16, 24, dtype=torch.bfloat16)
        args = x, torch.empty(EDGES, dtype=torch.int64), weight, torch.empty(24, requires_grad=True)
    assert "aten.mm.dtype" in library_ops(explain_strictly(fn, *args))


BATCHES = {
    "a matrix and its transpose": (lambda x, y: (x + 1) @ (x + 1).mT, (13, 16), (1, 1), torch.float32),
    "rows that fill vectors": (lambda x, y: (x * 2).mT @ y.relu(), (20, 32), (20, 5), torch.float64),
    "inputs with gaps": (lambda x, y: x[:, ::2, 1:] @ y[:, :, ::3], (30, 13), (12, 51), torch.float32),
    "one after another": (lambda x, y: torch.baddbmm(x, x @ y, y.mT), (11, 18), (18, 18), torch.bfloat16),
}


@pytest.mark.parametrize("case", BATCHES)
def test_batches_of_small_matrices(case):
    product, left, right, dtype = BATCHES[case]
    args = [whole(601, *shape, dtype=dtype, largest=1) for shape in (left, right)]
    settings = {"grad": True, "exact": True, "options": {"verify": True}}
    report = check(lambda x, y: product(x, y).relu() + y[:, :1, :1], *args, **settings)
    assert not report.graphs[0].library_calls and any(products_in_tiles(report))


@pytest.mark.parametrize("shape", [(13, 16), (16, 16), (24, 11)])
def test_the_gradient_of_dot_products_within_a_sample_is_one_product(shape):
    pairs = torch.tril_indices(shape[0], shape[0], -1)
    report = check(lambda x, p: (x @ x.mT)[:, p[0], p[1]], whole(601, *shape), pairs, grad=True, exact=True)
    assert sum(len(kernel.unit.kernel.products) for kernel in report.graphs[1].kernels) == 1


def test_one_program_serves_a_batch_of_any_length():
    def fn(x):
        return ((x * 2) @ x.mT).relu()

    compiled = compile_strictly(fn, dynamic=None)
    with gk_backend.record() as report:
        for count in 700, 2, 96, 1000:
            torch._dynamo.mark_dynamic(x := whole(count, 14, 24), 0)
            assert torch.equal(compiled(x), fn(x))
    assert products_in_tiles(report) == [1]
