"""Derivatives of any order, and batched ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gk_backend
from derivatives import agree, derivatives, graph, leaf, messages
from gk_backend.base.errors import GraphKernelWarning
from gk_backend.gradients import stages
from support import compile_strictly, library_ops

grad = partial(torch.autograd.grad, create_graph=True)


def test_three_orders_are_compiled(target):
    report = agree(messages, graph(), order=3, target=target)
    assert library_ops(report) == {"aten.mm.default"}
    assert all(each.launches for each in report.graphs)


def test_second_derivatives_pass_gradgradcheck():
    assert torch.autograd.gradgradcheck(compile_strictly(messages), graph(), fast_mode=True)


def test_one_compilation_serves_all_sizes():
    few = agree(messages, graph(), dynamic=True)
    torch.compiler.reset()
    assert len(agree(messages, graph(), graph(7, 30), graph(11, 5), dynamic=True).graphs) == len(few.graphs)


def test_a_size_that_only_a_higher_derivative_fixes():
    def fn(x):
        return (
            F.max_pool2d(F.interpolate(x.sin(), scale_factor=2), 3) * F.batch_norm(x, None, None, training=True).mean()
        )

    agree(fn, (leaf(2, 3, 4, 5),), (leaf(3, 3, 6, 4),), dynamic=True)


def test_a_size_that_depends_on_data():
    def fn(x, w):
        return (x[x[:, 0] > 0] @ w).tanh() * x.sum()

    agree(fn, (leaf(9, 3), leaf(3, 2)), (leaf(9, 3), leaf(3, 2)), order=3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_float_that_changes(dtype):
    def fn(x, scale):
        return ((x * (scale + 1)).tanh() * scale).exp()

    calls = [(leaf(5).to(dtype).detach().requires_grad_(), scale) for scale in (0.5, 0.25, 0.75)]
    tolerance = 1e-8 if dtype == torch.float64 else 0.1
    report = agree(fn, *calls, dynamic=True, tolerance=tolerance)
    assert len(report.graphs) <= 4


@pytest.mark.parametrize("layout", [(2, 8, 1), (2, 8, 0), (20, 3, 1)], ids=["permuted", "expanded", "gapped"])
def test_a_saved_input_and_its_copy_keep_their_layouts(layout):
    def fn(x, w):
        return x.sin() + checkpoint(torch.matmul, x, w, use_reentrant=False)

    agree(fn, (leaf(80).detach().as_strided((4, 3, 2), layout).requires_grad_(), leaf(2, 2)))


def test_across_graph_breaks():
    def fn(x, w):
        h = (x @ w).tanh()
        torch._dynamo.graph_break()
        h = h + F.gelu(h @ w)
        torch._dynamo.graph_break()
        return h * x

    agree(fn, (leaf(4, 3), leaf(3, 3)), order=3, fullgraph=False)


def test_forces_compute_no_gradient_of_a_weight():
    x, w = leaf(5, 3), leaf(3, 4)
    energy = compile_strictly(lambda x, w: (x @ w).tanh().sum())(x, w)
    with gk_backend.record() as report:
        grad(energy, x)
    assert [call.op for each in report.graphs for call in each.library_calls] == ["aten.mm.default"]


def test_forces_and_hessian_by_a_result_of_the_graph():
    def fn(fraction, lattice):
        position = (fraction @ lattice).tanh()
        return position, position.cumsum(0).sin().sum()

    found, args = [], (leaf(4, 3), leaf(3, 3))
    for run in fn, compile_strictly(fn):
        position, energy = run(*args)
        force, stress = grad(energy, [position, args[1]])
        found.append(torch.autograd.grad(force.square().sum() + stress.square().sum(), [position, *args]))
    assert_close(found[1], found[0])


def test_a_gradient_has_a_derivative_by_the_result_that_it_reads():
    found, x = [], leaf(4)
    for run in torch.tanh, compile_strictly(torch.tanh):
        result = run(x)
        found.append(torch.autograd.grad(grad(result.sum(), x)[0].sum(), [result, x]))
    assert_close(found[1], found[0])


def test_meta_learning():
    def loss(w, x):
        return (x @ w).tanh().square().mean()

    found, w, tasks = [], leaf(3, 2), torch.randn(3, 5, 3).double()
    for run in loss, compile_strictly(loss):
        adapted = w * 1
        for task in tasks[:2]:
            adapted = adapted - 0.5 * grad(run(adapted, task), adapted)[0]
        found.append(torch.autograd.grad(run(adapted, tasks[2]), w))
    assert_close(found[1], found[0])


class Cube(torch.autograd.Function):
    """Its forward rounds, and its backward pretends otherwise."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round() ** 3

    @staticmethod
    def backward(ctx, seed):
        return seed * 3 * ctx.saved_tensors[0] ** 2


