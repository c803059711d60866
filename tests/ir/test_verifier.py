"""The verifier catches each way in which a pass could break a graph."""

from dataclasses import replace

import pytest
import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.base.errors import GraphError
from gk_backend.ir.composer import Composer
from gk_backend.ir.verifier import verify


def example():
    b = Composer()
    x = b.parameter(["n", 4], torch.float32, "x")
    y = b.add(b.exp(x), x)
    b.set_outputs([b.library_call("aten.cumsum.default", [y, 0], y.shape, y.dtype, Reason(Library.NO_FORMULA))])
    return b.get()


def make_opaque(parameter):
    parameter.op = replace(parameter.op, result=replace(parameter.op.result, opaque=True))


DAMAGE = {
    "its name is taken": lambda graph, ops: setattr(ops["exp"], "name", "x"),
    "not defined before it": lambda graph, ops: graph.ops.reverse(),
    "its operands give": lambda graph, ops: setattr(ops["add"], "dtype", torch.float64),
    "it takes 2 operands": lambda graph, ops: setattr(ops["add"], "inputs", (ops["exp"],)),
    "not in memory": lambda graph, ops: setattr(ops["extern"], "inputs", (ops["add"],)),
    "an opaque value": lambda graph, ops: make_opaque(graph.inputs[0]),
    "a result is not in the graph": lambda graph, ops: graph.outputs.append(replace(ops["add"])),
    "is not a parameter": lambda graph, ops: graph.writes.append((ops["exp"], ops["add"])),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_found(message):
    graph = example()
    verify(graph)
    DAMAGE[message](graph, {node.op.name: node for node in graph.ops})
    with pytest.raises(GraphError, match=message):
        verify(graph)


def test_sizes_must_be_equal_or_assumed_so():
    b = Composer()
    b.set_outputs([b.reshape(b.parameter(["n"], torch.float32), [-1, 2])])
    graph = b.get()
    verify(graph)
    with pytest.raises(GraphError, match="differ"):
        verify(replace(graph, equalities=[]))
