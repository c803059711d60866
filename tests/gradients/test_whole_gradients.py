"""Whatever reads or reshapes a gradient sees the whole of it, also where one autograd node could not show it."""

import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import gk_backend
from gk_backend.base.errors import GraphKernelWarning
from gk_backend.frontend.linearity import has_nonlinear_backward
from gradient_programs import agree, by_the_first_result, chain, checkpointed, clip, function, leaf, with_a_penalty
from support import compile_strictly

in_graph_hooks = pytest.mark.skipif(torch.__version__ < "2.14", reason="a hook breaks the graph")


VIEWS = {
    "of a value": lambda x: (p := x.sin()[1:], p[1:]),
    "of an input": lambda x: (p := x.t(), p[1:]),
    "parts": lambda x: (p := x.sin().t(), *p.chunk(2)),
    "under two names": lambda x: (p := x.sin()[1:], p.contiguous(), p.contiguous().exp()),
    "from one checkpoint": lambda x: checkpointed(lambda x: (p := x.sin().t(), p[1:]), x),
    "taken in a checkpoint": lambda x: (p := x.sin().t(), checkpointed(lambda p: p[1:], p)),
    "of a copy that reshape made": lambda x: ((p := (q := x.sin()).t().reshape(-1)), p[1:], q),
    "written": lambda x: (p := x.sin().t(), p[1].mul_(2), p[2].exp()),
    "split twice": lambda x: (x.chunk(2)[1], x.chunk(2)[1]),
    "and a later use": lambda x: (p := x.sin().t(), q := p[1:], q[0], p[:1].exp() * q),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_a_returned_view(name):
    agree(VIEWS[name], by_the_first_result())


@pytest.mark.parametrize("is_written", [False, True], ids=["a result", "a written input"])
def test_a_base_that_is_used_only_through_a_returned_view(is_written):
    def fn(x):
        base = x.sin_() if is_written else x.sin()
        return base, (view := base[1:]), view.exp()

    def drive(run):
        x = leaf(4, 3)
        base, _, later = run(x * 2)
        slopes = torch.autograd.grad(later.sum(), [base, x], create_graph=True)
        return slopes, torch.autograd.grad(sum(slope.sin().sum() for slope in slopes), [base, x])

    agree(fn, drive)


@pytest.mark.parametrize("take", [lambda h: h.chunk(2)[1], lambda h: h[1:]], ids=["part", "slice"])
def test_a_returned_view_shares_the_version_of_its_base(take):
    base, view = compile_strictly(lambda x: (h := x.sin().t().reshape(-1), take(h)))(leaf(4, 3))
    loss = base.square().sum()
    view.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_piece_may_give_other_strides_than_were_traced(dynamic):
    clipped = function(clip)

    def fn(x, index):
        h = (x * x).permute(0, 2, 1).index_add_(0, index, x)
        return clipped(x), h * h.flip(0)

    def drive(run):
        x = leaf(4, 4, 3).permute(2, 1, 0).detach().requires_grad_()
        return run(x, torch.tensor([0, 2, 0]))

    agree(fn, drive, dynamic=dynamic)


def test_a_checkpoint_that_runs_in_eager_repeats_its_mask():
    def block(x):
        h = F.dropout(x, 0.5).t()
        return h, h[1:]

    x = torch.ones(8, 8, requires_grad=True)
    h, _ = compile_strictly(lambda x: checkpointed(block, x))(x)
    assert torch.equal(torch.autograd.grad(h.sum(), x)[0], h.t())


def test_views_of_one_base_stay_in_one_graph():
    with gk_backend.record() as report:
        compile_strictly(lambda x: (p := x.sin(), p[1:], p.t(), p.exp()))(leaf(4, 3))
    assert [graph.kind for graph in report.graphs].count("forward") == 1


def test_a_graph_that_cannot_be_cut_runs_as_written():
    with pytest.warns(GraphKernelWarning, match="without generated kernels"):
        agree(lambda x: (p := torch.vmap(torch.sin)(x)[1:], p[1:]), by_the_first_result())


@pytest.mark.parametrize("make", [torch.zeros_like, lambda x: x * 2, lambda x: torch.cat([x, x])[2:6]])
def test_a_use_in_a_write_to_an_input(make):
    def fn(x, total):
        p = x.sin()
        total.add_(p * p)
        return p

    def drive(run):
        x = leaf(4, 3)
        p = run(x, total := make(x))
        loss = total.square().sum() + p.sum()
        return total, torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, [p, x])

    agree(fn, drive)