class PartlyConstant(Cube):
    @staticmethod
    def backward(ctx, seed):
        with torch.no_grad():
            factor = ctx.saved_tensors[0].cos()
        return seed * factor * ctx.saved_tensors[0]


class Once(Cube):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, seed):
        return seed * 3 * ctx.saved_tensors[0] ** 2


def in_no_grad(x):
    with torch.no_grad():
        scale = x.sin()
    return scale * x**3


def clamped_in_no_grad(x):
    h = x * 2
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h**3


def written_through_a_view(x):
    h = x.sin()
    h[1:].mul_(x[:-1])
    return F.leaky_relu_(h) ** 2


AS_WRITTEN = {
    "detach": lambda x: x.detach() * x**3,
    "no_grad": in_no_grad,
    "write in no_grad": clamped_in_no_grad,
    "write to a view": written_through_a_view,
    "custom function": lambda x: Cube.apply(x * 2).sin(),
    "no_grad in a custom backward": lambda x: PartlyConstant.apply(x),
    "checkpoint": lambda x: checkpoint(lambda x: x.sin().exp().amax(), x.tanh(), use_reentrant=False) * x,
    "functional gradient": torch.func.grad(lambda x: x.tanh().square().sum()),
    "a slope that forward computes too": lambda x: x.sin() * x.cos().detach(),
    "a value that is computed twice": lambda x: (x * 0.5).exp().sum() * (x * 0.5).exp().tanh(),
    "clamp": lambda x: x.clamp(-0.5, 0.5) ** 3,
    "cross-entropy": lambda x: F.cross_entropy(x.view(2, 3), torch.arange(2)),
    "factorisation": lambda x: torch.linalg.solve(x[:4].view(2, 2), x[4:]) * torch.linalg.svdvals(x.view(2, 3)),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_the_program_holds_as_written(name):
    agree(AS_WRITTEN[name], (leaf(6),), order=3 if "grad" in name else 2)


def test_once_differentiable_is_refused():
    x = leaf(3)
    (slope,) = grad(compile_strictly(lambda x: Once.apply(x).sin())(x).sum(), x)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_a_derivative_that_eager_lacks_is_refused():
    x = leaf(4, 3)

    def fn(x):
        return F.embedding_bag(torch.arange(4).view(2, 2), x).sin()

    for run in fn, compile_strictly(fn):
        (slope,) = grad(run(x).sum(), x)
        with pytest.raises(RuntimeError, match=r"derivative for .*_embedding_bag.* is not implemented"):
            slope.sum().backward()


@pytest.mark.filterwarnings("ignore:.*only its ordinary backward pass")
@pytest.mark.parametrize("reduce", [torch.index_reduce, torch.scatter_reduce])
def test_a_scattered_product_has_only_a_first_derivative(reduce):
    def fn(x):
        return reduce(x[:2], 0, torch.tensor([0, 1, 1]), x, "prod").sum()

    x = leaf(3)
    (slope,) = grad(torch.compile(fn, backend="graphkernel")(x), x)
    assert_close(slope, grad(fn(x), x)[0])
    with pytest.raises(RuntimeError, match="cannot differentiate"):
        slope.sum().backward()


def test_running_statistics_are_written_once():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.GroupNorm(2, 4), nn.LayerNorm(4)).double()
    agree(model, (leaf(5, 3),), tolerance=1e-6)


def test_a_written_input_keeps_its_old_value():
    def fn(h, x):
        h.mul_(x.sin())
        return h.exp()

    found, x = [], leaf(4)
    for run in fn, compile_strictly(fn):
        h = x * 2
        (slope,) = grad((run(h, x) + h).sum(), x)
        found.append((h, torch.autograd.grad(slope.square().sum(), x)))
    assert_close(found[1], found[0])


@pytest.mark.parametrize("draw", [F.dropout, lambda x: x * torch.rand_like(x) * (torch.rand_like(x) < 0.5)])
def test_every_derivative_sees_one_draw(draw, target):
    x = torch.full((200,), 3.0, requires_grad=True)
    result = compile_strictly(lambda x: checkpoint(draw, x**3, use_reentrant=False), target=target)(x)
    (first,) = grad(result.sum(), x)
    assert_close((first, *torch.autograd.grad(first.sum(), x)), (result, result * 2 / 3))


