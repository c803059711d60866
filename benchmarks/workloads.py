"""The programs that speed, memory and compile time are judged on.

Each is ordinary PyTorch, as a user would write it. `Size.n` scales the leading
dimension: small for the Triton interpreter, 1 for a CPU, large for a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from dense_models import IMAGE, SmallGpt, classifier
from edge_models import (
    EquivariantLayer,
    FeaturedMessageLayer,
    MeshBlock,
    MessageLayer,
    RotatingLayer,
    WeightNetworkLayer,
)
from force_models import FilterBlock, FilterField, TensorField, TensorProductBlock, VectorField, WaveResidual, mlp


@dataclass(frozen=True)
class Size:
    scale: float
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def n(self, count: int) -> int:
        return max(3, int(count * self.scale))

    def randn(self, *shape: int, grad: bool = False) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype).requires_grad_(grad)

    def ids(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape).to(self.device)

    def skewed_ids(self, high: int, count: int) -> torch.Tensor:
        """A few ids take most of the draws, as tokens and graph hubs do."""
        return (high ** torch.rand(count) - 1).long().clamp(0, high - 1).to(self.device)


@dataclass(frozen=True)
class Workload:
    """`prebuilt` names further peers: each takes the arguments, prepares untimed, and returns a faster function."""

    group: str
    build: Callable[[Size], tuple[Callable[..., Any], tuple[Any, ...]]]
    train: bool
    prebuilt: dict[str, Callable[..., Callable[..., Any]]] = field(default_factory=dict)


WORKLOADS: dict[str, Workload] = {}


def workload(group: str, train: bool = False, **prebuilt):
    def register(build):
        WORKLOADS[build.__name__] = Workload(group, build, train, prebuilt)
        return build

    return register


# ---- segment: gather, compute, scatter ----


def _gcn(s: Size, grad: bool):
    def fn(x, src, dst, weight, bias):
        summed = torch.zeros_like(x).index_add_(0, dst, x[src] * weight[:, None])
        return torch.relu(summed + bias)

    nodes, edges = s.n(20_000), s.n(300_000)
    x, bias = s.randn(nodes, 64, grad=grad), s.randn(64, grad=grad)
    return fn, (x, s.ids(nodes, edges), s.ids(nodes, edges), s.randn(edges), bias)


def _gcn_on_csr(x, src, dst, weight, bias):
    nodes = x.shape[0]
    edges = torch.sparse_coo_tensor(torch.stack((dst, src)), weight, (nodes, nodes), check_invariants=True)
    adjacency = edges.to_sparse_csr()
    return lambda x, src, dst, weight, bias: torch.relu(torch.sparse.mm(adjacency, x) + bias)


@workload("segment", csr=_gcn_on_csr)
def gcn(s):
    return _gcn(s, grad=False)


@workload("segment", train=True)
def gcn_train(s):
    return _gcn(s, grad=True)


@workload("segment")
def sage_mean_hubs(s):
    def fn(x, src, dst):
        messages = x.index_select(0, src)
        index = dst[:, None].expand_as(messages)
        total = torch.zeros_like(x).scatter_add_(0, index, messages)
        count = x.new_zeros(x.shape[0]).scatter_add_(0, dst, x.new_ones(dst.shape[0]))
        return total / count.clamp(min=1)[:, None]

    nodes, edges = s.n(20_000), s.n(300_000)
    return fn, (s.randn(nodes, 64), s.ids(nodes, edges), s.skewed_ids(nodes, edges))


@workload("segment")
def gat(s):
    def fn(x, a_src, a_dst, src, dst):
        score = F.leaky_relu(a_src[src] + a_dst[dst], 0.2)
        index = dst[:, None].expand_as(score)
        top = torch.zeros_like(a_dst).scatter_reduce_(0, index, score, "amax", include_self=False)
        weight = (score - top[dst]).exp()
        weight = weight / (torch.zeros_like(a_dst).index_add_(0, dst, weight)[dst] + 1e-16)
        return F.elu(torch.zeros_like(x).index_add_(0, dst, x[src] * weight[..., None]))

    nodes, edges = s.n(20_000), s.n(300_000)
    tensors = s.randn(nodes, 4, 16), s.randn(nodes, 4), s.randn(nodes, 4)
    return fn, (*tensors, s.ids(nodes, edges), s.ids(nodes, edges))


@workload("segment")
def edge_max(s):
    def fn(x, src, dst):
        messages = x[src] - x[dst]
        index = dst[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_reduce_(0, index, messages, "amax", include_self=False)

    nodes, edges = s.n(20_000), s.n(300_000)
    return fn, (s.randn(nodes, 64), s.ids(nodes, edges), s.ids(nodes, edges))


@workload("segment")
def bag_pool_sorted(s):
    def fn(table, items, bag, weight, pooled):
        return pooled.index_add(0, bag, F.embedding(items, table) * weight[:, None])

    rows, count, bags = s.n(100_000), s.n(200_000), s.n(4096)
    bag = s.ids(bags, count).sort().values
    return fn, (s.randn(rows, 128), s.skewed_ids(rows, count), bag, s.randn(count), s.randn(bags, 128))


@workload("segment", train=True)
def embedding_train(s):
    def fn(table, tokens):
        return F.embedding(tokens, table) * 16.0

    rows = s.n(16_000)
    return fn, (s.randn(rows, 256, grad=True), s.skewed_ids(rows, s.n(32_768)))


@workload("segment")
def moe_combine(s):
    def fn(residual, expert_out, token, gate):
        return residual + torch.zeros_like(residual).index_add_(0, token, expert_out * gate[:, None])

    tokens = s.n(4096)
    token = (torch.randperm(2 * tokens) // 2).to(s.device)
    return fn, (s.randn(tokens, 1024), s.randn(2 * tokens, 1024), token, s.randn(2 * tokens))


@workload("segment")
def pair_forces(s):
    def fn(position, i, j):
        delta = position[i] - position[j]
        inverse = 1.0 / ((delta * delta).sum(-1, keepdim=True) + 1.0)
        force = 24 * (2 * inverse**7 - inverse**4) * delta
        return torch.zeros_like(position).index_add_(0, i, force).index_add_(0, j, -force)

    atoms, pairs = s.n(30_000), s.n(1_000_000)
    return fn, (s.randn(atoms, 3), s.ids(atoms, pairs).sort().values, s.ids(atoms, pairs))


# ---- segment_more: other widths, combiners and index shapes ----


def _graph(s: Size, width: int, edges: int = 300_000, grad: bool = False):
    nodes, edges = s.n(20_000), s.n(edges)
    return s.randn(nodes, width, grad=grad), s.ids(nodes, edges), s.ids(nodes, edges)


def _reduced(like, dst, messages, combiner: str):
    index = dst[:, None].expand_as(messages)
    return torch.zeros_like(like).scatter_reduce_(0, index, messages, combiner, include_self=False)


def _neighbour_sum(x, src, dst):
    return torch.zeros_like(x).index_add_(0, dst, x[src])


@workload("segment_more")
def sum_width_7(s):
    return _neighbour_sum, _graph(s, 7, edges=1_000_000)


@workload("segment_more")
def amin_width_20(s):
    return (lambda x, src, dst: _reduced(x, dst, (x[src] - x[dst]).abs(), "amin")), _graph(s, 20)


@workload("segment_more")
def mean_width_200(s):
    return (lambda x, src, dst: _reduced(x, dst, x[src], "mean").relu()), _graph(s, 200, edges=100_000)


@workload("segment_more")
def prod_width_32(s):
    return (lambda x, src, dst: _reduced(x, dst, 1 + 0.1 * x[src], "prod")), _graph(s, 32)


@workload("segment_more", train=True)
def amax_train(s):
    return (lambda x, src, dst: _reduced(x, dst, x[src], "amax")), _graph(s, 48, grad=True)


@workload("segment_more")
def int32_indices(s):
    x, src, dst = _graph(s, 48)
    return _neighbour_sum, (x, src.int(), dst.int())


@workload("segment_more")
def one_hub(s):
    x, src, dst = _graph(s, 64)
    return _neighbour_sum, (x, src, torch.zeros_like(dst))


@workload("segment_more")
def scatter_last_axis(s):
    def fn(copy_scores, source_tokens, vocabulary_scores):
        return vocabulary_scores.scatter_add(-1, source_tokens, copy_scores.sigmoid())

    rows = s.n(2048)
    return fn, (s.randn(rows, 1024), s.ids(512, rows, 1024), s.randn(rows, 512))


@workload("segment_more")
def splat_2d(s):
    def fn(colour, opacity, row, column):
        canvas = colour.new_zeros(256, 256, 8)
        return canvas.index_put_((row, column), colour * opacity.sigmoid()[:, None], accumulate=True)

    points = s.n(500_000)
    return fn, (s.randn(points, 8), s.randn(points), s.ids(256, points), s.ids(256, points))


@workload("segment_more")
def histogram_16_bins(s):
    def fn(error, bucket):
        return error.new_zeros(16).scatter_add_(0, bucket, error * error)

    count = s.n(4_000_000)
    return fn, (s.randn(count), s.ids(16, count))


@workload("segment_more", train=True)
def embedding_bag_train(s):
    rows, count = s.n(50_000), s.n(200_000)
    # Not an argument: the referee rewrites those, and offsets must stay sorted.
    starts = F.pad(s.ids(count, s.n(4096)).sort().values, (1, 0))

    def fn(table, items, weight):
        return F.embedding_bag(items, table, starts, mode="sum", per_sample_weights=weight).tanh()

    return fn, (s.randn(rows, 64, grad=True), s.skewed_ids(rows, count), s.randn(count))


# ---- dense: elementwise chains and reductions ----


@workload("dense")
def bias_gelu(s):
    return (lambda x, bias: F.gelu(x + bias)), (s.randn(s.n(2048), 3072), s.randn(3072))


@workload("dense", train=True)
def swiglu_train(s):
    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return fn, (s.randn(s.n(1024), 5632, grad=True),)


@workload("dense")
def add_rms_norm(s):
    def fn(x, residual, weight):
        h = x + residual
        wide = h.to(torch.promote_types(h.dtype, torch.float32))
        return h, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)

    rows = s.n(2048)
    return fn, (s.randn(rows, 2048), s.randn(rows, 2048), s.randn(2048))


@workload("dense", train=True)
def layer_norm_train(s):
    def fn(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    return fn, (s.randn(s.n(4096), 1024, grad=True), s.randn(1024, grad=True), s.randn(1024, grad=True))


@workload("dense")
def masked_softmax(s):
    def fn(scores, mask):
        return torch.softmax((scores * 0.125).masked_fill(mask, float("-inf")), dim=-1)

    mask = torch.ones(256, 256, dtype=torch.bool, device=s.device).triu(1)
    return fn, (s.randn(s.n(96), 256, 256), mask)


@workload("dense")
def rope(s):
    def rotate(x, cos, sin):
        low, high = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-high, low), dim=-1) * sin

    def fn(q, k, cos, sin):
        return rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin)

    length = s.n(1024)
    heads = s.randn(2, length, 16, 128), s.randn(2, length, 4, 128)
    return fn, (*heads, s.randn(length, 128), s.randn(length, 128))


@workload("dense", train=True)
def cross_entropy_train(s):
    rows = s.n(256)
    return (lambda x, y: F.cross_entropy(x, y)), (s.randn(rows, 32_000, grad=True), s.ids(32_000, rows))


@workload("dense")
def adamw_step(s):
    def fn(params, grads, means, squares):
        for p, g, m, v in zip(params, grads, means, squares, strict=True):
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.mul_(1 - 1e-5).addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)
        return params[0].sum()

    shapes = [(s.n(512), 512), (512,), (s.n(1024), 512), (1024,)] * 4
    params, grads, means, squares = ([s.randn(*shape) for shape in shapes] for _ in range(4))
    return fn, (params, grads, means, [v.abs() + 0.1 for v in squares])


@workload("dense")
def column_stats(s):
    return (lambda x: (x.mean(0), x.var(0), x.amax(0))), (s.randn(s.n(32_768), 256),)


@workload("dense")
def transpose_add(s):
    rows = s.n(2048)
    return (lambda a, b: torch.relu(a + b.t())), (s.randn(rows, 2048), s.randn(2048, rows))


@workload("dense")
def lstm_cell_small(s):
    def fn(gates, cell):
        i, f, g, o = gates.chunk(4, dim=1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    return fn, (s.randn(8, 1024), s.randn(8, 256))


# ---- dense_more: other programs of that kind ----


@workload("dense_more", train=True)
def batch_norm_pool_train(s):
    def fn(x, weight, bias):
        return F.max_pool2d(F.batch_norm(x, None, None, weight, bias, training=True).relu(), 3, 2, 1)

    return fn, (s.randn(s.n(16), 64, 64, 64, grad=True), s.randn(64, grad=True), s.randn(64, grad=True))


@workload("dense_more", train=True)
def average_pool_train(s):
    return (lambda x: F.avg_pool2d(F.silu(x), 2)), (s.randn(s.n(16), 64, 64, 64, grad=True),)


@workload("dense_more", train=True)
def upsample_cat_train(s):
    def fn(coarse, fine):
        return torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1).relu()

    return fn, (s.randn(s.n(8), 64, 32, 32, grad=True), s.randn(s.n(8), 64, 64, 64, grad=True))


@workload("dense_more")
def bilinear_add(s):
    def fn(coarse, fine):
        return F.interpolate(coarse, scale_factor=2.0, mode="bilinear") + fine

    return fn, (s.randn(s.n(16), 64, 32, 32), s.randn(s.n(16), 64, 64, 64))


@workload("dense_more", train=True)
def group_norm_silu_train(s):
    def fn(x, weight, bias):
        return F.silu(F.group_norm(x, 32, weight, bias))

    return fn, (s.randn(s.n(8), 128, 64, 64, grad=True), s.randn(128, grad=True), s.randn(128, grad=True))


@workload("dense_more", train=True)
def distillation_train(s):
    def fn(student, teacher, labels):
        soft = F.kl_div(F.log_softmax(student / 2, -1), F.softmax(teacher / 2, -1), reduction="batchmean")
        return 2 * soft + 0.5 * F.cross_entropy(student, labels)

    rows = s.n(256)
    return fn, (s.randn(rows, 16_000, grad=True), s.randn(rows, 16_000), s.ids(16_000, rows))


@workload("dense_more")
def long_log_softmax(s):
    return (lambda x: (x / 0.7).log_softmax(-1)), (s.randn(4, s.n(1_000_000)),)


@workload("dense_more")
def sample_greedily(s):
    return (lambda x, table: table[x.argmax(-1)]), (s.randn(s.n(128), 50_257), s.randn(50_257, 8))


# ---- model: other people's code, unchanged, with random weights ----


def _placed(module: torch.nn.Module, s: Size) -> torch.nn.Module:
    return module.to(s.device, s.dtype).eval()


@workload("model")
def bert(s):
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return _placed(BertModel(config), s), (s.ids(30_000, s.n(8), 128),)


@workload("model", train=True)
def llama_train(s):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8000, hidden_size=256, intermediate_size=704, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return _placed(LlamaForCausalLM(config), s), (s.ids(8000, s.n(8), 128),)


@workload("model", train=True)
def gpt_train(s):
    return _placed(SmallGpt(8000, 128, 256), s), (s.ids(8000, s.n(8), 128), s.ids(8000, s.n(8), 128))


def _vision(s: Size, name: str, **settings):
    return _placed(classifier(name, **settings), s), (s.randn(s.n(8), *IMAGE),)


@workload("model")
def resnet18(s):
    return _vision(s, "resnet18")


@workload("model", train=True)
def resnet18_train(s):
    model, images = _vision(s, "resnet18")
    return model.train(), images


@workload("model")
def efficientnet_b0(s):
    return _vision(s, "efficientnet_b0")


@workload("model")
def mnasnet1_0(s):
    return _vision(s, "mnasnet1_0")


@workload("model")
def convnext_tiny(s):
    return _vision(s, "convnext_tiny")


@workload("model")
def vit(s):
    """ViT-S/16."""
    sizes = {"num_layers": 12, "num_heads": 6, "hidden_dim": 384, "mlp_dim": 1536}
    return _vision(s, "VisionTransformer", image_size=IMAGE[-1], patch_size=16, **sizes)


def _pyg(s: Size, model: torch.nn.Module):
    nodes = s.n(10_000)
    return _placed(model, s), (s.randn(nodes, 64), s.ids(nodes, 2, s.n(150_000)))


@workload("model", train=True)
def pyg_sage_train(s):
    from torch_geometric.nn import GraphSAGE

    return _pyg(s, GraphSAGE(64, 64, num_layers=3, out_channels=16))


@workload("model", train=True)
def pyg_gat_train(s):
    from torch_geometric.nn import GAT

    return _pyg(s, GAT(64, 64, num_layers=2, out_channels=16, heads=4, add_self_loops=False))


# ---- graph: PyTorch Geometric with its default settings, graph breaks included ----


@workload("graph", train=True)
def pyg_gcn_train(s):
    from torch_geometric.nn import GCN

    return _pyg(s, GCN(64, 64, num_layers=3, out_channels=16))


@workload("graph", train=True)
def pyg_gat_loops_train(s):
    from torch_geometric.nn import GAT

    return _pyg(s, GAT(64, 64, num_layers=2, out_channels=16, heads=4))


@workload("graph", train=True)
def pyg_gatv2_train(s):
    from torch_geometric.nn import GAT

    return _pyg(s, GAT(64, 64, num_layers=2, out_channels=16, heads=4, v2=True))


@workload("graph", train=True)
def pyg_gin_train(s):
    from torch_geometric.nn import GIN

    return _pyg(s, GIN(64, 64, num_layers=3, out_channels=16))


@workload("graph", train=True)
def pyg_edgeconv_train(s):
    from torch_geometric.nn import EdgeCNN

    return _pyg(s, EdgeCNN(64, 64, num_layers=2, out_channels=16))


@workload("graph", train=True)
def pyg_pooling_train(s):
    from torch_geometric.nn import GraphSAGE, global_max_pool, global_mean_pool

    class GraphClassifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder, self.head = GraphSAGE(64, 64, num_layers=3), torch.nn.Linear(128, 16)

        def forward(self, x, edges, graph_of):
            h = self.encoder(x, edges)
            return self.head(torch.cat((global_mean_pool(h, graph_of), global_max_pool(h, graph_of)), 1))

    model, (x, edges) = _pyg(s, GraphClassifier())
    return model, (x, edges, torch.arange(len(x), device=s.device) // 40)


# ---- edge: matrix products between the gather and the scatter ----


def _network(s: Size, nodes: int, edges: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    return s.randn(s.n(nodes), width, grad=True), s.ids(s.n(nodes), 2, s.n(edges))


@workload("edge", train=True)
def mesh_block_train(s):
    return _placed(MeshBlock(64), s), (*_network(s, 8000, 64_000, 64), s.randn(s.n(64_000), 64, grad=True))


@workload("edge", train=True)
def egnn_train(s):
    return _placed(EquivariantLayer(32), s), (*_network(s, 6000, 120_000, 32), s.randn(s.n(6000), 3, grad=True))


@workload("edge", train=True)
def edge_conv_train(s):
    from torch_geometric.nn import EdgeConv

    return _placed(EdgeConv(mlp(64, 32, 32), aggr="mean"), s), _network(s, 6000, 120_000, 32)


@workload("edge", train=True)
def crystal_conv_train(s):
    from torch_geometric.nn import CGConv

    return _placed(CGConv(64, dim=16), s), (*_network(s, 6000, 72_000, 64), s.randn(s.n(72_000), 16))


@workload("edge", train=True)
def gine_train(s):
    from torch_geometric.nn import GINEConv

    conv = GINEConv(mlp(64, 64, 64), edge_dim=8)
    return _placed(conv, s), (*_network(s, 10_000, 150_000, 64), s.randn(s.n(150_000), 8))


@workload("edge", train=True)
def pna_train(s):
    from torch_geometric.nn import PNAConv

    conv = PNAConv(32, 32, ["mean", "max", "sum"], ["identity", "amplification"], torch.ones(20))
    return _placed(conv, s), _network(s, 8000, 120_000, 32)


@workload("edge", train=True)
def relational_train(s):
    """Each edge picks its relation's matrix, so eager stores edges x in x out numbers."""
    from torch_geometric.nn import FastRGCNConv

    conv = FastRGCNConv(32, 32, num_relations=12, aggr="add")
    return _placed(conv, s), (*_network(s, 4000, 40_000, 32), s.ids(12, s.n(40_000)))


