"""The expanders of dense maths: eager's rounding, special values, dtypes, gradients and errors."""

import pytest
import torch
import torch.nn.functional as F

from gk_backend.frontend.registry import Expansion, expander_for
from gk_backend.ir import primitives
from gk_backend.ir.interpreter import interpret
from support import assert_same, check, check_generated, compile_strictly, library_ops

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")
SPECIAL = torch.tensor([NAN, -INF, -7.5, -3.0, -1.0, -0.0, 0.0, 0.3, 1.0, 3.0, 1e30, INF])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_arithmetic_rounds_where_eager_does(dtype):
    def fn(x, y, z, wide):
        scalars = x + 0.3137, 0.3137 - x, x * 0.3137, x / 0.3137, x * wide, torch.mul(wide, x), x + wide, x % 0.3137
        divisions = x // y, x // 0.3137, x.div(y, rounding_mode="trunc"), x % y, x.reciprocal()
        others = x**2, x**3, x.addcdiv(y, z, value=0.3137), x.clamp(-0.3137, wide)
        return torch.stack(scalars), torch.stack(divisions), torch.stack(others)

    x, y, z = (3 * torch.randn(3, 256)).to(dtype)
    check_generated(fn, x, y, z, torch.tensor(0.7123, dtype=torch.float64), exact=True)


def test_ops_that_eager_may_contract():
    def fn(x, y, z):
        sums = x.add(y, alpha=0.3), x.sub(y, alpha=3), torch.rsub(x, y, alpha=0.3), x.addcmul(y, z, value=-0.3)
        return torch.stack([*sums, x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, z)])

    check_generated(fn, *torch.randn(3, 40), grad=True)


def test_special_values():
    def fn(x, y):
        x = x.expand(-1, len(y))
        unary = x.relu(), x.sign(), x.clamp(-1, 1), x.nan_to_num(), x**0, x**0.5, x**-0.5, x**-1
        binary = x // y, x.maximum(y), x.fmin(y), x.clamp(max=y), x.xlogy(y), x.logaddexp(y), x.copysign(y)
        return torch.stack(unary + binary), torch.stack([x.isinf(), x.isnan(), x >= y, x != y, x.logical_xor(y)])

    check_generated(fn, SPECIAL[:, None], SPECIAL.clone())
    check(lambda x: x.clamp(min=NAN), SPECIAL)


def test_zeros_keep_their_sign():
    def fn(x):
        zeros = x.relu(), x.clamp(0, 1), x // 3, x + 0, x - 0, 0 - x, x**3, x.sqrt(), x.triu()
        return torch.stack(zeros).signbit()

    check_generated(fn, torch.tensor([[0.0, -0.0], [-0.0, 0.0]]), exact=True)


def test_whole_powers_are_products_within_a_few_ulp():
    def fn(x):
        return torch.stack([x**n for n in (4, 7, 8, 12, 40, -3, -4, -7, -12)])

    x = torch.cat([torch.randn(200), torch.tensor([2e-6, 3e5, 4e9, 1e-10]), SPECIAL])
    check_generated(fn, x, rtol=5e-7, atol=1e-44)

    b = Expansion()
    b.expected = [((4,), torch.float32)]
    expander_for("aten.pow.Tensor_Scalar")(b, b.parameter((4,), torch.float32), 7)
    assert [node.op for node in b.get().ops] == [primitives.MUL] * 4


def test_integers_and_bools():
    def fn(a, b, byte, flag):
        whole = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a + b) ** 3, a << b.abs(), a & b, ~a ^ b
        narrow = byte + 200, byte * byte, -byte, byte >> 1, byte.clamp(max=99)
        truths = flag + (byte > 9), flag * (byte > 9), flag.maximum(byte == -1), flag < (byte > 9), byte > 2.5
        return torch.stack(whole), torch.stack(narrow), torch.stack(truths), a / b, flag.sum(), byte.any(), flag * 2.5

    byte = torch.tensor([0, 2, 3, 17, 128, 255], dtype=torch.uint8)
    a, b = torch.arange(-7, 8)[:, None], torch.tensor([-5, -2, 1, 3], dtype=torch.int32)
    check_generated(fn, a, b, byte, byte % 2 == 0, exact=True)