def test_written_inputs_that_overlap():
    def fn(x, whole, row):
        row.add_(1)
        p = (x * whole).sin()
        return p, p.exp()

    def drive(run):
        whole = torch.randn(4, 3)
        return by_the_first_result(lambda _: whole, lambda _: whole[1])(run)

    agree(fn, drive)


def test_a_tensor_subclass():
    def drive(run):
        x = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
        p, later = run(x)
        return [(each.a, each.b) for each in torch.autograd.grad((p + later).sum(), [p, x])]

    agree(lambda x: (p := x.sin(), p.relu_(), p.exp())[::2], drive)


def under_compiled_autograd(run):
    first, second, *_ = run(leaf(4, 3), w := leaf(3, 3))
    first.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (first + second).sum().backward()
    return w.grad


def test_compiled_autograd():
    with torch._dynamo.config.patch(compiled_autograd=True):
        agree(chain, under_compiled_autograd)


def test_compiled_autograd_that_comes_unannounced_is_refused():
    with pytest.raises(RuntimeError, match="compiled_autograd = True"):
        under_compiled_autograd(compile_strictly(chain))


# Backward code that is not linear


def hooked(x):
    h = x * 2
    h.register_hook(lambda seed: clip(seed))
    return h


CLIPS = [
    pytest.param(function(clip), id="function"),
    pytest.param(function(clip, lambda x: x.view_as(x)), id="view"),
    pytest.param(function(clip, torch.tanh, saves_result=True), id="saved result"),
    pytest.param(hooked, id="hook", marks=in_graph_hooks),
]


@pytest.mark.parametrize("drive", [with_a_penalty, by_the_first_result()], ids=["penalty", "result"])
@pytest.mark.parametrize("clipped", CLIPS)
def test_a_gradient_is_clipped_as_a_whole(clipped, drive):
    agree(lambda x: (p := clipped(x.cos()).sin(), p.exp() * 0.2 + x), drive)


@pytest.mark.parametrize("victim", [0, 1], ids=["input", "result"])
def test_a_function_that_runs_in_eager_notices_a_write(victim):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, result := x.tanh())
            return result

        @staticmethod
        def backward(ctx, seed):
            return clip(seed, operator.mul(*ctx.saved_tensors))

    x = leaf(4, 3)
    result, total = compile_strictly(lambda x: (p := Both.apply(x), p.sum()))(x)
    (x, result)[victim].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("product", [operator.mul, operator.matmul])
def test_a_result_under_two_names(product):
    def fn(x):
        h = product(x[None], x)
        same = h.mul_(x + 1)
        return h, product(same, x).sin(), same

    def drive(run):
        x = leaf(3, 3)
        h, later, same = run(x)
        slopes = torch.autograd.grad(later.sum() + (h * same).sum(), [h, x], create_graph=True)
        return slopes, torch.autograd.grad(sum(slope.sin().sum() for slope in slopes), [same, x])

    agree(fn, drive)


def test_a_graph_is_cut_while_a_checkpoint_counts_what_is_saved():
    clipped = function(clip)
    agree(lambda x: (clipped(x.cos()).sin(),), lambda run: with_a_penalty(partial(checkpointed, run)))


def test_one_of_two_views_is_written_after_a_cut():
    clipped = function(clip)

    def fn(x):
        h = x.cos()
        top, bottom = h[:2], h[2:]
        other = clipped(x)
        return (top.mul_(2) * bottom + other[:2],)

    with pytest.warns(GraphKernelWarning, match="one of several views"):
        agree(fn, with_a_penalty)


@pytest.mark.parametrize("number", [lambda x: (x > 0).sum(), lambda x: x.detach().mean()], ids=["integer", "float"])
def test_a_number_that_depends_on_data_crosses_a_cut(number):
    clipped = function(clip)

    def drive(run):
        x = leaf(4, 3)
        return torch.autograd.grad(run(x).sum(), x)

    agree(lambda x: number(x).item() * clipped(x * 2), drive)


def test_the_clipping_is_compiled():
    clipped = function(clip)
    with gk_backend.record() as report:
        compile_strictly(lambda x: clipped(x.cos()).sin())(leaf(3)).sum().backward()
    assert sorted(graph.kind for graph in report.graphs if graph.launches) == ["backward"] * 3 + ["forward"] * 3


