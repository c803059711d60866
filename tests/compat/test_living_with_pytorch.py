"""The features of PyTorch that programs use around and inside a compiled function."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gk_backend
from processes import exit_codes
from support import assert_same, check, compile_strictly, launches, library_ops

HALF = {"rtol": 2e-2, "atol": 2e-2}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.second(F.gelu(self.norm(self.first(x)))).softmax(-1)


def gradients(model, y):
    return torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


# Autocast


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_around_the_call(dtype, backward_inside):
    model, x = Block(), torch.randn(5, 8)
    seen = []
    for run in (compile_strictly(model), model):
        with torch.autocast("cpu", dtype):
            y = run(x)
        with torch.autocast("cpu", dtype, enabled=backward_inside):
            seen.append([y, *gradients(model, y)])
    assert_same(*seen, **HALF)


@pytest.mark.parametrize("size", [8, 256], ids=["small", "large enough for oneDNN"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_region_that_turns_autocast_off_keeps_its_precision(size, grad):
    def fn(x, w):
        low = x @ w
        with torch.autocast("cpu", enabled=False):
            return low, (x @ w).sin()

    x, w = torch.randn(size, size) / size, torch.randn(size, size, requires_grad=grad)
    with torch.autocast("cpu"):
        (got_low, got), (want_low, want) = compile_strictly(fn)(x, w), fn(x, w)
    assert_same(got_low, want_low, **HALF)
    assert_same(got, want)
    if grad:
        assert_same(*(torch.autograd.grad(y.sum(), w) for y in (got, want)))


def test_autocast_inside_the_function():
    def fn(x, w):
        with torch.autocast("cpu"):
            y = (x @ w).relu()
        return y, y.float() @ w

    check(fn, torch.randn(4, 8), torch.randn(8, 8), grad=True, rtol=2e-2, atol=0.1)


def test_a_custom_function_that_relies_on_backward_running_under_autocast():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(context, gradient):
            return gradient @ context.saved_tensors[0].t(), None

    with torch.autocast("cpu"):
        check(Product.apply, torch.randn(4, 4, requires_grad=True), torch.randn(4, 4), grad=True, **HALF)


# Modes of autograd


def test_forward_mode_tangents_are_not_dropped():
    def fn(x):
        return x.sin() * x

    compiled, (x, tangent) = compile_strictly(fn), torch.randn(2, 5)
    compiled(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert_same(*(tuple(forward_ad.unpack_dual(run(dual))) for run in (compiled, fn)))


def test_inference_mode_with_ordinary_and_inference_tensors():
    def fn(x, count):
        count += 1
        return (x * count).softmax(-1), x[1:].t()

    compiled, ordinary = compile_strictly(fn), (torch.randn(4, 8), torch.ones(8))
    with torch.inference_mode():
        made_inside = torch.randn(4, 8), torch.ones(8)
        for x, count in (ordinary, made_inside):
            want = fn(x, count.clone())
            got = compiled(x, count)
            assert_same(got, want)
            assert got[0].is_inference() and count.tolist() == [2] * 8
    assert not compiled(*ordinary)[0].is_inference()


def test_what_was_compiled_or_planned_in_inference_mode_serves_training():
    def fn(x, index):
        return torch.zeros_like(x).index_add(0, index, x[index.flip(0)] * torch.tensor([1.0, 2.0]))

    compiled, x, index = compile_strictly(fn), torch.randn(9, 2), gk_backend.constant_index(torch.randint(9, (40,)))
    with torch.inference_mode():
        assert_same(compiled(x, index), fn(x, index))
    x.requires_grad_()
    assert_same(*(torch.autograd.grad(run(x, index).square().sum(), x) for run in (compiled, fn)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("grad", [False, True])
def test_autograd_notices_a_write_by_a_kernel(grad):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    earlier = (weight * x).sum()
    with torch.set_grad_enabled(grad):
        compile_strictly(lambda x, weight: x.add_(1) * weight)(x, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_saved_tensor_hooks_may_change_the_layout_of_what_they_keep():
    model, x = Block(), torch.randn(5, 8)

    def turned(tensor):
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor.repeat_interleave(2)[::2]

    with torch.autograd.graph.saved_tensors_hooks(turned, lambda kept: kept):
        y = compile_strictly(model)(x)
    assert_same(gradients(model, y), gradients(model, model(x)))


# Activation checkpointing


def saves_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("settings", "products"),
    [
        ({"use_reentrant": False}, 6),
        ({"use_reentrant": True}, 6),
        ({"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, saves_products)}, 4),
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_checkpointing_inside_the_function_recomputes(settings, products):
    def region(x, w, index):
        return (x.new_zeros(x.shape).index_add(0, index, (x @ w)[index].tanh()) @ w).softmax(-1)

    def fn(x, w, index):
        return checkpoint(region, x, w, index, **settings) * 2

    args = torch.randn(6, 8), torch.randn(8, 8), torch.randint(6, (30,))
    want = torch.autograd.grad(region(*(a.requires_grad_() for a in args[:2]), args[2])[:, 0].sum() * 2, args[:2])
    with gk_backend.record() as report:
        got = torch.autograd.grad(compile_strictly(fn)(*args)[:, 0].sum(), args[:2])
    assert_same(got, want, rtol=1e-4, atol=1e-5)
    assert [call.op for call in report.graphs[1].library_calls].count("aten.mm.default") == products


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("noise", [F.dropout, lambda x: x * torch.rand_like(x)], ids=["dropout", "rand"])
def test_checkpointing_repeats_the_random_numbers_of_forward(reentrant, inside, noise):
    def region(x):
        return noise(x.exp()).square()

    x = torch.randn(500, requires_grad=True)
    if inside:
        y = compile_strictly(lambda x: checkpoint(region, x, use_reentrant=reentrant))(x)
    else:
        y = checkpoint(compile_strictly(region), x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, 2 * y)


# The program's own ops


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        y = (x * scale).round()
        context.save_for_backward(x, y)
        context.mark_non_differentiable(sign := x > 0)
        return y, sign

    @staticmethod
    def backward(context, gradient, _):
        x, y = context.saved_tensors
        return gradient * (x + y).clamp(-1, 1), None


def test_a_custom_autograd_function_is_fused_both_ways(target):
    def fn(x):
        y, sign = Rounded.apply(x.sin(), 4)
        return y * sign

    report = check(fn, torch.randn(5, 7), grad=True, target=target)
    assert launches(report) == 2 and not library_ops(report)


@torch.library.custom_op("gk_test::scaled_rows", mutates_args=())
def scaled_rows(x: torch.Tensor, factor: float) -> torch.Tensor:
    """Like many extensions, it takes the layout that it was traced with for granted."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape) * factor


