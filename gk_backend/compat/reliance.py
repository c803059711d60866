"""Find out whether a Dynamo graph depends on strides that are not eager's.

Our corrections come after Dynamo, which has folded the strides that the program read, and has checked control flow
against layouts of its own. And in a few cases, eager's strides are not known until the program runs.

Nothing shows which strides a trace has read, and no scan of the code could: a method may come by a computed name, or
as a value. So any stride that is not eager's counts.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import UncapturedHigherOrderOpError
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators, traced
from gk_backend.compat.eager_strides import as_in_eager, long_axes, noting_doubts
from gk_backend.compat.miniature import (
    is_like_channels_last,
    is_row_major,
    tensors_in,
    typical,
    typical_shape,
    typical_strides,
)
from gk_backend.compat.retrace import without_modes

_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "switch", "while_loop", "scan", "associative_scan")}
#: How PyTorch's checks of two branches, and of a loop's carried values, refuse their layouts.
_REFUSALS = re.compile(
    r"The sorted order of strides of the two branches|It seems one of cond's output stride"
    r"|Expected \S+ and \S+ to have same metadata but found:[\s\S]*stride"
)
_ROLLS_BY_DATA = "The strides of its `roll` depend on data."
_NOT_KNOWN = "It has a result whose strides are not known until it runs."
PATHS_DIFFER = "It has control flow, whose paths give a result different strides."


class Strides(Enum):
    """How those that Dynamo gave a call's results compare with eager's."""

    SAME = auto()
    OTHER = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Reliance:
    #: Whether Dynamo must trace again with eager's strides. Until it has, nothing more can be said.
    needs_eager_strides: bool = False
    #: Whether it may then refuse some control flow.
    may_be_refused: bool = False
    #: Why the graph must run in eager, if it must.
    obstacle: str | None = None
    #: Whether even that is not enough, since Dynamo may have folded a stride that is not known.
    has_misread: bool = False


def is_from_python() -> bool:
    """Whether Dynamo is in the middle of compiling a frame, whose Python may have read strides."""
    return bool(TracingContext.get_traced_code())


def reliance_of(module: fx.GraphModule, may_read_strides: bool) -> Reliance:
    """For a graph with Dynamo's own strides."""
    calls = _calls_in(module)
    strides, rolls_by_data = _compared(calls), any(map(_rolls_by_data, calls))
    misjudged = {call for call in strides if strides[call] is Strides.OTHER}
    if may_read_strides and (misjudged or rolls_by_data):
        may_be_refused = not misjudged.isdisjoint(_leading_to(module, _is_control_flow))
        return Reliance(needs_eager_strides=True, may_be_refused=may_be_refused)
    if Strides.UNKNOWN in strides.values():
        return Reliance(obstacle=_NOT_KNOWN, has_misread=may_read_strides)
    return Reliance(obstacle=_ROLLS_BY_DATA if rolls_by_data else None)


def remaining_reliance_of(module: fx.GraphModule, read: Sequence[torch.Tensor]) -> Reliance:
    """For a graph with eager's strides, as far as they are known. The program has read those of `read`."""
    calls = _calls_in(module)
    if Strides.UNKNOWN in _compared(calls).values():
        return Reliance(obstacle=_NOT_KNOWN, has_misread=True)
    if not any(map(_rolls_by_data, calls)):
        return Reliance()
    identities = {*map(id, read)}
    sources = _leading_to(module, lambda node: id(traced.value(node)) in identities)
    return Reliance(obstacle=_ROLLS_BY_DATA, has_misread=any(map(_rolls_by_data, sources)))


def obstacle_behind(error: Exception) -> str | None:
    """Dynamo has checked only the forward pass of control flow. Tracing may still refuse the layouts of backward."""
    is_refusal = type(error) in (RuntimeError, UncapturedHigherOrderOpError) and _REFUSALS.match(str(error))
    return "It has control flow, whose paths give a gradient different strides." if is_refusal else None


