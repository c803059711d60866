"""Small programs that between them produce every kind of kernel; `checking` runs them.

A builder returns `(fn, [args, ...])`. It is called once for each side, because copies would lose storage offsets.
Scatters add small whole numbers where they can, so that the order of the atomics does not show.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from checking import DROPPED, FEW_ROWS, Check, Program
from gk_backend import constant_index
from workloads import Size

HALVES = torch.float16, torch.bfloat16
FLOATS = torch.float32, torch.float64, *HALVES
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
#: A CUDA graph is warmed up, then captured, and only then replayed; a backward pass lags behind.
REPLAYED_CALLS = 5

Builder = Callable[[Size], Program]
CHECKS: dict[str, Check] = {}


def check(*dtypes: torch.dtype, **settings: Any) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        for dtype in dtypes or (torch.float32,):
            CHECKS[f"{build.__name__}[{str(dtype).removeprefix('torch.')}]"] = Check(build, dtype, **settings)
        return build

    return register


def _whole(s: Size, *shape: int, grad: bool = False) -> torch.Tensor:
    return (s.ids(7, *shape) - 3).to(s.dtype).requires_grad_(grad)


def _edges(s: Size, count: int = 20_011) -> tuple[int, torch.Tensor, torch.Tensor]:
    """A number of nodes, and edges among them that leave the last node's segment empty."""
    nodes = s.n(3001)
    return nodes, s.ids(nodes, s.n(count)), s.ids(nodes - 1, s.n(count))


# ---- elementwise ----


