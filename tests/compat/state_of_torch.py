"""Compares PyTorch's state before and after importing the package, and after compiling with it."""

import copyreg
import logging
import os
import sys
from importlib import import_module

import torch
import torch.nn.functional as F
from torch._dynamo import callback_handler
from torch._subclasses import FakeTensorMode


def program(x):
    return F.interpolate(2**x + F.group_norm(x, 2), scale_factor=2).log_softmax(1)


def image():
    return torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last).requires_grad_()


def traced_by_another_backend():
    """The ops of forward and backward, with their strides."""
    seen = []

    def note(module, _):
        values = ((node.target, node.meta.get("val")) for node in module.graph.nodes)
        seen.extend((target, value.stride()) for target, value in values if torch.is_tensor(value))
        return import_module("functorch.compile").make_boxed_func(module.forward)

    backend = import_module("torch._dynamo.backends.common").aot_autograd(fw_compiler=note)
    torch.compile(lambda x: program(x), backend=backend)(image()).sum().backward()
    return seen


def state():
    found = {"environment": dict(os.environ), "pickling": dict(copyreg.dispatch_table)}
    found["callbacks"] = [*callback_handler.start_callbacks, *callback_handler.end_callbacks]
    found["flags"] = torch._C._dynamo.guards.GlobalStateGuard().__getstate__(), torch.is_anomaly_enabled()
    found["registrations"] = sorted(each for each in torch.library._impls if each.startswith("aten/"))
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch") and isinstance(logger, logging.Logger):
            found[f"logger {name}"] = logger.level, len(logger.handlers), len(logger.filters)
    for packet in (getattr(torch.ops.aten, name) for name in list(torch.ops.aten)):
        for op in (getattr(packet, name) for name in packet.overloads()):
            found[str(op)] = dict(op.py_kernels)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch":
            found.update(functions_in(name, module))
            if isinstance(module, torch.utils._config_module.ConfigModule):
                found[f"settings of {name}"] = module.get_config_copy()
    return found


def functions_in(path, owner):
    """By identity, with the methods of a module's classes."""
    for name, value in list(vars(owner).items()):
        if callable(value) or type(value) in (staticmethod, classmethod):
            yield f"{path}.{name}", Same(value)
        if type(owner) is type(sys) and issubclass(type(value), type) and value.__module__ == path:
            yield f"attributes of {path}.{name}", {key for key in vars(value) if not key.startswith("__")}
            yield from functions_in(f"{path}.{name}", value)


class Same:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return isinstance(other, Same) and self.value is other.value


def assert_unchanged(before, step):
    after = state()
    changed = [name for name, value in before.items() if after.get(name) != value]
    assert not changed, f"{step} changed {changed}"


stock = traced_by_another_backend()  # PyTorch patches itself as it first compiles
before = state()
gk_backend = import_module("gk_backend")
assert_unchanged(before, "importing")

torch.compiler.reset()
FakeTensorMode.cache_clear()
x, compiled = image(), torch.compile(program, backend="graphkernel", options={"strict": True})
compiled(x).sum().backward()
torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
torch.compile(lambda x: (2**x).stride(1) * x, backend="graphkernel")(x)  # Dynamo is restarted
gk_backend.explain(program, x)
assert_unchanged(before, "compiling")
assert traced_by_another_backend() == stock
