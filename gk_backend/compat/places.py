"""Where an op stands in the program: the frames of Python around it, and the modules that were being called.

Tracing hands a node's stack trace on to its derivatives of any order, but not its modules. So while someone watches the
compiler, the modules are written into the stack trace.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from traceback import FrameSummary
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import traceback
from torch.utils._pytree import tree_leaves

from gk_backend.compat.running import (
    autograd_graph,
    is_module,
    is_program,
    running_frames,
    running_module,
    without_wrapper,
)

_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")
_NOTE = "graphkernel's modules:"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Place(NamedTuple):
    """Modules are given by their ids, or 0 for none. All is listed from the outermost inwards."""

    frames: tuple[Frame, ...]
    modules: tuple[int, ...] = ()
    #: The module that was running when its graph was traced. The graph may serve others like it.
    caller: int = 0


def function_name(name: str) -> str:
    """Dynamo gives the rest of a function, after a graph break, a name of its own."""
    return _RESUMED.sub(r"\1", name)


def note_modules(module: fx.GraphModule) -> None:
    """For a graph that Dynamo is tracing."""
    ids_of = _ids_reader()
    for node in _nodes(module):
        trace = node.meta.get("stack_trace") or ""
        if not trace.startswith(_NOTE):
            ids = ids_of(frames_in(trace), node.meta.get("nn_module_stack", ()))
            node.meta["stack_trace"] = f"{_NOTE} {' '.join(map(str, ids))}\n{trace}"


def place_of_break() -> Place | None:
    """Where the graph that Dynamo is tracing ends, if it is tracing one."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:
        return None
    frames = frames_of(getattr(output.compile_subgraph_reason, "user_stack", ()))
    caller, *modules = _ids_reader()(frames, output.current_tx.nn_module_stack)
    return Place(frames, tuple(modules), caller)


def _ids_reader() -> Callable[[Iterable[Frame], Iterable[str]], list[int]]:
    """From an op's frames and Dynamo's keys for its modules, to the ids of the caller and of those modules."""
    own = InstructionTranslator.current_tx().f_locals.get("self")
    callers = chain([without_wrapper(own)] if is_module(own) else [], map(running_module, running_frames()))
    caller = next((id(each) for each in callers if each is not None), 0)
    given = [each for each, source in _traced_modules() if "._modules" not in source]

    def ids_of(frames: Iterable[Frame], keys: Iterable[str]) -> list[int]:
        # Dynamo forgets the modules of the frames that it resumes.
        resumed = (_owner(frame, given) for frame in frames if _RESUMED.match(frame.function))
        called = (key.partition("@")[0] for key in keys)
        return [caller, *filter(None, resumed), *map(int, filter(str.isdigit, called))]

    return ids_of


def frames_of(stack: Iterable[FrameSummary]) -> tuple[Frame, ...]:
    return tuple(Frame(each.filename, each.lineno or 0, each.name) for each in stack)


def note_gradients(module: fx.GraphModule) -> None:
    """Have the ops of each `torch.autograd.grad` in a graph take the places of the ops that they differentiate."""
    calls = list(filter(place_of, module.graph.find_nodes(op="call_function", target=torch.autograd.grad)))
    for call in calls:
        with module.graph.inserting_before(call):
            module.graph.call_function(_hand_on_traces, (call.args[0] if call.args else call.kwargs["outputs"],))
    if calls:
        module.recompile()


def _hand_on_traces(results: Any) -> None:
    """AOTAutograd's own hooks for this also mark nodes, and its marks would change what we compile."""
    roots = (getattr(result, "grad_fn", None) for result in tree_leaves(results))
    for node in autograd_graph(roots) if traceback.has_preserved_node_meta() else ():
        node.register_prehook(partial(_set_trace, node.metadata.get("traceback_", [])))


def _set_trace(trace: list[str], _: Any) -> None:
    traceback.set_stack_trace(trace)


def place_of_line(frame: FrameType) -> Place | None:
    """For the code of a graph that runs as it was traced."""
    module = frame.f_locals.get("self")
    if not isinstance(module, fx.GraphModule):
        return None
    position = (module._lineno_map or {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
    return None if position is None else place_of(next(islice(module.graph.nodes, position, None)))


def place_of(node: fx.Node) -> Place | None:
    """None unless `note_modules` has seen the node, or the one that it comes from."""
    trace = node.meta.get("stack_trace") or ""
    return _parsed(trace) if _NOTE in trace else None


@lru_cache(maxsize=1024)
def _parsed(trace: str) -> Place:
    note, _, rest = trace.rpartition(_NOTE)[2].partition("\n")
    caller, *modules = map(int, note.split())
    return Place(tuple(frame for frame in frames_in(rest) if is_program(frame.file)), tuple(modules), caller)


def frames_in(stack_trace: str) -> list[Frame]:
    found = re.findall(r'(?m)^\s*File "(.*)", line (\d+), in (.*)', stack_trace)
    return [Frame(file, int(line), function) for file, line, function in found]


def traced_modules() -> list[nn.Module]:
    """All that Dynamo has met in the frame that it is tracing, if it is."""
    return [module for module, _ in _traced_modules()]


def _traced_modules() -> list[tuple[nn.Module, str]]:
    """Each with the expression by which the frame reaches it."""
    try:
        tracked = InstructionTranslator.current_tx().output.side_effects
    except AttributeError:
        return []
    modules = list(filter(is_module, tracked.keepalive))
    sources = (getattr(tracked.id_to_variable.get(id(module)), "source", None) for module in modules)
    return list(zip(modules, map(source_name, sources), strict=True))


def source_name(source: Any) -> str:
    name = getattr(source, "name", "")
    return name() if callable(name) else name  # a method in older versions


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of subgraphs too, such as a checkpoint's."""
    for node in module.graph.nodes:
        held = getattr(module, str(node.target), None) if node.op == "get_attr" else None
        yield from _nodes(held) if isinstance(held, fx.GraphModule) else [node]


def _owner(frame: Frame, modules: Sequence[nn.Module]) -> int:
    """The first of them whose method a frame runs."""
    for module in modules:
        code = getattr(inspect.unwrap(getattr(type(module), function_name(frame.function), _owner)), "__code__", None)
        if code and code.co_filename == frame.file and any(line == frame.line for *_, line in code.co_lines()):
            return id(module)
    return 0


def named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Their paths are those of the model before it was compiled. A module need not be hashable."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module := without_wrapper(module)) not in found:
            found[id(module)] = path, module
            children = reversed(module._modules.items())
            pending += ((f"{path}.{name}".removeprefix("."), child) for name, child in children if child is not None)
    return list(found.values())


def has_parameters(root: nn.Module) -> bool:
    return any(module._parameters for _, module in named_modules(root))
