"""Scatters that work on an input's own memory, and the errors that must come before them.

On a CPU a bad index is an exception, after which no later op's write to an input may have happened. Each stage that
moves work keeps to that: `check_indices` puts the checks first, groups wait for them and do not merge across them,
`tensor_inplace` writes no input early, and `pack` shares no launch between a check and a later write.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gk_backend.ir import dtypes, ops
from gk_backend.ir.graph import LiteGraph, Node


def errors_are_caught(device: torch.device) -> bool:
    """Whether the program may live on after a bad index. A GPU's failed assertion ends all work on it."""
    return device.type == "cpu"


def buffer_of(node: Node) -> Node:
    """The store that a scatter, or a chain of them, updates; any other node itself."""
    while isinstance(node.op, ops.Scatter):
        node = node.inputs[0]
    return node


def writers_of(value: Node) -> list[Node]:
    """An input's new value, and the earlier scatters and their buffers, all of which may be the input's own memory."""
    chain = [value]
    while isinstance(chain[-1].beneath(ops.Store).op, ops.Scatter):
        chain.append(chain[-1].inputs[0])
    return chain


def guarded_updates(graph: LiteGraph) -> set[Node]:
    """The scatters that may write straight into an input, on a device where an error must stop them."""
    writers = (node for _, value in graph.writes for node in writers_of(value))
    return {node for node in writers if isinstance(node.op, ops.Scatter) and errors_are_caught(node.device)}


def may_check_an_index(call: Node, operands: Sequence[Node]) -> bool:
    """Whether a node is a plan, or a library call that works on integers, and so may raise an error from them."""
    works = not (call.op.idle or call.op.final) if isinstance(call.op, ops.Extern) else isinstance(call.op, ops.Plan)
    return works and any(operand.dtype in dtypes.INTEGERS for operand in operands)
