"""The global state that decides which ATen ops a program traces to."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import distributed, fx
from torch._dynamo.source import GlobalStateSource
from torch._functorch import config
from torch._guards import TracingContext
from torch._subclasses import FakeTensorMode
from torch.backends import opt_einsum
from torch.fx.experimental import _config as shape_config

from gk_backend.compat.operators import graphs_in

#: The types of device for which autocast is on, with their dtypes.
Autocast = tuple[tuple[str, torch.dtype], ...]

_DEVICES = "cpu", "cuda"
_C: Any = torch._C
_kept_tf32: ContextVar[bool | None] = ContextVar("kept_tf32", default=None)
_only_warns = torch.is_deterministic_algorithms_warn_only_enabled
#: Pairs of a getter and a setter. Dynamo guards on none of these.
_UNGUARDED: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    (_C._get_fa3_sdp_enabled, _C._set_sdp_use_fa3),
    (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
    (_C._get_overrideable_sdp_enabled, _C._set_sdp_use_overrideable),
    (_C._get_sdp_priority_order, _C._set_sdp_priority_order),
    (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
    (_C._get_deterministic_fill_uninitialized_memory, _C._set_deterministic_fill_uninitialized_memory),
    # Also while autocast is off: a block that turns it on may name no dtype.
    *((partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)) for kind in _DEVICES),
]
_SETTINGS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_deterministic_algorithms, lambda on: _C._set_deterministic_algorithms(on, warn_only=_only_warns())),
    *_UNGUARDED,
]
#: The calls that read an unguarded setting as they are traced. Other graphs are spared a guard.
_READS_UNGUARDED = re.compile(r"attention|transformer|conv|(batch|instance)_norm|lstm|gru|rnn|ctc|autocast|empty")
#: The environment variables that composite ops read, or that narrow the instruction set.
_VARIABLES = re.compile(r"TORCH_(LINEAR|CUDNN|MKLDNN|ROCM|DISABLE_FUNC)|PYTORCH_MIOPEN|ATEN_CPU|(ONEDNN|DNNL)_MAX")


def autocast_now() -> Autocast:
    if not _C._is_any_autocast_enabled():
        return ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in _DEVICES if torch.is_autocast_enabled(kind))


def allows_tf32() -> bool:
    """Whether a GPU's float32 matrix products may round their operands. Dynamo guards on it."""
    kept = _kept_tf32.get()
    return torch.backends.cuda.matmul.fp32_precision == "tf32" if kept is None else kept


def convolves_in_tf32() -> bool:
    """The same for cuDNN's convolutions. It steers only their layout, so it needs no guard."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


@contextmanager
def keeping_tf32(allowed: bool) -> Iterator[None]:
    """For what is compiled late, but kept under the guards of an earlier call. PyTorch's own setting stays."""
    token = _kept_tf32.set(allowed)
    try:
        yield
    finally:
        _kept_tf32.reset(token)


def traced_backward_autocast() -> Autocast:
    """The state under which AOTAutograd traces backward. `aot.trace` always sets it to a list."""
    settings: Any = config.backward_pass_autocast
    return tuple((each["device_type"], each["dtype"]) for each in settings)


@contextmanager
def under_autocast(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in dict(autocast_now()).keys() - dict(state).keys():
            stack.enter_context(torch.autocast(kind, enabled=False))
        for kind, dtype in state:
            # The cache of casts is emptied only by the outermost block, and would keep fake tensors.
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


@dataclass(frozen=True)
class Ambient:
    autocast: Autocast
    settings: tuple[Any, ...]

    @staticmethod
    def now() -> Ambient:
        return Ambient(autocast_now(), tuple(get() for get, _ in _SETTINGS))

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo, under_autocast(self.autocast), torch.enable_grad():
            for (get, put), value in zip(_SETTINGS, self.settings, strict=True):
                if get() != value:
                    undo.callback(put, get())
                    put(value)
            yield


def fingerprint() -> str:
    """All that tracing reads and AOTAutograd's own key may lack, for the key of a cache on disk."""
    guarded = _C._dynamo.guards.GlobalStateGuard().__getstate__()
    devices = torch.get_default_device(), _C._get_default_device(), _current_gpu()
    flushes_denormals = sys.float_info.min / 2 == 0  # so would a folded constant
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    variables = sorted(item for item in os.environ.items() if _VARIABLES.match(item[0]))
    is_distributed = distributed.is_available() and distributed.is_initialized()
    rank = distributed.get_rank() if is_distributed else None  # a DTensor traces to this rank's own slices
    shapes = shape_config.save_config_portable()  # type: ignore[attr-defined]
    return repr((Ambient.now(), guarded, devices, flushes_denormals, features, variables, rank, shapes, _einsum()))


def _einsum() -> tuple[Any, Any]:
    return opt_einsum.enabled, opt_einsum.strategy


def _current_gpu() -> int:
    return _C._cuda_getDevice() if torch.cuda.is_initialized() else 0


def add_guard(module: fx.GraphModule) -> None:
    """Have Dynamo compile a graph again when a setting changes that the graph reads and Dynamo would overlook."""
    nodes = [node for graph in graphs_in(module) for node in graph.nodes if node.op.startswith("call")]
    getters = [get for get, _ in _UNGUARDED] * any(_READS_UNGUARDED.search(str(node.target)) for node in nodes)
    getters += [_einsum] * any(node.target is torch.einsum and opt_einsum.is_available() for node in nodes)
    if any(map(_names_no_gpu, nodes)) and torch.cuda.device_count() > 1:
        getters.append(_current_gpu)
        FakeTensorMode.cache_clear()  # it remembers which one "cuda" meant

    def ambient_settings(builder: Any, guard: Any) -> None:
        """Dynamo calls this once it has put back the state in which the frame began."""
        values, text = [get() for get in getters], "the settings of torch.backends, or the current GPU"
        builder.guard_manager.root.add_lambda_guard(lambda _: [get() for get in getters] == values, [text], None)

    if getters and (tracing := TracingContext.try_get()):
        tracing.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(ambient_settings))


def _names_no_gpu(node: fx.Node) -> bool:
    """As `x.cuda()` and `device="cuda"` do, which mean the current one."""
    named = node.target, *node.args, *node.kwargs.values()
    return any(isinstance(each, (str, torch.device)) and str(each) == "cuda" for each in named)