@workload("edge")
def filter_block(s):
    x, edges = _network(s, 5000, 150_000, 64)
    return _placed(FilterBlock(64), s), (x.detach(), edges, s.randn(s.n(150_000)).abs() * 2)


@workload("edge", train=True)
def tensor_product_train(s):
    edges = s.n(24_000)
    features = s.randn(edges, 9, grad=True), s.randn(edges, 8, grad=True)
    return _placed(TensorProductBlock(16), s), (*_network(s, 1000, 24_000, 64), *features)


# ---- edge_more: other widths, degrees and kinds of product ----


def _message_layer(s: Size, nodes: int, edges: int, width: int):
    return _placed(MessageLayer(width), s), _network(s, nodes, edges, width)


@workload("edge_more", train=True)
def message_width_16_train(s):
    return _message_layer(s, nodes=20_000, edges=320_000, width=16)


@workload("edge_more", train=True)
def message_width_100_train(s):
    return _message_layer(s, nodes=3000, edges=48_000, width=100)


@workload("edge_more", train=True)
def message_width_128_train(s):
    return _message_layer(s, nodes=2000, edges=32_000, width=128)


@workload("edge_more", train=True)
def message_width_512_train(s):
    return _message_layer(s, nodes=300, edges=4800, width=512)


@workload("edge_more", train=True)
def message_degree_2_train(s):
    return _message_layer(s, nodes=40_000, edges=80_000, width=64)