def test_forwards_autocast_holds():
    def fn(x, w):
        return (x @ w).float().tanh()

    found, args = [], (torch.randn(4, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True))
    for run in fn, compile_strictly(fn):
        with torch.autocast("cpu", torch.bfloat16):
            result = run(*args)
        found.append(torch.autograd.grad(grad(result.sum(), args[0])[0].square().sum(), args))
    assert_close(found[1], found[0], rtol=0.02, atol=0.02)


def test_forwards_choice_of_attention_holds():
    def fn(x):
        return F.scaled_dot_product_attention(x, x.sin(), x)

    found, x = [], leaf(1, 2, 3, 4)
    for run in fn, compile_strictly(fn):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            result = run(x)
        found.append(torch.autograd.grad(grad(result.sum(), x)[0].square().sum(), x))
    assert_close(found[1], found[0])


def test_hooks_on_saved_tensors_and_a_retained_graph():
    found, args = [], graph()
    for run in messages, compile_strictly(messages):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            (slope,) = grad(checkpoint(run, *args, use_reentrant=False).square().sum(), args[0])
        found.append([torch.autograd.grad(slope.sum() * n, args[:2], retain_graph=True) for n in (1, 2)])
    assert_close(found[1], found[0])


def test_what_eager_does_not_save_may_change_before_the_second_pass():
    def fn(table, ids, w):
        return (table[ids] @ w).tanh().sum()

    found, w, ids = [], leaf(3, 2), torch.randint(4, (20,))
    for run in fn, compile_strictly(fn):
        table, seed = torch.ones(4, 3).double(), torch.ones(()).double()
        (slope,) = grad(run(table, ids, w) * 2, w, seed)
        loss = (slope + 1).square().sum()
        for changed in table, seed, slope.detach():
            changed.zero_()
        found.append(torch.autograd.grad(loss, w))
    assert_close(found[1], found[0])


def vmapped_jacobian(fn, x):
    result = fn(x)
    return torch.vmap(lambda seed: torch.autograd.grad(result, x, seed, retain_graph=True))(torch.eye(4).double())


@pytest.mark.parametrize(
    "differentiate",
    [
        partial(jacobian, vectorize=True),
        lambda fn, x: hessian(lambda x: fn(x).square().sum(), x, vectorize=True),
        lambda fn, x: torch.autograd.grad(jacobian(fn, x, create_graph=True, vectorize=True).square().sum(), x),
        vmapped_jacobian,
    ],
    ids=["jacobian", "hessian", "gradient of a jacobian", "vmap"],
)
def test_batched_gradients(differentiate, target):
    def fn(x):
        return x.sin().cumsum(0)

    x = leaf(4)
    assert_close(differentiate(compile_strictly(fn, target=target), x), differentiate(fn, x))


def test_a_later_compilation_finds_every_order_in_the_cache(monkeypatch):
    calls = graph(), graph(7, 30)
    want = [derivatives(messages, args, 3) for args in calls]
    assert_close(derivatives(compile_strictly(messages, dynamic=True), calls[0], 3), want[0])
    torch.compiler.reset()
    monkeypatch.setattr(stages, "record", None)
    assert_close(derivatives(compile_strictly(messages, dynamic=True), calls[1], 3), want[1])


def test_a_graph_without_stages_drops_no_term():
    x, scales = leaf(3), torch.ones(2, 3).double()
    result = compile_strictly(lambda x, row, scales: x.sin() * scales.add_(1)[0] * row)(x, scales[1], scales).sum()
    (slope,) = grad(result, x)
    assert_close(slope, 4 * x.cos())
    with pytest.raises(RuntimeError, match=r"cannot differentiate .* writes to an input"):
        torch.autograd.grad(result + slope.sum(), x)


def test_a_stage_that_fails_leaves_the_first_derivative(monkeypatch):
    monkeypatch.setattr(stages, "extract", None)
    x = leaf(3)
    result = torch.compile(lambda x: x.sin(), backend="graphkernel")(x).sum()
    with pytest.warns(GraphKernelWarning, match="only its ordinary backward pass"):
        (slope,) = grad(result, x)
    assert_close(slope, x.cos())
    with pytest.raises(RuntimeError, match=r"cannot differentiate .*TypeError"):
        torch.autograd.grad(result + slope.sum(), x)
