"""The errors and warnings that the compiler raises."""

from __future__ import annotations

from gk_backend.compat.warning import GraphKernelWarning, warn_once

__all__ = ["CompileError", "GraphError", "GraphKernelWarning", "VerificationError", "warn_once"]


class GraphError(ValueError):
    """A graph was built or called wrongly."""


class CompileError(RuntimeError):
    """The compiler could not do its own job; without `strict` this becomes a warning and a fallback."""


class VerificationError(RuntimeError):
    """With `verify`, a generated kernel gave a wrong result."""
