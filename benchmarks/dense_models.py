"""A small GPT, and vision models whose random weights let every layer show in the result, as trained ones do."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGE = (3, 128, 128)


def classifier(name: str, **settings: object) -> nn.Module:
    """A torchvision model. Its own start has zero biases and heads, and activations that decay to denormals."""
    import torchvision

    model = getattr(torchvision.models, name)(**settings)
    for part, weight in model.named_parameters():
        if part.endswith("layer_scale"):
            nn.init.uniform_(weight, 0.2, 0.6)
        elif weight.eq(0).all():
            nn.init.normal_(weight, std=0.1)
        elif weight.eq(1).all():
            nn.init.uniform_(weight, 0.5, 1.0)
    _gather_statistics(model)
    return model


def _gather_statistics(model: nn.Module) -> None:
    """Fits each batch norm to one batch. Channels stay alike, so the fit survives the referee's shift of weights."""

    def fit(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        power = inputs[0].square().mean().item()
        norm.running_mean.normal_(std=0.1 * power**0.5)
        norm.running_var.uniform_(0.7 * power, 1.4 * power)

    hooks = [norm.register_forward_pre_hook(fit) for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)]
    if hooks:
        with torch.no_grad():
            model.eval()(torch.randn(2, *IMAGE))
    for hook in hooks:
        hook.remove()


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.output = heads, nn.Linear(width, width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        x = x + self.output(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mix(x)


class SmallGpt(nn.Module):
    """It returns its loss."""

    def __init__(self, vocabulary: int, length: int, width: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(length, width))
        blocks = (DecoderBlock(width, heads=4) for _ in range(4))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(self.token(tokens) + self.position).flatten(0, 1), following.flatten())
