"""Lets the benchmarks run from a checkout that was never installed."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent


def use_this_checkout() -> None:
    """Put this checkout's package first on the path, and register its backend if no entry point has."""
    sys.path.insert(0, str(ROOT))
    if "graphkernel" not in torch.compiler.list_backends():
        from torch._dynamo import register_backend

        from gk_backend.backend import graphkernel

        register_backend(graphkernel, name="graphkernel")
