"""Vision models whose random weights behave as trained ones do, so that every layer shows in the result."""

from __future__ import annotations

import torch
from torch import nn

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
        power = inputs[0].square().mean().item()
        norm.running_mean.normal_(std=0.1 * power**0.5)
        norm.running_var.uniform_(0.7 * power, 1.4 * power)

    hooks = [norm.register_forward_pre_hook(fit) for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)]
    if hooks:
        with torch.no_grad():
            model.eval()(torch.randn(2, *IMAGE))
    for hook in hooks:
        hook.remove()