scaled_rows.register_fake(lambda x, factor: x.new_empty(x.shape))
scaled_rows.register_autograd(lambda context, gradient: (scaled_rows(gradient.contiguous(), 3.0), None))


@torch.library.custom_op("gk_test::accumulate", mutates_args=("total", "extras"))
def accumulate(total: torch.Tensor, x: torch.Tensor, extras: list[torch.Tensor]) -> torch.Tensor:
    total += x
    for extra in extras:
        extra.mul_(2)
    return total.sum()


accumulate.register_fake(lambda total, x, extras: total.new_empty(()))


@torch.library.custom_op("gk_test::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_library_op_gets_the_layout_of_eager_and_its_own_gradient(dynamic):
    report = check(
        lambda x: scaled_rows((x.t() + 1).contiguous(), 2.0).sin(), torch.randn(4, 6), grad=True, dynamic=dynamic
    )
    assert launches(report) >= 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_library_op_that_writes_to_inputs_views_and_temporaries(dynamic):
    def fn(total, x):
        before, temporary = total * 2, x.cos()
        first = accumulate(total[1:], x[1:].sin(), [temporary[0]])
        return before + total, temporary, first + accumulate(temporary, total, [])

    assert launches(check(fn, torch.randn(4, 6), torch.randn(4, 6), dynamic=dynamic))


def test_a_library_op_whose_size_depends_on_data():
    assert launches(check(lambda x: (positives(x.sin()) * 2).exp().sum() + x, torch.randn(40))) >= 2


def test_ops_with_effects_keep_their_order():
    seen = []

    @torch.library.custom_op("gk_test::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.sum().item())

    note.register_fake(lambda x: None)
    note.register_effect(torch.library.EffectType.ORDERED)

    def fn(x):
        late = x * 3
        note(x * 2 + 5)
        note(x)
        note(late)
        return late + 1

    compile_strictly(fn)(torch.ones(1))
    assert seen == [7, 1, 3]


@pytest.mark.parametrize("through_an_op", [False, True])
def test_a_triton_kernel_of_the_program_is_a_library_call(monkeypatch, through_an_op):
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    from gk_backend.compat.triton_interpreter import interpret

    def run_on_cpu(kernel, x, out, n, grid, warmup):
        interpret(kernel, grid[0], [x, out, n], ["*fp32", "*fp32", "i32"], {})

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    monkeypatch.setattr(triton.JITFunction, "run", run_on_cpu)

    @triton.jit
    def double(x, out, n):
        i = tl.program_id(0) * 16 + tl.arange(0, 16)
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

    @triton.jit
    def idle(x, out, n):
        pass

    def doubled(y: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(y)
        kernel = torch.library.wrap_triton(double) if through_an_op else double
        kernel[(triton.cdiv(y.numel(), 16),)](y, out, y.numel())
        return out

    call = torch.library.triton_op("gk_test::doubled", doubled, mutates_args=()) if through_an_op else doubled
    x = torch.randn(40)
    # Another process numbers its kernels differently, so a cached graph would launch the wrong one.
    for earlier_kernels in ([], [idle]):
        torch.compiler.reset()
        kernel_side_table.reset_table()
        for kernel in earlier_kernels:
            kernel_side_table.add_kernel(kernel)
        assert_same(compile_strictly(lambda x: call(x.sin()) + x)(x), 2 * x.sin() + x)


# Forces


class Potential(nn.Module):
    def __init__(self, route) -> None:
        super().__init__()
        self.route, self.pair, self.atom = route, nn.Linear(1, 8), nn.Linear(8, 1)

    def energy(self, at, i, j):
        messages = F.silu(self.pair((at[i] - at[j]).norm(dim=1, keepdim=True)))
        return self.atom(at.new_zeros(at.shape[0], 8).index_add(0, i, messages).tanh()).sum()

    def forward(self, position, i, j):
        if self.route == "torch.func":
            slope, total = torch.func.grad_and_value(self.energy)(position, i, j)
        else:
            total = self.energy(position, i, j)
            (slope,) = torch.autograd.grad(total, position, create_graph=True)
        return slope.square().mean() + total


@pytest.mark.parametrize("route", ["torch.func", "autograd.grad"])
def test_training_on_forces(route):
    model, i = Potential(route), torch.randint(10, (50,))
    args = torch.randn(10, 3, requires_grad=True), i, (i + torch.randint(1, 10, i.shape)) % 10
    with torch._dynamo.config.patch(trace_autograd_ops=route == "autograd.grad"), gk_backend.record() as report:
        got = gradients(model, compile_strictly(model, dynamic=True)(*args))
    assert_same(got, gradients(model, model(*args)), rtol=1e-4, atol=1e-4)
    # With symbolic sizes the whole backward is compiled ahead. The pass then leaves out the positions' gradient.
    assert [graph.kind for graph in report.graphs] == ["forward", "backward", "backward"]


# Other kinds of tensor


def test_fake_tensors_reach_no_kernel():
    compiled = compile_strictly(lambda x: x.sin().sum(0))
    with torch._subclasses.FakeTensorMode():
        assert compiled(torch.randn(4, 3)).shape == (3,)


@pytest.mark.parametrize("grad", [False, True])
def test_jagged_tensors(grad):
    def fn(x):
        return (F.layer_norm(x.sin(), (4,)) * x).values()

    compiled = compile_strictly(fn, dynamic=None)
    with gk_backend.record() as report:
        for offsets in ([0, 2, 7], [0, 3, 3, 9]):
            values = torch.randn(offsets[-1], 4, requires_grad=grad)
            x = torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))
            got, want = compiled(x), fn(x)
            torch.testing.assert_close(got, want)
            if grad:
                torch.testing.assert_close(
                    *(torch.autograd.grad(y.sum(), values, retain_graph=True) for y in (got, want))
                )
    assert launches(report)


# Models


@pytest.mark.slow
def test_generate_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=90, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.2, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    eager = transformers.LlamaForCausalLM(config).eval()
    model = copy.deepcopy(eager)
    model.forward = compile_strictly(model.forward, dynamic=None)
    settings = {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    with gk_backend.record() as report:
        for length in (7, 4):
            prompt = torch.randint(1, 90, (2, length))
            prompt[0, :2] = 0
            got, want = (
                m.generate(prompt, attention_mask=prompt != 0, max_length=12, **settings) for m in (model, eager)
            )
            torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits), rtol=1e-4, atol=1e-4)
    assert launches(report) and not [op for op in library_ops(report) if "index" in op]


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_is_kept_through_a_training_step(dynamic):
    layers = (
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 4, 1),
        nn.SiLU(),
    )
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 10, 12).contiguous(memory_format=torch.channels_last)
    check(model, x, grad=True, dynamic=dynamic, rtol=1e-4, atol=1e-4)