@workload("edge_more", train=True)
def message_degree_200_train(s):
    return _message_layer(s, nodes=400, edges=80_000, width=64)


@workload("edge_more", train=True)
def message_large_table_train(s):
    return _message_layer(s, nodes=200_000, edges=2000, width=64)


@workload("edge_more", train=True)
def message_reordered_train(s):
    features = s.randn(s.n(80_000), 12, grad=True)
    return _placed(FeaturedMessageLayer(48, 12), s), (*_network(s, 5000, 80_000, 48), features)


@workload("edge_more", train=True)
def weight_network_train(s):
    return _placed(WeightNetworkLayer(16, 8), s), (*_network(s, 5000, 60_000, 16), s.randn(s.n(60_000), 8))


@workload("edge_more", train=True)
def rotation_train(s):
    nodes, edges = s.n(5000), s.n(80_000)
    twist = torch.randn(edges, 3, 3)
    rotation = torch.linalg.matrix_exp(twist - twist.mT).to(s.device, s.dtype).requires_grad_()
    return _placed(RotatingLayer(16), s), (s.randn(nodes, 3, 16, grad=True), s.ids(nodes, 2, edges), rotation)


# ---- force: the result holds a gradient, so training differentiates twice ----


def _molecule(s: Size, atoms: int, pairs: int) -> tuple[torch.Tensor, ...]:
    """Positions, a code for each atom, and pairs of different atoms."""
    atoms = s.n(atoms)
    i = s.ids(atoms, s.n(pairs)).sort().values
    j = (i + 1 + s.ids(atoms - 1, len(i))) % atoms
    return s.randn(atoms, 3, grad=True), s.randn(atoms, 16), torch.stack([i, j])


@workload("force", train=True)
def filter_field_train(s):
    return _placed(FilterField(64), s), _molecule(s, 1500, 40_000)


@workload("force", train=True)
def vector_field_train(s):
    return _placed(VectorField(32), s), _molecule(s, 1500, 40_000)


@workload("force", train=True)
def tensor_field_train(s):
    return _placed(TensorField(16), s), _molecule(s, 600, 15_000)


@workload("force", train=True)
def physics_net_train(s):
    return _placed(WaveResidual(), s), (s.randn(s.n(30_000), 2, grad=True),)
