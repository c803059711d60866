"""What backward may read, what it may repeat, and which of its passes autograd may ask for."""

import contextlib
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gk_backend
from gk_backend.base.errors import CompileError
from gk_backend.gradients import reads
from gk_backend.runtime import launcher
from gradient_programs import agree, chain, checkpointed, leaf
from support import compile_strictly, library_ops

through = pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x.data], ids=["detach", "data"])


def saved_by(fn, *args, **settings):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compile_strictly(fn, **settings)(*args)
    return saved


# Writes between forward and backward

UNSAVED = {
    "gather": lambda table, ids, w: table[ids] @ w,
    "gather from a view": lambda table, ids, w: table[2:, 1:].t().t()[ids % 2].view(-1, 7) @ w[1:],
    "embedding": lambda table, ids, w: F.embedding(ids, table) @ w,
    "bias": lambda table, ids, w: F.gelu(w.t().expand(50, 8) * 2 + table[0]),
    "logits": lambda table, ids, w: F.cross_entropy(table, ids[:4]) * w,
    "one row of two": lambda table, ids, w: (table[:2][ids % 2] @ w).sin().sum() + (table[:2] + 1).exp().sum(),
}


@through
@pytest.mark.parametrize("name", UNSAVED)
def test_an_input_that_eager_does_not_save_may_change(name, alias):
    def drive(run):
        table, w = leaf(4, 8), leaf(8, 1)
        result = run(table, torch.randint(4, (50,)), w)
        alias(table).normal_()
        return torch.autograd.grad(result.sum(), [table, w])

    agree(UNSAVED[name], drive, dynamic=name == "gather from a view")


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_so_it_may_under_a_memory_budget(budget, target):
    def drive(run):
        table, w = torch.randn(400, 8), leaf(8, 1)
        result = run(table, torch.randint(400, (5,)), w)
        table.zero_()
        return torch.autograd.grad(result.sum(), w)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        agree(UNSAVED["gather"], drive, target=target)


def test_the_part_of_an_input_that_eager_does_not_save_may_change():
    def drive(run):
        history, w = torch.randn(2, 4, 8), leaf(8, 1)
        result = run(history, torch.randint(4, (50,)), w)
        history.data[1].zero_()
        return torch.autograd.grad(result, w)

    agree(lambda history, ids, w: (history[0] @ w).sum() + (history[1][ids] @ w).sum(), drive)


def test_memory_is_written_after_a_graph_break():
    def step(memory, ids, w):
        state = (memory[ids] @ w).tanh()
        seen = ids.unique()
        memory[seen] = state[: len(seen)].detach()
        return state.sum()

    def drive(run):
        w = leaf(8, 8)
        return torch.autograd.grad(run(torch.randn(10, 8), torch.randint(10, (50,)), w), w)

    agree(step, drive, fullgraph=False)


@through
@pytest.mark.parametrize("returned", [lambda x: x, lambda x: x[-1]], ids=["whole", "view"])
def test_returned_logits_may_change(returned, alias):
    def fn(h, w, classes):
        logits = h @ w
        return F.cross_entropy(logits, classes), returned(logits)

    def drive(run):
        h = leaf(3, 4)
        loss, logits = run(h, leaf(4, 5), torch.randint(5, (3,)))
        alias(logits).fill_(-9)
        return torch.autograd.grad(loss, h)

    agree(fn, drive)


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[1:, 1:]], ids=["whole", "transposed", "slice"])
def test_a_change_to_a_saved_input_is_an_error(view, target):
    x = torch.randn(4, 4)
    result = compile_strictly(lambda x, w: view(x) @ w[: len(view(x))], target=target)(x, leaf(4, 2))
    x.normal_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_change_to_a_saved_result_is_an_error():
    result = compile_strictly(torch.exp)(leaf(4))
    result.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_change_through_the_only_returned_view_does_not_reach_the_gradient():
    x = leaf(3, 4)
    result = compile_strictly(lambda x: x.exp()[1:])(x)
    result.detach().zero_()
    assert_close(torch.autograd.grad(result.sum(), x)[0][1:], x[1:].exp())


def test_a_change_through_a_part_of_a_returned_result_is_an_error():
    x = leaf(4)
    whole, part = compile_strictly(lambda x: (y := x.exp(), y.chunk(2)[1]))(x)
    part.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        whole.sum().backward()


