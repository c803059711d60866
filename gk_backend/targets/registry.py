"""The code generator for a machine."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from gk_backend.base.errors import CompileError
from gk_backend.base.machine import Machine
from gk_backend.compat import versions
from gk_backend.runtime.target import Target
from gk_backend.targets.cpu.target import CpuTarget
from gk_backend.targets.cpu.toolchain import find_toolchain


def target_for(machine: Machine) -> Target:
    """Raises a CompileError, which says what to install, if kernels cannot be built here."""
    return _triton(machine) if machine.is_gpu else _cpu(find_toolchain())


_cpu = cache(CpuTarget)


@cache
def _triton(machine: Machine) -> Target:
    try:
        versions.require("triton", import_module("triton").__version__, versions.OLDEST_TRITON)
        from gk_backend.targets.triton.target import TritonTarget
    except ImportError as error:
        raise CompileError(
            f"GPU kernels need Triton (`pip install triton`), which failed to import: {error}"
        ) from error
    return TritonTarget(machine)
