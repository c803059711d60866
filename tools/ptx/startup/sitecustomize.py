"""`on_ptx.py` puts this folder on PYTHONPATH, so every Python process that a script starts runs this first.

The device is installed only once the Triton target is imported: until then the script may set up as it likes.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).resolve().parent
TARGET = "gk_backend.targets.triton.target"


class InstallingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        from ptx import tally

        tally.install_device()


class TargetFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == TARGET else None
        if spec and spec.origin:
            spec.loader = InstallingLoader(name, spec.origin)
        return spec


def run_shadowed_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if Path(folder).resolve() != HERE])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


sys.path += [str(HERE.parents[1]), str(HERE.parents[2])]  # last, so that they hide none of the script's modules
sys.meta_path.insert(0, TargetFinder())
run_shadowed_sitecustomize()