def test_the_operand_of_a_checkpoint_that_eager_never_repeats_may_change():
    def drive(run):
        x = leaf(4, 3)
        result = run(x)
        x.detach().zero_()
        return torch.autograd.grad(result.sum(), x)

    agree(lambda x: checkpointed(lambda x: x + 1, x).sin(), drive)


def test_results_that_share_memory_share_a_version_counter():
    whole, row = compile_strictly(lambda x: (y := x + 1, y[1]))(torch.randn(3, 4))
    product = whole * leaf(4)
    row.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(("rows", "edges"), [(4, 50), (50, 4)])
def test_the_smaller_of_a_copy_and_what_eager_saves_is_saved(rows, edges):
    saved = saved_by(UNSAVED["gather"], torch.randn(rows, 8), torch.randint(rows, (edges,)), leaf(8, 1))
    assert [x.shape for x in saved if x.is_floating_point()] == [(4, 8)]


def test_what_eager_saves_is_not_copied():
    x, w = leaf(5, 4), leaf(3, 4)
    assert {each.data_ptr() for each in saved_by(F.linear, x, w)} == {x.data_ptr(), w.data_ptr()}


def test_an_input_that_is_not_saved_is_freed():
    x = leaf(100) * 2
    memory = weakref.ref(x.untyped_storage())
    result = compile_strictly(torch.exp)(x)
    del x
    gc.collect()
    assert memory() is None
    result.sum().backward()


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_saved_input_is_freed_by_backward_or_by_a_hook(is_packed):
    x, hooks = leaf(100) * 2, torch.autograd.graph.saved_tensors_hooks(torch.Tensor.tolist, torch.tensor)
    memory = weakref.ref(x.untyped_storage())
    with hooks if is_packed else contextlib.nullcontext():
        result = compile_strictly(torch.sin)(x)
    del x
    gc.collect()
    assert (memory() is None) == is_packed
    result.sum().backward()
    assert memory() is None


def test_the_check_finds_a_read_that_eager_does_not_make(monkeypatch):
    monkeypatch.setattr(reads.Readable, "__contains__", lambda self, node: True)
    with pytest.raises(CompileError, match=r"backward reads input \d, which eager does not save"):
        compile_strictly(UNSAVED["gather"])(torch.randn(4, 8), torch.randint(4, (50,)), leaf(8, 1))


def test_the_check_finds_a_lost_version_counter(monkeypatch):
    monkeypatch.setattr(launcher, "_visibly_shared", lambda program: set())
    with pytest.raises(CompileError, match="would not notice a change to input"):
        compile_strictly(lambda x, w: x[1:] * w)(torch.randn(4, 3), leaf(3, 3))


def test_an_expanded_input_comes_back_from_the_host(target):
    x, row = leaf(4, 3), torch.randn(3).expand(4, 3)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        result = compile_strictly(torch.mul, target=target)(x, row)
    assert_close(torch.autograd.grad(result.sum(), x)[0], row)


# Values that are computed twice


def test_a_maximum_finds_its_winner_in_a_checkpointed_sum(target):
    def block(x, messages, dst):
        summed = torch.zeros_like(x).index_add(0, dst, messages)
        return (x + summed).amax(0), summed.mean(0)

    def drive(run):
        leaves = leaf(4, 3), leaf(40, 3)
        return torch.autograd.grad(run(*leaves, torch.randint(4, (40,))).sum(), leaves)

    agree(lambda *args: checkpointed(torch.mul, *checkpointed(block, *args)), drive, target=target)


@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_a_checkpointed_norm_is_a_library_call_only_before_a_branch(activation):
    def fn(x):
        return checkpointed(lambda x: activation(F.layer_norm(x, (16,))).sum(), x)

    x = leaf(50, 16)
    with gk_backend.record() as report:
        saved = saved_by(fn, x)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]
    assert ("aten.native_layer_norm.default" in library_ops(report)) == (activation is F.relu)


DRAWS = {"dropout": partial(F.dropout, p=0.4), "mask": lambda x: x * (torch.rand_like(x) < 0.6)}