# Subgraphs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign, dynamic):
    def fn(x, w):
        y = torch.cond(x.sum() > 0, lambda y, w: (y @ w).sin(), lambda y, w: y.cos() * w[0], (x * 2, w))
        return y + x

    report = check(fn, sign * torch.rand(5, 4), torch.randn(4, 4), grad=True, dynamic=dynamic)
    assert "higher_order.cond" in library_ops(report) and launches(report)


def test_while_loop():
    def fn(x):
        start = torch.zeros((), dtype=torch.int64), x.sin()
        count, y = torch.while_loop(lambda n, y: y.sum() < 100, lambda n, y: (n + 1, y.abs() * 2), start)
        return y / count

    assert launches(check(fn, torch.randn(8)))


def test_nested_compile_region():
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x @ w).tanh() + x

    check(lambda x, w: layer(layer(x, w), w).sin(), torch.randn(4, 8), torch.randn(8, 8), grad=True)


@pytest.mark.filterwarnings("ignore:graphkernel. flex_attention")
@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_attention(dynamic):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 20, 20, "cpu")

    def fn(q, k, v, slope):
        bias = slope.exp()
        return flex_attention(q * 2, k, v, lambda score, b, h, row, column: score + bias[h] * (column - row), mask) + 1

    report = check(fn, *torch.randn(3, 2, 4, 20, 16), torch.randn(4), dynamic=dynamic, rtol=1e-4, atol=1e-4)
    assert "higher_order.flex_attention" in library_ops(report) and launches(report)


