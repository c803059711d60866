"""Compares Triton's state before and after importing the package, and after compiling and interpreting with it."""

import sys
from importlib import import_module

import torch
import triton
import triton.runtime.interpreter


def state():
    """All that Triton's modules and their classes hold."""
    owners = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "triton"}
    members = [(f"{path}.{name}", item) for path, module in owners.items() for name, item in vars(module).items()]
    owners |= {path: item for path, item in members if isinstance(item, type) and item.__module__.startswith("triton")}
    found = {f"{path}.{name}": item for path, owner in owners.items() for name, item in vars(owner).items()}
    return found | {"cache manager": triton.knobs.cache.manager_class}


def assert_unchanged(before, step):
    after = state()
    changed = [name for name, item in before.items() if after.get(name) is not item]
    assert not changed, f"{step} changed {changed}"


before = state()
import_module("gk_backend.compat.triton_interpreter")
import_module("gk_backend.targets.triton.target")
assert_unchanged(before, "importing")

x = torch.randn(9, 40)
softmax = torch.compile(lambda x: x.softmax(1), backend="graphkernel", options={"target": "triton", "strict": True})
torch.testing.assert_close(softmax(x), x.softmax(1))
assert_unchanged(before, "compiling and interpreting")