def assert_one_mask(run):
    x = torch.ones(6, 40, requires_grad=True)
    result = run(x)
    result.sum().backward()
    assert_close(x.grad, result.detach())
    assert 0 < result.count_nonzero() < result.numel()


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_mask_survives_a_memory_budget(draw, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_one_mask(compile_strictly(lambda x: DRAWS[draw](DRAWS[draw](x) * 2)))


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_survives_nested_checkpoints(draw, reentrant, target):
    block = compile_strictly(lambda x: checkpointed(DRAWS[draw], x.t().contiguous()).t(), target=target)
    assert_one_mask(lambda x: checkpoint(block, x, use_reentrant=reentrant))


def test_checkpointed_dropout_saves_a_seed_and_no_mask():
    saved = saved_by(lambda x: checkpointed(lambda x: F.dropout(x).sin(), x), leaf(6, 40))
    assert sorted((x.numel(), x.dtype) for x in saved) == [(2, torch.int32), (240, torch.float32)]


@pytest.mark.parametrize("options", [{"opt_level": 1}, {"disable_ops": ["graphkernel.dropout_mask"]}])
def test_a_mask_is_the_same_however_it_is_computed(options, target):
    found = []
    for each in {}, options:
        torch.manual_seed(0)
        found.append(compile_strictly(lambda x: F.dropout(x), target=target, options=each)(torch.ones(3, 5, 7)))
    assert torch.equal(*found)


# Autocast


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, seed):
        x, w = ctx.saved_tensors
        return seed @ w.t(), x.t() @ seed


class WideProduct(Product):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (x @ w).float()


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_custom_backward_runs_under_the_callers_autocast(in_forward):
    """In float16, the gradient overflows."""

    def drive(run):
        found = []
        for in_backward in False, True, False:
            leaves = (torch.rand(6, 4) + 1).requires_grad_(), (torch.rand(4, 3) + 1).requires_grad_()
            with torch.autocast("cpu", torch.float16, in_forward):
                result = run(*leaves)
            with torch.autocast("cpu", torch.float16, in_backward):
                found.append(torch.autograd.grad(result, leaves, torch.full_like(result, 40_000)))
            assert found[-1][0].isinf().all() == in_backward
        return found

    agree(lambda x, w: WideProduct.apply(x, w), drive)


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_a_custom_backward_that_works_only_under_autocast(inside):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)

    def fn(x, w):
        with autocast(enabled=False):
            x = x * 2
        with autocast() if inside else contextlib.nullcontext():
            return Product.apply(x, w)

    def drive(run):
        leaves = leaf(3, 3), leaf(3, 3)
        with autocast(enabled=not inside):
            result = run(*leaves)
        with autocast():
            return torch.autograd.grad(result.sum(), leaves)

    agree(fn, drive)


# Results without a seed, and results whose gradient is read


def test_an_unused_result_brings_no_nan_and_no_gradient():
    def drive(run):
        x, w = torch.zeros(3, requires_grad=True), leaf(3)
        run(x, w)[0].sum().backward()
        return x.grad, w.grad is None

    agree(lambda x, w: (x + 1, x.sqrt() * w), drive)


def test_a_harmless_unused_result_compiles_nothing_more():
    x, w = leaf(3), leaf(3)
    with gk_backend.record() as report:
        compile_strictly(lambda x, w: (x.sin(), x + w))(x, w)[0].sum().backward()
    assert_close(x.grad, x.cos())
    assert w.grad is None
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_result_includes_its_later_uses(dynamic):
    def drive(run):
        x, w = leaf(4, 3), leaf(3, 3)
        first, second, top, _ = run(x, w)
        loss = top.sum() + first.square().sum()
        alone = torch.autograd.grad(loss, second, retain_graph=True)
        return alone, torch.autograd.grad(loss, [first, second, x, w])

    agree(chain, drive, dynamic=dynamic)


def test_so_does_that_of_a_result_that_was_written_through_a_view():
    def fn(x, w):
        product = x @ w
        return product, product[1:].sub_(1).sin()

    def drive(run):
        x = leaf(3, 2, 4)
        product, later = run(x, leaf(4, 4))
        return torch.autograd.grad(product.sum() + later.sum(), [product, x])

    agree(fn, drive)


def test_a_hook_on_a_result_sees_and_changes_its_whole_gradient():
    def drive(run):
        w, seen = leaf(3, 3), []
        first, second, top, _ = checkpointed(run, leaf(4, 3), w)
        first.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.3, 0.3))
        second.retain_grad()
        del first
        top.sum().backward()
        return seen, second.grad, w.grad

    agree(chain, drive)


