"""Find out whether a Dynamo graph depends on strides that are not eager's.

Our corrections come after Dynamo, which has folded the strides that the program read, and has checked control flow
against layouts of its own. And in a few cases, eager's strides are not known until the program runs.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators, program_code, traced
from gk_backend.compat.eager_strides import as_in_eager, long_axes, noting_doubts
from gk_backend.compat.miniature import is_like_channels_last, is_row_major, tensors_in, typical
from gk_backend.compat.retrace import without_modes

_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "switch", "while_loop", "scan", "associative_scan")}
_ADDRESSES_MEMORY = re.compile(r"as_strided\w*|set_?|resize(_as)?_?")


class Strides(Enum):
    """How those that Dynamo gave a call's results compare with eager's."""

    SAME = auto()
    OTHER = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Reliance:
    #: Whether the program may have read a stride that Dynamo has wrong.
    has_misread: bool = False
    #: Why no traced form of the graph can be trusted, if none can.
    obstacle: str | None = None


def reads_strides() -> bool:
    """Of the frame that Dynamo is compiling."""
    return program_code.may_ask_a_result({"stride", "is_contiguous", "dim_order"})


def reliance_of(module: fx.GraphModule, has_read_strides: bool) -> Reliance:
    calls = [node for graph in operators.graphs_in(module) for node in graph.nodes if node.op.startswith("call")]
    if any(map(_rolls_by_data, calls)):
        return Reliance(obstacle="The strides of its `roll` depend on data.")
    has_control_flow = _has_control_flow(module)
    addresses_memory = any(_ADDRESSES_MEMORY.fullmatch(_name(node)) for node in calls)
    if not (has_read_strides or has_control_flow or addresses_memory):
        return Reliance()
    found = _compared(calls)
    if has_control_flow and Strides.OTHER in found:
        return Reliance(obstacle="It has control flow, which Dynamo traced with other strides than eager's.")
    if addresses_memory and Strides.UNKNOWN in found:
        return Reliance(obstacle="It addresses memory, as `as_strided` does, and not all of its strides are known.")
    return Reliance(has_misread=has_read_strides and Strides.OTHER in found)


def obstacle_behind(error: Exception, module: fx.GraphModule) -> str | None:
    """Dynamo has checked only the forward pass of control flow. Tracing may still refuse the layouts of backward."""
    is_refused = _has_control_flow(module) and "stride" in str(error)
    return "It has control flow, whose paths give a gradient different strides." if is_refused else None


def _has_control_flow(module: fx.GraphModule) -> bool:
    nodes = (node for graph in operators.graphs_in(module) for node in graph.nodes)
    return any(operators.operator_name(node.target) in _CONTROL_FLOW for node in nodes)


def _name(call: fx.Node) -> str:
    return getattr(call.target, "__name__", str(call.target)).partition(".")[0]


def _rolls_by_data(call: fx.Node) -> bool:
    """On a CPU, only a whole turn makes such a tensor contiguous. No guard can tell whether it is one."""
    if _name(call) != "roll" or not (rolled := traced.tensors(call.all_input_nodes[:1])):
        return False
    shifts = [traced.value(node) for node in call.all_input_nodes[1:]]
    # Dynamo alone knows the `item()` of an input.
    may_be_data = any(map(torch.is_tensor, shifts)) or (
        shifts and call.graph.find_nodes(op="call_method", target="item")
    )
    is_open = bool(may_be_data) or has_free_unbacked_symbols([*shifts, *rolled[0].shape])
    return is_open and rolled[0].is_cpu and is_like_channels_last(_shape(rolled[0]), _strides(rolled[0]))


def _compared(calls: list[fx.Node]) -> set[Strides]:
    """Each call is made again by itself, under our corrections. The first to differ has the operands of eager."""
    # Layers repeat.
    cases = {repr((x.target, fx.map_arg((x.args, x.kwargs, x), _described))): x for x in calls if _lays_out_a_result(x)}
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with without_modes(), as_in_eager(), mode, enable_python_dispatcher(), torch.no_grad():
        return {*map(_compare, cases.values())}


def _lays_out_a_result(call: fx.Node) -> bool:
    """A view, or a write, follows from its operand. The calls inside a higher-order op are compared instead of it."""
    if (operators.operator_name(call.target) or "").startswith("higher_order.") or traced.aliased(call):
        return False
    return any(each.layout == torch.strided and not each.is_nested and each.ndim > 1 for each in traced.tensors([call]))


def _compare(call: fx.Node) -> Strides:
    operands, results = traced.tensors(call.all_input_nodes), traced.tensors([call])
    with noting_doubts() as doubts:
        again = _called_again(call) if all(type(each) is FakeTensor for each in (*operands, *results)) else None
    if again is None:
        strided = (each for each in (*operands, *results) if each.layout == torch.strided and not each.is_nested)
        return Strides.SAME if all(map(is_row_major, strided)) else Strides.OTHER
    if any(_arrangement(old) != _arrangement(new) for old, new in zip(results, again, strict=False)):
        return Strides.OTHER
    return Strides.UNKNOWN if doubts else Strides.SAME


def _called_again(call: Any) -> list[torch.Tensor] | None:
    """At the sizes of this call, so that no guard is added. None if that fails."""
    try:
        args, kwargs = fx.map_arg((call.args, call.kwargs), lambda node: _stand_in(traced.value(node)))
        function = getattr(torch.Tensor, call.target) if call.op == "call_method" else call.target
        return tensors_in(function(*args, **kwargs))
    except Exception:
        return None


def _stand_in(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [*map(_stand_in, value)]
    if not torch.is_tensor(value):
        return typical(value)
    dtype = torch.float32 if value.is_floating_point() else value.dtype  # an autocast block may have mixed them
    return torch.empty_strided(_shape(value), _strides(value), dtype=dtype, device=value.device)


def _described(node: fx.Node) -> Any:
    values = tree_leaves(traced.value(node))
    dense = (each for each in values if torch.is_tensor(each) and each.layout == torch.strided and not each.is_nested)
    return [(each.shape, each.stride(), each.dtype, each.device) for each in dense] or values


def _arrangement(tensor: torch.Tensor) -> tuple[list[int], bool]:
    """An axis of length 1 addresses nothing, but its stride can decide the layout of the next op's result."""
    return long_axes(tensor), is_like_channels_last(_shape(tensor), _strides(tensor))


def _shape(tensor: torch.Tensor) -> list[int]:
    return [*map(typical, tensor.shape)]


def _strides(tensor: torch.Tensor) -> list[int]:
    return [*map(typical, tensor.stride())]
