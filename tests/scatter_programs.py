"""Scatter programs, and what the compiler chose for them."""

import torch


def strategies_of(report):
    decisions = [decision for graph in report.graphs for decision in graph.program.decisions]
    return {decision.verdict for decision in decisions if decision.stage == "segment_atomic_add"}


def aggregate(base, x, src, dst):
    messages, index = x[src] * 2, dst[:, None].expand(-1, x.shape[1])
    extremes = [base.scatter_reduce(0, index, messages, mode, include_self=mode == "amin") for mode in ("amax", "amin")]
    return (
        base.index_add(0, dst, messages).relu(),
        base.long().index_add(0, dst, messages.long().nan_to_num()),
        *extremes,
    )


def message_passing(x, source, destination):
    total = torch.zeros_like(x).index_add(0, destination, x[source] * 2)
    return total.relu()


def layer(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]).relu()