def test_a_comparison_promotes_like_arithmetic():
    def fn(count, half, wide):
        return count == 2**24 + 0.5, count == wide, half == 0.1, half == wide / 2**24 / 10, count > half

    count = torch.tensor([2**24, 2**24 + 1, 0])
    check_generated(fn, count, torch.tensor([0.1, 1, 0]).half(), torch.tensor(2.0**24, dtype=torch.float64), exact=True)


def test_scalars_that_are_sizes_or_change_between_calls():
    def fn(x, rate):
        n = x.shape[0]
        return x.add(x, alpha=n) / n, x.clamp(max=n), x.abs() ** n, x * rate, x.masked_fill(x > rate, n), x.tril(n - 5)

    compiled = compile_strictly(fn, dynamic=True)
    for rows, rate in ((4, 0.5), (6, -1.25)):
        x = 4 * torch.randn(rows, 5)
        assert_same(compiled(x, rate), fn(x, rate))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_and_their_gradients(dtype):
    activations = [
        *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid),
        *(F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, torch.sigmoid, torch.tanh),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.elu(x.clone(), 0.5, inplace=True),
        lambda x: F.threshold(x, 0.5, -2),
        lambda x: F.glu(torch.cat([x, x.flip(0)])),
        lambda x: F.prelu(x, x[:1]),
    ]

    def fn(inputs):
        return [activation(x) for activation, x in zip(activations, inputs, strict=True)]

    x = torch.cat([3 * torch.randn(27), torch.tensor([-30, -1, 0, 1, 30])]).to(dtype)
    rtol, atol = (1e-5, 1e-5) if dtype == torch.float32 else (2e-2, 2e-2)
    check_generated(fn, [x.clone() for _ in activations], grad=True, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dynamic", [False, True])
def test_creation(dynamic):
    def fn(x):
        n = x.shape[0]
        ranges = torch.arange(n), torch.arange(n, 0, -2), torch.arange(0.5, 4, 0.3), torch.linspace(-1, 2, 7)
        fills = x.new_full((n, 2), -0.5), torch.ones_like(x, dtype=torch.bool), torch.full((2,), n), torch.eye(n, 3)
        return *ranges, *fills, x.triu(-1), x.clone().fill_(x[0, 0])

    check_generated(fn, torch.randn(5, 4), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_and_their_gradients(dynamic):
    def fn(x):
        rows = x.sum(-1), x.mean(2), x.amax(2), x.max(2).values, x.var(2), x.std(2, correction=0), x.logsumexp(2)
        norms = [torch.linalg.vector_norm(x, order, 2) for order in (1, 2, 3, INF)]
        return torch.stack([*rows, *norms]), x.mean((0, 2), keepdim=True), x.min(), *torch.var_mean(x, 0)

    check_generated(fn, torch.randn(3, 4, 7), grad=True, dynamic=dynamic)


def test_extremes_prefer_nan_and_then_the_first():
    def fn(x):
        return x.argmax(1), x.argmin(0), x.argmax(), x.argmin(keepdim=True), *x.max(1, keepdim=True)

    x = torch.randint(3, (5, 19)).float()
    x[1, 7] = x[1, 12] = NAN
    x[2] = -INF
    check_generated(fn, x, exact=True)


def test_reductions_of_nothing_and_of_scalars():
    def fn(empty, scalar):
        truths = empty.any(1), empty.all(1), empty.sum(1, dtype=torch.bool), scalar.any(0)
        nothing = empty.sum(1), empty.prod(1), empty.mean(1), empty.logsumexp(1), empty.log_softmax(1)
        return *truths, *nothing, scalar.sum(-1), scalar.argmax(0), scalar.softmax(0), scalar.log_softmax(-1)

    check_generated(fn, torch.randn(3, 0), torch.tensor(-1.5))


def test_variance_survives_a_large_mean_and_halves_sum_in_float32():
    x, ones = 1e4 + torch.randn(3, 64), torch.ones(1000, dtype=torch.bfloat16)
    check_generated(lambda x, ones: (x.var(1), ones.sum(), ones.mean()), x, ones, rtol=1e-3)


def test_softmaxes_of_masked_rows():
    def fn(x):
        return x.softmax(1), x.log_softmax(1), aten._safe_softmax(x, 1), x.logsumexp(1), x.t().log_softmax(0)

    x = 50 * torch.randn(4, 9)
    x[1], x[2, :4] = -INF, -INF
    check_generated(fn, x)


NORMS = {
    "layer": lambda: torch.nn.LayerNorm((3, 5)),
    "plain layer": lambda: torch.nn.LayerNorm(5, elementwise_affine=False),
    "group": lambda: torch.nn.GroupNorm(2, 6),
    "batch": lambda: torch.nn.BatchNorm2d(6),
    "frozen batch": lambda: torch.nn.BatchNorm2d(6).eval(),
    "instance": lambda: torch.nn.InstanceNorm2d(6, affine=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients(name):
    norm = NORMS[name]()
    for tensor in norm.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    x = torch.randn(4, 6, 3, 5) + 2
    check_generated(norm, x, grad=True, dynamic=name in ("layer", "group", "batch"), rtol=1e-4, atol=1e-4)


def test_the_rms_norm_that_cuda_tensors_trace_to():
    """CPU tensors never reach these two ops, so the expanders are called by hand."""
    x, weight, grad = torch.randn(3, 4, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(3, 4, 8)
    b = Expansion()
    x_node, weight_node, grad_node = (b.parameter(tensor.shape, tensor.dtype) for tensor in (x, weight, grad))
    b.expected = [((3, 4, 8), torch.float32), ((3, 4, 1), torch.float32)]
    y, rstd = expander_for("aten._fused_rms_norm.default")(b, x_node, [8], weight_node, None)
    b.expected = [((3, 4, 8), torch.float32), ((8,), torch.float32)]
    backward = expander_for("aten._fused_rms_norm_backward.default")
    b.set_outputs([y, *backward(b, grad_node, x_node, [8], rstd, weight_node, [True, True])])

    want = F.rms_norm(x, [8], weight)
    got = interpret(b.get(), [x.detach(), weight.detach(), grad])
    torch.testing.assert_close(got, (want, *torch.autograd.grad(want, (x, weight), grad)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_entropy(dynamic):
    def fn(x, classes, weight):
        return (
            F.cross_entropy(x[..., 0], classes[:, 0], ignore_index=2),
            F.cross_entropy(x, classes, weight, ignore_index=2, reduction="none"),
            F.cross_entropy(x, classes, weight, label_smoothing=0.1),
            F.nll_loss(x[0, :, 0], classes[0, 0], reduction="sum"),
        )

    x, classes = torch.randn(6, 5, 3, requires_grad=True), torch.arange(18).view(6, 3) % 5
    check_generated(fn, x, classes, torch.rand(5), grad=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_position_equals_no_number_that_only_shares_its_low_bits(dynamic):
    def fn(x, wanted):
        return torch.where(torch.arange(x.shape[1]) == wanted[:, None], x, 0)

    wanted = torch.tensor([3, 0, 18, 19, -1, 2**32 + 3, 3 - 2**32, 2**31 - 1, 2**31, -(2**63)])
    check_generated(fn, torch.randn(10, 19), wanted, dynamic=dynamic, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_saves_only_the_logits_and_numbers_for_each_row(dtype):
    x, saved = torch.randn(8, 50, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compile_strictly(lambda x, classes: F.cross_entropy(x.flip(0), classes))(x, torch.randint(50, (8,)))
    assert [tensor.dtype for tensor in saved if tensor.numel() > 8] == [dtype]


def test_log_softmax_of_an_input_that_is_then_overwritten():
    def fn(x, scale):
        y = x.log_softmax(1) * scale
        x.mul_(3)
        return y

    check(fn, torch.randn(4, 9), torch.randn(9, requires_grad=True), grad=True)


def test_a_disabled_log_softmax_is_not_decomposed():
    report = check(lambda x: x.log_softmax(1), torch.randn(4, 9), options={"disable_ops": ["_log_softmax"]})
    assert library_ops(report) == {"aten._log_softmax.default"}


def test_elementwise_losses():
    losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss
    losses += (F.binary_cross_entropy_with_logits, lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), y, **how))

    def fn(x, y):
        return [torch.stack([loss(x, y, reduction=how) for loss in losses]) for how in ("none", "mean")]

    check_generated(fn, (2 * torch.randn(5, 7)).requires_grad_(), torch.rand(5, 7), grad=True)


@pytest.mark.parametrize(
    ("loss", "x", "bad"),
    [
        (F.cross_entropy, torch.zeros(2, 3), torch.tensor([0, 3])),
        (F.cross_entropy, torch.zeros(2, 3), torch.tensor([-1, 0])),
        (F.binary_cross_entropy, torch.tensor([0.5, 1.5]), torch.ones(2)),
    ],
)
def test_a_loss_rejects_what_eager_rejects(loss, x, bad):
    with pytest.raises((IndexError, RuntimeError), match="nll_loss|binary_cross_entropy"):
        compile_strictly(loss)(x, bad)


def test_a_fill_that_overflows_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="overflow"):
        compile_strictly(lambda x: x.masked_fill(x > 0, -1e9))(torch.randn(4).half())


def test_foreach_ops_of_an_optimizer_step():
    def fn(params, grads, means, squares):
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, grads, grads, 0.001)
        scales = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
        torch._foreach_addcdiv_(params, means, scales, [-0.1, -0.2])
        return torch._foreach_norm(grads), torch._foreach_pow(0.9, grads), torch._foreach_maximum(means, grads)

    check_generated(fn, *([torch.rand(3, 4), torch.rand(5)] for _ in range(4)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_pooling(dynamic):
    def fn(x):
        return (
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, (2, 3), ceil_mode=True),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
        )

    x = torch.randint(4, (2, 3, 7, 8)).float()
    x[0, 0], x[1, 1, 2, 2:4] = -INF, NAN
    check_generated(fn, x, dynamic=dynamic)


def test_a_statistic_that_both_a_row_and_the_whole_need(target):
    check_generated(
        lambda x, y: F.cross_entropy(x, y, reduction="sum"), torch.randn(2, 3), torch.tensor([0, 2]), target=target
    )


def test_gelu_and_its_slope_are_as_accurate_as_eagers():
    def program(x):
        return F.gelu(x), torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    x = torch.cat([torch.linspace(-15, 15, 30_000), torch.logspace(-30, 30, 999), -torch.logspace(-30, 30, 999)])
    (value, slope), (true_value, true_slope) = compile_strictly(program)(x), program(x.double())
    assert ((value - true_value) / x).abs().max() < 2.5e-7
    assert (slope - true_slope).abs().max() < 2.5e-7


def test_equal_kernels_that_share_a_launch_are_each_planned_for_their_own_sizes():
    report = check(
        lambda x, y: [each.T.sin().contiguous() for each in (x, y)], torch.randn(5, 7), torch.randn(9, 11), dynamic=True
    )
    (launch,) = report.graphs[0].program.launches
    assert sorted(launch.unit.kernel.hints) == [5, 7, 9, 11]
