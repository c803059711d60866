"""One training step of other people's gather-scatter code, at three sizes that are symbolic throughout."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import segment, softmax

import gk_backend
from support import compile_strictly, launches, library_ops

SIZES = 23, 57, 130
INDEXING = re.compile(r"scatter|gather|index|embedding|segment_reduce")
PROGRAMS = {}


class Program(nn.Module):
    fullgraph = False
    selects_by_mask = False

    def __init_subclass__(cls, name: str) -> None:
        PROGRAMS[name] = cls

    def inputs(self, n: int) -> tuple[torch.Tensor, ...]:
        """Node features and an edge list in which the last node has no edge."""
        return torch.randn(n, 12), torch.randint(n - 1, (2, 5 * n))


def sorted_ids(groups: int, count: int) -> torch.Tensor:
    return torch.randint(groups, (count,)).sort().values


def offsets(groups: int, count: int) -> torch.Tensor:
    return F.pad(sorted_ids(groups, count).bincount(minlength=groups).cumsum(0), (1, 0))


class DefaultGCN(Program, name="gcn_defaults"):
    """Removing self loops breaks the graph."""

    selects_by_mask = True

    def __init__(self) -> None:
        super().__init__()
        self.net = gnn.GCN(12, 20, num_layers=2, act="tanh")

    def forward(self, x, edges):
        return self.net(x, edges)


class CapturedGAT(Program, name="gat_one_graph"):
    """In one graph, the edge count depends on data, and each layer has its own symbol for it."""

    fullgraph = True
    selects_by_mask = True

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = gnn.GATConv(12, 5, heads=3), gnn.GATv2Conv(15, 7, heads=2)

    def forward(self, x, edges):
        return self.second(F.elu(self.first(x, edges)), edges)


class ManyAggregators(Program, name="pna"):
    """Several combiners over one index, from one zero fill; repeated edges tie in max and min."""

    def __init__(self) -> None:
        super().__init__()
        degrees = torch.tensor([1, 2, 4, 6, 8, 8, 6, 4, 2])
        self.conv = gnn.PNAConv(12, 16, ["mean", "min", "max", "sum"], ["identity", "amplification"], degrees)

    def forward(self, x, edges):
        return self.conv(x, edges)


class Pooling(Program, name="sage_pooling"):
    """The number of graphs is read from the index."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = gnn.SAGEConv(12, 20, aggr="max")

    def inputs(self, n):
        return *super().inputs(n), sorted_ids(n // 6, n)

    def forward(self, x, edges, graph_of):
        h = self.conv(x, edges).tanh()
        return torch.cat([gnn.global_mean_pool(h, graph_of), gnn.global_max_pool(h, graph_of)], 1)


class AttentionPool(Program, name="softmax_by_offsets"):
    """Segments arrive as offsets, some of them empty."""

    def __init__(self) -> None:
        super().__init__()
        self.score, self.value = nn.Linear(12, 1, bias=False), nn.Linear(12, 9)

    def inputs(self, n):
        return torch.randn(n, 12), offsets(n // 2, n)

    def forward(self, x, ptr):
        return segment(softmax(self.score(x), ptr=ptr) * self.value(x), ptr)


class Recommender(Program, name="embedding_bags"):
    def __init__(self) -> None:
        super().__init__()
        self.weighted, self.mean, self.top = (nn.EmbeddingBag(40, 10, mode=mode) for mode in ("sum", "mean", "max"))
        self.importance = nn.Embedding(40, 1, padding_idx=0)

    def inputs(self, n):
        return torch.randint(40, (3 * n,)), offsets(n, 3 * n)[:-1]

    def forward(self, items, starts):
        weighted = self.weighted(items, starts, per_sample_weights=self.importance(items).squeeze(1))
        return weighted * self.mean(items, starts) + self.top(items, starts)


class ForceField(Program, name="training_on_forces"):
    """The loss depends on a gradient, so backward differentiates a scatter's own backward."""

    fullgraph = True

    def __init__(self) -> None:
        super().__init__()
        self.pair, self.atom = nn.Linear(1, 8), nn.Linear(8, 1)

    def inputs(self, n):
        i = torch.randint(n, (5 * n,))
        return torch.randn(n, 3), i, (i + torch.randint(1, n, i.shape)) % n

    def forward(self, position, i, j):
        def energy(at):
            messages = F.silu(self.pair((at[i] - at[j]).norm(dim=1, keepdim=True)))
            return self.atom(at.new_zeros(at.shape[0], 8).index_add(0, i, messages).tanh()).sum()

        slope, total = torch.func.grad_and_value(energy)(position)
        return torch.cat([-slope.flatten(), total[None]])


class Experts(Program, name="mixtral"):
    def __init__(self) -> None:
        from transformers import MixtralConfig, MixtralForCausalLM

        super().__init__()
        config = MixtralConfig(
            vocab_size=90, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4,
            num_key_value_heads=2, num_local_experts=4, initializer_range=0.2, use_cache=False,
        )  # fmt: skip
        self.net = MixtralForCausalLM(config)

    def inputs(self, n):
        return (torch.randint(90, (2, n // 2)),)

    def forward(self, tokens):
        return self.net(tokens).logits


def step(model: nn.Module, args: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    result = model(*args)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return [result.detach(), *torch.autograd.grad(result, list(model.parameters()), seed, materialize_grads=True)]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow("triton-(?!gcn_defaults)|mixtral")
def test_matches_eager_and_leaves_it_no_gather_or_scatter(name, target):
    eager = PROGRAMS[name]().eval()
    compiled = compile_strictly(copy.deepcopy(eager), target=target, dynamic=True, fullgraph=eager.fullgraph)
    with gk_backend.record() as report:
        for n in SIZES:
            args = eager.inputs(n)
            for got, want in zip(step(compiled, args), step(eager, args), strict=True):
                torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * max(1.0, want.abs().max().item()))

    assert launches(report) > 0
    # Selecting by a boolean mask has a size that depends on data, and may stay with PyTorch.
    allowed = {"aten.index.Tensor"} if eager.selects_by_mask else set()
    assert set(filter(INDEXING.search, library_ops(report))) <= allowed
