"""Everything besides the graph itself that decides what it compiles to."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import sympy
import torch

from gk_backend.base.context import Declared
from gk_backend.base.errors import CompileError
from gk_backend.base.machine import Machine, machine_for
from gk_backend.base.options import Options, self_checks
from gk_backend.compat import ambient
from gk_backend.pipeline import trace
from gk_backend.runtime.cache import digest
from gk_backend.targets.registry import target_for

PACKAGE = Path(__file__).parent.parent


def cache_key(options: Options, devices: Iterable[torch.device], declared: Declared = ()) -> str | None:
    """None while someone watches the compiler: a hit would show them nothing, or another program's source lines.

    Only Programs are stored under this key. Their kernels are found by their text, under keys of their own.
    """
    if trace.listeners or options.dump_dir is not None or options.verify:
        return None
    machines = [machine_for(device, options.target) for device in sorted({torch.device("cpu"), *devices}, key=str)]
    settings = (options, torch.get_num_threads(), ambient.fingerprint(), self_checks())
    versions = _source_hash(PACKAGE), sys.version, sympy.__version__  # pickles hold code and SymPy's objects
    return digest(*versions, repr((settings, declared)), repr([(each, _can_build(each)) for each in machines]))


def _can_build(machine: Machine) -> bool:
    try:
        target_for(machine)
    except CompileError:
        return False
    return True


@cache
def _source_hash(package: Path) -> str:
    files = sorted(package.rglob("*.py"))
    return digest(*(f"{file.relative_to(package)} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in files))
