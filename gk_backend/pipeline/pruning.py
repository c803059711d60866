"""Run only the part of a backward graph that leads from the seeds of a pass to the gradients that it wants.

A pass for forces wants no gradient of a weight. And a result that the loss does not use has no seed, which zeros cannot
always stand for: zero times an infinite slope is NaN.
"""

from __future__ import annotations

import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gk_backend.compat.aot import Boxed
from gk_backend.compat.autograd import running_pass
from gk_backend.compat.retrace import without_modes
from gk_backend.ir import ops, primitives
from gk_backend.ir.composer import Composer
from gk_backend.ir.graph import LiteGraph, Node
from gk_backend.ir.interpreter import interpret
from gk_backend.runtime import cache


class Part(NamedTuple):
    given: int  # a bit for each seed
    wanted: tuple[int, ...]  # among the gradients


_asked: dict[tuple[int, int], Part] = {}


def _asker() -> tuple[int, int]:
    """Unpacking a saved tensor may run another pass first, as a checkpoint that takes a gradient does."""
    return threading.get_ident(), running_pass()


@contextmanager
def asking_for(part: Part) -> Iterator[None]:
    """Holds for the next backward graph that this pass calls, since AOTAutograd stands between."""
    _asked[_asker()] = part
    try:
        yield
    finally:
        _asked.pop(_asker(), None)


def is_asked_for_a_part() -> bool:
    return _asker() in _asked


class ByParts:
    """Plans each part when it is first asked for. Without `whole`, that waits too: a pass for forces never runs it."""

    def __init__(
        self, graph: LiteGraph, compile_for: Callable[[LiteGraph], Boxed | None], whole: Boxed | None = None
    ) -> None:
        """`compile_for` gives None if it fails."""
        self.graph, self.compile_for = graph, compile_for
        self.parts: dict[Part | None, Boxed] = {None: whole} if whole else {}
        #: If it is made ahead of any pass, it goes into the cache empty. A later process finds its parts by this.
        self.name = None if whole or is_asked_for_a_part() else uuid.uuid4().hex

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        part = _asked.pop(_asker(), None)
        if part not in self.parts:
            self.parts[part] = self._from_cache(part)
        return self.parts[part](inputs)

    def _from_cache(self, part: Part | None) -> Boxed:
        key = self.name and cache.digest(self.name, repr(part))
        if key and (content := cache.read(key)):
            return pickle.loads(content)
        graph = self.graph if part is None else pruned(self.graph, part)
        with without_modes():
            run = self.compile_for(graph)
        if key and run:
            with suppress(TypeError, AttributeError, pickle.PicklingError):  # such as a graph with a subgraph
                cache.write(key, pickle.dumps(run))
        return run or partial(interpret, graph)


def pruned(graph: LiteGraph, part: Part) -> LiteGraph:
    """Backward is linear in its seeds, so what comes only from missing ones is zero."""
    seeds = [node for node in graph.inputs if node.name.startswith("tangents")]
    sources = {node: 1 << bit for bit, node in enumerate(seeds)}
    for node in graph.ordered_nodes():
        for operand in node.inputs:
            sources[node] = sources.get(node, 0) | sources.get(operand, 0)
    missing = {node for node, bits in sources.items() if bits and not bits & part.given}

    def rule(b: Composer, node: Node, inputs: list[Node]) -> Node | None:
        is_zero = [old in missing and not old.opaque for old in node.inputs]
        if node in missing or not any(is_zero):
            return None
        if node.op is primitives.ADD:
            return inputs[is_zero.index(False)]
        return b.copy(node, [_zeros_like(b, new) if flag else new for new, flag in zip(inputs, is_zero, strict=True)])

    b = Composer()
    rebuilt, nothing = b.rebuild(graph, rule), b.node(ops.Tuple(None))
    pairs = enumerate(zip(graph.outputs, rebuilt.outputs, strict=True))
    outputs = [new if at in part.wanted and old not in missing else nothing for at, (old, new) in pairs]
    return Composer().rebuild(replace(rebuilt, outputs=outputs))  # which drops the dead ops and their checks


def _zeros_like(b: Composer, x: Node) -> Node:
    zeros = b.constant(0, x.dtype, x.shape)
    return zeros if x.strides is None else b.store(zeros)