@check(*FLOATS, exact=True)
def float_arithmetic(s: Size) -> Program:
    """Exact, so a contracted multiply-add, an approximate division or a skipped rounding shows."""

    def fn(a, b):
        return a * b + a, a / b, torch.where(a > b, a, -b), a.maximum(b), a.relu(), a.isnan()

    a = s.randn(s.n(1001), 67)
    a[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    return fn, [(a, s.randn(67))]


@check(*FLOATS)
def float_functions(s: Size) -> Program:
    def fn(x):
        positive = x.abs() + 0.5
        return (
            x.exp(),
            x.tanh(),
            x.erf(),
            x.sin(),
            positive.log(),
            positive.rsqrt(),
            positive**1.5,
            F.gelu(x),
            F.silu(x),
        )

    return fn, [(s.randn(s.n(100_003)),)]


@check(*INTEGERS, exact=True)
def integer_arithmetic(s: Size) -> Program:
    def fn(a, b):
        return a * b - a, a // b, a % b, (a & b) ^ 5, a.maximum(b), a < b, a.float()

    a, b = s.ids(200, s.n(1001), 67) - 100, 2 * s.ids(8, 67) - 7
    return fn, [(a.to(s.dtype), b.to(s.dtype))]


@check(torch.bool, exact=True)
def boolean_logic(s: Size) -> Program:
    def fn(a, b):
        return a + b, a & ~b, a ^ b, a.any(0), b.all(1), a.sum(1)

    rows = s.n(1001)
    return fn, [(s.ids(rows, rows, 67) == 0, s.ids(50, rows, 67) > 0)]


@check(exact=True)
def casts(s: Size) -> Program:
    return (lambda x: [x.to(dtype) for dtype in (torch.float64, *HALVES, *INTEGERS[1:], torch.bool)]), [
        (s.randn(s.n(100_003)) * 20,)
    ]


# ---- matrix products ----


def _many_rows(s: Size) -> int:
    """On a GPU, each strip has several tiles."""
    return 100_003 if s.device == "cuda" else FEW_ROWS + s.n(10_007)


def _weights(s: Size, *shape: int) -> Tensor:
    """A parameter's sizes are never symbolic."""
    return Parameter((s.ids(3, *shape) - 1).to(s.dtype))


def _edge_network(x: Tensor, src: Tensor, dst: Tensor, first: Tensor, bias: Tensor, second: Tensor) -> Tensor:
    hidden = ((x[src] - x[dst]) @ first + bias).clamp(-2, 2)
    return x.new_zeros(len(x), second.shape[1]).index_add(0, dst, (hidden @ second).relu())


def _edge_call(s: Size, widths: tuple[int, int, int]) -> tuple[Tensor, ...]:
    """Every sum stays a whole number that float32 holds."""
    (a, b, c), nodes, edges = widths, s.n(3001), _many_rows(s)
    x = (s.ids(3, nodes, a) - 1).to(s.dtype).requires_grad_()
    return x, s.ids(nodes, edges), s.ids(nodes, edges), _weights(s, a, b), _weights(s, b), _weights(s, b, c)


@check(torch.float32, torch.float64, exact=True, needs=("products", "products across", "atomics"))
def products_on_edges(s: Size) -> Program:
    """No width fills its registers."""
    return _edge_network, [_edge_call(s, (7, 20, 12))]


@check(*HALVES, exact=True, needs=("products", "products across"))
def half_products(s: Size) -> Program:
    def fn(x, first, second):
        return (x.abs() @ first).clamp(-2, 2) @ second

    # Only a few rows count, so that a half type holds each partial sum of a library's gradient.
    rows = _many_rows(s)
    x = (s.ids(3, rows, 24) - 1) * (s.ids(rows // 8, rows, 1) == 0)
    return fn, [(x.to(s.dtype).requires_grad_(), _weights(s, 24, 32), _weights(s, 32, 8))]


@check(exact=True, needs=("products",))
def product_onto_a_large_base(s: Size) -> Program:
    """Its terms would vanish one by one, if its sums started from the base."""
    rows = _many_rows(s)
    base, x = torch.full((rows, 16), 2.0**24, device=s.device), torch.ones(rows, 16, device=s.device)
    return (lambda base, x, ones: base + x @ ones), [(base, x, Parameter(x[:16].clone(), requires_grad=False))]


@check(exact=True, tf32=True, needs=("tf32",))
def tf32_products(s: Size) -> Program:
    return _edge_network, [_edge_call(s, (16, 32, 16))]


@check(exact=True, deterministic=True, needs=("products", "segmented"))
def deterministic_products(s: Size) -> Program:
    return _edge_network, [_edge_call(s, (16, 16, 16))]


@check(needs=("products", "products across"))
def norm_between_products(s: Size) -> Program:
    def fn(x, first, scale, second):
        return x + F.silu(F.layer_norm(x.tanh() @ first, scale.shape, scale)) @ second

    x = s.randn(_many_rows(s), 32, grad=True)
    return fn, [(x, *(Parameter(s.randn(*shape)) for shape in ((32, 24), (24,), (24, 32))))]


# ---- layout ----


@check(exact=True)
def views(s: Size) -> Program:
    def fn(x, row):
        return x[1:, ::2] * 2, x.view(-1, 4, 16).permute(1, 0, 2).reshape(4, -1) + 1, row.expand_as(x) - x.flip(1)

    return fn, [(s.randn(s.n(1001), 64), s.randn(64))]


@check(torch.float32, torch.bfloat16, exact=True)
def transposes(s: Size) -> Program:
    def fn(a, b, image):
        return a + b.t(), (image * 2).contiguous(memory_format=torch.channels_last)

    rows = s.n(2003)
    return fn, [(s.randn(rows, 515), s.randn(515, rows), s.randn(s.n(33), 24, 9, 11))]


@check(exact=True)
def cat_and_pad(s: Size) -> Program:
    def fn(a, b):
        return torch.cat((-a, b * 2), 1) + 1, torch.cat((a, a * a)), F.pad(b + 1, (2, 3, 1, 0), value=-7.0)

    return fn, [(s.randn(s.n(1001), 37), s.randn(s.n(1001), 64))]


@check(torch.float32, torch.bfloat16, exact=True)
def misaligned_inputs(s: Size) -> Program:
    """One compiled kernel meets an aligned pointer first, and then pointers that a vector load would fault on."""
    rows = s.n(1024)
    calls = [(_whole(s, rows * 64 + 8)[offset : offset + rows * 64].view(rows, 64),) for offset in (0, 1, 3)]
    return (lambda x: (x * 2, x.sum(1))), calls


# ---- reductions ----


def _reductions(x, axis):
    return x.sum(axis), x.amax(axis), x.argmin(axis), x.var(axis)


@check(*FLOATS, needs=("whole",))
def persistent_reduction(s: Size) -> Program:
    return (lambda x: _reductions(x, 1)), [(s.randn(s.n(2003), 100),)]


@check(torch.float32, torch.bfloat16, needs=("loop",))
def looped_reduction(s: Size) -> Program:
    return (lambda x: _reductions(x, 1)), [(s.randn(s.n(300), 40_003),)]


@check(torch.float32, torch.bfloat16, needs=("split",))
def split_reduction(s: Size) -> Program:
    return (lambda x: _reductions(x, 0)), [(s.randn(s.n(8_000_003)) + 1,)]


@check(torch.float32, torch.bfloat16)
def column_reduction(s: Size) -> Program:
    return (lambda x: _reductions(x, 0)), [(s.randn(s.n(50_021), 70),)]


@check(torch.float32, torch.bfloat16)
def softmax_with_gradient(s: Size) -> Program:
    return (lambda x: (x.softmax(1), x.log_softmax(1))), [(s.randn(s.n(1001), 333, grad=True),)]


@check(torch.float32, torch.bfloat16, needs=("online softmax",))
def online_softmax(s: Size) -> Program:
    x = s.randn(s.n(300), 40_003)
    x[0, :30_000] = -torch.inf
    return (lambda x: (x.softmax(1), x.logsumexp(1), x[0].logsumexp(0))), [(x,)]


@check(exact=True, needs=("scan",))
def scans(s: Size) -> Program:
    return (lambda x: (x.cumsum(1), x.cumsum(0), *x.cummax(1))), [(_whole(s, s.n(1001), 3001),)]


@check()
def pooling_with_gradient(s: Size) -> Program:
    def fn(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 5)

    return fn, [(s.randn(s.n(64), 3, 33, 34, grad=True),)]


@check()
def wide_cross_entropy(s: Size) -> Program:
    rows = s.n(200)
    return (lambda x, y: F.cross_entropy(x, y)), [(s.randn(rows, 32_003, grad=True), s.ids(32_003, rows))]


@check(torch.float32, torch.bfloat16)
def layer_norm_with_gradient(s: Size) -> Program:
    args = s.randn(s.n(4001), 384, grad=True), s.randn(384, grad=True), s.randn(384, grad=True)
    return (lambda x, weight, bias: F.layer_norm(x, (384,), weight, bias)), [args]


@check()
def other_norms_with_gradient(s: Size) -> Program:
    def fn(x, weight):
        return F.rms_norm(x, (11,)), F.group_norm(x, 4, weight), F.batch_norm(x, None, None, weight, training=True)

    return fn, [(s.randn(s.n(200), 12, 9, 11, grad=True), s.randn(12, grad=True))]


# ---- gathers and scatters ----


@check(torch.float32, torch.bfloat16, exact=True)
def gathers(s: Size) -> Program:
    def fn(x, src, columns):
        return x[src - 2] * 2, x.index_select(0, src.int()) + 1, F.embedding(src, x) - 1, x.gather(1, columns) * 3

    nodes, src, _ = _edges(s)
    return fn, [(s.randn(nodes, 20), src, s.ids(20, nodes, 7))]


@check(*FLOATS, torch.int32, torch.int64, exact=True, needs=("atomic", "atomics"))
def scatter_add(s: Size) -> Program:
    nodes, src, dst = _edges(s)
    return (lambda x, src, dst: x.index_add(0, dst, x[src] * 2).relu()), [(_whole(s, nodes, 64), src, dst)]


def _combining(s: Size, combiners: tuple[str, ...]) -> Program:
    def fn(base: Tensor, messages: Tensor, dst: Tensor) -> list[Tensor]:
        index = dst[:, None].expand_as(messages)
        return [
            base.scatter_reduce(0, index, messages, combiner, include_self=include_self)
            for combiner in combiners
            for include_self in (True, False)
        ]

    nodes, _, dst = _edges(s, 9001)
    powers_of_two = torch.tensor([-2, -1, 1, 2], device=s.device, dtype=s.dtype)  # products are exact too
    return fn, [(_whole(s, nodes, 7), powers_of_two[s.ids(4, len(dst), 7)], dst)]


@check(torch.float32, torch.bfloat16, torch.int64, needs=("segmented",))
def segmented_combiners(s: Size) -> Program:
    """A product needs a plan of the index, which the others then share."""
    return _combining(s, ("sum", "mean", "prod", "amax", "amin"))


@check(torch.float32, torch.int64, needs=("atomic", "atomics"))
def atomic_mean(s: Size) -> Program:
    return _combining(s, ("mean",))


@check(torch.int64, exact=True, needs=("atomic", "atomics"))
@check(torch.float32, torch.float64, torch.bfloat16, exact=True, needs=("atomic", "on integers"))
def atomic_maximum(s: Size) -> Program:
    return _combining(s, ("amax",))


@check(exact=True, needs=("atomic", "on floats"))
def scatter_extrema_with_nan(s: Size) -> Program:
    def fn(base, messages, dst):
        return base.scatter_reduce(0, dst, messages, "amax"), base.scatter_reduce(0, dst, messages, "amin")

    nodes, _, dst = _edges(s)
    messages = s.randn(len(dst))
    messages[:4] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    return fn, [(s.randn(nodes), messages, dst)]


@check(exact=True, needs=("atomic", "elect"))
def scatter_shapes(s: Size) -> Program:
    def fn(x, columns, row, column, order):
        along_last_axis = x.scatter_add(1, columns, x * 2)
        two_indices = x.index_put((row, column), x[row, column], accumulate=True)
        return along_last_axis, two_indices, x.index_copy(0, order, x + 1)

    nodes, row, _ = _edges(s)
    order = torch.randperm(nodes).to(s.device)
    return fn, [(_whole(s, nodes, 20), s.ids(20, nodes, 20), row, s.ids(20, len(row)), order)]


@check(exact=True, needs=("partials",))
def scatter_under_contention(s: Size) -> Program:
    def fn(values, bucket, rows, hub):
        return values.new_zeros(16).scatter_add(0, bucket, values), rows.new_zeros(500, 32).index_add(0, hub, rows)

    count, edges = max(70_001, s.n(1_000_003)), s.n(50_021)
    return fn, [(_whole(s, count), s.ids(16, count), _whole(s, edges, 32), s.ids(1, edges) + 7)]


@check(torch.float32, torch.int64, exact=True, needs=("runs", "combined runs"))
def scatter_runs(s: Size) -> Program:
    """Sorted ids make long runs, which cross programs; the others make runs of one or two."""

    def fn(base: Tensor, messages: Tensor, bins: Tensor) -> list[Tensor]:
        index = bins[:, None].expand_as(messages)
        return [base.scatter_reduce(0, index, messages, combiner) for combiner in ("sum", "amax", "amin")]

    rows = s.n(301)
    bins = s.ids(rows, 200 * rows + 3)
    return fn, [(_whole(s, rows, 12), _whole(s, len(bins), 12), ids) for ids in (bins.sort().values, bins)]


def _attention(x, score, src, dst):
    logit = F.leaky_relu(score[src] - score[dst].square())
    index = dst[:, None].expand_as(logit)
    top = torch.zeros_like(score).scatter_reduce(0, index, logit.detach(), "amax", include_self=False)
    weight = (logit - top[dst]).exp()
    weight = weight / torch.zeros_like(score).index_add(0, dst, weight)[dst]
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight[..., None])


@check()
def segment_softmax_with_gradient(s: Size) -> Program:
    nodes, src, dst = _edges(s)
    return _attention, [(s.randn(nodes, 4, 16, grad=True), s.randn(nodes, 4, grad=True), src, dst)]


@check()
def bags_with_gradient(s: Size) -> Program:
    def fn(table, items, starts):
        return F.embedding_bag(items, table, starts, mode="mean"), F.embedding(items, table).tanh()

    rows, items, _ = _edges(s)
    starts = F.pad(s.ids(len(items), s.n(1000)).sort().values, (1, 0))
    return fn, [(s.randn(rows, 20, grad=True), items, starts)]


@check(deterministic=True, needs=("segmented", "long segments"))
def deterministic_scatter(s: Size) -> Program:
    def fn(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src].tanh()), x.square().sum()

    nodes, edges = s.n(3001), max(301, s.n(20_011))
    return fn, [(s.randn(nodes, 48, grad=True), s.ids(nodes, edges), s.skewed_ids(nodes, edges))]


def _convolve(x: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, dst, x[src] * 2).relu()


@check(exact=True, needs=("segmented",))
def declared_index(s: Size) -> Program:
    """At a card's size, an index with hubs gets its long segments split, and an even one does not."""
    nodes, edges = max(300, s.n(3001)), max(4001, s.n(200_003))
    src, targets = constant_index(s.ids(nodes, edges)), (s.ids(nodes, edges), s.skewed_ids(nodes, edges))
    return _convolve, [(_whole(s, nodes, 64, grad=True), src, constant_index(dst)) for dst in targets]


@check(exact=True, deterministic=True, needs=("segmented", "aten.searchsorted.Tensor"))
def index_sorted_by_construction(s: Size) -> Program:
    def fn(x: Tensor, messages: Tensor, ids: Tensor) -> Tensor:
        return x.index_add(0, ids.sort().values, messages * 2)

    nodes, _, dst = _edges(s)
    return fn, [(_whole(s, nodes, 20), _whole(s, len(dst), 20), dst)]


# ---- random numbers ----


def _two_dropouts(x: Tensor) -> tuple[Tensor, Tensor]:
    return F.dropout(x, DROPPED), F.dropout(x, DROPPED)


def _ones(s: Size) -> Tensor:
    return torch.ones(max(100, s.n(4001)), 130, device=s.device, dtype=s.dtype, requires_grad=True)


@check(torch.float32, torch.bfloat16, drops=True, needs=("random bits",))
def dropout(s: Size) -> Program:
    return _two_dropouts, [(_ones(s),)] * 2


# ---- 64-bit offsets ----


def _beyond_32_bits(s: Size) -> tuple[Tensor, Tensor]:
    """A table, and rows of it: most are beyond element 2**31. On a CPU it is small, and the form is forced."""
    rows = 2**21 + 1001 if s.device == "cuda" else 1003
    width = 1024 if s.device == "cuda" else 64
    picked = torch.cat((rows - 1 - s.ids(1000, 300), s.ids(rows, 100)))
    return torch.randint(-100, 100, (rows, width), device=s.device, dtype=s.dtype), picked


@check(torch.int8, exact=True, dynamic=True, needs=("64-bit",))
def wide_offsets(s: Size) -> Program:
    """The first call is small, so on a GPU the second must change to another variant."""

    def fn(table: Tensor, picked: Tensor) -> tuple[Tensor, ...]:
        return table + 1, (table ^ 5).amax(1), table[picked] * 2, table[:, 3] - 1

    table, picked = _beyond_32_bits(s)
    return fn, [(table[:500].clone(), picked % 500), (table, picked)]


@check(torch.bfloat16, exact=True, needs=("64-bit", "products"))
def wide_products(s: Size) -> Program:
    """On a GPU, the last rows start beyond element 2**31."""
    rows = FEW_ROWS + 5 + (2**31 // 128 if s.device == "cuda" else 0)
    x = torch.zeros(rows, 128, dtype=s.dtype, device=s.device)
    x[-100:] = _whole(s, 100, 128)
    return (lambda x, weights: (x @ weights).relu()), [(x, _weights(s, 128, 16).requires_grad_(False))]


@check(exact=True, needs=("64-bit", "atomics"))
def wide_scatter(s: Size) -> Program:
    table, picked = _beyond_32_bits(s)
    updates = _whole(s, len(picked), table.shape[1])
    return (lambda table, picked, updates: table.index_add_(0, picked, updates * 2)[-1000:] + 1), [
        (table, picked, updates)
    ]


# ---- CUDA graphs: CPU tensors have none, and check only the values ----


def _new_graphs(s: Size, grad: bool = False) -> list[tuple[Any, ...]]:
    """Each call has other contents, so a replay that reads stale inputs shows."""
    graphs = [_edges(s) for _ in range(REPLAYED_CALLS)]
    return [(_whole(s, nodes, 16, grad=grad), src, dst) for nodes, src, dst in graphs]


@check(exact=True, mode="reduce-overhead", replays=1)
def replayed_inference(s: Size) -> Program:
    return _convolve, _new_graphs(s)


@check(exact=True, mode="reduce-overhead", replays=2)
def replayed_training(s: Size) -> Program:
    return _convolve, _new_graphs(s, grad=True)


@check(drops=True, mode="reduce-overhead", replays=2, needs=("random bits",))
def replayed_dropout(s: Size) -> Program:
    return _two_dropouts, [(_ones(s),)] * REPLAYED_CALLS


@check(exact=True, mode="reduce-overhead", replays=1, needs=("segmented",))
def replayed_constant_index(s: Size) -> Program:
    """The plan of the first index must not be replayed for the second."""
    features, sources, targets = zip(*_new_graphs(s), strict=True)
    edges = [(constant_index(sources[n]), constant_index(targets[n])) for n in (0, 1)]
    return _convolve, [(x, src, dst) for src, dst in edges for x in features]


@check(exact=True, mode="max-autotune", replays=1)
def replayed_after_tuning(s: Size) -> Program:
    return _convolve, _new_graphs(s)


# ---- around cuDNN and cuBLAS ----


@check(needs=("a library call on channels-last images",))
def channels_last_convolutions(s: Size) -> Program:
    """Small whole numbers are exact in TF32."""

    def fn(x, first, bias, second):
        return F.conv2d(F.conv2d(x, first, bias, padding=1).clamp(-2.5, 2.5), second, stride=2, groups=16)

    shapes = (2, 8, 9, 7), (16, 8, 3, 3), (16,), (16, 1, 3, 3)
    return fn, [tuple(_whole(s, *shape, grad=True) for shape in shapes)]


@check(needs=("rewritten",))
def merged_projections(s: Size) -> Program:
    def fn(x, *weights):
        heads = (F.linear(x, weight).view(2, -1, 2, 16).transpose(1, 2) for weight in weights)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2) + x

    weights = ((s.randn(32, 32) / 8).requires_grad_() for _ in range(3))
    return fn, [(s.randn(2, 9, 32, grad=True), *weights)]


# ---- the launcher ----


@check(exact=True, needs=("packed",))
def small_kernels_in_one_launch(s: Size) -> Program:
    def fn(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        return a * 2, b + 1, c.sum(1)

    return fn, [(_whole(s, 1000), _whole(s, 37, 5), _whole(s, 21, 70))]


@check(exact=True)
def in_place_writes(s: Size) -> Program:
    def fn(x, square, table, dst):
        x[:, 3:9].mul_(2)
        square.copy_(square - square.t())
        table.index_add_(0, dst, x)
        return x.add_(1).sum(1)

    nodes, _, dst = _edges(s)
    return fn, [(_whole(s, len(dst), 20), _whole(s, 130, 130), _whole(s, nodes, 20), dst)]


@check(dynamic=True)
def dynamic_shapes(s: Size) -> Program:
    def fn(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src]).softmax(1), x.sum(0), torch.cat((x, x.exp()))

    shapes = (s.n(1024), 64), (s.n(3001) + 1, 37), (5, 3001)
    return fn, [(s.randn(rows, width), s.ids(rows, 4 * rows), s.ids(rows, 4 * rows)) for rows, width in shapes]


@check(mode="reduce-overhead")
def cpu_scalars_in_cuda_graphs(s: Size) -> Program:
    """A replayed graph must see each call's scalar, and not the one that it captured."""
    calls = [(s.randn(s.n(1001), 64), torch.tensor(step + 0.5)) for step in range(5)]
    return (lambda x, scale: (x * scale).softmax(1) + scale), calls


@check(raises=True)
def index_out_of_range(s: Size) -> Program:
    nodes, src, dst = _edges(s)
    dst[-1] = nodes
    return (lambda x, src, dst: x.index_add(0, dst, x[src])), [(s.randn(nodes, 8), src, dst)]
