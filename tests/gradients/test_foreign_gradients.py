"""A library's op or a Triton kernel that computes a gradient may clip it, and so must be given the whole."""

import pytest
import torch

import gk_backend
from gk_backend.frontend.linearity import has_nonlinear_backward
from gradient_programs import agree, by_the_first_result, checkpointed, clip, function, leaf, with_a_penalty
from support import check, compile_strictly


@torch.library.custom_op("gk_foreign::clip_backward", mutates_args=())
def clipping(seed: torch.Tensor) -> torch.Tensor:
    """Named like ATen's derivatives, which are linear."""
    return clip(seed)


clipping.register_fake(torch.empty_like)
clipping.register_autograd(lambda _, seed: clip(seed))


@torch.library.custom_op("gk_foreign::clip_into", mutates_args=("out",))
def clip_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(clip(x))


@torch.library.custom_op("gk_foreign::first_rows", mutates_args=())
def first_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[: int(x.abs().argmax()) % 3 + 2].clone(), x * 2


first_rows.register_fake(lambda x: (x.new_empty(torch.library.get_ctx().new_dynamic_size(), 3), torch.empty_like(x)))
first_rows.register_autograd(lambda _, rows, seed: clip(seed) + rows.sum(0))


@torch.compiler.allow_in_graph
class Allowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, seed):
        return clip(seed)


@torch.compiler.allow_in_graph
def hiding(x):
    return Allowed.apply(x).tanh()


@torch.compiler.allow_in_graph
def tanh_backward(x):
    return clip(x)


def by_an_op(x):
    clip_into(x, out := torch.zeros_like(x))
    return out


@pytest.fixture
def by_a_kernel(monkeypatch):
    triton = pytest.importorskip("triton")
    import triton.language as tl

    from gk_backend.compat.triton_interpreter import interpret

    def run_on_cpu(kernel, x, out, n, grid, warmup):
        interpret(kernel, grid[0], [x.detach(), out, n], ["*fp32", "*fp32", "i32"], {})

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    monkeypatch.setattr(triton.JITFunction, "run", run_on_cpu)

    @triton.jit
    def kernel(x, out, n):
        i = tl.arange(0, 16)
        tl.store(out + i, tl.minimum(tl.maximum(tl.load(x + i, i < n), -0.5), 0.5), i < n)

    def call(x):
        out = x.new_zeros(x.shape)
        kernel[(1,)](x=x.contiguous(), out=out, n=x.numel())
        return out

    return call


def around(clipped):
    return lambda x: (p := clipped(x.cos()).sin(), p.exp() * 0.2 + x)


DRIVES = pytest.mark.parametrize("drive", [with_a_penalty, by_the_first_result()], ids=["penalty", "result"])
CLIPS = {
    "an op in a backward": function(lambda seed, x: clipping(seed) * x),
    "an op that writes": function(lambda seed, x: by_an_op(seed) * x),
    "a registered formula": clipping,
    "an allowed class": lambda x: Allowed.apply(x),
    "inside an allowed function": hiding,
    "an allowed function in a backward": function(lambda seed, x: tanh_backward(seed) * x),
    "several results": lambda x: (both := first_rows(x))[0].sum(0) + both[1],
}


@DRIVES
@pytest.mark.parametrize("name", CLIPS)
def test_an_op_clips_a_whole_gradient(name, drive):
    agree(around(CLIPS[name]), drive)


@DRIVES
@pytest.mark.parametrize("saves_result", [False, True])
def test_a_kernel_clips_a_whole_gradient(by_a_kernel, saves_result, drive):
    agree(around(function(lambda seed, x: by_a_kernel(seed) * x, torch.tanh, saves_result)), drive)


@pytest.mark.parametrize("name", CLIPS)
def test_ordinary_training_stays_compiled(name):
    report = check(around(CLIPS[name]), torch.randn(4, 3), grad=True)
    assert sum(graph.kind == "backward" and graph.launches > 0 for graph in report.graphs) >= 2


def test_in_a_checkpoint_an_op_has_only_first_derivatives():
    def fn(x):
        return checkpointed(around(clipping), x)

    check(fn, torch.randn(4, 3), grad=True)
    with pytest.raises(RuntimeError, match="linear in its gradient"):
        with_a_penalty(compile_strictly(fn))


def test_a_call_with_no_backward_of_its_own_cuts_nothing():
    with gk_backend.record() as report:
        compile_strictly(lambda x: tanh_backward(x.sin()) * clipping(x.detach().cos()))(clipping(leaf(4, 3)))
    assert [graph.kind for graph in report.graphs].count("forward") == 1


@pytest.mark.parametrize("adds", [False, True], ids=["a factor", "a term"])
def test_foreign_code_that_never_sees_the_gradient_is_a_constant(by_a_kernel, adds):
    def is_nonlinear(foreign):
        found, apply = [], function(lambda seed, x: seed + foreign(x) if adds else seed * foreign(x))
        backend = lambda module, _: found.append(has_nonlinear_backward(module)) or module  # noqa: E731
        torch.compile(lambda x: apply(x), backend=backend, fullgraph=True)(leaf(4, 3))
        return found

    assert list(map(is_nonlinear, (clipping, by_an_op, by_a_kernel))) == [[adds]] * 3
