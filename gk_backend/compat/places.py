"""Where an op stands in the program: the frames of Python around it, and the modules that were being called.

Tracing hands a node's stack trace on to its derivatives of any order, but not its modules. So while someone watches the
compiler, the modules are written into the stack trace.
"""

from __future__ import annotations

import inspect
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslator

_TORCH, _OURS = (f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_COMPILERS = _OURS, f"{_TORCH}_dynamo{os.sep}", f"{_TORCH}_functorch{os.sep}"
_LAYERS = f"{_TORCH}nn{os.sep}", f"{_TORCH}optim{os.sep}", "<eval_with_key"
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
#: By FX, by Python itself and by PyTorch Geometric. Their callers say more.
_GENERATED = re.compile(r"^<(eval_with_key|frozen |lambda>)|fx_generated|_(propagate|edge_updater)_\w{8}\.py$")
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


@cache
def is_program(file: str) -> bool:
    """Whether it is the user's or a library's, and not PyTorch's, Python's own, or generated."""
    is_standard = file.startswith(_STANDARD) and not is_installed(file)
    return not (is_standard or file.startswith((_TORCH, _OURS)) or _GENERATED.search(file))


@cache
def is_installed(file: str) -> bool:
    """Hugging Face keeps the code that comes with a model in a folder of its own."""
    return not {"site-packages", "dist-packages", "transformers_modules"}.isdisjoint(Path(file).parts)


def is_compiler(file: str) -> bool:
    return file.startswith(_COMPILERS)


def is_a_layer(file: str) -> bool:
    """Whether it has PyTorch's own layers, its optimisers, or a graph that runs as it was traced."""
    return file.startswith(_LAYERS)


def function_name(name: str) -> str:
    """Dynamo gives the rest of a function, after a graph break, a name of its own."""
    return _RESUMED.sub(r"\1", name)


def note_modules(module: fx.GraphModule) -> None:
    """For a graph that Dynamo is tracing."""
    caller = next(filter(_is_module, map(called_module, running_frames())), None)
    given = [each for each, source in _traced_modules() if "._modules" not in source]
    for node in _nodes(module):
        trace = node.meta.get("stack_trace") or ""
        if not trace.startswith(_NOTE):
            # Dynamo forgets the modules of the frames that it resumes.
            resumed = (_owner(frame, given) for frame in frames_in(trace) if _RESUMED.match(frame.function))
            called = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
            ids = [0 if caller is None else id(caller), *filter(None, resumed), *filter(str.isdigit, called)]
            node.meta["stack_trace"] = f"{_NOTE} {' '.join(map(str, ids))}\n{trace}"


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
    modules = list(filter(_is_module, tracked.keepalive))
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


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


def without_wrapper(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Their paths are those of the model before it was compiled."""
    for path, module in root.named_modules():
        yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module


# What is running now


def running_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def called_module(frame: FrameType) -> nn.Module | None:
    """The module, if the frame is PyTorch's own for a call of one."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def enters_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and is_compiler(frame.f_code.co_filename)


def handles_gradients(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("backward", "grad", "zero_grad") and frame.f_code.co_filename.startswith(_TORCH)


def backward_roots(frame: FrameType) -> list[Any] | None:
    """The nodes from which autograd starts, if the frame is the one that runs a backward pass."""
    if frame.f_code.co_name != "_engine_run_backward":
        return None
    return [each.grad_fn if torch.is_tensor(each) else each.node for each in frame.f_locals["t_outputs"]]


def next_node_number() -> int:
    """Autograd numbers its nodes as a thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int | None:
    """None for one that only adds to a leaf's gradient."""
    return None if hasattr(node, "variable") else node._sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)
