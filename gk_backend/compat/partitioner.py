"""What steering AOTAutograd's min-cut partitioner needs from PyTorch's private modules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from gk_backend.compat import operators, patches, symbols
from gk_backend.compat.patch_kinds import Misfit

__all__ = [
    "amending",
    "checkpoint_of",
    "default_partition",
    "defines_a_size",
    "forbid_recomputing",
    "force_recomputing",
    "generous_hint",
    "has_policy",
    "is_primal",
    "is_tangent",
    "is_traced_in_forward",
    "is_unchecked",
    "mark_as_forward",
    "merge_duplicates",
    "min_cut",
    "mutated_inputs",
    "rename_size_inputs",
    "storages",
    "traced_call",
    "writes_in_backward",
]

_UNBOUNDED = 1 << 40
_FILLS = torch.ops.aten.new_zeros.default, torch.ops.aten.new_ones.default


def has_policy(node: fx.Node) -> bool:
    return "recompute" in node.meta


def checkpoint_of(node: fx.Node) -> int | None:
    """The number of the program's checkpoint that repeats a node. Our own policies have NaN for a number."""
    region = node.meta.get("ac_graph_id", 0)
    return region if partitioners.must_recompute(node) and region == region else None


def is_unchecked(node: fx.Node) -> bool:
    """Whether a custom function keeps the value on its `ctx`, where no version is checked."""
    return node.meta.get("saved_tensor_with_no_vc_check", False)


def is_traced_in_forward(node: fx.Node) -> bool:
    """Nodes that a later pass has added are not marked either way."""
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def mark_as_forward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "is_forward"


def writes_in_backward(node: fx.Node) -> bool:
    return node.op == "call_function" and partitioners._must_be_in_backward(node)


def force_recomputing(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    # A value is saved after all if a region with a greater number reads it. NaN is neither greater nor smaller.
    node.meta["ac_graph_id"] = float("nan")


def forbid_recomputing(node: fx.Node) -> None:
    """The value is still saved only if backward needs it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def min_cut(module: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Takes a graph after `merge_duplicates`. The partitioner's own merging would drop policies and import Inductor."""
    with patches.MERGE_DUPLICATES.set_to(False):
        return min_cut_rematerialization_partition(module, inputs, **kwargs)


@contextmanager
def amending(amend: Callable[[fx.Graph, list[fx.Node]], list[fx.Node]]) -> Iterator[None]:
    """`amend` takes the values that a partitioner has chosen to save, and gives those that are saved."""
    was_called = False

    def amended(
        extract: Any, module: fx.GraphModule, values: list[fx.Node], saved_sym_nodes: list[fx.Node], **settings: Any
    ) -> Any:
        nonlocal was_called
        was_called = True
        objects = settings.get("saved_opaque_nodes") or []
        saved = [node for node in amend(module.graph, [*values, *saved_sym_nodes, *objects]) if node not in objects]
        # The caller goes on to count them.
        saved_sym_nodes[:] = filter(partitioners.is_sym_node, saved)
        values[:] = [node for node in saved if not partitioners.is_sym_node(node)]
        return extract(module, values, saved_sym_nodes, **settings)

    with patches.SPLIT_JOINT.replaced(amended):
        yield
    if not was_called:
        raise Misfit(patches.SPLIT_JOINT, "is not called")


def traced_call(graph: fx.Graph, target: Any, *args: Any, like: fx.Node, **kwargs: Any) -> fx.Node:
    """A new node, which shares its source line and its checkpoint with `like`."""
    node = graph.call_function(target, args, kwargs)
    node.meta = {
        key: item for key, item in like.meta.items() if key not in ("tensor_meta", "unbacked_bindings", "desc")
    }
    node.meta["val"] = symbols.traced_value(node, like)
    return node


def rename_size_inputs(graph: fx.Graph) -> None:
    """Of two sizes found equal, one takes the other's symbol. To save it for backward, the partitioners need that."""
    for node in graph.find_nodes(op="placeholder"):
        size = node.meta.get("val")
        if symbols.is_size(size) and symbols.expression(size).is_Symbol:
            node.meta["val"] = symbols.environment(size).create_symintnode(
                symbols.expression(size), hint=size.node.hint
            )


def merge_duplicates(module: fx.GraphModule, apart: Container[fx.Node] = ()) -> list[tuple[fx.Node, fx.Node]]:
    """Replace each pure op by an equal one before it, unless that would make results share memory.

    Sizes that depend on data become one with it, so that the ops which follow can merge too.
    The nodes in `apart` merge only with each other. Gives each node that stays, with one that it replaces.
    """
    merged = []
    returned = {storage for node in module.graph.output_node().all_input_nodes for storage in storages(node)}
    first: dict[str, fx.Node] = {}
    for node in module.graph.nodes if config.cse else ():
        if operators.written_arguments(node.target):
            first.clear()
        elif _is_pure(node) and returned.isdisjoint(storages(node)):
            call = node.target, _what_decides(node), node.meta.get("custom"), node in apart
            earlier = first.setdefault(repr(call), node)
            if earlier is not node and symbols.unify(earlier.meta.get("val"), node.meta.get("val")):
                node.replace_all_uses_with(earlier)
                module.graph.erase_node(node)
                merged.append((earlier, node))
    return merged


def _what_decides(node: fx.Node) -> Any:
    """A call's arguments, except that equal sizes may come from different nodes, and a fill from different tensors."""

    def reduced(operand: fx.Node) -> Any:
        value = operand.meta.get("val")
        if node.target in _FILLS and isinstance(value, torch.Tensor):
            return value.dtype, value.device, value.layout
        return ("size", symbols.expression(value)) if symbols.is_size(value) else operand

    return fx.map_arg((node.args, node.kwargs), reduced)


def _is_pure(node: fx.Node) -> bool:
    name = operators.operator_name(node.target) or ""
    is_known = name.startswith(operators.BUILT_IN) or node.target is operator.getitem
    varies = "empty" in name or operators.is_random(node.target)
    return is_known and not varies and not node.is_impure()


def storages(node: fx.Node) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def is_primal(node: fx.Node) -> bool:
    return partitioners._is_primal(node)


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def defines_a_size(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def mutated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that are overwritten, in the graph or by AOTAutograd once it has run."""
    results = graph.output_node().meta.get("desc") or ()
    afterwards = [result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)]
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inputs = graph.find_nodes(op="placeholder")
    return {copy.args[0] for copy in copies} | {node for node in inputs if node.meta.get("desc") in afterwards}


def generous_hint(size: int | torch.SymInt) -> int:
    """A size's value while tracing, with what depends on data taken at its largest. It adds no guard."""
    if isinstance(size, int):
        return size
    shapes, expression = symbols.environment(size), symbols.expression(size)
    values = {
        symbol: symbols.hint(shapes, symbol) or min(shapes.var_to_range[symbol].upper, _UNBOUNDED)
        for symbol in expression.free_symbols
    }
    return max(int(expression.xreplace(values)), 1)
