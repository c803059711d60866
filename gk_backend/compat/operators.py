"""Facts about PyTorch operators, and their names as plain strings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

#: The namespaces whose ops keep to their schemas, and have no effects that those hide.
BUILT_IN = "aten.", "prims.", "graphkernel."
CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
CPU_ATTENTION_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_KNOWN_NAMESPACES = ("aten", "prims", "graphkernel", "_c10d_functional", "_c10d_functional_autograd")


def operator_name(target: Any) -> str | None:
    """A name such as "aten.mm.default"; None for an ordinary Python function."""
    if isinstance(target, OpOverload):
        return str(target)
    name = target.name() if isinstance(target, HigherOrderOperator) else None
    return f"higher_order.{name}" if name and getattr(torch.ops.higher_order, name, None) is target else None


def resolve(target: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function behind `operator_name`, without the overload's Python wrapper."""
    found: Any = _named(target) if isinstance(target, str) else target
    return found._op if type(found) is OpOverload else found


def _named(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def graphs_in(module: fx.GraphModule) -> Iterator[fx.Graph]:
    """Its own, and the bodies of its higher-order ops."""
    return (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def written_arguments(target: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an op writes to."""
    arguments = target._schema.arguments if isinstance(target, OpOverload) else []
    return [(i, arg.name) for i, arg in enumerate(arguments) if arg.alias_info is not None and arg.alias_info.is_write]


def is_random(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def draws(node: fx.Node) -> bool:
    """Attention is tagged as random even without dropout."""
    if not is_random(node.target):
        return False
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return "dropout_p" not in names or bool(
        {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("dropout_p")
    )


def is_foreign(target: Any) -> bool:
    """Whether it is an op of another library, or a program's own Triton kernel."""
    if isinstance(target, HigherOrderOperator):
        return target.name().startswith("triton")
    return isinstance(target, (OpOverload, OpOverloadPacket)) and str(target).split(".")[0] not in _KNOWN_NAMESPACES


def calls_foreign_code(module: fx.GraphModule) -> bool:
    return any(is_foreign(node.target) for graph in graphs_in(module) for node in graph.nodes)


def takes_a_token(node: fx.Node) -> bool:
    """Whether a call has an effect, and so a first argument that only orders it after the last such call."""
    return operator_name(node.target) == "higher_order.with_effects"


def is_pointwise(name: str) -> bool:
    """PyTorch tags `equal` so too, though it gives one answer, on the host."""
    tags = _named(name).tags if name.startswith("aten.") else ()
    return torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags


def returns_new_tensors(target: Any) -> bool:
    """Whether no result can share memory with an argument. Only PyTorch's own ops are believed."""
    if not isinstance(target, OpOverload) or target.namespace != "aten" or "unsafe_" in target.__name__:
        return False
    composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not composite and all(result.alias_info is None for result in target._schema.returns)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`x @ weight.T + bias`, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
