"""What a thread is running now, read from Python's frames and from autograd."""

from __future__ import annotations

import inspect
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import fx, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import orig_code_map

TORCH_FOLDER, _OURS = (f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_COMPILERS = _OURS, f"{TORCH_FOLDER}_dynamo{os.sep}", f"{TORCH_FOLDER}_functorch{os.sep}"
_LAYERS, _OPTIMISERS = f"{TORCH_FOLDER}nn{os.sep}", f"{TORCH_FOLDER}optim{os.sep}"
#: Hugging Face keeps the code that comes with a model in a folder of its own.
_INSTALLED = {"site-packages", "dist-packages", "transformers_modules"}
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
#: By FX, by Python itself and by PyTorch Geometric. Their callers say more.
_GENERATED = re.compile(r"^<(?!ipython-input|python-input|stdin)|fx_generated|_(propagate|edge_updater)_\w{8}\.py$")
_ENGINE = "_engine_run_backward"


@cache
def is_program(file: str) -> bool:
    """Whether it is the user's or a library's, and not PyTorch's, Python's own, or generated."""
    is_standard = file.startswith(_STANDARD) and not is_installed(file)
    return not (is_standard or file.startswith((TORCH_FOLDER, _OURS)) or _GENERATED.search(file))


@cache
def is_installed(file: str) -> bool:
    return not _INSTALLED.isdisjoint(Path(file).parts)


def within_package(file: str) -> str:
    """The path of an installed file, from its package on."""
    return "/".join(reversed([*takewhile(lambda part: part not in _INSTALLED, reversed(Path(file).parts))]))


def is_compiler(file: str) -> bool:
    return file.startswith(_COMPILERS)


def is_an_optimiser(file: str) -> bool:
    return file.startswith(_OPTIMISERS)


def is_a_graph(file: str) -> bool:
    return file.startswith("<eval_with_key")


def is_a_layer(file: str) -> bool:
    """Whether it has PyTorch's own layers, or a graph that runs as it was traced."""
    return file.startswith(_LAYERS) or is_a_graph(file)


def running_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def called_module(frame: FrameType) -> nn.Module | None:
    """The module, if the frame is PyTorch's own for a call of one."""
    return _module_of(frame) if frame.f_code.co_name == "_call_impl" else None


def running_module(frame: FrameType) -> nn.Module | None:
    """The same, or the module whose compiled method the frame runs: its graphs serve others of its class too."""
    return _module_of(frame) if is_rewritten(frame) else called_module(frame)


def _module_of(frame: FrameType) -> nn.Module | None:
    module = frame.f_locals.get("self")
    return without_wrapper(module) if is_module(module) else None


def is_module(value: Any) -> TypeGuard[nn.Module]:
    """Unlike `isinstance`, this asks nothing of a proxy."""
    return issubclass(type(value), nn.Module)


def may_be_a_piece(module: nn.Module) -> bool:
    """Of a graph that was cut."""
    return isinstance(module, fx.GraphModule) or type(module).__module__.startswith("gk_backend.")


def without_wrapper(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def runs_a_custom_op(frame: FrameType) -> bool:
    return frame.f_code.co_name == "backend_impl" and frame.f_code.co_filename.startswith(TORCH_FOLDER)


def is_rewritten(frame: FrameType) -> bool:
    """Whether it runs the code that Dynamo made of a function."""
    return frame.f_code in orig_code_map


def is_before_its_lines(frame: FrameType) -> bool:
    """Dynamo calls a function's first graph from the line of its `def` or its decorator."""
    code = frame.f_code
    return frame.f_lineno == code.co_firstlineno and code.co_name != "<lambda>" and is_rewritten(frame)


def enters_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and is_compiler(frame.f_code.co_filename)


def handles_gradients(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("backward", "grad", "zero_grad") and frame.f_code.co_filename.startswith(
        TORCH_FOLDER
    )


def backward_roots(frame: FrameType) -> list[Any] | None:
    """The nodes from which autograd starts, if the frame is the one that runs a backward pass."""
    if frame.f_code.co_name != _ENGINE:
        return None
    return [each.grad_fn if torch.is_tensor(each) else each.node for each in frame.f_locals["t_outputs"]]


def next_node_number() -> int:
    """Autograd numbers its nodes as a thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int | None:
    """None for one that only adds to a leaf's gradient."""
    return None if hasattr(node, "variable") else node._sequence_nr()


def applied_node() -> Any:
    """The node of a compiler's whose forward is running, within the innermost backward pass. None if there is none."""
    for frame in running_frames():
        code = frame.f_code
        if code.co_name == _ENGINE:
            break
        if code.co_name == "forward" and "ctx" in code.co_varnames[:2] and is_compiler(code.co_filename):
            return frame.f_locals["ctx"]
    return None


def running_node() -> Any:
    """The node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def autograd_graph(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node that these lead to."""
    pending = list(seen := set(roots) - {None})
    while pending:
        yield (node := pending.pop())
        pending += (new := {each for each, _ in node.next_functions if each is not None} - seen)
        seen |= new
