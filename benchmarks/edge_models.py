"""Layers with matrix products between the gather and the scatter."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from force_models import mlp


class MeshBlock(nn.Module):
    """The processor step of mesh simulators and weather models."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(mlp(3 * width, width, width), nn.LayerNorm(width))
        self.node = nn.Sequential(mlp(2 * width, width, width), nn.LayerNorm(width))

    def forward(self, x: Tensor, edges: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edges
        e = e + self.edge(torch.cat([e, x[src], x[dst]], 1))
        return x + self.node(torch.cat([x, torch.zeros_like(x).index_add(0, dst, e)], 1)), e


class EquivariantLayer(nn.Module):
    """Messages from both ends and their distance move the features and the positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge, self.pull = mlp(2 * width + 1, width, width), mlp(width, width, 1)
        self.node = mlp(2 * width, width, width)

    def forward(self, x: Tensor, edges: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        i, j = edges
        delta = position[i] - position[j]
        m = F.silu(self.edge(torch.cat([x[i], x[j], delta.square().sum(1, keepdim=True)], 1)))
        total = torch.zeros_like(x).index_add(0, i, m)
        return x + self.node(torch.cat([x, total], 1)), position.index_add(0, i, delta * self.pull(m))


class MessageLayer(nn.Module):
    """Gather both ends, concatenate, two linear layers, scatter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = mlp(2 * width, width, width)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        src, dst = edges
        return torch.zeros_like(x).index_add(0, dst, self.message(torch.cat([x[src], x[dst]], 1)))


class FeaturedMessageLayer(nn.Module):
    """The receiver comes first in the concatenation, and the edge's own features lie between the two ends."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.message = mlp(2 * width + features, width, width)

    def forward(self, x: Tensor, edges: Tensor, e: Tensor) -> Tensor:
        src, dst = edges
        return torch.zeros_like(x).index_add(0, dst, self.message(torch.cat([x[dst], e, x[src]], 1)))


class WeightNetworkLayer(nn.Module):
    """As NNConv: a network turns each edge's features into the matrix that its message goes through."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.weights, self.root = mlp(features, width, width * width), nn.Linear(width, width)

    def forward(self, x: Tensor, edges: Tensor, e: Tensor) -> Tensor:
        (src, dst), width = edges, x.shape[1]
        messages = torch.matmul(x[src].unsqueeze(1), self.weights(e).view(-1, width, width)).squeeze(1)
        return self.root(x).index_add(0, dst, messages)


class RotatingLayer(nn.Module):
    """Vector features turn into each edge's frame, are gated there, and turn back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.randn(3, channels))

    def forward(self, v: Tensor, edges: Tensor, rotation: Tensor) -> Tensor:
        src, dst = edges
        local = F.silu(torch.bmm(rotation, v[src]) * self.gate)
        return torch.zeros_like(v).index_add(0, dst, torch.bmm(rotation.mT, local))