# Threads, processes and memory


def message_passing(x, index):
    return torch.zeros_like(x).index_add(0, index[1], x[index[0]].tanh()).softmax(-1)


def graph_of(rows, width=8):
    return torch.randn(rows, width, requires_grad=True), torch.randint(rows, (2, 4 * rows))


def value_and_gradient(run, x, index):
    y = run(x, index)
    return y, *torch.autograd.grad(y[:, 0].sum(), x)


def call_from_threads(target):
    compiled = compile_strictly(message_passing, dynamic=True, target=target)
    many = 4000 if target == "auto" else 20
    cases = [graph_of(many + number, width) for number, width in enumerate([12, 3, 12, 20] * 3)]
    value_and_gradient(compiled, *cases[0])  # PyTorch's tracing sets flags for the whole process
    with ThreadPoolExecutor(4) as pool, torch.compiler.set_stance("fail_on_recompile"):
        results = list(pool.map(lambda case: value_and_gradient(compiled, *case), cases))
    for got, case in zip(results, cases, strict=True):
        assert_same(got, value_and_gradient(message_passing, *case))


def test_threads_build_variants_and_call_at_once(target):
    """In a process of its own: on torch 2.11, calls that interleave leave `dynamic` and `fullgraph` switched on."""
    assert exit_codes((call_from_threads, target)) == [0]


class Augmented(torch.utils.data.Dataset):
    def __init__(self, run, cases) -> None:
        self.run, self.cases = run, cases

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, number):
        with torch.no_grad():
            return self.run(*self.cases[number])


def test_forked_workers_run_what_the_parent_compiled_and_compile_more(target):
    """The parent has used OpenMP's threads, which a child does not inherit."""
    many = 20_000 if target == "auto" else 20
    cases = [graph_of(many, 12), graph_of(many + 1, 3), graph_of(1, 12)]
    data = Augmented(compile_strictly(message_passing, dynamic=True, target=target), cases)
    data[0]
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context="fork", timeout=300)
    for got, case in zip(loader, cases, strict=True):
        assert_same(got, message_passing(*case).detach())


@pytest.mark.slow
def test_memory_does_not_grow_over_ten_thousand_calls():
    compiled = compile_strictly(message_passing, dynamic=True)

    def memory_after(sizes):
        for rows in sizes:
            x, index = graph_of(rows)
            value_and_gradient(compiled, x, gk_backend.constant_index(index))
        gc.collect()
        return len(gc.get_objects()), psutil.Process().memory_info().rss

    objects, resident = memory_after(range(2000, 10, -4))
    later_objects, later_resident = memory_after(11 + call % 1900 for call in range(10_000))  # most sizes are new
    assert later_objects - objects < 500
    assert later_resident - resident < 10_000 * 1000  # less than a small tensor for each call


@pytest.mark.parametrize("options", [{}, {"mode": "max-autotune"}, {"verify": True}], ids=str)
def test_no_input_or_result_outlives_its_call(options):
    compiled = compile_strictly(message_passing, options=options)
    value_and_gradient(compiled, *graph_of(30))
    gc.disable()
    try:
        case = graph_of(30)
        storages = [weakref.ref(t.untyped_storage()) for t in (*case, *value_and_gradient(compiled, *case))]
        del case
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()
