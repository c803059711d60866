"""Make each dropout mask a function of a seed and a position, so that it survives any recomputation.

                                             seed = randint()         once for a graph
    y, mask = native_dropout(x, p)    ->     mask = dropout_mask(seed, number, shape, p)
                                             y = x * mask / (1 - p)

Inference and training graphs are rewritten alike: a reentrant checkpoint runs one, and then the other.
"""

from __future__ import annotations

from collections.abc import Container
from functools import partial

import torch
from torch import fx

from gk_backend.base.causes import Library
from gk_backend.base.options import Options
from gk_backend.compat.partitioner import traced_call
from gk_backend.frontend.expanders.dropout import DROPOUT_MASK
from gk_backend.frontend.externs import leave_to_library
from gk_backend.ir import dtypes

aten = torch.ops.aten


def seed_dropouts(graph: fx.Graph, options: Options, live: Container[fx.Node]) -> bool:
    """Whether the graph has changed. `live` is what the results are computed from, and so is in every trace."""
    if options.opt_level == 0 or options.disables(str(aten.native_dropout.default)):
        return False
    seeds: dict[torch.device, fx.Node] = {}
    found = graph.find_nodes(op="call_function", target=aten.native_dropout.default)
    dropouts = [node for node in found if node in live and _is_plain(*node.args)]
    for number, node in enumerate(dropouts, 1):
        x, p, _ = node.args
        value, call = x.meta["val"], partial(traced_call, graph, like=node)
        with graph.inserting_before(node):
            if value.device not in seeds:
                bounds = -(1 << 31), 1 << 31
                seeds[value.device] = call(aten.randint.low, *bounds, [2], dtype=torch.int32, device=value.device)
                leave_to_library(seeds[value.device], Library.DROPOUT_SEED)
            shape = [
                n if isinstance(n, int) else call(aten.sym_size.int, x, axis) for axis, n in enumerate(value.shape)
            ]
            mask = call(DROPOUT_MASK, seeds[value.device], number, shape, p)
            results = call(aten.native_dropout_backward.default, x, mask, 1 / (1 - p) if p < 1 else 0.0), mask
        for item in list(node.users):
            results[item.args[1]].meta["val"] = item.meta["val"]  # eager's strides
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(node)
    return bool(dropouts)


def _is_plain(x: fx.Node, p: object, train: bool | None) -> bool:
    value = x.meta["val"]
    computable = value.dtype in dtypes.FLOATS and value.layout == torch.strided and value.device.type in ("cpu", "cuda")
    return computable and train is not False and isinstance(p, (int, float)) and 0 <= p <= 1
