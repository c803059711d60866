"""Break the graph at an op where Dynamo would guess wrongly about a size that depends on data."""

from __future__ import annotations

from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch._dynamo.exc import unimplemented
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from gk_backend.compat import effects, patches, traced
from gk_backend.compat.eager_strides import as_counts

_VIEW_OR_COPY = "contiguous", "flatten", "ravel", "reshape", "reshape_as"


def without_guesses() -> AbstractContextManager[None]:
    def value_of(original: Any, node: fx.Node, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_squeeze_or_not(node):
            _break(
                "`squeeze` of a size that depends on data", "The rank of its result depends on whether that size is 1."
            )
        if _catches_errors(tx) and any(_depends_on_data(traced.value(each)) for each in node.all_input_nodes):
            _break("data-dependent value in a `try` block", "An error of the graph would not reach the `except`.")
        value = original(node, tx, *args, **kwargs)
        if _depends_on_data(value) and _may_change_unseen(node):
            _break("data-dependent value of a tensor whose `.data` is used", "An earlier value would be taken for it.")
        if node.op.startswith("call_") and effects.name_of(node) == "bincount":
            return as_counts(tx.fake_mode, value, *fx.map_arg((node.args, node.kwargs), traced.value))
        return value

    return patches.TRACE_VALUE.replaced(value_of)


def refuse_doubtful_copies(module: fx.GraphModule) -> None:
    """Tracing has `contiguous` or `reshape` copy, where eager gives a view if a size turns out to be 1."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    seen = traced.storages_of(*traced.results(module.graph))
    for node in (node for node in calls if effects.name_of(node) in _VIEW_OR_COPY):
        source, result = traced.storages_of(*node.all_input_nodes[:1]), traced.storages_of(node)
        if source & result or not _depends_on_data(traced.value(node)):
            continue
        written = traced.storages_of(*(target for each in calls if each > node for target in effects.written_by(each)))
        if written & (source | result) or (seen & source and seen & result):
            raise NotImplementedError(
                f"whether `{effects.name_of(node)}` copies depends on data, and a write may show it"
            )


def _break(what: str, why: str) -> None:
    unimplemented(gb_type=what, context="", explanation=why, hints=[])


def _depends_on_data(value: Any) -> bool:
    return isinstance(value, (Tensor, SymInt, SymFloat, SymBool)) and bool(free_unbacked_symbols(value))


def _may_squeeze_or_not(node: fx.Node) -> bool:
    if not node.op.startswith("call_") or effects.name_of(node) not in ("squeeze", "squeeze_"):
        return False
    (tensor,) = traced.tensors(node.all_input_nodes[:1])
    axes = [each for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, int)] or range(tensor.ndim)
    sizes = (tensor.shape[axis] for axis in axes if -tensor.ndim <= axis < tensor.ndim)
    return any(_depends_on_data(size) and not statically_known_true(size != 1) for size in sizes)


def _may_change_unseen(node: fx.Node) -> bool:
    """Dynamo remembers a tensor's `item` and count of nonzeros by its version, which a write to `.data` leaves."""
    aliases = node.graph.find_nodes(op="call_function", target=patches.DATA_OF.get())
    written = [target for each in node.graph.nodes for target in effects.written_by(each)] if aliases else []
    memory = traced.storages_of(*aliases) & traced.storages_of(*written)
    return bool(memory & traced.storages_of(*node.all_input_nodes))


def _catches_errors(tx: Any) -> bool:
    """Whether the frame itself is in a `try` that names an error. Callers that wrap a whole model do not count."""
    if not (entry := tx.current_instruction.exn_tab_entry):
        return False
    handler = takewhile(lambda each: each.opname != "RERAISE", tx.instructions[tx.indexof[entry.target] :])
    return any(each.opname == "CHECK_EXC_MATCH" for each in handler)
