"""Find out whether a Dynamo graph depends on strides that are not eager's.

Our corrections come after Dynamo, which has folded the strides that the program read, and has checked control flow
against layouts of its own. And in a few cases, eager's strides are not known until the program runs.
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
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from gk_backend.compat import operators, program_code, traced
from gk_backend.compat.eager_strides import as_in_eager, long_axes, noting_doubts
from gk_backend.compat.miniature import is_like_channels_last, is_row_major, tensors_in, typical
from gk_backend.compat.restart import READING_STRIDES
from gk_backend.compat.retrace import without_modes

_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "switch", "while_loop", "scan", "associative_scan")}
_ADDRESSES_MEMORY = re.compile(r"as_strided\w*|set_?|resize(_as)?_?")
#: How PyTorch's checks of two branches, and of a loop's carried values, refuse their layouts.
_REFUSALS = re.compile(
    r"The sorted order of strides of the two branches|It seems one of cond's output stride"
    r"|Expected \S+ and \S+ to have same metadata but found:[\s\S]*stride"
)
_ROLLS_BY_DATA = "The strides of its `roll` depend on data."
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
    #: Whether even that is not enough, since Dynamo has folded a stride that is not known.
    has_misread: bool = False


def reads_strides() -> bool:
    """Of the frame that Dynamo is compiling."""
    return program_code.may_ask_a_result(READING_STRIDES)


def reliance_of(module: fx.GraphModule, may_read_strides: bool) -> Reliance:
    """For a graph with Dynamo's own strides. Nothing shows which of them the program has read."""
    if Strides.OTHER in _compared(_leading_to(module, _is_control_flow)):
        return Reliance(needs_eager_strides=True, may_be_refused=True)
    if may_read_strides:
        calls = _leading_to(module, lambda _: True)
        is_doubtful = any(map(_rolls_by_data, calls)) or bool(_compared(calls) - {Strides.SAME})
        return Reliance(needs_eager_strides=is_doubtful)
    addressed = _compared(_leading_to(module, _addresses_memory))
    rolled = _compared(_leading_to(module, _may_be_a_whole_turn))
    if Strides.OTHER in addressed | rolled:  # which may hide an obstacle further on
        return Reliance(needs_eager_strides=True)
    return Reliance(obstacle=_obstacle(module, addressed))


def remaining_reliance_of(module: fx.GraphModule, read: Sequence[torch.Tensor]) -> Reliance:
    """For a graph with eager's strides, as far as they are known. The program has read those of `read`."""
    identities = {*map(id, read)}
    calls = _leading_to(module, lambda node: id(traced.value(node)) in identities)
    if any(map(_rolls_by_data, calls)):
        return Reliance(obstacle=_ROLLS_BY_DATA, has_misread=True)
    if Strides.UNKNOWN in _compared(calls):
        return Reliance(obstacle="It reads strides that are not known until it runs.", has_misread=True)
    return Reliance(obstacle=_obstacle(module, _compared(_leading_to(module, _addresses_memory))))


def obstacle_behind(error: Exception) -> str | None:
    """Dynamo has checked only the forward pass of control flow. Tracing may still refuse the layouts of backward."""
    is_refusal = type(error) in (RuntimeError, UncapturedHigherOrderOpError) and _REFUSALS.match(str(error))
    return "It has control flow, whose paths give a gradient different strides." if is_refusal else None


def _obstacle(module: fx.GraphModule, addressed: set[Strides]) -> str | None:
    if any(map(_rolls_by_data, _nodes_in(module))):
        return _ROLLS_BY_DATA
    if Strides.UNKNOWN in addressed:
        return "It addresses the memory of a tensor whose strides are not known, as `as_strided` does."
    return None


def _leading_to(module: fx.GraphModule, is_wanted: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The wanted calls, and those that they depend on. A higher-order op and its bodies count as one."""
    parts = {node: [node, *_inside(module, node)] for node in module.graph.nodes}
    wanted = [node for node in parts if any(map(is_wanted, parts[node]))]
    found = _ancestors(wanted, lambda _: True)
    return [part for node in parts if node in found for part in parts[node] if part.op.startswith("call")]


def _inside(module: fx.GraphModule, call: fx.Node) -> list[fx.Node]:
    held = (attrgetter(str(each.target))(module) for each in call.all_input_nodes if each.op == "get_attr")
    return [node for body in held if isinstance(body, fx.GraphModule) for node in _nodes_in(body)]


def _nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for graph in operators.graphs_in(module) for node in graph.nodes]


def _ancestors(nodes: Sequence[fx.Node], is_followed: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """With the nodes themselves."""
    found, waiting = {*nodes}, [*nodes]
    while waiting:
        operands = {*filter(is_followed, waiting.pop().all_input_nodes)} - found
        found |= operands
        waiting += operands
    return found


def _is_control_flow(node: fx.Node) -> bool:
    return operators.operator_name(node.target) in _CONTROL_FLOW


def _addresses_memory(node: fx.Node) -> bool:
    return node.op.startswith("call") and bool(_ADDRESSES_MEMORY.fullmatch(_name(node)))


def _name(call: fx.Node) -> str:
    return getattr(call.target, "__name__", str(call.target)).partition(".")[0]


def _rolls_by_data(call: fx.Node) -> bool:
    """On a CPU, only a whole turn makes a channels-last tensor contiguous. No guard can tell whether it is one."""
    if not _may_be_a_whole_turn(call):
        return False
    (rolled,) = traced.tensors(call.all_input_nodes[:1])
    return rolled.is_cpu and is_like_channels_last(_shape(rolled), _strides(rolled))


def _may_be_a_whole_turn(call: fx.Node) -> bool:
    """Whether it is a roll whose shift or sizes depend on data."""
    if not call.op.startswith("call") or _name(call) != "roll":
        return False
    if not (rolled := traced.tensors(call.all_input_nodes[:1])):
        return False
    shifts = [traced.value(node) for node in call.all_input_nodes[1:]]
    numbers = _ancestors(call.all_input_nodes[1:], lambda node: not traced.tensors([node]))
    has_item = any(node.target == "item" for node in numbers)  # Dynamo alone knows the `item()` of an input
    return has_item or any(map(torch.is_tensor, shifts)) or has_free_unbacked_symbols([*shifts, *rolled[0].shape])


def _compared(calls: list[fx.Node]) -> set[Strides]:
    """Each call is made again by itself, under our corrections. The first to differ has the operands of eager."""
    # Layers repeat.
    cases = {repr((x.target, fx.map_arg((x.args, x.kwargs, x), _described))): x for x in calls if _lays_out_a_result(x)}
    if not cases:
        return set()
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