def _leading_to(module: fx.GraphModule, is_wanted: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The wanted nodes, and those that they depend on. A higher-order op and its bodies count as one."""
    parts = {node: [node, *_inside(module, node)] for node in module.graph.nodes}
    wanted = [node for node in parts if any(map(is_wanted, parts[node]))]
    return [part for node in traced.ancestors(wanted) for part in parts[node]]


def _inside(module: fx.GraphModule, call: fx.Node) -> list[fx.Node]:
    held = (attrgetter(str(each.target))(module) for each in call.all_input_nodes if each.op == "get_attr")
    return [node for body in held if isinstance(body, fx.GraphModule) for node in _nodes_in(body)]


def _nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for graph in operators.graphs_in(module) for node in graph.nodes]


def _calls_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in _nodes_in(module) if node.op.startswith("call")]


def _is_control_flow(node: fx.Node) -> bool:
    return operators.operator_name(node.target) in _CONTROL_FLOW


def _name(call: fx.Node) -> str:
    return getattr(call.target, "__name__", str(call.target)).partition(".")[0]


def _rolls_by_data(call: fx.Node) -> bool:
    """On a CPU, only a whole turn makes a channels-last tensor contiguous. No guard can tell whether it is one."""
    if not _may_be_a_whole_turn(call):
        return False
    (rolled,) = traced.tensors(call.all_input_nodes[:1])
    return rolled.is_cpu and _is_channels_last(rolled)


def _may_be_a_whole_turn(call: fx.Node) -> bool:
    """Whether it is a roll whose shift or sizes depend on data."""
    if not call.op.startswith("call") or _name(call) != "roll":
        return False
    if not (rolled := traced.tensors(call.all_input_nodes[:1])):
        return False
    shifts = [traced.value(node) for node in call.all_input_nodes[1:]]
    numbers = traced.ancestors(call.all_input_nodes[1:], lambda node: not traced.tensors([node]))
    has_item = any(node.target == "item" for node in numbers)  # Dynamo alone knows the `item()` of an input
    return has_item or any(map(torch.is_tensor, shifts)) or has_free_unbacked_symbols([*shifts, *rolled[0].shape])


def _compared(calls: list[fx.Node]) -> dict[fx.Node, Strides]:
    """Each call is made again by itself, under our corrections. The first to differ has the operands of eager."""
    cases = {x: repr((x.target, fx.map_arg((x.args, x.kwargs, x), _described))) for x in calls if _may_be_misjudged(x)}
    if not cases:
        return {}
    examples = {case: call for call, case in cases.items()}  # layers repeat
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with without_modes(), as_in_eager(), mode, enable_python_dispatcher(), torch.no_grad():
        found = {case: _compare(call) for case, call in examples.items()}
    return {call: found[case] for call, case in cases.items()}


def _may_be_misjudged(call: fx.Node) -> bool:
    """A view, or a write, follows from its operand. The calls inside a higher-order op are compared instead of it."""
    results = [*filter(_has_strides, traced.tensors([call]))]
    operands = filter(_has_strides, traced.tensors(call.all_input_nodes))
    if all(each.ndim < 2 for each in results) or all(map(is_row_major, (*results, *operands))):
        return False
    return not ((operators.operator_name(call.target) or "").startswith("higher_order.") or traced.aliased(call))


def _has_strides(value: Any) -> bool:
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested


def _compare(call: fx.Node) -> Strides:
    operands, results = traced.tensors(call.all_input_nodes), traced.tensors([call])
    with noting_doubts() as doubts:
        again = _called_again(call) if all(type(each) is FakeTensor for each in (*operands, *results)) else None
    if again is None or any(_arrangement(old) != _arrangement(new) for old, new in zip(results, again, strict=False)):
        return Strides.OTHER
    return Strides.UNKNOWN if doubts and any(map(_will_have_memory, results)) else Strides.SAME


def _will_have_memory(tensor: torch.Tensor) -> bool:
    """A GPU may only be planned for."""
    return torch.cuda.is_available() if tensor.is_cuda else not tensor.is_meta


def _called_again(call: Any) -> list[torch.Tensor] | None:
    """At the sizes of this call, so that no guard is added. None if that fails."""
    for is_widened in False, True:  # the call may have mixed dtypes in an autocast block
        with suppress(Exception):
            args, kwargs = fx.map_arg((call.args, call.kwargs), partial(_stand_in, is_widened=is_widened))
            function = getattr(torch.Tensor, call.target) if call.op == "call_method" else call.target
            return tensors_in(function(*args, **kwargs))
    return None


def _stand_in(operand: Any, is_widened: bool) -> Any:
    value = traced.value(operand)
    if isinstance(value, (list, tuple)):
        return [_stand_in(item, is_widened) for item in value]
    if not torch.is_tensor(value):
        return typical(value)
    dtype = torch.float32 if is_widened and value.is_floating_point() else value.dtype
    return torch.empty_strided(typical_shape(value), typical_strides(value), dtype=dtype, device=value.device)


def _described(node: fx.Node) -> Any:
    values = tree_leaves(traced.value(node))
    return [(each.shape, each.stride(), each.dtype, each.device) for each in filter(_has_strides, values)] or values


def _arrangement(tensor: torch.Tensor) -> tuple[list[int], bool]:
    """An axis of length 1 addresses nothing, but its stride can decide the layout of the next op's result."""
    return long_axes(tensor), _is_channels_last(tensor)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return is_like_channels_last(typical_shape(tensor), typical_strides(tensor))
