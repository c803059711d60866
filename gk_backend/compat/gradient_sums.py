"""Tell the adds that autograd's engine makes from those that a program or a formula wrote."""

from __future__ import annotations

import torch
from torch import fx


def adds_gradients(node: fx.Node) -> bool:
    """Tracing marks what runs between two of autograd's nodes."""
    return node.target is torch.ops.aten.add.Tensor and bool(node.meta.get("is_gradient_acc"))