def test_inside_a_checkpoint_it_has_only_first_derivatives():
    clipped = function(clip)

    def fn(x):
        p = checkpointed(lambda x: clipped(x.cos()).sin(), x)
        return p, p.exp()

    agree(fn, by_the_first_result())
    with pytest.raises(RuntimeError, match="not linear in its gradient"):
        with_a_penalty(compile_strictly(fn))


def test_beside_a_transform_it_refuses_the_gradient_of_a_result():
    clipped = function(clip)
    with pytest.raises(RuntimeError, match="not linear in its gradient"):
        by_the_first_result()(compile_strictly(lambda x: (p := clipped(x).sin(), torch.vmap(torch.exp)(p))))


def masked(seed, x):
    result = seed.clone()
    result[x < 0] = 0
    return result


def one_hot(seed, x):
    mask = torch.zeros_like(seed)
    mask[0] = 1
    return seed * mask


def shifted(seed, x):
    result = seed.new_zeros(seed.shape)
    result[0].fill_(1)
    return result.add_(seed)


def squared_in_a_buffer(seed, x):
    result = torch.empty_like(x)
    result[:].copy_(seed)
    return result * seed


LINEAR = {
    "product": lambda seed, x: (x.sigmoid().type_as(seed) * seed.float() / seed.size(0)).to(x.dtype),
    "matrices": lambda seed, x: F.linear(seed @ x.t(), x.T) - torch.einsum("ij,ij->j", seed, x),
    "mean": lambda seed, x: seed - seed.mean(dim=0, keepdim=True) * x,
    "scatter": lambda seed, x: torch.zeros_like(x).index_add_(0, x.argmax(1), seed),
    "parts": lambda seed, x: torch.cat(seed.chunk(2)[::-1]).neg(),
    "where": lambda seed, x: torch.where(x > 0, seed, 0.0).masked_fill(x > 1, 0),
    "masked": masked,
    "one-hot": one_hot,
    "keywords": lambda seed, x: seed.masked_fill(x > 0, value=0).roll(shifts=1, dims=0) * torch.sum(input=x),
    "fused sum": lambda seed, x: torch.addcmul(seed, seed, x) / seed.shape[0],
    "into a buffer": lambda seed, x: torch.mul(x.clone().mul_(seed), x, out=torch.empty_like(x)),
}
NOT_LINEAR = {
    "clip": clip,
    "constant": lambda seed, x: torch.ones_like(seed),
    "noise": lambda seed, x: seed + x,
    "normalised": lambda seed, x: seed / seed.sum(),
    "positive part": lambda seed, x: torch.where(seed > 0, seed, 0),
    "filled": lambda seed, x: seed.masked_fill(x > 0, value=1),
    "rounded": lambda seed, x: seed.to(torch.int32).float(),
    "biased": lambda seed, x: F.linear(seed, x[:3], x[0]),
    "shifted": shifted,
    "in place by a flag": lambda seed, x: F.hardtanh(seed * 1, inplace=True),
    "in place by an operator": lambda seed, x: operator.ipow(seed * 1, 3),
    "into itself": lambda seed, x: torch.clamp(h := seed * 1, -1, 1, out=h),
    "in a list": lambda seed, x: (torch._foreach_clamp_min_([h := seed * 1], 0.0), h)[1],
    "in one row": lambda seed, x: ((h := x.clone())[0].mul_(seed[0]), h)[1],
    "squared": squared_in_a_buffer,
}


@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
def test_the_proof_of_linearity(name):
    found, apply = [], function((LINEAR | NOT_LINEAR)[name])
    backend = lambda module, _: found.append(has_nonlinear_backward(module)) or module  # noqa: E731
    torch.compile(lambda x: apply(x), backend=backend, fullgraph=True)(leaf(4, 3))
    assert found == [name in NOT_LINEAR]


def test_a_backward_that_counts_its_passes_runs_once_in_each():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * 2

        @staticmethod
        def backward(ctx, seed):
            ctx.count.add_(1)
            return seed * 2, None

    def drive(run):
        count = torch.zeros(())
        return with_a_penalty(lambda x: run(x, count)), count

    agree(lambda x, count: (Counted.apply(x, count).sin(),), drive)
