"""What fuses, what is stored, and what is written in place."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.ir import ops
from gk_backend.program.steps import Alloc, Copy, Reuse
from support import check, compile_strictly, launches, library_ops


def steps_of(graph, kind):
    return [step for step in graph.program.steps if isinstance(step, kind)]


def rope(x, cos):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1)


ONE_KERNEL = {
    "softmax": (lambda x: x.softmax(-1), [(33, 70)]),
    "softmax over a middle axis": (lambda x: x.softmax(1), [(5, 9, 40)]),
    "layer norm": (lambda x, w: F.layer_norm(x + 1, (70,), w, w), [(3, 11, 70), (70,)]),
    "a norm between reshapes": (lambda x: F.layer_norm(x.view(-1, 40).relu(), (40,)).view(x.shape) * 2, [(6, 7, 40)]),
    "several results": (lambda x: (x + 1, (x + 1).square().sum(1), x.amax(1)), [(33, 70)]),
    "views": (lambda x, y: (x.t()[1:] + y[:, None]).flip(0).exp(), [(70, 34), (33,)]),
    "cat": (rope, [(4, 9, 32), (9, 32)]),
    "cat of normalised rows": (lambda x: torch.cat([x[:, :20], x[:, 20:] - x.amax(1, True)], 1), [(33, 70)]),
    "pad": (lambda x: F.pad(x.relu(), (1, 2, 3, 0)) + 1, [(33, 70)]),
    "a tiled transpose": (lambda x, y: x + y.t(), [(130, 70), (70, 130)]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name, target, dynamic):
    fn, shapes = ONE_KERNEL[name]
    report = check(fn, *map(torch.randn, shapes), target=target, dynamic=dynamic)
    assert (launches(report), library_ops(report)) == (1, set())


def test_the_edges_by_features_tensor_is_never_stored(target):
    def layer(x, src, dst, weight):
        return torch.zeros_like(x).index_add(0, dst, (x[src] * weight[:, None]).tanh()).relu()

    args = torch.randn(100, 32), *torch.randint(100, (2, 3000)), torch.randn(3000)
    report = check(layer, *args, target=target, grad=True, rtol=1e-4, atol=1e-4)
    assert max(graph.peak_bytes for graph in report.graphs) < 3000 * 32 * 4 / 2


def test_fusion_makes_no_cycle_through_a_library_call(target):
    def diamond(x, w):
        y = x.softmax(1)
        return y + (y @ w).softmax(1)

    assert launches(check(diamond, torch.randn(20, 20), torch.randn(20, 20), target=target)) == 2


def test_a_large_loss_is_not_left_to_one_program(target):
    logits, labels = torch.randn(256, 32_000, requires_grad=True), torch.randint(32_000, (256,))
    for graph in gk_backend.explain(F.cross_entropy, logits, labels, options={"target": target}).graphs:
        for unit in graph.program.units:
            assert unit.kernel.nests[0].owner or all(
                logits.numel() != node.numel for node in unit.parts[0].graph.outputs
            )
            rows = [
                op
                for op in unit.parts[0].graph.ops
                if isinstance(op.op, ops.Reduce) and op.inputs[0].numel == logits.numel()
            ]
            assert unit.kernel.nests[0].owner or not rows


def test_norm_backward_gets_all_its_gradients_in_one_pass(target):
    def norm(x, weight, bias):
        return F.layer_norm(x, (256,), weight, bias)

    args = torch.randn(4, 256, 256), torch.randn(256), torch.randn(256)
    _, backward = check(norm, *args, target=target, grad=True, rtol=1e-4, atol=1e-3).graphs
    readers = [
        unit
        for unit in backward.program.units
        if any(n.numel == args[0].numel() for p in unit.parts for n in p.graph.inputs)
    ]
    assert len(readers) == 1


@pytest.mark.parametrize("shape", [(300_001,), (3, 100_003), (70_001, 3), (2051, 100), (9, 33, 300)])
def test_split_reductions_cover_every_element(shape, target):
    x = torch.randint(-3, 4, shape).float()
    check(lambda x: (x.sum(), x.sum(0), x.amax(-1), x.argmin(0)), x, target=target, exact=True)


def test_a_long_sum_stays_accurate_when_it_was_compiled_for_a_short_one():
    compiled = compile_strictly(lambda x: x.sum(), dynamic=True)
    compiled(torch.ones(5))
    assert compiled(torch.full((1 << 24,), 0.1)).item() == pytest.approx(0.1 * (1 << 24), rel=1e-4)


def test_a_size_that_a_guard_fixes_at_one_broadcasts(target):
    check(lambda x, y: x.unflatten(0, (3, -1))[2] + y, torch.randn(3), torch.randn(6, 5), target=target, dynamic=True)


def test_the_gradient_of_a_chunk_that_a_view_divides():
    def fn(x):
        y = x.sin()
        return y.chunk(2)[-1].unflatten(0, (3, -1)), y + x

    check(fn, torch.randn(6), dynamic=True, grad=True)


def test_a_size_that_is_one_by_arithmetic_on_a_guard_broadcasts():
    check(lambda x: x.reshape(-1, 2)[:, 1:] + x.reshape(-1, 2), torch.randn(4, 17, 6), dynamic=True)


@pytest.mark.slow("triton")
def test_rows_and_channels_are_reduced_in_one_kernel(target):
    def norms(x, weight):
        rows = F.layer_norm(x, (16,))
        return F.batch_norm(rows, None, None, weight, training=True).log_softmax(-1)

    check(norms, torch.randn(4, 9, 16), torch.randn(9), target=target, grad=True, rtol=1e-3, atol=1e-4)


def test_a_kernel_whose_only_store_is_a_tail_still_stores():
    check(lambda x: x * 2, torch.randn(6), exact=True)


def test_identical_layers_share_one_kernel(target):
    def layers(x, w):
        for _ in range(4):
            x = F.gelu(x @ w)
        return x

    (graph,) = check(layers, torch.randn(8, 8), torch.randn(8, 8), target=target, rtol=1e-4, atol=1e-4).graphs
    assert (graph.launches, len(graph.kernels)) == (4, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_outputs_overwrite_inputs_that_die(dtype, target):
    def program(x, w):
        a, b = x @ w, w @ x
        return a * b, (a - b).view(-1)

    x, w = torch.randint(-2, 3, (2, 8, 8)).to(dtype)
    (graph,) = check(program, x, w, target=target, exact=True).graphs
    assert (len(steps_of(graph, Reuse)), steps_of(graph, Alloc)) == (2, [])


@pytest.mark.parametrize(
    "tail",
    [lambda h: h + h.t(), lambda h: h.flip(0) * 2, lambda h: (h, h * 2), lambda h: (h[1:], h * 2), lambda h: h - h[0]],
)
def test_a_value_that_is_still_needed_is_not_overwritten(tail, target):
    (graph,) = check(lambda x: tail(x @ x), torch.randn(40, 40), target=target, rtol=1e-4, atol=1e-4).graphs
    assert steps_of(graph, Reuse) == []


@pytest.mark.parametrize("width", [40, 20_000])
def test_a_store_in_place_waits_for_the_last_sweep_that_reads_its_input(width, target):
    def block(x, w):
        h = w @ x + x
        return h, F.layer_norm(h, (width,))

    settings = {"target": target, "rtol": 1e-4, "atol": 1e-4, "options": {"disable_passes": ["place_products"]}}
    (graph,) = check(block, torch.randn(130, width), torch.eye(130), **settings).graphs
    assert (graph.launches, len(steps_of(graph, Reuse))) == (1, 1)


def test_a_bad_index_leaves_the_input_that_would_be_overwritten(target):
    x, rows = torch.zeros(3, 4), torch.tensor([0, 1, 9])
    with pytest.raises((IndexError, RuntimeError), match="9"):
        compile_strictly(lambda x, table, rows: x.copy_(table[rows]), target=target)(x, torch.ones(5, 4), rows)
    assert not x.any()


def test_an_optimiser_step_allocates_nothing(target):
    def step(params, grads, means):
        for p, g, m in zip(params, grads, means, strict=True):
            m.lerp_(g, 0.1)
            p.mul_(0.99).sub_(m / (g.abs() + 1))

    tensors = [[torch.randn(30, 7), torch.randn(9).bfloat16()] for _ in range(3)]
    (graph,) = check(step, *tensors, target=target).graphs
    assert (graph.peak_bytes, steps_of(graph, Copy)) == (0, [])


CACHE_WRITES = {
    "index_copy": lambda cache, row, at: cache.index_copy_(1, at, row),
    "index_put": lambda cache, row, at: cache.__setitem__((slice(None), at), row),
    "slice": lambda cache, row, at: cache[:, 5:6].copy_(row),
    "select": lambda cache, row, at: cache[1, 5].copy_(row[0, 0]),
    "update": lambda cache, row, at: cache[:, 5:6].add_(row),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_row_is_written_into_a_cache_in_place(name, target, dynamic):
    def write(cache, row, at):
        CACHE_WRITES[name](cache, row, at)
        return cache.sum()

    cache = torch.randint(-3, 4, (2, 300, 16)).float()
    (graph,) = check(
        write, cache, torch.ones(2, 1, 16), torch.tensor([7]), target=target, dynamic=dynamic, exact=True
    ).graphs
    assert graph.peak_bytes < cache.nbytes / 10
    assert steps_of(graph, Copy) == []


def test_running_statistics_are_updated_in_place(target):
    (graph,) = check(torch.nn.BatchNorm2d(5), torch.randn(4, 5, 6, 6), target=target).graphs
    assert steps_of(graph, Copy) == []


def test_inputs_that_swap_are_both_right(target):
    def swap(a, b):
        old = a.clone()
        a.copy_(b.t())
        b.copy_(old.t())

    check(swap, torch.randn(20, 20), torch.randn(20, 20), target=target, exact=True)


def test_backward_can_run_twice(target):
    x = torch.randn(9, 9, requires_grad=True)
    y = compile_strictly(lambda x: (x @ x).tanh().softmax(1).square().sum(), target=target)(x)
    first, second = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("foreach", [False, True])
def test_the_updates_of_an_optimiser_share_a_launch(foreach, target):
    def stepped(compiler):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(24, 24) for _ in range(4)))
        optimiser = torch.optim.AdamW(model.parameters(), foreach=foreach)
        step = compiler(optimiser.step)
        for _ in range(2):
            model(torch.randn(5, 24)).square().sum().backward()
            step()
        return list(model.parameters())

    want = stepped(lambda step: step)
    with gk_backend.record() as report:
        got = stepped(lambda step: compile_strictly(step, target=target, fullgraph=False))
    torch.testing.assert_close(got, want)
    assert not library_ops(report)
    assert max(graph.launches for graph in report.graphs) <= (2 if foreach else 9)
