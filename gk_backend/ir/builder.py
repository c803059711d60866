"""GraphBuilder: the public way to write a LiteGraph, which the expanders use too."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import Node
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


class GraphBuilder(Composer):
    def parameter(self, shape: Sequence[Size | str], dtype: torch.dtype, name: str | None = None) -> Node:
        extents = tuple(sizes.symbol(extent) if isinstance(extent, str) else sizes.size(extent) for extent in shape)
        return self.node("parameter", (), name, shape=extents, dtype=dtype, strides=sizes.dense_strides(extents))

    def reduce_sum(self, x: Node, axes: Sequence[int], keep_dims: bool = False, name: str | None = None) -> Node:
        return self.reduce("sum", x, axes, keep_dims, name)

    def reduce_max(self, x: Node, axes: Sequence[int], keep_dims: bool = False, name: str | None = None) -> Node:
        return self.reduce("max", x, axes, keep_dims, name)

    def reduce_min(self, x: Node, axes: Sequence[int], keep_dims: bool = False, name: str | None = None) -> Node:
        return self.reduce("min", x, axes, keep_dims, name)