def test_results_whose_gradients_nobody_reads_compile_nothing_more():
    compiled, x, w = compile_strictly(chain), leaf(4, 3), leaf(3, 3)
    with gk_backend.record() as report:
        for differentiate in torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, [x, w]):
            results = compiled(x, w)
            differentiate(sum(result.sum() for result in results))
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]


def test_linked_results_free_what_they_saved():
    first, second, *rest = compile_strictly(chain)(leaf(4, 3), leaf(3, 3))
    torch.autograd.grad(second.sum(), first)
    memory = weakref.ref(first.untyped_storage())
    gc.disable()
    try:
        del first, second, rest
        assert memory() is None
    finally:
        gc.enable()


def test_a_leaf_that_the_graph_makes_gets_its_gradient():
    def fn(lattice):
        strain = lattice.new_zeros(3, 3, requires_grad=True)
        return strain, (lattice @ (torch.eye(3) + strain)).square().sum()

    def drive(run):
        strain, energy = run(torch.randn(3, 3))
        energy.backward()
        return strain.grad

    agree(fn, drive)


def test_a_written_input_has_the_gradient_of_its_later_uses():
    def drive(run):
        x = leaf(3)
        h = x * 2
        result = run(h, x)
        h.retain_grad()
        (result + h).sum().backward()
        return h.grad, x.grad

    agree(lambda h, x: h.mul_(x).sin(), drive)


def test_results_keep_their_gradients_when_the_caller_has_them_off():
    def fn(x):
        with torch.enable_grad():
            h = x.sin()
            return h, *h.cos().chunk(2)

    def drive(run):
        x = leaf(4)
        with torch.no_grad():
            results = run(x)
        return torch.autograd.grad(sum(result.sum() for result in results), x)

    agree(fn, drive)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, seed):
        return 1 - seed


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)])
def test_a_custom_function_that_returns_a_view_keeps_its_backward(used):
    def drive(run):
        x = leaf(2, 3)
        results = run(x)
        return torch.autograd.grad(sum(results[at].square().sum() for at in used), x)

    agree(lambda x: (h := x.sin(), Reversed.apply(h).flatten()), drive)


def test_a_custom_backward_does_not_run_for_an_unused_result():
    def drive(run):
        x = leaf(3)
        return torch.autograd.grad(run(x)[0].sum(), x)

    agree(lambda x: (x * 3, Reversed.apply(x) + 1), drive)


@pytest.mark.parametrize("bounds", [[(0, 2), (3, 2)], [(-0.5, 0.5), (0.3, -0.2)]], ids=["integers", "floats"])
def test_values_that_differ_only_in_a_symbolic_number_are_told_apart(bounds):
    def fn(x, w, a, b):
        h = x @ w
        return (h * a).clamp(min=a) @ w, (h * a).sin() @ w, (h * b).clamp(min=b) @ w

    def drive(run):
        x, w = leaf(5, 3), leaf(3, 3)
        return [torch.autograd.grad(run(x, w, *pair)[at].sum(), [x, w]) for pair in bounds for at in (0, 2)]

    agree(fn, drive, dynamic=True)


def test_a_float_that_is_read_from_a_tensor():
    def drive(run):
        x = leaf(3)
        return torch.autograd.grad(run(x, torch.tensor(0.3))[0].sum(), x)

    agree(lambda x, scale: (x * scale.item(), x.sqrt()), drive)


@pytest.mark.parametrize("hooked", ["leaf", "input"])
def test_no_hook_is_called_with_none(hooked):
    x, w = leaf(3), leaf(3)
    h = w * 2
    (w if hooked == "leaf" else h).register_hook(lambda gradient: gradient.clamp(-1, 1))
    compile_strictly(lambda x, h: (x.sin(), h.exp()))(x, h)[0].sum().backward()
    assert_close(x.grad, x.cos())
    assert not w.grad.any()


def test_a_sparse_seed():
    def drive(run):
        x = leaf(5, 3)
        return torch.autograd.grad(F.embedding(torch.tensor([1, 1, 4]), run(x), sparse=True).sum(), x)[0].to_dense()

    agree(torch.sin, drive)


def test_compiled_autograd_takes_over_links_and_unused_results():
    def drive(run):
        w = leaf(3, 3)
        loss = run(leaf(4, 3), w)[1].sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return w.grad

    agree(chain, drive)
