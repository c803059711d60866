"""Folds that are applied as nodes are emitted."""

import pytest
import torch

from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.interpreter import interpret


def sum_of_padded(spans, fill=0.0):
    """Gives the graph and its inputs, in which every zero is negative."""
    b, inputs, total = Composer(), [], None
    for start, stop in spans:
        inputs.append(torch.tensor([[-0.0], [start + 1.0]]).expand(2, stop - start))
        borders = [b.constant(fill, torch.float32, (2, width)) for width in (start, 9 - stop)]
        padded = b.concat([borders[0], b.parameter((2, stop - start), torch.float32), borders[1]], 1)
        total = padded if total is None else b.add(total, padded)
    b.set_outputs([total])
    want = [
        torch.nn.functional.pad(x, (start, 9 - stop), value=fill)
        for x, (start, stop) in zip(inputs, spans, strict=True)
    ]
    return b.get(), inputs, sum(want[1:], want[0])


@pytest.mark.parametrize(
    ("spans", "fill", "concats"),
    [
        ([(0, 1), (4, 9), (1, 4)], 0.0, 1),
        ([(1, 3), (5, 6), (1, 3)], 0.0, 1),
        ([(0, 4), (3, 9)], 0.0, 2),
        ([(0, 1), (4, 9)], -0.0, 2),
    ],
    ids=["apart", "twice", "overlapping", "negative zeros"],
)
def test_padded_parts_add_up_to_one_concat(spans, fill, concats):
    graph, inputs, want = sum_of_padded(spans, fill)
    assert sum(isinstance(node.op, ops.Concat) for node in graph.ordered_nodes()) == concats
    (got,) = interpret(graph, inputs)
    assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())
