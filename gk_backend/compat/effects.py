"""What a call in Dynamo's graph may do besides giving its result. Unlike an ATen graph, that one is not functional."""

from __future__ import annotations

import operator
import re
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor

from gk_backend.compat import traced
from gk_backend.compat.ambient import autocast_now

_IN_PLACE_OPERATORS = "add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift|concat"
_WRITES_FIRST = re.compile(rf"(?!(and|or|not|is)_$).*[^_]_|(__)?(setitem|i({_IN_PLACE_OPERATORS}))(__)?")
#: These write to running statistics, or renormalise a table, and their names do not say so.
_WRITES_OTHERS = re.compile(r"(batch|instance)_norm|embedding_bag|rrelu|fused|_amp_|_foreach_\w+_$|_set_")
_CHANGES_METADATA = re.compile(r"(t|transpose|swap\w+|(un)?squeeze|resize\w*|as_strided|set|detach)_|_?set_?data")
_ASSERTS = re.compile(r"_assert\w*|_check\w*|sym_constrain_range\w*")
_SEES_GRADIENTS = re.compile(r"grad|backward|retain_grad|\w*hook")
_TRANSFORMS = re.compile(r"functorch\.(?!autograd_function)|_dual")
#: Where PyTorch defines its functions on tensors and on sizes.
_PLAIN_MODULES = re.compile(
    r"_?operator|math|builtins|einops.*|torch(\.(functional|_tensor|nn\.functional|_C\._(nn|linalg|special|fft)))?"
)


def callee(node: fx.Node) -> Any:
    """Dynamo takes a wrapper that an import has put into `torch`, as PyTorch Geometric does, for what it wraps."""
    if isinstance(node.target, FunctionType) and str(node.target.__module__).partition(".")[0] != "torch":
        names = (name for name, function in vars(torch).items() if function is node.target)
        return next((native_function(name) for name in names if native_function(name)), node.target)
    return node.target


def native_function(name: str) -> Any:
    """`torch.NAME` as PyTorch's C++ defines it, if it does."""
    return getattr(torch._C._VariableFunctions, name, None)


def name_of(node: fx.Node) -> str:
    return str(getattr(callee(node), "__name__", node.target)).partition(".")[0]


def _module_of(node: fx.Node) -> str:
    return getattr(callee(node), "__module__", None) or ""


def set_traced_value(node: fx.Node, value: torch.Tensor) -> None:
    node.meta["example_value"] = value


def is_transform(node: fx.Node) -> bool:
    """Whether it belongs to `torch.func` or to forward-mode differentiation."""
    return node.op == "call_function" and bool(_TRANSFORMS.search(f"{_module_of(node)}.{name_of(node)}"))


def is_ordinary(value: Any) -> bool:
    """Whether a traced value is a dense tensor of no subclass, which no transform has wrapped."""
    is_fake = type(value) is FakeTensor and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    return is_fake and traced.is_plain(value) and not value.is_nested


def is_opaque(node: fx.Node) -> bool:
    """Whether it may do anything: run code that we do not see, set state such as autocast's, or watch a gradient."""
    name = name_of(node)
    if not node.op.startswith("call_") or _ASSERTS.fullmatch(name):
        return False
    if node.op == "call_module" or _SEES_GRADIENTS.fullmatch(name):
        return True
    if node.op == "call_method":
        return not traced.tensors(node.args[:1])
    if isinstance(node.target, (OpOverload, OpOverloadPacket)):
        return not str(node.target).startswith(("aten.", "prims."))
    is_for_its_effect = traced.value(node) is None and not node.users and node.target is not operator.setitem
    return not _PLAIN_MODULES.fullmatch(_module_of(node)) or is_for_its_effect


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that a call which is not opaque may write to."""
    if not node.op.startswith("call_"):
        return []
    name, operands = name_of(node), node.all_input_nodes
    renormalises = name == "embedding" and (node.args[3:4] or (node.kwargs.get("max_norm"),)) != (None,)
    is_aten = isinstance(node.target, (OpOverload, OpOverloadPacket))
    if renormalises or node.kwargs.get("out") is not None or (is_aten and _may_write(node.target)):
        return operands
    if _WRITES_OTHERS.search(name):
        return operands
    has_a_flag = any(each is True for each in (*node.args, node.kwargs.get("inplace")))
    if _WRITES_FIRST.fullmatch(name) or (has_a_flag and traced.aliased(node) is not None):
        return operands[:1] if node.args and isinstance(node.args[0], fx.Node) else operands
    return []


def _may_write(op: Any) -> bool:
    """Other than through `out`."""
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    written = (argument for each in overloads for argument in each._schema.arguments if argument.is_write)
    return any(isinstance(op, OpOverload) or not argument.kwarg_only for argument in written)


def changes_metadata(node: fx.Node) -> bool:
    """A traced value has the shape that it had last, and so misleads about the calls before this one."""
    return node.op.startswith("call_") and bool(_CHANGES_METADATA.fullmatch(name_of(node)))


def autocast_states(graph: fx.Graph) -> dict[fx.Node, frozenset[str]]:
    """The types of device on which autocast is surely on at each node."""
    found, states = {}, [frozenset(kind for kind, _ in autocast_now())]
    for node in graph.nodes:
        name = name_of(node) if node.op == "call_function" else ""
        if name == "_enter_autocast":
            kind, _, is_on = (*node.args, None, True)[:3]
            states.append(states[-1] | {str(kind)} if is_on else states[-1] - {str(kind)})
        elif name == "_exit_autocast" and len(states) > 1:
            states.pop()
        elif "autocast" in name:
            states[-1] = frozenset()
        found[node] = states[-1]
    return found
